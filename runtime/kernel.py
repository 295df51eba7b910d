"""A scheduled program as a loaded kernel: its memory, its launches, and what it reports back."""

from __future__ import annotations

import math
import struct
import threading
import time
from collections.abc import Callable
from typing import Protocol

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mpk.dialects import program, task
from mpk.dialects.shapes import element_of, shape_of
from mpk.dialects.symbols import SymbolOp
from mpk.errors import KernelError
from mpk.lowering.cuda import emit_cuda
from mpk.lowering.layout import COUNTER_PITCH, LAUNCH_FIELDS, KernelLayout, padded
from mpk.runtime.binding import Binding
from mpk.runtime.emulator import EmulatorLauncher
from mpk.runtime.gpu import GpuLauncher
from mpk.runtime.state import State, allocate, dtype_of

PATIENCE_MS = 4000
"""How long one wait may take. Far longer than another process holds the GPU for."""
POLL_SECONDS = 1e-4
NAN_WITH_TAG_ZERO = -0x10000
EPOCH = struct.Struct("Q")
"""The first field of a launch."""


class Launcher(Protocol):
    def shared_with_host(self, count: int) -> torch.Tensor: ...
    def launch(self, launch: bytes, buffers: bytes) -> None: ...
    def enqueue(self, launch: bytes, buffers: bytes) -> None: ...
    def finished(self) -> bool: ...
    def wait(self) -> None: ...


class Kernel:
    def __init__(self, module: ModuleOp, state: State, source: str | None = None) -> None:
        """Loads onto the state's device; on the CPU, into the emulator. `source` is `emit_cuda(module)`."""
        self.layout = layout = KernelLayout(module)
        self.state = state
        source = source or emit_cuda(module)
        on_gpu = state.device.type == "cuda"
        self.launcher: Launcher = (
            GpuLauncher(source, layout, state.device) if on_gpu else EmulatorLauncher(source, layout)
        )
        # A token loop keeps its results from step to step. Any other kernel gets the caller's memory for them.
        lent = set() if layout.decodes else set(layout.result_buffers())
        owned = [
            value for value in layout.buffers if value not in lent and not isinstance(value.owner, task.ArgumentOp)
        ]
        self.memory = {value: self._memory_for(value) for value in owned}
        self.addresses = struct.pack(f"{len(self.memory)}Q", *(tensor.data_ptr() for tensor in self.memory.values()))
        # A token loop reads these at every step, which would be slow in the host's memory.
        self.faults = (self._words if layout.decodes else self.launcher.shared_with_host)(1 + layout.workers)
        self.counters = self._words(layout.counters * COUNTER_PITCH)
        self.meeting = self._words(2 * COUNTER_PITCH)
        self.timeline = torch.zeros(
            layout.times * bool(layout.schedule.profile), dtype=torch.int64, device=state.device
        )
        self.cancel = self.launcher.shared_with_host(1)
        self._reset()
        if not layout.decodes:
            self._binding = Binding(layout, self.memory, state.device)
            self._faulted = self.faults.numpy().data
            self._after_epoch = self._launch_parameter({})[EPOCH.size :]
            self._turn = threading.Lock()
            if on_gpu:  # a launch from another stream would not wait for this memory to be filled
                torch.cuda.synchronize(state.device)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        """Launches and returns, as a torch op does. The next call reports a fault in this one, as does `finish`."""
        addresses, results, _alive = self._binding.bind(arguments)
        with self._turn:
            if self._faulted[0]:
                self._report_fault("the results of the call before this one are wrong: ")
            try:
                self.launcher.enqueue(EPOCH.pack(self.epoch) + self._after_epoch, addresses)
            except (KeyboardInterrupt, KernelError):  # it may have been launched, or have run in part
                self._drain()
                self._reset()
                raise
            self.epoch += 1
        return self._binding.shaped(results)

    def finish(self) -> None:
        """Waits for the calls so far, and raises if one of them gave up."""
        self._drain()
        if self.faults[0]:
            self._report_fault("")

    def _drain(self) -> None:
        if self.state.device.type == "cuda":
            torch.cuda.synchronize(self.state.device)

    def _report_fault(self, context: str) -> None:
        self._drain()
        _, *sites = self.faults.tolist()
        self._reset()
        raise KernelError(context + self._describe_fault(sites))

    def _results(self) -> list[torch.Tensor]:
        shapes = [shape_of(value)[1:] for value in program.returned_by(self.layout.function)]
        results = zip(self.layout.result_buffers(), shapes, strict=True)
        return [self.memory[buffer].clone().reshape(-1, *shape) for buffer, shape in results]

    def _launch_parameter(self, fields: dict[str, int]) -> bytes:
        table = self.state.page_table
        fields |= {
            name: getattr(self, name).data_ptr() for name in ("cancel", "faults", "counters", "timeline", "meeting")
        }
        fields |= {"epoch": self.epoch, "patience_ms": PATIENCE_MS, "page_table": table.data_ptr()}
        fields |= {"page_table_pitch": table.shape[1], "cache_pages": self.state.pages}
        return struct.pack(f"{len(LAUNCH_FIELDS)}Q", *(fields.get(name, 0) for name in LAUNCH_FIELDS))

    def _run(self, fields: dict[str, int], wants_to_stop: Callable[[], bool], steps_run: Callable[[], int]) -> None:
        self.cancel[0] = 0
        try:
            self.launcher.launch(self._launch_parameter(fields), self.addresses)
            while not self.launcher.finished():
                if wants_to_stop():
                    self.cancel[0] = 1
                time.sleep(POLL_SECONDS)
            self.launcher.wait()
            wants_to_stop()
        except BaseException:  # Ctrl-C too: the kernel must be gone before its memory is
            self.cancel[0] = 1
            try:
                self.launcher.wait()
            finally:
                self._reset()
            raise
        self.epoch += steps_run()
        faulted, *sites = self.faults.tolist()
        if faulted:
            self._reset()
            if not self.cancel[0]:
                raise KernelError(self._describe_fault(sites))

    def _describe_fault(self, sites: list[int]) -> str:
        waits = [(self.layout.site_order(site), worker, site) for worker, site in enumerate(sites) if site]
        _, worker, site = min(waits)
        return (
            f"the kernel gave up after {PATIENCE_MS / 1000:g} s: worker {worker} waited for "
            f"{self.layout.describe_site(site)}, and {len(waits) - 1} more workers were waiting. "
            "If other programs hold some of the GPU's SMs, stop them; otherwise this is a fault in mpk"
        )

    def _reset(self) -> None:
        """Back to epoch 0. A kernel that gave up leaves its tags and counters in any state."""
        self.epoch = 0
        for words in (self.faults, self.counters, self.meeting):
            words.zero_()
        for value, memory in self.memory.items():
            if isinstance(value.owner, task.AllocOp):
                tagged = self.layout.buffers[value].tagged
                memory.fill_(NAN_WITH_TAG_ZERO if tagged else math.nan if memory.is_floating_point() else 0)

    def _words(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.state.device)

    def _memory_for(self, buffer: SSAValue) -> torch.Tensor:
        if isinstance(buffer.owner, SymbolOp):
            return self.state[buffer.owner]
        dtype = dtype_of(element_of(buffer))
        if self.layout.buffers[buffer].tagged:
            return self._words(math.prod(padded(shape_of(buffer))) * dtype.itemsize // 2)
        return allocate(shape_of(buffer), dtype, self.state.device)
