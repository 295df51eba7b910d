import pytest

from mpk.cli.main import main


@pytest.mark.gpu
def test_a_sound_machine_passes(capsys):
    assert main(["doctor"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 7
