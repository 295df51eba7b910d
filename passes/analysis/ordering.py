"""What a schedule guarantees to happen before what, from its workers' orders, counters and tags alone."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mpk.common.errors import ScheduleError
from mpk.dialects import sched, task
from mpk.passes.analysis.task_graph import Conflict, Integers, Mask, Run, TaskGraph, equal_rows


@dataclass(frozen=True)
class Wait:
    """Groups of one run's tasks, each waiting for a group of an earlier run's."""

    producer: Run
    consumers: Integers
    group_of_consumer: Integers
    producers: Integers
    """All groups' producers, end to end."""
    group_starts: Integers
    publishes: bool
    """A counter publishes all of the producers' writes. A tag shows only that their reads are over."""

    @staticmethod
    def between(producer: Run, groups: list[tuple[Integers, Integers]], publishes: bool) -> Wait:
        consumers, producers = zip(*groups, strict=True)
        return Wait(
            producer,
            np.concatenate(consumers),
            np.repeat(np.arange(len(groups)), [len(group) for group in consumers]),
            producer.first + np.concatenate(producers),
            np.cumsum([0, *(len(group) for group in producers[:-1])]),
            publishes,
        )


class Ordering:
    """Plays the schedule through with vector clocks: for each task, how far it knows each worker to have come.

    A dynamic task may run on any worker, so it counts as a worker of its own, and no worker's order helps it.
    """

    def __init__(self, graph: TaskGraph, schedule: sched.ScheduleOp, conflicts: list[Conflict]) -> None:
        self.graph = graph
        self.per_rank = schedule.workers.value.data
        self.workers = self.per_rank * graph.runs[0].ranks
        self.worker = np.zeros(graph.task_count, np.int64)
        self.previous = np.zeros(graph.task_count, np.int64)
        """The task before each on its worker; -1 names a spare last entry that is always done."""
        self.turn = np.zeros(graph.task_count, np.int32)
        order = self._deal(schedule)
        self.waits = self._waits(schedule, conflicts)
        self.dynamic = {run.label for run in schedule.runs if run.dynamic}
        self._check_dynamic_waits(order)
        if schedule.schedulers:
            self._check_waits_look_back(order)
        self.done = np.arange(graph.task_count + 1) == graph.task_count
        self.finished = np.zeros((graph.task_count + 1, self.workers), np.min_scalar_type(self.turn.max()))
        self.published = np.zeros_like(self.finished)
        while order:
            remaining = np.count_nonzero(~self.done)
            order = [run for run in order if not self._advance(run)]
            if np.count_nonzero(~self.done) == remaining:
                raise ScheduleError(self._describe_cycle())

    def follows(self, later: Run, earlier: Run, *, sees_writes: bool) -> Mask:
        """[later task, earlier task]: whether the earlier has finished reading, or if asked also writing."""
        clocks = self.published if sees_writes else self.finished
        turns = self.turn[earlier.tasks].astype(clocks.dtype)
        result: Mask = clocks[later.tasks].take(self.worker[earlier.tasks], axis=1) >= turns
        return result

    def _deal(self, schedule: sched.ScheduleOp) -> list[Run]:
        order = []
        count = self.per_rank
        last = np.full(self.workers, -1)
        turns = np.zeros(self.workers, np.int32)
        for op in schedule.body.ops:
            members = [inner for inner in op.walk() if isinstance(inner, sched.RunOp)]
            for trip in range(members[0].trips if members else 0):
                for member in members:
                    run = self.graph.runs_of[member.label][trip]
                    order.append(run)
                    if member.dynamic:
                        self._deal_dynamic(run)
                        continue
                    for start in range(0, run.grid.count, count):
                        indices = np.arange(start, min(run.grid.count, start + count))
                        tasks = run.first + run.on_each_rank(indices.tolist())
                        workers = np.add.outer(
                            np.arange(run.ranks) * count, (member.first.value.data + indices) % count
                        )
                        turns[workers] += 1
                        self.worker[tasks], self.previous[tasks] = workers, last[workers]
                        self.turn[tasks], last[workers] = turns[workers], tasks
        return order

    def _deal_dynamic(self, run: Run) -> None:
        if run.layer == 0:
            self.worker[run.tasks] = self.workers + np.arange(run.count)
            self.workers += run.count
        self.worker[run.tasks] = self.worker[self.graph.runs_of[run.grid.label][0].tasks]
        self.previous[run.tasks], self.turn[run.tasks] = -1, run.layer + 1

    def _check_dynamic_waits(self, order: list[Run]) -> None:
        """A dynamic task may land behind any earlier task and before any later one, so no wait may cross it."""
        place = {run: index for index, run in enumerate(order)}
        for run in order:
            for wait in self.waits[run]:
                for between in order[place[run] : place[wait.producer] + 1]:
                    if between.grid.label in self.dynamic:
                        raise ScheduleError(
                            f"deadlock: @{run.grid.label} waits for @{wait.producer.grid.label}, but a task of the "
                            f"dynamic @{between.grid.label} can put them on one worker in the other order"
                        )

    def _check_waits_look_back(self, order: list[Run]) -> None:
        """A remote scheduler serves events in the order of the runs, so no run may need a later one."""
        place = {run: index for index, run in enumerate(order)}
        for run in order:
            for wait in self.waits[run]:
                if place[wait.producer] > place[run]:
                    raise ScheduleError(
                        f"deadlock: @{run.grid.label} waits for @{wait.producer.grid.label}, which is run later; "
                        "a remote scheduler serves events in the order of the runs"
                    )

    def _waits(self, schedule: sched.ScheduleOp, conflicts: list[Conflict]) -> dict[Run, list[Wait]]:
        waits: dict[Run, list[Wait]] = defaultdict(list)
        function, signals, tagged = schedule.parent_op(), schedule.signals, schedule.tagged
        assert function is not None
        for family in task.events_in(function):
            if signals.get(family.ends) == "counter" and family.events:
                source, waiting = (self.graph.runs_of[end][0] for end in family.ends)
                groups: list[tuple[Integers, Integers]] = []
                for event in family.events:
                    ends = waiting.on_each_rank(event.consumers.tasks), source.on_each_rank(event.producers.tasks)
                    groups += [(ends[0].ravel(), ends[1].ravel())] if family.remote else zip(*ends, strict=True)
                for run in self.graph.runs_of[family.ends[1]]:
                    if producer := self.graph.latest(family.ends[0], run):
                        waits[run].append(Wait.between(producer, groups, publishes=True))
        for conflict in conflicts:
            if conflict.later.view.reads and conflict.later.view.buffer in tagged:
                wait = Wait.between(conflict.earlier.run, equal_rows(conflict.pairs), publishes=False)
                waits[conflict.later.run].append(wait)
        return waits

    def _advance(self, run: Run) -> bool:
        """Runs those of the run's tasks that can run. True once all have."""
        tasks = np.arange(run.first, run.first + run.count)
        ready = np.ones(run.count, bool)
        for wait in self.waits[run]:
            reached = np.logical_and.reduceat(self.done[wait.producers], wait.group_starts)
            ready[wait.consumers[~reached[wait.group_of_consumer]]] = False
        if not (ready & ~self.done[tasks] & self.done[self.previous[tasks]]).any():
            return False
        learned = []
        for clocks in (self.finished, self.published):
            known = np.zeros((run.count, self.workers), clocks.dtype)
            for wait in self.waits[run]:
                if wait.publishes or clocks is self.finished:
                    groups = np.split(wait.producers, wait.group_starts[1:])
                    joined = np.stack([clocks[group].max(0) for group in groups])[wait.group_of_consumer]
                    if len(set(wait.consumers.tolist())) == len(wait.consumers):
                        known[wait.consumers] = np.maximum(known[wait.consumers], joined)
                    else:
                        np.maximum.at(known, wait.consumers, joined)
            learned.append((clocks, known))
        while (now := ready & ~self.done[tasks] & self.done[self.previous[tasks]]).any():
            started = tasks[now]
            for clocks, known in learned:
                clocks[started] = np.maximum(known[now], clocks[self.previous[started]])
                if (clocks[started, self.worker[started]] < self.turn[started] - 1).any():
                    raise ScheduleError(f"no counter orders the trips of the dynamic @{run.grid.label}")
                clocks[started, self.worker[started]] = self.turn[started]
            self.done[started] = True
        return bool(self.done[tasks].all())

    def _describe_cycle(self) -> str:
        reasons: dict[int, str] = {}
        current = int(np.flatnonzero(~self.done)[0])
        while current not in reasons:
            run = self.graph.run_of(current)
            blocker, reason = int(self.previous[current]), "comes after"
            for wait in self.waits[run] if self.done[blocker] else ():
                groups = np.split(wait.producers, wait.group_starts[1:])
                for group in wait.group_of_consumer[wait.consumers == current - run.first]:
                    for producer in groups[group][~self.done[groups[group]]][:1]:
                        blocker, reason = int(producer), "waits for"
            worker = "" if run.grid.label in self.dynamic else f" on worker {self.worker[current] % self.per_rank}"
            reasons[current] = f"{run.describe(current - run.first)}{worker} {reason}"
            current = blocker
        cycle = list(reasons.values())[list(reasons).index(current) :]
        return "deadlock: " + "\n  ".join([*cycle, "the first of these"])
