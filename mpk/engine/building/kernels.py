"""A model's kernels, one for each size of batch, from its fused IR."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.passes import ModulePass

from mpk.dialects import program, task
from mpk.dialects.target import Target
from mpk.engine.building import cached_ir
from mpk.lowering.layout import KernelLayout
from mpk.runtime.launch import nvcc
from mpk.runtime.launch.emulator import EmulatorLauncher

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
SAVING = "saving"
"""In place of a device: cubins for a saved program, which any machine with nvcc can make."""


class Build(NamedTuple):
    schedule: ModuleOp
    source: str
    cubin: bytes | None
    """None if the kernel is to be compiled as it is loaded."""


def batch_sizes(rows: int) -> list[int]:
    """Those that have a kernel, when up to `rows` requests run at once."""
    return [*(size for size in BATCH_SIZES if size < rows), rows]


def with_rows(fused: ModuleOp, rows: int) -> ModuleOp:
    module = fused.clone()
    program.entry_of(module).attributes[task.ROWS] = IntegerAttr(rows, i64)
    return module


def build_each(fused: ModuleOp, sizes: Sequence[int], options: Sequence[ModulePass], device: str) -> list[Build]:
    """All with the same options: those that split a sum would make a request's bits depend on its batch."""
    builds = []
    with ThreadPoolExecutor() as threads:
        for rows in reversed(sizes):  # the largest is the slowest to build, and the likeliest to be refused
            builds.append(threads.submit(_compile, *cached_ir.scheduled(with_rows(fused, rows), options), device))
    return [build.result() for build in builds][::-1]


def _compile(schedule: ModuleOp, source: str, device: str) -> Build:
    """Loads nothing onto the GPU: PyCUDA can unload a kernel only on the thread that loaded it."""
    if device in ("cuda", SAVING):
        compiler = nvcc.compile_source if device == "cuda" else nvcc.compile_without_driver
        return Build(schedule, source, compiler(source, Target.of(schedule).arch))
    EmulatorLauncher(source, KernelLayout(schedule))  # fills the compile cache
    return Build(schedule, source, None)
