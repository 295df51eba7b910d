"""Choosing an executor."""

import torch

from mpk.errors import Error
from mpk.notices import notice
from mpk.runtime import gpu

DEVICES = ("cuda", "cpu", "emulator")


def choose(device: str | None) -> str:
    """The executor that was asked for if it can run, else an error. By default the GPU if it can."""
    if device not in (None, *DEVICES):
        raise Error(f"unknown device '{device}'; choose from {', '.join(DEVICES)}")
    obstacle = gpu.obstacle() if device in (None, "cuda") else None
    if device == "cuda" and obstacle:
        raise Error(f"cannot run on cuda: {obstacle}")
    if device is None and obstacle:
        notice(f"running on the CPU: {obstacle}")
        return "cpu"
    if device is None:
        notice(f"running on the {torch.cuda.get_device_name()}")
    return device or "cuda"


def memory_of(device: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
