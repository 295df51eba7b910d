"""The manual's commands and snippets run, and print what it says they do.

A block fenced as `sh` or `python` runs, unless a word after its language says why not. An excerpt right after a command
holds lines of its output, in order. MODEL is a tiny model's folder.
"""

import inspect
import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

from mpk.dialects.program import DIALECTS
from mpk.modules.backend import backend
from support import ROOT

PAGES = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```\n+(?=(```)?)", re.MULTILINE | re.DOTALL)
PYTHON = shlex.quote(sys.executable)
PRELUDE = f"""set -eo pipefail
mpk() {{ {PYTHON} -m mpk "$@"; }}
mpk-opt() {{ {PYTHON} -m mpk.cli.opt "$@"; }}
python() {{ {PYTHON} "$@"; }}
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(sh|python)\n", page.read_text())], ids=lambda page: page.name
)
def test_a_page_runs(page, tiny_folder, tmp_path, monkeypatch):
    for folder in ("benchmarks", "examples", "test"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "MODEL").symlink_to(tiny_folder)
    monkeypatch.chdir(tmp_path)
    if "mpk" not in torch.compiler.list_backends():  # only an installed mpk has its entry point
        torch._dynamo.register_backend(backend, "mpk")
    names, output = {}, None
    for language, text, followed in BLOCK.findall(page.read_text()):
        if language == "sh":
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            result = subprocess.run(["bash", "-c", PRELUDE + text], capture_output=True, text=True, env=environment)
            assert result.returncode == 0, f"{text}\n{result.stderr}"
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif output is not None:
            for line in text.splitlines():
                assert line.strip() in output, f"not printed, or out of order: {line}"
        output = map(str.strip, result.stdout.splitlines()) if language == "sh" and followed else None


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
            assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_table_of_speeds_and_the_chart_are_the_benchmarks_output():
    table, chart = ((ROOT / "docs" / name).read_text() for name in ("speed.md", "speed.svg"))
    for report in map(json.loads, (ROOT / "docs" / "speed.jsonl").read_text().splitlines()):
        times = {name: result["ms_per_token"] for name, result in report["results"].items()}
        ours, floor = times["mpk"], report["floor_ms"]
        theirs = min(ms for name, ms in times.items() if name.startswith("PyTorch"))
        row = f"| {report['batch']} | {floor:.3f} | {ours:.3f} | {ours / floor:.2f} | {theirs:.3f} |"
        assert row in table.replace("**", "")
        assert f">{ours:.3g}<" in chart and f">{theirs:.3g}<" in chart, "run docs/make_chart.py"


def test_the_reference_is_that_of_the_code():
    made = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert made == (ROOT / "docs" / "reference.md").read_text(), "run docs/make_reference.py"


def test_each_op_has_a_summary_and_an_example():
    for op in (op for dialect in DIALECTS for op in dialect.operations):
        summary, *others = inspect.cleandoc(op.__doc__).split("\n\n")
        assert summary.endswith(".") and others and re.match(rf"(%.* = )?{re.escape(op.name)}( |$)", others[-1]), (
            op.name
        )
