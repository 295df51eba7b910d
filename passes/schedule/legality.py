"""Refuses tasks that have a meaning, but that no device header can run."""

import math

from xdsl.dialects import func

from mpk.common.errors import UnsupportedError
from mpk.dialects import task, tile
from mpk.dialects.target import Target
from mpk.dialects.types import Shape, round_up, shape_of, shape_text
from mpk.dialects.worker import ROW_ALIGNMENT
from mpk.passes.base import FunctionPass


class CheckLegality(FunctionPass):
    """Fails unless every tile op has a GPU form for its tiles and its regions. Changes nothing.

    The printer runs it first. The pipeline does not, since the CPU runs such tasks too.
    """

    name = "mpk-check-legality"
    level = "sched"

    def run(self, function: func.FuncOp, target: Target) -> None:
        for op in (op for grid in task.grids_in(function) for op in tile.ops_in(grid)):
            if not op.has_gpu_form:
                raise UnsupportedError("{} has no GPU form for a tile of {} by {}".format(op.name, *op.shape))
            if isinstance(op, tile.ProductOp):
                _check_weights(op)
            for region in op.operands:
                if isinstance(region.owner, task.ViewOp) and not isinstance(op, tile.CacheAccessOp):
                    _check_region(op, region.owner)


def _check_weights(op: tile.ProductOp) -> None:
    views, axes = list(map(task.view_of, op.weights)), 2 if isinstance(op, tile.ExpertsOp) else 1
    if len({(v.encoding, *v.extents[-axes:-1], round_up(v.extents[-1], ROW_ALIGNMENT)) for v in views}) > 1:
        kinds = " and ".join(str(view.buffer.type) for view in views)
        raise UnsupportedError(f"the weights of one {op.name} must have the same strides, but lie in {kinds}")
    if views[0].encoding and any(v.buffer is not views[0].buffer or v.sizes[-1] != v.extents[-1] for v in views):
        raise UnsupportedError("a matmul takes whole rows of one encoded weight")


def _check_region(op: tile.TileOp, view: task.ViewOp) -> None:
    grid, last = f"@{view.grid.label}", len(view.sizes) - 1
    streamed = view.view in op.streamed
    if isinstance(op, tile.IndexedOp):
        if view.encoding or any(row[-1] % tile.QUAD for row in view.coefficients):
            raise UnsupportedError(f"{grid} picks from a region that is encoded or starts inside a quad")
    elif view.cut_axes - {last - streamed}:
        raise UnsupportedError(f"a region of {grid} is cut short on an axis where it may not be")
    elif op.reads_in_place(view.view) and (view.encoding or view.cut_axes):
        raise UnsupportedError(f"{grid} reads in place from a region that is encoded or cut short")
    elif isinstance(op, tile.LoadOp | tile.GatherOp) and view.encoding:
        raise UnsupportedError(f"only a matmul can read an encoded weight, not {op.name}")
    elif isinstance(op, tile.LoadOp | tile.StoreOp):
        _check_cut_into_rows(view, shape_of(op.value if isinstance(op, tile.StoreOp) else op.result))


def _check_cut_into_rows(view: task.ViewOp, shape: Shape) -> None:
    if shape[0] > 1 and view.sizes[-1] == math.prod(shape) and (view.cut_axes or shape[1] % tile.QUAD):
        raise UnsupportedError(f"a row of {view.sizes[-1]} elements cannot be cut into a tile of {shape_text(shape)}")
