"""The tests import the checkout, so they would not miss a file that the wheel lacks."""

import ast
import re
import sys
import tomllib

from support import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETTINGS, PROJECT = PYPROJECT["tool"]["setuptools"], PYPROJECT["project"]
DISTRIBUTIONS = {"cuda": "cuda-bindings", "pynvml": "nvidia-ml-py"}
"""Of the modules that are named otherwise."""


def imports_of(path):
    text = path.read_text()
    yield from re.findall(r'import_module\("([\w.]+)"', text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]


def test_every_import_is_declared_with_a_floor():
    paths = [path for folder in SETTINGS["package-dir"].values() for path in (ROOT / folder).rglob("*.py")]
    modules = {name.partition(".")[0] for path in paths for name in imports_of(path)}
    needed = {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in modules - sys.stdlib_module_names - {"mpk"}}
    extras = [each for extra in ("cuda", "lora", "serve") for each in PROJECT["optional-dependencies"][extra]]
    assert needed - {each.partition(">=")[0] for each in PROJECT["dependencies"] + extras if ">=" in each} == set()


def test_the_wheel_takes_every_grammar_header_and_page():
    folders = {ROOT / folder for folder in SETTINGS["package-dir"].values()}
    assert folders >= {path.resolve() for path in (ROOT / "mpk").iterdir() if path.is_symlink()}
    files = {path.resolve() for folder in folders for path in folder.rglob("[!.]*.*") if path.is_file()}
    packaged = {
        path.resolve()
        for package, patterns in SETTINGS["package-data"].items()
        for pattern in patterns
        for path in ROOT.joinpath(*package.split(".")).glob(pattern)
    }
    assert {path for path in files if path.suffix not in (".py", ".pyc")} == packaged
