"""Time and energy for each token."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

LEAST_RUNS = 3


@dataclass(frozen=True)
class Measurement:
    ms_per_token: float
    """How long each row waits for its next token."""
    joules_per_token: float | None
    """Over the tokens of all rows."""


def measure(generate: Callable[[], object], tokens: int, rows: int, seconds: float = 2.0) -> Measurement:
    """Calls `generate` once to warm up, then for `seconds`: the card's energy counter moves every 0.1 s or so.

    The time is the median by the host's clock, so it includes the launch and the wait for the last token.
    """

    def timed() -> float:
        start = time.perf_counter()
        generate()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    timed()
    before, times = _joules(), [timed()]
    while sum(times) < seconds or (len(times) < LEAST_RUNS and sum(times) < LEAST_RUNS * seconds):
        times.append(timed())
    after = _joules()
    joules = None if before is None or after is None else (after - before) / (len(times) * tokens * rows)
    return Measurement(1e3 * statistics.median(times) / tokens, joules)


def _joules() -> float | None:
    """The whole card's energy so far, if it keeps count and NVML's bindings are installed."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(card)) / 1e3
    except pynvml.NVMLError:
        return None
