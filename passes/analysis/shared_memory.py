"""The shared memory that a worker needs: the ring, the tasks' scratch space, and the control block."""

from xdsl.dialects import func

from mpk.dialects import program, task, tile
from mpk.dialects.ranks import spans_ranks
from mpk.dialects.types import round_up
from mpk.dialects.worker import MAX_TILE_ROWS, SAMPLER_BYTES, STAGE_BYTES


def scratch_bytes(function: func.FuncOp) -> int:
    needs = [op.scratch_bytes for grid in task.grids_in(function) for op in tile.ops_in(grid)]
    return round_up(max([*needs, SAMPLER_BYTES * (program.DECODE in function.attributes)]), 16)


def shared_bytes(function: func.FuncOp, stages: int) -> int:
    return stages * STAGE_BYTES + scratch_bytes(function) + control_bytes(function)


def control_bytes(function: func.FuncOp) -> int:
    return 512 if program.rows_of(function) <= MAX_TILE_ROWS and not spans_ranks(function) else 1024
