"""The shared memory that a worker needs: the ring, the tasks' scratch space, and the control block."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mpk.dialects import program, task, tile
from mpk.dialects.ranks import spans_ranks
from mpk.dialects.target import Target
from mpk.dialects.types import ceil_div, round_up, shape_of
from mpk.dialects.worker import (
    BATCH_SUMS_BYTES,
    GROUP_COLUMNS,
    MAX_TILE_ROWS,
    ROW_ALIGNMENT,
    SAMPLER_BYTES,
    STAGE_BYTES,
    STAGE_ROWS,
    STAGING_SHARED_BYTES,
    WARPS,
)


def scratch_bytes(function: func.FuncOp) -> int:
    needs = [_scratch_bytes(op) for grid in task.grids_in(function) for op in grid.walk()]
    return round_up(max(*needs, SAMPLER_BYTES * (program.DECODE in function.attributes)), 16)


def shared_bytes(function: func.FuncOp, pages: int) -> int:
    return pages * STAGE_BYTES + scratch_bytes(function) + control_bytes(function)


def control_bytes(function: func.FuncOp) -> int:
    return 512 if program.rows_of(function) <= MAX_TILE_ROWS and not spans_ranks(function) else 1024


def batch_group(op: tile.MatmulOp | tile.ExpertsOp) -> int:
    """How many pages' outputs a batched matmul sums at once."""
    rows, columns = shape_of(op.products[0])[0], shape_of(op.weights[0])[-2]
    pages = len(op.weights) * ceil_div(columns, STAGE_ROWS)
    budget = BATCH_SUMS_BYTES if rows > MAX_TILE_ROWS else BATCH_SUMS_BYTES // 2
    return ceil_div(pages, ceil_div(pages, max(1, budget // (4 * WARPS * rows * STAGE_ROWS))))


def _scratch_bytes(op: Operation) -> int:
    match op:
        case tile.MatmulOp() if op.batched:
            rows, module = shape_of(op.products[0])[0], op.get_toplevel_object()
            stages = isinstance(module, ModuleOp) and Target.of(module).shared_bytes >= STAGING_SHARED_BYTES
            return batch_group(op) * 4 * STAGE_ROWS * (WARPS * rows + 1) + stages * rows * 2 * 128 * WARPS
        case tile.ExpertsOp():
            (rows, chosen), staged = shape_of(op.choices), 0 if op.batched else shape_of(op.input)[1]
            sums = batch_group(op) * 4 * STAGE_ROWS * (WARPS * rows + 1)
            return sums + rows * (8 * round_up(chosen, tile.QUAD) + 2 * round_up(staged, ROW_ALIGNMENT) + 16)
        case tile.MatmulOp():
            (rows, terms), columns = shape_of(op.input), shape_of(op.products[0])[1]
            group = min(round_up(columns, STAGE_ROWS), GROUP_COLUMNS)
            return rows * (2 * round_up(terms, 128) + 4 * len(op.weights) * WARPS * group)
        case tile.AttentionOp():
            heads, size = shape_of(op.queries)
            return _softmax_bytes(WARPS * heads, size) + 2 * heads * (size + 8) + 4 * size
        case tile.DotOp():
            rows, columns = shape_of(op.result)
            return 4 * rows * round_up(columns, tile.QUAD)
        case tile.MergeOp():
            return _softmax_bytes(*shape_of(op.averages))
        case tile.ReductionOp() | tile.ArgmaxOp():
            return 8 * WARPS * shape_of(op.operands[0])[0]
    return 0


def _softmax_bytes(rows: int, size: int) -> int:
    return round_up(4 * rows * (size + 6), 16)
