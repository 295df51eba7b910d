"""Every file that mpk writes is whole or as it was."""

import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest

import mpk
from mpk.cli import opt
from mpk.common.files import write_file
from mpk.engine.building import tuning
from mpk.runtime.launch import compile_cache
from support import EXAMPLE

WRITERS = {
    "output": lambda path: write_file(path, b"new" * 100),
    "tuning record": lambda path: tuning.save(path, [], 512),
    "cache": lambda path: compile_cache.cached(["key"], ".bin", lambda: b"new" * 100),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where each of the writers puts its file."""
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    return tmp_path / f"{compile_cache.digest(['key'])[:32]}.bin"


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("old", [None, b"old" * 100])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_changes_nothing(writer, old, path):
    if old:
        path.write_bytes(old)
    with pytest.raises(mpk.Error, match="File too large"), full_disk():
        WRITERS[writer](path)
    assert contents_of(path.parent) == ({path.name: old} if old else {})


def test_mpk_opt_in_place_on_a_full_disk(path, capsys):
    path.write_bytes(EXAMPLE.read_bytes())
    with full_disk():
        status = opt.main([str(path), "-o", str(path)])
    assert status == 1 and f"cannot write {path}" in capsys.readouterr().err
    assert contents_of(path.parent) == {path.name: EXAMPLE.read_bytes()}


@pytest.mark.parametrize("writer", WRITERS)
def test_modes_follow_the_umask_or_the_old_file(writer, path):
    umask = os.umask(0o002)
    try:
        WRITERS[writer](path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o664
        path.write_bytes(b"old")
        path.chmod(0o640)
        WRITERS[writer](path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640 and path.read_bytes() != b"old"
    finally:
        os.umask(umask)


def test_links_and_pipes_stay_what_they_are(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("file")
    for contents in (b"first", b"second"):
        write_file(link, contents)
        assert link.is_symlink() and (tmp_path / "file").read_bytes() == contents
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"piped")
        assert reader.read() == b"piped"


def test_standard_output_that_is_a_file_is_appended_to(path):
    path.write_bytes(b"before ")
    code = "from mpk.common.files import write_file; write_file('/dev/stdout', b'ours'); print(end=' after')"
    with path.open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert path.read_bytes() == b"before ours after"
