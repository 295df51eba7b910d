"""Moves signals into the data that they guard, which saves a trip to L2 at every hand-off."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.dialects import sched, task, tile
from mpk.dialects.ranks import ranks_of
from mpk.dialects.target import Target
from mpk.dialects.types import FLOATS, element_of, shape_of
from mpk.passes.analysis.task_graph import Access, Mask, TaskGraph, by_distance, mark
from mpk.passes.base import FunctionPass, users_of
from mpk.passes.schedule.events import TRIPS_THAT_SHOW_ALL


@dataclass(frozen=True)
class UseTags(FunctionPass):
    """Tags the buffers that pass between tasks, and signals by tags each event that only guards their reads.

    A tag orders no word but its own, and dropped events lean on those that remain. So if one such buffer
    cannot be tagged, all events keep their counters, and only the choices of experts get tags, for the loader.
    """

    name = "mpk-use-tags"
    level = "sched"

    enabled: bool = True

    def run(self, function: func.FuncOp, target: Target) -> None:
        schedule = sched.schedule_of(function)
        assert schedule is not None
        if schedule.tagged:
            return
        graph = TaskGraph(function, TRIPS_THAT_SHOW_ALL)
        ranks = ranks_of(function)
        on_all_ranks = graph if ranks == 1 else TaskGraph(function, TRIPS_THAT_SHOW_ALL, ranks)
        conflicts = list(on_all_ranks.conflicts())
        buffers = list(dict.fromkeys(conflict.later.view.buffer for conflict in conflicts))
        all_or_none = self.enabled and all(_can_tag(buffer, graph) for buffer in buffers)
        tags = [sched.TagOp.of([buffer]) for buffer in (buffers if all_or_none else tile.choice_buffers(function))]
        Rewriter.insert_op(tags, InsertPoint.at_start(schedule.body.block))
        if not all_or_none:
            return

        flows: dict[tuple[str, str], Mask] = defaultdict(lambda: np.zeros((1, 1), bool))
        for conflict in conflicts:
            if conflict.later.view.reads:
                ends = conflict.earlier.run.grid.label, conflict.later.run.grid.label
                flows[ends] = flows[ends] | conflict.pairs
        families = {family.ends: family for family in task.events_in(function)}
        for op in schedule.body.ops:
            if isinstance(op, sched.SignalOp) and op.ends in flows:
                family, (near, far) = families[op.ends], by_distance(flows[op.ends], ranks)
                if _within(family, far if family.remote else near):
                    op.way, op.scheduler = StringAttr("tags"), None


def _can_tag(buffer: SSAValue, graph: TaskGraph) -> bool:
    accesses = graph.accesses[buffer]
    return (
        isinstance(buffer.owner, task.AllocOp)
        and element_of(buffer) in FLOATS
        and all(isinstance(use.operation, task.ViewOp) for use in buffer.uses)
        and all(
            graph.covers_buffer(access)
            if access.view.writes
            else all(isinstance(user, tile.LoadOp | tile.ColumnsOp) for user in users_of(access.view))
            for access in accesses
        )
        and _is_read_between_writes(accesses)
    )


def _is_read_between_writes(accesses: list[Access]) -> bool:
    """Without counters, only a reader that has seen a word keeps its next write from overtaking it."""
    writes = [index for index, access in enumerate(accesses) if access.view.writes]
    for first, second in pairwise(writes):
        seen = np.zeros(shape_of(accesses[first].view.buffer), bool)
        for read in accesses[first + 1 : second]:
            mark(seen, read.starts, read.stops)
        if not seen.all():
            return False
    return True


def _within(family: task.EventsOp, pairs: Mask) -> bool:
    return all(pairs[np.ix_(event.consumers.tasks, event.producers.tasks)].all() for event in family.events)
