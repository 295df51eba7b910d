"""Compiled kernels and IR on disk, keyed by everything that went into them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

from mpk.common.errors import CAUSE, Error
from mpk.common.files import write_whole
from mpk.common.notices import notice

INCLUDE = Path(__file__).parents[1] / "include"
DIGEST_BYTES = hashlib.sha256().digest_size
SLOW_BUILDS = {
    ".cubin": "compiling a kernel with nvcc",
    ".ptx": "compiling a kernel with nvcc",
    ".so": "compiling a kernel for the emulator",
}


def folder() -> Path:
    return Path(os.environ.get("MPK_CACHE_DIR") or platformdirs.user_cache_path("mpk"))


def header_texts(*folders: Path) -> list[str]:
    return [path.read_text() for root in folders for path in sorted(root.rglob("*.c*"))]


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


@cache
def code_digest(*packages: ModuleType) -> str:
    return digest(path.read_text() for part in packages for path in sorted(Path(*part.__path__).rglob("*.py")))


def cached_json(key: Iterable[str], suffix: str, build: Callable[[], object]) -> Any:
    return json.loads(contents_of(cached(key, suffix, lambda: json.dumps(build()).encode())))


def cached(key: Iterable[str], suffix: str, build: Callable[[], bytes]) -> Path:
    """The file for `key`, built unless it is there and whole.

    A file ends with the hash of its contents, and appears by renaming. So a crash, a race with another
    process or a damaged disk costs one more build and nothing else.
    """
    path = folder() / (digest(key)[:32] + suffix)
    with _as_error():
        if os.access(path, os.R_OK) and _is_whole(path.read_bytes()):
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()  # a read-only folder is refused before the slow part
    if suffix in SLOW_BUILDS:
        notice(SLOW_BUILDS[suffix])
    contents = build()
    store(path, contents + hashlib.sha256(contents).digest())
    return path


def store(path: Path, contents: bytes) -> None:
    with _as_error():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, contents)


def _as_error() -> AbstractContextManager[None]:
    refusal = f"cannot use the cache in {folder()}: {CAUSE}; set MPK_CACHE_DIR to a writable folder"
    return Error.replacing(OSError, refusal)


def contents_of(path: Path) -> bytes:
    return path.read_bytes()[:-DIGEST_BYTES]


def _is_whole(data: bytes) -> bool:
    return hashlib.sha256(data[:-DIGEST_BYTES]).digest() == data[-DIGEST_BYTES:]
