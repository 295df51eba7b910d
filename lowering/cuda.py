"""Prints a scheduled module as one persistent CUDA kernel, specialised to its shapes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp

from mpk.dialects import encodings, program, sched, task, worker
from mpk.dialects.types import shape_of
from mpk.lowering import caches, turns
from mpk.lowering import layout as abi
from mpk.lowering.addresses import linear
from mpk.lowering.layout import KernelLayout
from mpk.lowering.tile_ops import TaskPrinter
from mpk.lowering.token_loop import COMPUTERS, LoopPrinter
from mpk.passes.analysis import shared_memory
from mpk.passes.base import refusing_long_chains
from mpk.passes.pipeline import run_passes
from mpk.passes.schedule.legality import CheckLegality
from mpk.passes.schedule.verify import VerifySchedule

OPS = ("batch_matmul", "indexed", "matmul", "row_experts", "segment_attention", "wide_encoded", "wide_matmul")
HEADERS = ("core/transfer", "loop/decode", *(f"ops/{name}" for name in OPS))
"""Those that every kernel includes. A tile op may name another."""
RANKS_NOTE = "// Each parameter is an array with room for all ranks. Row y of the grid is the rank of its entry y."
SHARED_PARAMETERS = "const Launch& launch, const Buffers& buffers"


def emit_cuda(module: ModuleOp) -> str:
    """The CUDA source of a scheduled module. The schedule and its tasks are checked first, always."""
    run_passes(module, [VerifySchedule(), CheckLegality()])
    with refusing_long_chains():
        return KernelPrinter(KernelLayout(module)).source()


def block(head: str, body: Iterable[str], tail: str = "}") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), tail]


class Trip(NamedTuple):
    """A trip of a grid, as `per_layer * layer + offset` in the kernel."""

    per_layer: int
    offset: int
    layer: str = "layer"

    @classmethod
    def current(cls, grid: task.GridOp) -> Self:
        return cls(1 if grid.loop else 0, 0)


class KernelPrinter:
    def __init__(self, layout: KernelLayout) -> None:
        self.layout = layout
        self.bodies = {label: TaskPrinter(grid, layout) for label, grid in layout.grids.items()}
        self.names = {label: f"{program.identifier(label)}_{index}" for index, label in enumerate(layout.grids)}
        self.loop = LoopPrinter(layout.loop, layout) if layout.loop else None

    def source(self) -> str:
        layout = self.layout
        fields = [f"{kind} {name};" for name, kind in caches.launch_fields(layout).items()]
        named = {op.HEADER for body in self.bodies.values() for op in body.ops}
        named |= self.loop.headers() if self.loop else set()
        named |= {turns.HEADER for grid in layout.grids.values() if grid.during} | caches.headers(layout)
        sections = [
            [
                f"// Printed by mpk for sm_{layout.target.arch}. Launch {abi.KERNEL_NAME}(Launch, Buffers) with "
                f"{layout.workers} blocks of {layout.threads} threads",
                f"// and {layout.shared_bytes} bytes of dynamic shared memory. All blocks must be resident at once.",
                *[RANKS_NOTE] * layout.spans_ranks,
                "#include <stdint.h>",
            ],
            ["namespace mpk {"],
            self.constants(),
            block("struct Launch", [*fields, "int64_t peers[kRanks];"], "};"),
            ["}  // namespace mpk"],
            [f"#include <mpk/{header}.cuh>" for header in sorted({*HEADERS, *named})],
            ["namespace mpk {"],
            block("struct Buffers", (f"{b.pointer_type} {b.name};" for b in layout.buffers.values()), "};"),
            *(section for run in layout.runs for section in (self.fetch(run), self.compute(run)) if section),
            self.kernel(),
            ["}  // namespace mpk"],
        ]
        return "\n\n".join("\n".join(section) for section in sections) + "\n"

    def constants(self) -> list[str]:
        layout = self.layout
        scout, rate = layout.schedule.scout, layout.schedule.scout_rate
        values = {
            "kWorkers": layout.workers,
            "kRanks": layout.ranks,
            "kRemoteSchedulers": layout.remote_schedulers,
            "kRows": layout.rows if layout.decodes else 1,
            "kRequests": layout.requests if layout.decodes else 1,
            "kPieceRows": max(map(abi.piece_rows, layout.steps)),
            "kWarps": worker.WARPS,
            "kStages": layout.schedule.pages.value.data,
            "kStagesInFlight": layout.schedule.in_flight.value.data,
            "kScoutStages": scout.value.data if scout and layout.target.bulk_copy and not layout.wide else 0,
            "kPrefetchedStages": scout.value.data if scout and layout.target.bulk_copy and layout.wide else 0,
            "kScoutBytesPerMicrosecond": rate.value.data if rate else 1,
            "kStageSlices": layout.schedule.stage_slices,
            "kStageBytes": worker.stage_bytes(layout.schedule.stage_slices),
            "kScratchBytes": shared_memory.scratch_bytes(layout.function),
            "kControlBytes": shared_memory.control_bytes(layout.function),
            "kNarrowColumns": worker.NARROW_COLUMNS,
            "kGroupColumns": worker.GROUP_COLUMNS,
            "kInputStages": worker.MAX_INPUT_STAGES,
            "kTensorMaps": len(layout.tensor_maps),
            "kSlice": encodings.SLICE,
            "kBlockPositions": worker.BLOCK_POSITIONS,
            "kCounterPitch": abi.COUNTER_PITCH,
            "kWorkerBits": abi.WORKER_BITS,
            "kSiteStart": abi.SITE_START,
            "kSiteLoader": abi.SITE_LOADER,
            "kSiteMeeting": abi.SITE_MEETING,
            "kSiteRanks": abi.SITE_RANKS,
            "kSitesPerLayer": len(layout.sites),
        }
        lines = [f"inline constexpr int {name} = {value};" for name, value in values.items()]
        bulk = layout.target.bulk_copy
        flags = {"kBulkCopy": bulk, "kLoaderIsWarp": not bulk, "kWide": layout.wide, "kSpansRanks": layout.spans_ranks}
        flags |= {"kPairs": bool(layout.paired), "kCrowded": layout.crowded}
        return [*lines, *(f"inline constexpr bool {name} = {str(value).lower()};" for name, value in flags.items())]

    def loops(self, run: sched.RunOp) -> bool:
        """Whether a worker may have several of the grid's tasks."""
        return run.dynamic is not None or self.layout.grids[run.label].count > self.layout.workers

    def own_tasks(self, run: sched.RunOp, claim: str, body: list[str]) -> list[str]:
        grid = self.layout.grids[run.label]
        indices = []
        for axis, size in enumerate(grid.sizes):
            inner = math.prod(grid.sizes[axis + 1 :])
            index = "task" + f" / {inner}" * (inner > 1) + f" % {size}" * (inner * size < grid.count)
            indices.append(f"d{axis} = {index if size > 1 else 0}")
        start = f"int task = first_task({run.first.value.data})"
        if run.dynamic:
            head = f"for (int task; (task = {claim}) < {grid.count};)"
        elif self.loops(run):
            head = f"for ({start}; task < {grid.count}; task += kWorkers)"
        else:
            head = f"if ({start}; task < {grid.count})"
        return block(head, [f"[[maybe_unused]] const int {', '.join(indices)};", *body])

    def fetch(self, run: sched.RunOp) -> list[str]:
        lines = self.bodies[run.label].fetches()
        if not (lines or run.dynamic):
            return []
        if lines and self.layout.schedule.wait_to_fetch:
            lines.insert(0, "fetcher.await_inputs();")
        grid = self.layout.grids[run.label]
        claim = f"fetcher.claim({self.layout.claims_of(grid)}, {grid.count})"
        return [
            "template <class Fetcher>",
            *self.function("fetch", "Fetcher& fetcher", grid, self.own_tasks(run, claim, lines)),
        ]

    def function(self, verb: str, role: str, grid: task.GridOp, body: list[str]) -> list[str]:
        head = (
            f"MPK_DEVICE void {verb}_{self.names[grid.label]}({role}, {SHARED_PARAMETERS}, int {turns.turn_of(grid)})"
        )
        if grid.during:
            own = turns.turn_set(grid.turns)
            body = [
                f"if (!{own}::has(turn)) return;",
                f"[[maybe_unused]] const int layer = {own}::before(turn);",
                *body,
            ]
        return block(head, body)

    def compute(self, run: sched.RunOp) -> list[str]:
        layout, grid, body = self.layout, self.layout.grids[run.label], self.bodies[run.label]
        lines = self.record(grid, "start")
        families = [family for family in layout.counted if family.ends[1] == grid.label]
        waits = [line for family in families for line in self.waits(family, run)]
        waits += ["sync_compute_warps();"] if waits else []
        alike = not any(_among(event.consumers, grid) for family in families for event in family.events)
        once, before = waits and alike and self.loops(run), []
        if once and layout.crowded and not run.dynamic:  # in the loop, a counter's address would hold two registers
            before = block(f"if (first_task({run.first.value.data}) < {grid.count})", waits)
        else:
            lines += block("if (done == 0)", waits) if once else waits
        lines += body.requests() if not body.leading else []
        if tagged := body.tagged_loads():
            lines += [] if layout.schedule.wait_to_fetch else body.hold()
            lines.append(f"await_tags(site({layout.sites.index(grid)}, layer), {', '.join(tagged)});")
        if layout.schedule.wait_to_fetch and body.fetches():
            lines.append("announce_inputs();")
        if layout.schedule.profile:
            lines += ["sync_compute_warps();", *self.record(grid, "inputs")]
        lines += [*body.work(), "sync_compute_warps();"]
        # A signal costs a fence. If all tasks count towards one event, a worker signals once for all of its own.
        families = [family for family in layout.counted if family.ends[0] == grid.label]
        joint = [f for f in families if self.loops(run) and not any(_among(e.producers, grid) for e in f.events)]
        lines += [line for family in families if family not in joint for line in self.signals(family, "1")]
        lines += self.record(grid, "end")
        tasks = self.own_tasks(run, "take_claim()", [*lines, "++done;"] if self.loops(run) else lines)
        if self.loops(run):
            tasks = ["int done = 0;", *tasks, *(line for family in joint for line in self.signals(family, "done"))]
        return self.function("run", "Worker& worker", grid, [*before, *tasks])

    def record(self, grid: task.GridOp, time: str) -> list[str]:
        if not self.layout.schedule.profile:
            return []
        count, first = len(abi.TIMES), self.layout.first_time[grid] + abi.TIMES.index(time)
        return [f"record_time(launch.timeline + {linear([(grid.count * count, 'layer'), (count, 'task')], first)});"]

    def counter(self, family: task.EventsOp, event: int, trip: Trip) -> str:
        return f"launch.counters + ({_slot(self.layout.first_counter[family], family, event, trip)}) * kCounterPitch"

    def line(self, family: task.EventsOp, event: int, trip: Trip) -> str:
        """The line of arrivals that goes with that counter."""
        return _slot(self.layout.first_line[family], family, event, trip)

    def waits(self, family: task.EventsOp, run: sched.RunOp) -> list[str]:
        labels = list(self.layout.grids)
        producer, consumer = (self.layout.grids[end] for end in family.ends)
        comes_first = labels.index(producer.label) < labels.index(consumer.label)
        same_loop = producer.loop is not None and producer.loop is consumer.loop
        if not (comes_first or same_loop):
            return []
        trip = Trip(1, 0 if comes_first else -1) if same_loop else Trip(0, producer.trips - 1)
        condition = "" if comes_first else "layer > 0"
        if same_loop and producer.during != consumer.during:
            trip = Trip(1, -1, turns.runs_before(producer, consumer, comes_first))
            waiting = _waiting_turns(producer, consumer, comes_first, run.dynamic is not None)
            condition = f"{turns.turn_set(waiting)}::has({turns.turn_of(consumer)})" if waiting else "false"
        site = f"site({self.layout.sites.index(family)}, layer)"
        lines = []
        for index, event in enumerate(family.events):
            place = family, index, trip
            if family.remote:
                wait = f"await_remote_event(worker, launch, {site}, {self.line(*place)});"
            else:
                wait = f"await_event(worker, {site}, {self.counter(*place)}, {event.count.value.data});"
            lines.append(_among(event.consumers, consumer) + wait)
        return block(f"if ({condition})", lines) if condition else lines

    def signals(self, family: task.EventsOp, count: str) -> list[str]:
        producer = self.layout.grids[family.ends[0]]
        trip = Trip.current(producer)
        return [
            f"{_among(event.producers, producer)}signal_event({self.counter(family, index, trip)}, {count});"
            for index, event in enumerate(family.events)
        ]

    def passed_on(self, run: sched.RunOp) -> list[str]:
        """What remote schedulers do for the events that a grid signals."""
        lines, grid = [], self.layout.grids[run.label]
        own = turns.turn_set(grid.turns)
        trip = Trip(1, 0, f"{own}::before(layer)") if grid.during else Trip.current(grid)
        for family in self.layout.first_line:
            if family.ends[0] == run.label:
                calls = [
                    f"scheduler.pass_on({self.counter(family, index, trip)}, {event.count.value.data}, "
                    f"{self.line(family, index, trip)});"
                    for index, event in enumerate(family.events)
                ]
                lines += block(f"if (ptx::block_index() == {self.layout.schedule.schedulers[family.ends]})", calls)
        return block(f"if ({own}::has(layer))", lines) if lines and grid.during else lines

    def call(self, verb: str, role: str, run: sched.RunOp) -> str:
        layer = "layer" if isinstance(run.parent_op(), sched.RepeatOp) else "0"
        return f"{verb}_{self.names[run.label]}({role}, launch, buffers, {layer});"

    def step(
        self, schedule: sched.ScheduleOp, work: Callable[[sched.RunOp], list[str]], condition: str = ""
    ) -> list[str]:
        """One role's `work` for each run of a step."""
        lines = []
        for op in schedule.body.ops:
            own = [line for run in op.walk() if isinstance(run, sched.RunOp) for line in work(run)]
            if isinstance(op, sched.RepeatOp):
                head = f"for (int layer = 0; layer < {op.trips.value.data}{condition}; ++layer)"
                own = ["#pragma unroll 1", *block(head, own)]
            lines += own
        return lines

    def fetched(self, schedule: sched.ScheduleOp) -> list[str]:
        """A launch ends only when its fetchers have left the step that they had begun."""
        goes_on = " && fetcher.goes_on()"
        return self.step(schedule, lambda run: [self.call("fetch", "fetcher", run)] if self.fetch(run) else [], goes_on)

    def kernel(self) -> list[str]:
        layout = self.layout
        if self.loop:
            start = self.loop.lines()
        else:
            results = [layout.buffers[buffer] for buffer in layout.result_buffers()]
            fills = (f"fill_with_nan(buffers.{b.name}, {math.prod(abi.padded(shape_of(b.value)))});" for b in results)
            start = block("run_once(launch, fetch, compute, serve, [&]", fills, "});")
        parameters, own = ["Launch launch", "Buffers buffers"], []
        if layout.spans_ranks:
            parameters = ["OfRanks<Launch> launches", "OfRanks<Buffers> all_buffers"]
            own = ["const Launch& launch = launches.own();", "const Buffers& buffers = all_buffers.own();"]
        clusters = "__cluster_dims__(2) " if layout.paired else ""
        head = (
            f'extern "C" __global__ {clusters}__launch_bounds__(kBlockThreads, 1) void {abi.KERNEL_NAME}(\n'
            f"    {', '.join(f'const __grid_constant__ {parameter}' for parameter in parameters)})"
        )
        fetched, *for_drafter = map(self.fetched, layout.schedules)
        if self.loop and for_drafter:
            fetched = [*block(f"if ({self.loop.turn_to_draft()})", for_drafter[0], "} else {"), *block("", fetched)[1:]]
        served = self.step(layout.schedule, self.passed_on) if layout.remote_schedulers else []
        fetch, compute = block("const auto fetch = [&](auto& fetcher)", fetched, "};"), []
        for name, schedule in zip(COMPUTERS, layout.schedules, strict=False):
            computed = self.step(schedule, lambda run: [self.call("run", "worker", run)])
            compute += block(f"const auto {name} = [&](Worker& worker) __attribute__((always_inline))", computed, "};")
        serve = block("const auto serve = [&](RemoteScheduler& scheduler)", served, "};")
        return block(head, [*own, *fetch, *compute, *serve, *start])


def _waiting_turns(producer: task.GridOp, consumer: task.GridOp, comes_first: bool, dynamic: bool) -> list[int]:
    """The consumer's turns that follow a run of the producer. A worker that keeps its tasks waits once for each run."""
    runs = [bisect_left(producer.turns, turn + comes_first) for turn in consumer.turns]
    awaited = [0] * len(runs) if dynamic else [0, *runs]
    return [turn for turn, latest, known in zip(consumer.turns, runs, awaited, strict=False) if latest > known]


def _slot(first: int, family: task.EventsOp, event: int, trip: Trip) -> str:
    """The place of an event in a table of [producer's trip, event] that starts at `first`."""
    count = len(family.events)
    return linear([(trip.per_layer * count, trip.layer)], first + trip.offset * count + event)


def _among(tasks: task.TaskSet, grid: task.GridOp) -> str:
    """What to put before a statement so that only `tasks` run it."""
    if tasks.data == (range(grid.count),):
        return ""
    tests = [f"task == {s.start}" if len(s) == 1 else f"(task >= {s.start} && task < {s.stop})" for s in tasks.data]
    return f"if ({' || '.join(tests)}) "
