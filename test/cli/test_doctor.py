from mpk.cli import doctor
from mpk.cli.main import main


def test_each_fault_has_its_remedy(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    for name in ("driver", "nvcc", "cache"):
        _, following = out.split(f"FAULT  {name} ")
        assert following.splitlines()[1].strip() == f"Remedy: {doctor.NEEDS[name].remedy}"
    assert err == "mpk: error: kernels cannot run on a GPU until the faults above are mended\n"
