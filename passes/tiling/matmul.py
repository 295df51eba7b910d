"""Cuts a general matrix product, with its epilogue, into tasks by rows and columns."""

from mpk.dialects import tensor
from mpk.dialects.tile import QUAD
from mpk.dialects.types import ceil_div, round_up, shape_of
from mpk.dialects.worker import MAX_ROWS, NARROW_COLUMNS, WARPS
from mpk.passes.tiling.grid_builder import GridBuilder, row_groups
from mpk.passes.tiling.task_builder import Span, TaskBuilder, Window

FEWEST_SUMS = 32
"""A task with fewer would leave most of its threads idle."""


def lower_matmul(builder: GridBuilder, fused: tensor.FusedOp, matmul: tensor.MatmulOp) -> None:
    rows, width = shape_of(matmul.result)
    sums = max(FEWEST_SUMS, ceil_div(rows * width, builder.workers))
    size = min(width, NARROW_COLUMNS, round_up(ceil_div(sums, min(rows, WARPS)), QUAD))
    parts = ceil_div(width, size)
    for count, own in row_groups(rows, min(MAX_ROWS, ceil_div(sums, size)), parts):
        body = TaskBuilder((count, parts), builder.buffer_of, fused)
        window = Window(own, Span.part(1, size))
        for value, output in zip(fused.yielded, fused.outputs, strict=True):
            body.store(body.tile_of(value, window), builder.buffers[output], own, window.columns)
        builder.add_grid(body, "matmul")
