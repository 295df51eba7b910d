"""Where a task's compute warps must meet. docs/safety.md says what rests on these barriers."""

from collections.abc import Iterator

from mpk.dialects import task, tile


def ops_after_barriers(grid: task.GridOp) -> Iterator[tile.TileOp]:
    """The ops that need a barrier before them, against a write after a read.

    One barrier parts a task's loads from its stores, since a reader that sees one stored tag takes all of those
    loads to be over. Another parts two users of the scratch space. An op's own barriers count.
    """
    loads_are_over = scratch_in_use = False
    for op in tile.ops_in(grid):
        stores, uses_scratch = isinstance(op, tile.StoreOp), op.scratch_bytes > 0
        if (stores and not loads_are_over) or (uses_scratch and scratch_in_use):
            yield op
        loads_are_over |= stores or uses_scratch
        if uses_scratch:
            scratch_in_use = not op.ENDS_IN_BARRIER
