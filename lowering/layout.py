"""A kernel's interface: what it is launched with, and how its buffers, counters and reports are laid out."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, bf16, f16, f32, i1, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from mpk.common.errors import Error, UnsupportedError
from mpk.dialects import loop, program, sched, task, tensor, tile, worker
from mpk.dialects.cache import entries_of
from mpk.dialects.encodings import INTERLEAVED_ROWS, Encoding
from mpk.dialects.ranks import ranks_of, spans_ranks
from mpk.dialects.target import Target
from mpk.dialects.types import Shape, element_of, round_up, shape_of
from mpk.passes.analysis import shared_memory

Key = TypeVar("Key")

KERNEL_NAME = "mpk_kernel"
BLOCK_THREADS = 32 * (worker.WARPS + 2)
"""The compute warps, the loader and the scout. Remote schedulers take one more warp."""
WIDE_BLOCK_THREADS = 32 * (worker.WARPS + 4)
"""With the feeder too. Only whole warpgroups can trade registers."""
COUNTER_PITCH = 32
"""Words between counters, so that each has a cache line to itself."""
MAX_BUFFERS = 480
"""Their addresses must fit the 4 KB of a kernel's parameters."""
TIMES = ("start", "inputs", "end")
"""What a profiled task records."""
WORKER_BITS = 10
"""A record is a time in nanoseconds, above so many bits that name the worker."""
MEETING_LINES = 2
"""The first lines of a rank's arrivals, by which ranks meet between steps."""

SITE_START, SITE_LOADER, SITE_MEETING, SITE_RANKS = 1, 2, 3, 4
FIXED_SITES = {
    SITE_START: "shared memory at its usual address, which this driver does not give",
    SITE_LOADER: "its loader",
    SITE_MEETING: "the other workers at the end of a step",
    SITE_RANKS: "the other ranks at the end of a step",
}

LAUNCH_FIELDS = {
    "epoch": "int64_t",
    "patience_ms": "int64_t",
    "cancel": "const int*",
    "faults": "uint32_t*",
    "counters": "uint32_t*",
    "timeline": "uint64_t*",
    "meeting": "uint32_t*",
    "requests": "const int*",
    "stop_tokens": "const int*",
    "stop_count": "int64_t",
    "new_tokens": "int*",
    "page_table": "const int*",
    "page_table_pitch": "int64_t",
    "cache_pages": "int64_t",
    "rank": "int64_t",
    "arrivals": "uint32_t*",
    "tensor_maps": "const struct TensorMap*",
}
"""The kernel's first parameter, 8 bytes a field. `peers` follows: for each rank, how many bytes its symmetric
memory lies beyond this one's. The second parameter holds the address of each buffer."""

C_TYPES: dict[Attribute, str] = {bf16: "bf16", f16: "f16", f32: "float", i1: "bool", i32: "int", i64: "int64_t"}


def cached_type(cache: SSAValue) -> str:
    return "bf16" if entries_of(cache).element == bf16 else "e4m3"


def padded(shape: Shape) -> Shape:
    return (*shape[:-1], round_up(shape[-1], worker.ROW_ALIGNMENT))


@dataclass(frozen=True)
class Buffer:
    value: SSAValue
    name: str
    tagged: bool

    @property
    def encoding(self) -> Encoding | None:
        return self.value.owner.recipe.encoding if isinstance(self.value.owner, task.WeightOp) else None

    @property
    def strides(self) -> Shape:
        """In elements; for an encoded weight, in bytes."""
        shape = padded(shape_of(self.value))
        if self.encoding:
            *layers, rows, k = shape
            shape = (*layers, round_up(rows, INTERLEAVED_ROWS), self.encoding.row_bytes(k))
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    @property
    def spills_offset(self) -> int:
        """Where an encoded weight's rows end."""
        assert self.encoding
        *layers, rows, k = shape_of(self.value)
        return math.prod(layers) * self.encoding.matrix_bytes(rows, k)

    @property
    def pointer_type(self) -> str:
        if isinstance(self.value.owner, task.KeptOp):
            return f"{cached_type(self.value)}*" if isinstance(self.value.owner, task.CacheOp) else "float*"
        element = "char" if self.encoding else C_TYPES[element_of(self.value)]
        if not isinstance(self.value.owner, task.AllocOp):
            return f"const {element}*"
        return f"Tagged<{element}>*" if self.tagged else f"{element}*"


