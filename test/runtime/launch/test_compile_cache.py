import subprocess
import sys

import pytest

import mpk
from mpk.runtime.launch import compile_cache, nvcc
from support import (
    EXAMPLE,
    FEW_SMS,
    ROOT,
    assert_example_result,
    engine_for,
    example_tensors,
    random_model,
    tiny_config,
)

CONTENTS = b"kernel" * 1000
# Stops in the middle of its work, at the point that its argument names, until it is told to go on.
BUILDER = f"""
import os, sys
from mpk.runtime.launch import compile_cache

def pause(point):
    if point == sys.argv[1]:
        print(point, flush=True)
        sys.stdin.readline()

def build():
    pause("building")
    return {CONTENTS!r}

rename = os.replace
os.replace = lambda *paths: (pause("renaming"), rename(*paths))
assert compile_cache.contents_of(compile_cache.cached(["key"], ".bin", build)) == {CONTENTS!r}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def paused_builder(point):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", BUILDER, point], cwd=ROOT, text=True, **pipes)
    assert process.stdout.readline() == f"{point}\n"
    return process


def fetch(build=lambda: pytest.fail("it was built again")):
    return compile_cache.contents_of(compile_cache.cached(["key"], ".bin", build))


@pytest.mark.parametrize("point", ["building", "renaming"])
def test_two_processes_at_once(folder, point):
    for process in [paused_builder(point), paused_builder(point)]:
        process.communicate("\n")
        assert process.returncode == 0
    assert fetch() == CONTENTS
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("point", ["building", "renaming"])
def test_killed_while_compiling(point):
    with paused_builder(point) as process:
        process.kill()
    assert fetch(lambda: b"anew") == fetch() == b"anew"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"K" + data[1:]])
def test_a_damaged_file_is_built_again(folder, damage):
    fetch(lambda: CONTENTS)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert fetch(lambda: CONTENTS) == fetch() == CONTENTS


def test_an_unusable_folder_names_the_remedy(folder):
    folder.write_text("a file")
    with pytest.raises(mpk.Error, match="set MPK_CACHE_DIR"):
        fetch(lambda: CONTENTS)


def test_an_nvcc_that_does_not_run_is_one_message(tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho 'its toolkit is gone' >&2; exit 127")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(mpk.Error, match=r"nvcc failed.*\nits toolkit is gone"):
        nvcc.compile_without_driver("", 90)


def test_a_fine_tune_of_the_same_shape_is_not_compiled_again(folder):
    def start(seed):
        engine_for(random_model(tiny_config("llama"), seed), "emulator", target=FEW_SMS)
        return {path: path.stat().st_ino for path in folder.iterdir()}

    first = start(0)
    assert first and start(1) == first


def test_a_truncated_kernel_is_not_loaded(folder, tmp_path, monkeypatch):
    tensors, _ = example_tensors()
    mpk.load(EXAMPLE, tensors, "emulator")
    copy = tmp_path / "copy"  # the library in the first folder is mapped into this process
    copy.mkdir()
    for path in folder.iterdir():
        (copy / path.name).write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    monkeypatch.setenv("MPK_CACHE_DIR", str(copy))
    assert_example_result(mpk.load(EXAMPLE, tensors, "emulator")(tensors["x"]))
