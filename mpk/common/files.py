"""Reading and writing the files that users name."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from mpk.common.errors import CAUSE, Error


def read_text(file: str | os.PathLike[str] | int, limit: int | None = None, form: str = "") -> str:
    """The text of a path, or of a file descriptor, with any BOM and carriage returns gone.

    `limit` is in characters. `form` adds to the remedy for a file that is not text.
    """
    name = "the input" if isinstance(file, int) else os.fspath(file)
    try:
        with open(file, encoding="utf-8-sig", closefd=not isinstance(file, int)) as stream:
            text = stream.read(limit and limit + 1)
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    except ValueError:
        raise Error(f"{name} is not UTF-8 text; save it as UTF-8{form}") from None
    if "\0" in text:
        raise Error(f"{name} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if limit and len(text) > limit:
        raise Error(f"{name} is longer than the limit of {limit} characters")
    return text


def write_file(path: Path | str, contents: bytes) -> None:
    """For an output that a user names."""
    with Error.replacing(OSError, f"cannot write {path}: {CAUSE}"):
        if os.path.exists(path) and not os.access(path, os.W_OK):  # renaming would not mind
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        write_whole(Path(path), contents)


def write_whole(path: Path, contents: bytes) -> None:
    """Afterwards the file has all of `contents`, or is as it was. A pipe or a device is simply written to."""
    if (path.exists() and not path.is_file()) or _is_descriptor(path):
        with open(path, "ab") as stream:
            stream.write(contents)
        return
    path, old = Path(os.path.realpath(path)), path.stat() if path.exists() else None
    partial = path.with_name(f".mpk-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if old:
                with suppress(PermissionError):  # only root can give a file away
                    os.chown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                os.chmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _is_descriptor(path: Path) -> bool:
    """Such as /dev/stdout. If a shell has pointed that at a file, the file must not be replaced under it."""
    if Path(os.path.realpath(path.parent)).name == "fd" and path.name.isdigit():
        return True
    return path.exists() and path.is_symlink() and _is_descriptor(path.parent / path.readlink())
