"""A model's kernels, one for each number of rows, from its fused IR."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.dialects import program, task
from mpk.dialects.target import Target
from mpk.dialects.worker import MAX_BATCH, MAX_RESULT_ROWS
from mpk.engine.building import cached_ir
from mpk.lowering.layout import KernelLayout
from mpk.passes.pipeline import run_passes
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tensor.draft_steps import DRAFT_STEP, DraftSteps
from mpk.passes.tensor.drafting import DraftPass
from mpk.passes.tensor.state_lag import StateLag
from mpk.passes.tiling.linear import LEAST_WIDE_ROWS
from mpk.passes.tiling.tile import Tile
from mpk.runtime.launch import nvcc
from mpk.runtime.launch.emulator import EmulatorLauncher

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
SEGMENT_SIZES = (32, 64, 128, 256, 512, 1024)
"""Sizes between these gain nothing under traffic, since a prompt's rest can wait for the next step."""
EMULATED_SEGMENT_SIZES = SEGMENT_SIZES[:1]
"""The emulator's time grows with the rows, so a larger kernel would save it none."""
FOLLOWER, FOLLOWER_ROWS = 0, 256
"""In place of a batch with drafts: the kernel in which a smaller model takes the tokens that it has not seen."""
SAVING = "saving"
"""In place of a device: cubins for a saved program, which any machine with nvcc can make."""


class Build(NamedTuple):
    schedule: ModuleOp
    source: str
    cubin: bytes | None
    """None if the kernel is to be compiled as it is loaded."""


Pending = Callable[[], dict[int, Build]]
"""Waits for kernels that are being built, and gives them by their rows."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batch_sizes(rows: int) -> list[int]:
    """Those that have a kernel, when up to `rows` requests run at once."""
    return [*(size for size in BATCH_SIZES if size < rows), rows]


def takes_segments(target: Target, rows: int) -> bool:
    """Only Hopper multiplies many rows fast enough in the kernel to beat torch's prefill."""
    return target.wgmma and rows >= LEAST_WIDE_ROWS


def segment_sizes(fused: ModuleOp, device: str) -> list[int]:
    """The rows of the kernels that take prompts. If there are none, torch prefills."""
    sizes = {"cpu": (), "emulator": EMULATED_SEGMENT_SIZES}.get(device, SEGMENT_SIZES)
    batch = program.rows_of(program.entry_of(fused))
    return [size for size in sorted({*sizes, batch}) if sizes and takes_segments(Target.of(fused), size)]


def with_rows(fused: ModuleOp, rows: int, requests: int | None = None) -> ModuleOp:
    """With `requests`, a step of segments."""
    module = fused.clone()
    program.entry_of(module).attributes[task.ROWS] = IntegerAttr(rows, i64)
    if requests:
        program.entry_of(module).attributes[task.REQUESTS] = IntegerAttr(requests, i64)
    return module


def start_building(fused: ModuleOp, sizes: Sequence[int], options: Sequence[ModulePass], device: str) -> Pending:
    """`fused` has the rows of the largest batch, which `options` are meant for."""
    batch, target = program.rows_of(program.entry_of(fused)), Target.of(fused)
    modules = {
        rows: with_rows(fused, rows, min(rows, batch) if takes_segments(target, rows) else None) for rows in sizes
    }
    wider = list(map(_for_prompts, options))
    return _start({rows: (module, options if rows <= batch else wider) for rows, module in modules.items()}, device)


def allow_drafts(draft: DraftPass | None, *modules: ModuleOp | None) -> bool:
    """Plain steps share their recurrent state with those that check drafts. Says whether that changed any module."""
    steps = [program.entry_of(module) for module in modules if module]
    return bool(draft and sum(map(StateLag(draft.width).raise_in, steps)))


def all_with_drafts(
    fused: ModuleOp, draft: DraftPass | None, drafter: ModuleOp | None, device: str
) -> dict[int, ModuleOp]:
    """For each batch whose drafts all get logits in one step. On the CPU the largest serves all."""
    if not draft:
        return {}
    sizes = [size for size in batch_sizes(program.rows_of(program.entry_of(fused))) if size * draft.width <= MAX_BATCH]
    modules = {size: with_drafts(fused, size, draft, drafter) for size in sizes[-(device == "cpu") :]}
    rows = [size for size in segment_sizes(fused, device) if size <= FOLLOWER_ROWS]
    if drafter and isinstance(draft, DraftSteps) and draft.alone and rows:
        modules[FOLLOWER] = with_rows(drafter, rows[-1], 1)
    return modules


def with_drafts(fused: ModuleOp, batch: int, draft: DraftPass, drafter: ModuleOp | None = None) -> ModuleOp:
    """`drafter` holds the step that the pass is to call."""
    module = with_rows(fused, batch)
    if drafter:
        step = program.entry_of(drafter).clone()
        step.sym_name = StringAttr(DRAFT_STEP)
        Rewriter.insert_op(step, InsertPoint.after(program.entry_of(module)))
    return run_passes(module, [draft])


def start_drafting(modules: Mapping[int, ModuleOp], options: Sequence[ModulePass], device: str) -> Pending:
    wider = list(map(_for_prompts, options))
    return _start({batch: (module, wider) for batch, module in modules.items()}, device)


def scoring_rows(device: str) -> int:
    """Of the kernel that scores prompts. All of them get logits."""
    return EMULATED_SEGMENT_SIZES[-1] if device == "emulator" else MAX_RESULT_ROWS


def build_scoring(fused: ModuleOp, options: Sequence[ModulePass], device: str) -> Build:
    """Another process schedules it, since requests are running in this one."""
    rows, wider = scoring_rows(device), list(map(_for_prompts, options))
    return _compile(*cached_ir.scheduled(with_rows(fused, rows, rows), wider, apart=device != "emulator"), device)


def _start(jobs: Mapping[int, tuple[ModuleOp, Sequence[ModulePass]]], device: str) -> Pending:
    apart = device != "emulator" and min(len(jobs), cores()) > 1
    threads, builds = ThreadPoolExecutor(cores()), {}

    def build(module: ModuleOp, chosen: Sequence[ModulePass]) -> Build:
        return _compile(*cached_ir.scheduled(module, chosen, apart=True), device)

    for rows in sorted(jobs, reverse=True):  # the largest is the slowest to build, and the likeliest to be refused
        module, chosen = jobs[rows]
        if apart:
            builds[rows] = threads.submit(build, module, chosen)
        else:
            builds[rows] = threads.submit(_compile, *cached_ir.scheduled(module, chosen), device)

    def wait() -> dict[int, Build]:
        try:
            return {rows: each.result() for rows, each in builds.items()}
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    return wait


def _for_prompts(option: ModulePass) -> ModulePass:
    """What splits a sum stays, or a request's bits would depend on its load. What suits a narrower step goes."""
    if isinstance(option, Tile):
        return Tile(workers=option.workers, stripes=option.stripes)
    if isinstance(option, Schedule):
        return Schedule(workers=option.workers, remote_schedulers=option.remote_schedulers)
    return option


def _compile(schedule: ModuleOp, source: str, device: str) -> Build:
    if device in ("cuda", SAVING):
        compiler = nvcc.compile_source if device == "cuda" else nvcc.compile_without_driver
        return Build(schedule, source, compiler(source, Target.of(schedule).arch))
    EmulatorLauncher(source, KernelLayout(schedule))  # fills the compile cache
    return Build(schedule, source, None)
