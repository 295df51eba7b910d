"""The shape of a worker: the thread block that runs tasks on one SM, and the ring that it fetches into.

The printer hands these constants to the device headers, which check their own layouts against them.
"""

from mpk.dialects.target import Target

WARPS = 8
"""Compute warps. Two more fetch: the loader and the scout. A wide step has a third, the feeder."""
MAX_ROWS = 32
"""Rows in one task of a matmul that is not wide."""
MAX_BATCH = 128
"""Requests in a decode step, and rows in one task of a wide matmul."""
MAX_RESULT_ROWS = 32 * WARPS
"""Rows that get logits in a step of segments. A compute thread looks after each."""
MAX_STEP_ROWS = 1024
"""Rows in a step of segments."""
WIDE_DEPTH = 64
"""The elements of K that a wide matmul takes at a time."""
WIDE_INPUT_BYTES = 64 * 1024
"""The most of its input that is in shared memory, or on its way there."""
MAX_INPUT_STAGES = 8
INPUT_CONTROL_BYTES = 256
"""The barriers of those stages, and the feeder's order."""
TALL_ROWS = 65
"""From so many rows on, a wide matmul deals its rows to the warpgroups, and not its outputs."""

MAX_TILE_ROWS = 8
"""Rows that a matmul takes from registers."""

STAGE_ROWS = 8
STAGE_SLICES = range(WARPS, 13)
"""How many slices of 128 elements of each weight row a stage of the ring can hold. The first is the default."""
MIN_STAGES = 2
MAX_STAGES = 13
NARROW_COLUMNS = 256
"""The widest tile whose rows lie in one warp each."""
GROUP_COLUMNS = 128
"""The outputs of a matmul whose partial sums are in shared memory at once."""
BATCH_SUMS_BYTES = 48 * 1024
"""The most that a batched matmul's partial sums take. It reads its input once for each such group of outputs."""

BLOCK_POSITIONS = 16
"""The positions in one page of the KV cache."""
SAMPLER_BYTES = 9 * 1024
"""The scratch space that the token loop has between steps."""

ROW_ALIGNMENT = 8
"""Rows of buffers are padded to a multiple of this many elements."""


def stage_bytes(slices: int = WARPS) -> int:
    """Rows are padded, to fall on different banks."""
    return STAGE_ROWS * (2 * 128 * slices + 64)


def span_positions(size: int, large: bool) -> int:
    """The neighbouring positions that attention weighs at a time, for heads of this size."""
    return BLOCK_POSITIONS * (4 if size <= 128 and not large else 2)


def wide_outputs(tall: bool, target: Target) -> int:
    """The most outputs of a wide matmul's task. Two sets of sums must fit the registers, of which Hopper has more."""
    return 192 if tall and target.wgmma else 128


def roomy_outputs(rows: int, target: Target) -> int:
    """As many as leave it registers to spare. Without `wgmma`, its factors need some too."""
    return 96 if rows >= TALL_ROWS and not target.wgmma else 128


def wide_rows(bare: bool, target: Target) -> int:
    """The most rows of such a task. Only Hopper has registers for them all, unless it has no decoder or epilogue."""
    return MAX_BATCH if bare or target.wgmma else MAX_BATCH // 2


def batch_outputs(rows: int) -> int:
    """The most outputs that a batched matmul sums at once."""
    budget = BATCH_SUMS_BYTES if rows > MAX_TILE_ROWS else BATCH_SUMS_BYTES // 2
    return budget // (4 * WARPS * rows * 2 * STAGE_ROWS) * 2 * STAGE_ROWS


def input_fills_registers(rows: int, target: Target) -> bool:
    """Whether it has few others left. On Hopper, a decode step of so many rows is wide instead."""
    return rows > 16 and not target.wgmma


def batch_columns(rows: int, weights: int, target: Target) -> int:
    """The most columns of its task, whose products wait in registers. Half of a narrow row is one quad in each lane."""
    if input_fills_registers(rows, target):
        return NARROW_COLUMNS // 2 if weights == 1 else batch_outputs(rows)
    return NARROW_COLUMNS // 2 if weights > 1 and rows > MAX_TILE_ROWS and not target.wgmma else NARROW_COLUMNS
