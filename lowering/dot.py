"""Prints a small program's tasks and events for Graphviz."""

from xdsl.dialects.builtin import ModuleOp

from mpk.common.errors import Error, UnsupportedError
from mpk.dialects import program, sched, task

MAX_TASKS = 256


def emit_dot(module: ModuleOp) -> str:
    """A box for each task and a circle for each event, with its count. A loop's grids are drawn once."""
    function = program.entry_of(module)
    grids = list(task.grids_in(function))
    if not grids:
        raise Error("a picture is drawn from tasks; run mpk-tile and mpk-events first")
    if (count := sum(grid.count for grid in grids)) > MAX_TASKS:
        raise UnsupportedError(
            f"a picture holds at most {MAX_TASKS} tasks, but this program has {count}; try mpk-tile{{workers=4}}"
        )
    place = {grid.label: index for index, grid in enumerate(grids)}
    lines = ["rankdir=LR", "node [shape=box, style=rounded]"]
    for index, grid in enumerate(grids):
        title = program.identifier(grid.label) + f", {grid.trips} trips" * (grid.loop is not None)
        tasks = " ".join(f"task{index}_{number} [label={number}]" for number in range(grid.count))
        lines.append(f'subgraph cluster{index} {{ label="{title}" {tasks} }}')
    schedule = sched.schedule_of(function)
    for number, family in enumerate(task.events_in(function)):
        producer, consumer = (place[end] for end in family.ends)
        fill = "lightblue" if schedule and schedule.signals.get(family.ends) == "tags" else "orange"
        edge = "" if producer < consumer else " [style=dashed, constraint=false]"  # to the next trip
        for index, event in enumerate(family.events):
            name = f"event{number}_{index}"
            lines += [
                f"{name} [shape=circle, style=filled, fillcolor={fill}, label={event.count.value.data}]",
                f"{_group(producer, event.producers)} -> {name}",
                f"{name} -> {_group(consumer, event.consumers)}{edge}",
            ]
    return "digraph tasks {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _group(grid: int, tasks: task.TaskSet) -> str:
    return "{" + " ".join(f"task{grid}_{number}" for number in tasks.tasks) + "}"
