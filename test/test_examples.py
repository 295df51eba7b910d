"""Every example checks its own result."""

import runpy
import sys

import pytest

from support import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
TAKE_A_DEVICE = ["custom_op.py", "qwen3_layers.py"]


def run(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs_and_reports(path, monkeypatch, capsys):
    run(path, monkeypatch)
    assert capsys.readouterr().out


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TAKE_A_DEVICE)
def test_an_example_runs_as_a_kernel(name, device, monkeypatch, capsys):
    run(ROOT / "examples" / name, monkeypatch, device)
    assert "transformers" in capsys.readouterr().out


def test_qwen3_takes_under_60_lines():
    assert len((ROOT / "examples" / "qwen3_layers.py").read_text().splitlines()) < 60