def _places(sizes: dict[Key, int], first: int = 0) -> tuple[dict[Key, int], int]:
    """Where each starts if they lie end to end, and where the last ends."""
    *starts, end = accumulate(sizes.values(), initial=first)
    return dict(zip(sizes, starts, strict=True)), end


class KernelLayout:
    def __init__(self, module: ModuleOp) -> None:
        self.function = program.entry_of(module)
        self.target = Target.of(module)
        self.steps = loop.steps_with(self.function)
        self.schedules = [schedule for step in self.steps if (schedule := sched.schedule_of(step))]
        if len(self.schedules) < len(self.steps):
            raise Error("CUDA is printed from a schedule; run mpk-pipeline first")
        self.schedule = schedule = self.schedules[0]
        self.runs = [run for each in self.schedules for run in each.runs]
        self.signals = {ends: way for each in self.schedules for ends, way in each.signals.items()}
        self.wide = any(map(tile.is_wide, self.steps))
        self.paired = {run.label for run in self.runs if run.paired}
        self.workers = schedule.workers.value.data
        self.rows, self.requests = program.rows_of(self.function), program.requests_of(self.function)
        self.loop = loop.loop_of(self.function)
        self.decodes = self.loop is not None
        self.ranks, self.spans_ranks = ranks_of(self.function), spans_ranks(self.function)
        self.remote_schedulers = max(schedule.schedulers.values(), default=-1) + 1
        self.crowded = self.decodes and self.rows > worker.MAX_BATCH
        """Whether sums take nearly all registers. What outlives a task is then kept in shared memory, or made anew."""
        self.threads = WIDE_BLOCK_THREADS if self.wide else BLOCK_THREADS + 32 * (self.remote_schedulers > 0)
        self.shared_bytes = shared_memory.shared_bytes(self.function, schedule.pages.value.data, schedule.stage_slices)
        self.grids = {grid.label: grid for grid in loop.grids_with(self.function)}
        self.buffers = self._buffers()
        self.tensor_maps = self._tensor_maps()
        """The buffer of each, and the rows of its boxes."""

        self.counted = [f for step in self.steps for f in task.events_in(step) if self.signals[f.ends] == "counter"]
        events = {family: len(family.events) * self.grids[family.ends[0]].trips for family in self.counted}
        self.first_counter, counted = _places(events)
        """Each trip of the producer has counters of its own, so that trips cannot be mistaken for each other."""
        self.first_line, self.lines = _places({f: count for f, count in events.items() if f.remote}, MEETING_LINES)
        """Each counter of a remote event has a line of arrivals, in which the ranks say that theirs is full."""
        claiming = {r.label: r.trips for r in self.runs if r.dynamic or _claims_jobs(self.grids[r.label])}
        self.first_claims, self.counters = _places(claiming, counted)
        """Each trip of such a grid counts its claims."""
        self.first_time, self.times = _places({g: g.trips * g.count * len(TIMES) for g in self.grids.values()})
        """The timeline is [grid][trip][task][time], and holds the latest step."""

        self.sites: list[Operation | None] = [None] * (1 + len(FIXED_SITES))
        """What each wait is for: the tagged inputs of a grid, or a family of counted events."""
        for grid in self.grids.values():
            self.sites += [*(family for family in self.counted if family.ends[1] == grid.label), grid]

    def _buffers(self) -> dict[SSAValue, Buffer]:
        kinds = task.AllocOp | task.WeightOp | task.KeptOp | task.ArgumentOp
        values: list[SSAValue] = [op.buffer for step in self.steps for op in step.body.ops if isinstance(op, kinds)]
        if self.loop:  # it keeps its arguments in shared memory
            values = [value for value in values if not isinstance(value.owner, task.ArgumentOp)]
            values += [op.result for op in self.loop.each(tensor.WeightOp)]
        if len(values) > MAX_BUFFERS:
            raise UnsupportedError(f"the kernel has {len(values)} buffers and weights; the limit is {MAX_BUFFERS}")
        for value in values:
            if not isinstance(value.owner, task.KeptOp) and element_of(value) not in C_TYPES:
                raise UnsupportedError(
                    f"a kernel's buffers hold bf16, f16, f32, i1, i32 or i64, not {element_of(value)}"
                )
        tagged = [buffer for schedule in self.schedules for buffer in schedule.tagged]
        return {
            value: Buffer(value, f"{program.identifier(value.name_hint or 'buffer')}_{index}", value in tagged)
            for index, value in enumerate(values)
        }

    def _tensor_maps(self) -> list[tuple[SSAValue, int]]:
        ops = [op for grid in self.grids.values() for op in tile.ops_in(grid)]
        maps = [(task.view_of(x).buffer, op.box_rows(x)) for op in ops for x in op.operands if op.box_rows(x)]
        lent = [] if self.decodes else self.result_buffers()
        if any(isinstance(buffer.owner, task.ArgumentOp) or buffer in lent for buffer, _ in maps):
            raise UnsupportedError("a wide matmul cannot read an argument or a result, which moves from call to call")
        return list(dict.fromkeys(maps))

    def claims_of(self, grid: task.GridOp) -> str:
        return f"launch.counters + (layer + {self.first_claims.get(grid.label)}) * kCounterPitch"

    def result_buffers(self, step: func.FuncOp | None = None) -> list[SSAValue]:
        owners = [value.owner for value in program.returned_by(step or self.function)]
        return [owner.buffer for owner in owners if isinstance(owner, task.ResultOp)]

    def site_order(self, code: int) -> tuple[float, int, int]:
        """Sorts reported waits so that the first is the earliest in the step, which holds up the others."""
        layer, site = divmod(code, len(self.sites))
        grid = self._waiting_grid(site)
        if grid is None:
            return math.inf, site == SITE_RANKS, -site
        grids = [grid for step in reversed(self.steps) for grid in task.grids_in(step)]
        return next(n for n, other in enumerate(grids) if (other.loop or other) is (grid.loop or grid)), layer, site

    def describe_site(self, code: int) -> str:
        layer, site = divmod(code, len(self.sites))
        waited, grid = self.sites[site], self._waiting_grid(site)
        if grid is None:
            return FIXED_SITES[site]
        trip = f" in trip {layer}" if grid.loop else ""
        if isinstance(waited, task.EventsOp):
            return f"the event {waited.label}{trip}"
        tagged = [ends for ends, way in self.signals.items() if way == "tags" and ends[1] == grid.label]
        names = [f"@{producer} -> @{consumer}" for producer, consumer in tagged]
        return f"the event {' or '.join(names)}{trip}" if names else f"the tagged inputs of @{grid.label}{trip}"

    def _waiting_grid(self, site: int) -> task.GridOp | None:
        waited = self.sites[site]
        if isinstance(waited, task.EventsOp):
            return self.grids[waited.ends[1]]
        return waited if isinstance(waited, task.GridOp) else None


def piece_rows(step: Operation) -> int:
    """The most rows of a segment that attend together in that function, or 0 if it has no segments to list."""
    ops = [op for op in step.walk() if isinstance(op, tile.SegmentAttentionOp)]
    whole = [op for op in ops if not (op.large and op.is_causal)]  # the others can take a piece in parts
    return min((op.piece_rows for op in whole or ops), default=0)


def _claims_jobs(grid: task.GridOp) -> bool:
    return any(isinstance(op, tile.SegmentAttentionOp) for op in grid.body.ops)
