"""The errors that users can cause."""


class Error(Exception):
    """Bad input, or a missing part of the environment. The message names the cause and the remedy."""


class UnsupportedError(Error):
    """A valid model or program that mpk cannot compile."""


class ScheduleError(Error):
    """A schedule that could race, hang or leave its bounds."""


class KernelError(Error):
    """A running kernel gave up a wait."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
