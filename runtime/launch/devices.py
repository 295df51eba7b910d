"""Choosing an executor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mpk.common.errors import Error, first_line
from mpk.common.notices import notice
from mpk.runtime.launch import gpu

DEVICES = ("cuda", "cpu", "emulator")


def choose(device: str | None, *, compiles: bool = True) -> str:
    """The executor that was asked for if it can run, else an error. By default the GPU if it can."""
    if device not in (None, *DEVICES):
        raise Error(f"unknown device {device!r}; choose from {', '.join(map(repr, DEVICES))}")
    obstacle = gpu.obstacle(compiles) if device in (None, "cuda") else None
    if device == "cuda" and obstacle:
        raise Error(f"cannot run on cuda: {obstacle}")
    if device is None and obstacle:
        notice(f"running on the CPU: {obstacle}")
        return "cpu"
    if device is None:
        notice(f"running on the {torch.cuda.get_device_name()}")
    return device or "cuda"


@contextmanager
def out_of_memory_as_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise Error(f"out of memory; lower max_context or max_batch, or free some ({first_line(error)})") from None


def memory_of(device: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
