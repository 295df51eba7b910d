"""The shape of a worker, and the shared memory that tasks need in it.

The printer hands these constants to the device headers, which check their own layouts against them.
"""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mpk.dialects import program, task, tile
from mpk.dialects.ranks import spans_ranks
from mpk.dialects.shapes import ceil_div, round_up, shape_of
from mpk.dialects.target import Target

WARPS = 8
"""Compute warps. Two more fetch: the loader and the scout."""
MAX_ROWS = 32
"""Rows in one task of a matmul, and so in a decode step."""

MAX_TILE_ROWS = 8
"""Rows that a matmul takes from registers."""

PAGE_ROWS = 8
PAGE_BYTES = PAGE_ROWS * (2 * 128 * WARPS + 64)
"""128 terms of each weight row for each warp, padded so that the rows fall on different banks."""
MIN_PAGES = 2
MAX_PAGES = 13
NARROW_COLUMNS = 256
"""The widest tile whose rows lie in one warp each."""
GROUP_COLUMNS = 128
"""The outputs of a matmul whose partial sums are in shared memory at once."""
BATCH_SUMS_BYTES = 48 * 1024
"""The most that a batched matmul's partial sums take. It reads its input once for each such group of outputs."""

STAGING_SHARED_BYTES = 200 * 1024
"""With this much shared memory, a batched matmul also has room for a chunk of its input."""

BLOCK_POSITIONS = 16
"""The positions in one page of the KV cache."""
SAMPLER_BYTES = 9 * 1024
"""The scratch space that the token loop has between steps."""

ROW_ALIGNMENT = 8
"""Rows of buffers are padded to a multiple of this many elements."""


def scratch_bytes(function: func.FuncOp) -> int:
    needs = [_scratch_bytes(op) for grid in task.grids_in(function) for op in grid.walk()]
    return round_up(max(*needs, SAMPLER_BYTES * (program.DECODE in function.attributes)), 16)


def shared_bytes(function: func.FuncOp, pages: int) -> int:
    return pages * PAGE_BYTES + scratch_bytes(function) + control_bytes(function)


def control_bytes(function: func.FuncOp) -> int:
    return 512 if program.rows_of(function) <= MAX_TILE_ROWS and not spans_ranks(function) else 1024


def batch_group(op: tile.MatmulOp | tile.ExpertsOp) -> int:
    """How many pages' outputs a batched matmul sums at once."""
    rows, columns = shape_of(op.products[0])[0], shape_of(op.weights[0])[-2]
    pages = len(op.weights) * ceil_div(columns, PAGE_ROWS)
    budget = BATCH_SUMS_BYTES if rows > MAX_TILE_ROWS else BATCH_SUMS_BYTES // 2
    return ceil_div(pages, ceil_div(pages, max(1, budget // (4 * WARPS * rows * PAGE_ROWS))))


def _scratch_bytes(op: Operation) -> int:
    match op:
        case tile.MatmulOp() if op.batched:
            rows, module = shape_of(op.products[0])[0], op.get_toplevel_object()
            stages = isinstance(module, ModuleOp) and Target.of(module).shared_bytes >= STAGING_SHARED_BYTES
            return batch_group(op) * 4 * PAGE_ROWS * (WARPS * rows + 1) + stages * rows * 2 * 128 * WARPS
        case tile.ExpertsOp():
            (rows, chosen), staged = shape_of(op.choices), 0 if op.batched else shape_of(op.input)[1]
            sums = batch_group(op) * 4 * PAGE_ROWS * (WARPS * rows + 1)
            return sums + rows * (8 * round_up(chosen, tile.QUAD) + 2 * round_up(staged, ROW_ALIGNMENT) + 16)
        case tile.MatmulOp():
            (rows, terms), columns = shape_of(op.input), shape_of(op.products[0])[1]
            group = min(round_up(columns, PAGE_ROWS), GROUP_COLUMNS)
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
