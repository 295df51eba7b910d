"""Judges a schedule element by element and task by task. It shares no analysis with mpk.passes.

It knows the rules of docs/safety.md about order and bounds, and not those about resources and alignment.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from mpk.dialects import sched, task, tile


class Task(NamedTuple):
    grid: str
    trip: int
    number: int
    rank: int


class Touch(NamedTuple):
    task: Task
    writes: bool


class Unsafe(Exception):
    pass


def fault_in(function, claimer=None):
    """The kind of the first fault found, or None if the schedule is safe. `claimer()` takes each dynamic task."""
    try:
        _check(function, claimer)
    except Unsafe as fault:
        return str(fault)
    return None


def _check(function, claimer):
    (schedule,) = (op for op in function.walk() if isinstance(op, sched.ScheduleOp))
    tagged = {op.buffer for op in schedule.walk() if isinstance(op, sched.TagOp)}
    runs = _unroll(function, task.GridOp)
    ranks = range(function.attributes["mpk.ranks"].value.data if "mpk.ranks" in function.attributes else 1)
    history = _history(runs, tagged, ranks)
    for op in function.walk():
        if isinstance(op, task.ResultOp) and any((op.buffer, (0, *at)) not in history for at in _elements(op.buffer)):
            raise Unsafe("unwritten")
        if isinstance(op, task.ViewOp) and op.buffer in tagged and _ignores_tags(op):
            raise Unsafe("tags")
    if not tagged.issuperset(tile.choice_buffers(function)):
        raise Unsafe("tags")

    # `strong` edges publish writes. `every` has the tags too, which show only that reads are over.
    strong = _worker_edges(schedule, runs, claimer, ranks) | _counter_edges(function, schedule, runs, ranks)
    every = strong | {
        (_latest_write(touches, index).task, touch.task)
        for (buffer, _), touches in history.items()
        for index, touch in enumerate(touches)
        if buffer in tagged and not touch.writes
    }
    published, over = _reachable(strong), _reachable(every)
    relays = _scheduler_edges(function, schedule, strong)
    if any(first == second for first, second in (_reachable(every | relays) if relays else over)):
        raise Unsafe("deadlock")
    for has_tags, touches in {(buffer in tagged, tuple(touches)) for (buffer, _), touches in history.items()}:
        _check_element(touches, has_tags, published, over)


def _ignores_tags(view):
    return view.mode.data == "share" or any(use.operation.reads_in_place(view.view) for use in view.view.uses)


def _conflict(first, second):
    """Where two tasks of one grid both write, they share the region, and their op keeps them apart."""
    return (first.writes or second.writes) and not (
        first.writes and second.writes and first.task[:2] == second.task[:2]
    )


def _check_element(touches, has_tags, published, over):
    pairs = [(a, b) for a, b in itertools.combinations(range(len(touches)), 2) if _conflict(touches[a], touches[b])]
    ordered = set()
    for pair in pairs:
        first, second = (touches[n] for n in pair)
        if not first.writes:
            holds = first.task == second.task or (first.task, second.task) in over
        elif has_tags and not second.writes:
            holds = first is _latest_write(touches, pair[1])
        else:
            holds = (first.task, second.task) in published
        if holds:
            ordered.add(pair)
    # All workers see one tagged word go through its values in one order, so what is known of it chains.
    if not (_reachable(ordered) if has_tags else ordered).issuperset(pairs):
        raise Unsafe("race")


def _latest_write(touches, index):
    return [touch for touch in touches[:index] if touch.writes][-1]


def _unroll(parent, kind):
    """(op, trip) for the ops of one kind, in the order that the text gives."""
    steps = []
    for op in parent.body.ops:
        if isinstance(op, task.RepeatOp | sched.RepeatOp):
            steps += [(inner, trip) for trip in range(op.trips.value.data) for inner in op.body.ops]
        elif isinstance(op, kind):
            steps.append((op, 0))
    return steps


def _elements(buffer):
    return itertools.product(*map(range, buffer.type.get_shape()))


def _indices(grid):
    return list(itertools.product(*map(range, grid.shape.get_values())))


def _region(view, indices, trip, rank, ranks):
    """Each element is led by the rank whose copy it is in."""
    starts, ends = view.at.data.eval(indices, [trip]), list(view.buffer.type.get_shape())
    puts = view.mode.data == "put"
    ends[-1] //= len(ranks) if puts else 1
    if any(start < 0 or 0 < end <= start for start, end in zip(starts, ends, strict=True)):
        raise Unsafe("bounds")
    if not isinstance(view.buffer.owner, task.AllocOp | task.CacheOp):
        return []
    spans = zip(starts, view.view.type.get_shape(), ends, strict=True)
    *outer, columns = (range(start, min(start + size, end)) for start, size, end in spans)
    if puts:
        return list(itertools.product(ranks, *outer, [rank * ends[-1] + column for column in columns]))
    return list(itertools.product([rank], *outer, columns))


def _history(runs, tagged, ranks):
    """Each element's touches in program order."""
    history = defaultdict(list)
    for grid, trip in runs:
        readers, writers = defaultdict(set), defaultdict(list)
        views = [op for op in grid.body.ops if isinstance(op, task.ViewOp)]
        for (number, indices), view, rank in itertools.product(enumerate(_indices(grid)), views, ranks):
            for at in _region(view, indices, trip, rank, ranks):
                if view.mode.data == "read":
                    readers[view.buffer, at].add(Task(grid.label, trip, number, rank))
                else:
                    writers[view.buffer, at].append(Task(grid.label, trip, number, rank))
        for element, tasks in readers.items():
            if element not in history:
                raise Unsafe("unwritten")
            history[element] += [Touch(reader, False) for reader in sorted(tasks)]
        for element, tasks in writers.items():
            updated_before = isinstance(element[0].owner, task.CacheOp) and element in history
            ways = [view.mode.data for view in views if view.buffer is element[0] and view.mode.data != "read"]
            if (
                (len(tasks) > 1 and ways != ["share"])
                or any(readers[element] - {one} for one in tasks)
                or updated_before
            ):
                raise Unsafe("race")
            history[element] += [Touch(writer, True) for writer in tasks]
        stored = [view for view in views if view.mode.data in ("write", "put")]
        for buffer in {view.buffer for view in stored if view.buffer in tagged or view.mode.data == "put"}:
            stores = sum(view.buffer is buffer for view in stored)
            if stores > 1 or any((buffer, (0, *at)) not in writers for at in _elements(buffer)):
                raise Unsafe("tags")
    return history


