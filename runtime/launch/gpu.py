"""Loads printed CUDA, and launches it in torch's context and current stream."""

import importlib
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mpk.common.errors import Error, first_line
from mpk.dialects.target import Target
from mpk.lowering.layout import KernelLayout
from mpk.runtime.launch import driver_calls, nvcc

INSTALL = "pip install pycuda cuda-bindings nvidia-ml-py"
MEMINFO = Path("/proc/meminfo")
HOSTS_SHARE = 1 / 8
"""Of a memory that the GPU shares, what is left to the host's programs."""


def obstacle(compiles: bool = True) -> str | None:
    """Why kernels cannot run on a GPU here, with the remedy; None if they can. Only compiling needs nvcc."""
    return card_obstacle() or (nvcc.obstacle() if compiles else None) or pycuda_obstacle()


def card_obstacle() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no CUDA GPU; that needs an NVIDIA driver and a CUDA build of torch"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} is older than Ampere, the oldest GPU that mpk supports"
    return None


def pycuda_obstacle() -> str | None:
    try:
        importlib.import_module("pycuda.driver")
        driver_calls.bindings()
    except ImportError as error:
        return f"PyCUDA does not load ({first_line(error)}); install it with: {INSTALL}"
    return None


@contextmanager
def driver_on(device: torch.device) -> Iterator[Any]:
    import pycuda.driver as driver

    driver.init()
    context = driver.Device(device.index).retain_primary_context()
    context.push()
    try:
        yield driver
    finally:
        context.pop()


def is_capturing(device: torch.device) -> bool:
    """Whether work for that device now goes into a CUDA graph."""
    # The public way to ask for the stream takes longer than a launch.
    if device.type != "cuda" or torch._C._cuda_getCurrentRawStream(device.index) == driver_calls.DEFAULT_STREAM:
        return False
    return torch.cuda.is_current_stream_capturing()


def target_of(device: torch.device) -> Target:
    card: Any = torch.cuda.get_device_properties(device)
    bandwidth = card.memory_clock_rate * card.memory_bus_width // 4_000_000  # kHz and bits, at double data rate
    if card.is_integrated:  # the clock that such a chip reports is not its memory's
        bandwidth = 0
    return Target(
        10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin, bandwidth
    )


def free_bytes() -> int:
    """On the current GPU. If it shares the host's memory, the driver takes the page cache for used."""
    free, total = torch.cuda.mem_get_info()
    shared = torch.cuda.get_device_properties().is_integrated and MEMINFO.exists()
    if shared and (available := re.search(r"MemAvailable:\s*(\d+) kB", MEMINFO.read_text())):
        return max(1024 * int(available[1]) - int(HOSTS_SHARE * total), 0)
    return free


def has_watchdog(device: torch.device) -> bool:
    """Whether it drives a display, for whose sake the driver kills a kernel after a few seconds."""
    if device.type != "cuda":
        return False
    with driver_on(device) as driver:
        return bool(driver.Device(device.index).get_attribute(driver.device_attribute.KERNEL_EXEC_TIMEOUT))


class GpuLauncher:
    def __init__(
        self, source: str, layout: KernelLayout, device: torch.device, ranks: int = 1, cubin: bytes | None = None
    ) -> None:
        """Of the program's ranks, `ranks` share this GPU. `cubin` is `source` compiled for the layout's target."""
        self.device = device
        self.layout = layout
        card = target_of(device)
        if layout.target.arch > card.arch or layout.shared_bytes > card.shared_bytes:
            raise Error(f"this program is for {layout.target}, but the GPU is {card}; compile it for this GPU")
        # Workers wait for each other, so one that is not resident would stall them all.
        if (workers := layout.workers * ranks) > card.sms:
            raise Error(f"{workers} workers cannot all be resident on this GPU's {card.sms} SMs; compile for it")
        self.cubin = cubin
        with driver_on(device) as driver:
            self.context = driver.Device(device.index).retain_primary_context()
            self.prepared = driver_calls.PreparedLaunch(self._load(source, card.arch), layout, ranks)
        self.stream = driver_calls.DEFAULT_STREAM
        """That of the latest launch."""
        self.done = torch.cuda.Event()

    def _load(self, source: str, arch: int) -> int:
        """Gives the module's handle."""
        target = self.layout.target
        if target.has_cubin_for(arch):
            binary = self.cubin or nvcc.compile_source(source, target.arch)
        else:  # the driver finishes the PTX of an older target
            binary = nvcc.compile_source(source, target.arch, "ptx")
        module = driver_calls.load_module(binary)
        weakref.finalize(self, _unload, self.context, module).atexit = False
        return module

    def enqueue(self, launch: bytes, buffers: bytes) -> None:
        """Puts a launch on torch's current stream, and returns at once."""
        self.context.push()
        try:
            if (stream := torch._C._cuda_getCurrentRawStream(self.device.index)) != self.stream:
                self._move_to(stream)
            self.prepared(launch, buffers)
        finally:
            self.context.pop()

    def _move_to(self, stream: int) -> None:
        """Launches share the kernel's buffers, so they take turns. A graph cannot wait for work outside it."""
        if driver_calls.capture_on(stream) == driver_calls.capture_on(self.stream):
            driver_calls.wait_for_stream(stream, self.stream)
        self.prepared.move_to(stream)
        self.stream = stream

    def launch(self, launch: bytes, buffers: bytes) -> None:
        self.enqueue(launch, buffers)
        self.done.record(torch.cuda.current_stream(self.device))

    def finished(self) -> bool:
        return bool(self.done.query())

    def wait(self) -> None:
        self.done.synchronize()


def _unload(context: Any, module: int) -> None:
    context.push()
    driver_calls.bindings().cuModuleUnload(module)  # it fails only in a context that is lost anyway
    context.pop()
