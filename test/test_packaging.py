"""The tests import the checkout, so they would not miss a file that the wheel lacks."""

import tomllib

from support import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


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