def _worker_edges(schedule, runs, claimer, ranks):
    counts = {grid.label: len(_indices(grid)) for grid, _ in runs}
    lists = defaultdict(list)
    for run, trip in _unroll(schedule, sched.RunOp):
        for number, rank in itertools.product(range(counts[run.label]), ranks):
            worker = claimer() if run.dynamic else run.first.value.data + number
            lists[rank, worker % schedule.workers.value.data].append(Task(run.label, trip, number, rank))
    return {pair for tasks in lists.values() for pair in itertools.pairwise(tasks)}


def _counter_edges(function, schedule, runs, ranks):
    ways = {op.ends: op.way.data for op in schedule.walk() if isinstance(op, sched.SignalOp)}
    edges = set()
    for event in (op for op in function.walk() if isinstance(op, task.EventOp)):
        producer, consumer = ends = event.parent_op().ends
        producers, consumers = (list(itertools.chain(*tasks.data)) for tasks in (event.producers, event.consumers))
        if event.count.value.data != len(producers):
            raise Unsafe("count")
        latest, joined = None, [(a, b) for a in ranks for b in ranks if a == b or event.parent_op().remote]
        for grid, trip in runs if ways[ends] == "counter" else ():
            if grid.label == consumer and latest is not None:
                pairs = itertools.product(producers, consumers, joined)
                edges |= {(Task(producer, latest, p, a), Task(consumer, trip, c, b)) for p, c, (a, b) in pairs}
            if grid.label == producer:
                latest = trip
    return edges


def _scheduler_edges(function, schedule, strong):
    """A scheduler passes an event on only after those of the grids that were run before."""
    schedulers = {
        op.ends: op.scheduler for op in schedule.walk() if isinstance(op, sched.SignalOp) and op.way.data == "counter"
    }
    families = [op for op in function.walk() if isinstance(op, task.EventsOp) and op.remote and op.ends in schedulers]
    if any(schedulers[family.ends] is None for family in families):
        raise Unsafe("unserved")
    edges, served = set(), defaultdict(set)
    for run, trip in _unroll(schedule, sched.RunOp):
        for family in (family for family in families if family.ends[0] == run.label):
            earlier = served[schedulers[family.ends]]
            waiting = {
                b for a, b in strong if a[:2] == (run.label, trip) and b.grid == family.ends[1] and a.rank != b.rank
            }
            edges |= set(itertools.product(earlier, waiting))
            earlier |= {Task(run.label, trip, p, 0) for event in family.events for p in event.producers.tasks}
    return edges


def _reachable(edges):
    """Every pair that a path joins."""
    following = defaultdict(set)
    for first, second in edges:
        following[first].add(second)
    pairs = set()
    for start in list(following):
        reached, frontier = set(), following[start]
        while frontier:
            reached |= frontier
            frontier = set().union(*(following[node] for node in frontier)) - reached
        pairs.update((start, node) for node in reached)
    return pairs
