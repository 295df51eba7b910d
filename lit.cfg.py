"""Lets `lit test` run every .mlir test against this checkout, whether or not mpk is installed."""

import os
import shlex
import sys

import lit.formats

config = globals()["config"]
root = os.path.dirname(os.path.abspath(__file__))
python = shlex.quote(sys.executable)

config.name = "mpk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["programs", "examples", "build"]
config.test_source_root = root
config.test_exec_root = os.environ.get("MPK_LIT_OUTPUT") or os.path.join(root, "build", "lit")
# PYTHONPATH is set for each command, because lit's own diff overwrites it for the rest of a test.
config.substitutions += [
    ("%roundtrip", "mpk-opt %s | mpk-opt --print-op-generic | mpk-opt | filecheck %s"),
    ("%diagnose", "mpk-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics"),
    (r"(?<![\w/.-])mpk-opt(?= )", f"env PYTHONPATH={shlex.quote(root)} {python} -m mpk.cli.opt"),
    (r"(?<![\w/.-])filecheck(?= )", f"{python} -m filecheck"),
]
