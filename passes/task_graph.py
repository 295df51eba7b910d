"""A task-level function with its grids and loops expanded, in NumPy: who touches what, and who conflicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import func
from xdsl.ir import SSAValue

from mpk.dialects import task
from mpk.dialects.shapes import DYNAMIC, shape_of
from mpk.errors import UnsupportedError

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

MAX_TASKS = 1_000_000


@dataclass(frozen=True, eq=False)
class Run:
    """One execution of a grid. Its tasks are numbered from `first` among all of the step's."""

    grid: task.GridOp
    layer: int
    first: int
    count: int

    @property
    def tasks(self) -> slice:
        return slice(self.first, self.first + self.count)

    def describe(self, index: int) -> str:
        return f"task {index} of @{self.grid.label}" + (f" in trip {self.layer}" if self.grid.loop else "")


@dataclass(frozen=True, eq=False)
class Access:
    """What each task of a run touches through one view."""

    run: Run
    view: task.ViewOp

    @cached_property
    def starts(self) -> Integers:
        """[task, axis]"""
        return _starts(self.view, self.run.layer)

    @cached_property
    def stops(self) -> Integers:
        return _stops(self.view, self.starts)

    @cached_property
    def hull(self) -> list[tuple[int, int]]:
        return list(zip(self.starts.min(0).tolist(), self.stops.max(0).tolist(), strict=True))

    def overlap(self, earlier: Access) -> Mask | None:
        """[own task, earlier task]: whether their regions share an element. None if no two do."""
        if any(a[0] >= b[1] or b[0] >= a[1] for a, b in zip(self.hull, earlier.hull, strict=True)):
            return None
        meet = np.ones((self.run.count, earlier.run.count), bool)
        for axis in range(len(self.hull)):
            meet &= self.starts[:, axis, None] < earlier.stops[:, axis]
            meet &= self.stops[:, axis, None] > earlier.starts[:, axis]
        # A barrier parts a task's reads from its stores, but not one store from another.
        if self.run is earlier.run and (self is earlier or not earlier.view.writes):
            np.fill_diagonal(meet, False)
        return meet if meet.any() else None


@dataclass(frozen=True)
class Conflict:
    """Accesses to the same elements, at least one a write, so `later` must follow `earlier`."""

    earlier: Access
    later: Access
    pairs: Mask
    """[later task, earlier task]"""


class TaskGraph:
    def __init__(self, function: func.FuncOp, max_trips: int | None = None) -> None:
        grids = list(task.grids_in(function))
        total = sum(grid.count * grid.trips for grid in grids)
        if total > MAX_TASKS:
            raise UnsupportedError(f"one step has {total} tasks; the limit is {MAX_TASKS}")
        self.runs: list[Run] = []
        self.task_count = 0
        for _, group in groupby(grids, lambda grid: grid.loop):
            members = list(group)
            for layer in range(min(members[0].trips, max_trips or members[0].trips)):
                for grid in members:
                    self.runs.append(Run(grid, layer, self.task_count, grid.count))
                    self.task_count += grid.count
        self.runs_of: dict[str, list[Run]] = defaultdict(list)
        self.accesses: dict[SSAValue, list[Access]] = defaultdict(list)
        """For each buffer, in program order. A run's reads come before its writes."""
        for run in self.runs:
            self.runs_of[run.grid.label].append(run)
            for view in sorted(run.grid.views, key=lambda view: view.writes):
                self.accesses[view.buffer].append(Access(run, view))
        self._covers: dict[tuple[task.ViewOp, bytes], bool] = {}

    def latest(self, grid: str, before: Run) -> Run | None:
        """The run of `grid` that `before` waits for, if it waits for that grid."""
        return next((run for run in reversed(self.runs_of[grid]) if run.first < before.first), None)

    def run_of(self, task_number: int) -> Run:
        return next(run for run in self.runs if task_number < run.first + run.count)

    def covers_buffer(self, access: Access) -> bool:
        key = access.view, access.starts.tobytes()
        if key not in self._covers:
            whole = access.hull == [(0, size) for size in shape_of(access.view.buffer)]
            self._covers[key] = whole and bool(regions_of([access.view], access.run.layer).all())
        return self._covers[key]

    def conflicts(self) -> Iterator[Conflict]:
        """Each access with those since the last write of its whole buffer. Order among these implies the rest."""
        for accesses in self.accesses.values():
            if not any(access.view.writes for access in accesses):
                continue
            live: list[Access] = []
            for access in accesses:
                live.append(access)
                for earlier in live:
                    if (access.view.writes or earlier.view.writes) and (pairs := access.overlap(earlier)) is not None:
                        yield Conflict(earlier, access, pairs)
                if access.view.writes and self.covers_buffer(access):
                    live = [access]


def regions_of(views: Iterable[task.ViewOp], layer: int = 0) -> Mask:
    """The elements of their buffer that any task reaches through `views`."""
    views = list(views)
    reached = np.zeros(shape_of(views[0].buffer), bool)
    for view in views:
        starts = _starts(view, layer)
        mark(reached, starts, _stops(view, starts))
    return reached


def mark(elements: Mask, starts: Integers, stops: Integers) -> None:
    for start, stop in set(zip(map(tuple, starts.tolist()), map(tuple, stops.tolist()), strict=True)):
        elements[tuple(map(slice, start, stop))] = True


def equal_rows(pairs: Mask) -> list[tuple[Integers, Integers]]:
    """The pairs as (consumers, producers) groups: consumers that need the same producers share a group."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for consumer in np.flatnonzero(pairs.any(1)).tolist():
        groups[pairs[consumer].tobytes()].append(consumer)
    return [(np.array(consumers), np.flatnonzero(pairs[consumers[0]])) for consumers in groups.values()]


def _starts(view: task.ViewOp, layer: int) -> Integers:
    sizes = view.grid.sizes
    indices = np.indices(sizes).reshape(len(sizes), -1)
    # Affine expressions evaluate on arrays as they do on numbers.
    starts = view.at.data.eval(list(indices), [layer])
    return np.stack([np.broadcast_to(start, indices.shape[1]) for start in starts], axis=1).astype(np.int64)


def _stops(view: task.ViewOp, starts: Integers) -> Integers:
    extents = [np.iinfo(np.int64).max if size == DYNAMIC else size for size in shape_of(view.buffer)]
    stops: Integers = np.minimum(starts + view.sizes, extents)
    return stops
