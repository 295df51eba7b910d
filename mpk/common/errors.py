"""The errors that users can cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

CAUSE = "\0cause\0"
"""In a message for `Error.replacing`: the place of what the library says."""


class Error(Exception):
    """Bad input, or a missing part of the environment. The message names the cause and the remedy."""

    @classmethod
    @contextmanager
    def replacing(cls, kinds: type[Exception] | tuple[type[Exception], ...], message: str) -> Iterator[None]:
        """Raises this error in place of a library's."""
        try:
            yield
        except kinds as error:
            # The system's whole text would repeat the path, and add a number.
            cause = error.strerror if kinds is OSError and isinstance(error, OSError) else first_line(error)
            raise cls(message.replace(CAUSE, str(cause))) from None


class UnsupportedError(Error):
    """A valid model or program that mpk cannot compile."""


class ScheduleError(Error):
    """A schedule that could race, hang or leave its bounds."""


class KernelError(Error):
    """A running kernel gave up a wait."""


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def expect_integer(name: str, value: int, least: int, most: int | None = None) -> int:
    """An option's value as a plain int, if it is one within its bounds."""
    if not is_integer(value) or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise Error(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    if isinstance(error, KeyError):  # its text is only the key
        return f"{str(error)[:300]} is unknown or missing"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
