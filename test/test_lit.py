"""Runs each lit test as a case of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
TESTS = sorted(path for name in ("dialects", "passes", "lowering") for path in (FOLDER / name).rglob("*.mlir"))


@pytest.mark.parametrize("path", TESTS, ids=lambda path: path.relative_to(FOLDER).as_posix())
def test_lit(path, tmp_path):
    command = [sys.executable, "-c", "from lit.main import main; main()", "-v", "-j1", str(path)]
    environment = os.environ | {"MPK_LIT_OUTPUT": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 0 and "PASS: " in result.stdout, result.stdout + result.stderr


def test_no_check_lacks_its_colon():
    for path in TESTS:
        text = path.read_text()
        prefixes = "|".join(["CHECK", "RUN", *re.findall(r"--check-prefix[= ](\w+)", text)])
        assert not re.findall(rf"// *(?:{prefixes})(?:-[A-Z]+)?(?![-:A-Z]).*", text), path
