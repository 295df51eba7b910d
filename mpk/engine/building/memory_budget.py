"""How much context and KV cache fit beside a model's weights."""

import torch
from xdsl.dialects import func

from mpk.common.errors import Error
from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.runtime.state.storage import cache_bytes_per_position, table_bytes_per_position, weight_bytes

GB = 10**9
WORKING_BYTES = GB
"""GPU memory left for prefill's activations, the kernel's buffers and the libraries."""
HOST_CACHE_BYTES = 2 * GB
"""With no GPU, a pool of pages takes no more than this, unless one context does."""
LEAST_HOST_CONTEXT = 8192
"""With no GPU, the default context is not cut below this to fit."""
SAVED_BYTES = 4 * GB
"""The most host memory that a process gives to the pages of requests that are set aside."""


def _available_bytes(limit_gb: float | None) -> int:
    torch.cuda.empty_cache()
    return min(torch.cuda.mem_get_info()[0], int(limit_gb * GB) if limit_gb is not None else 2**63)


def cache_room(function: func.FuncOp, context: int, device: str, limit_gb: float | None) -> int:
    """The tokens of KV cache that there is memory for."""
    spare = HOST_CACHE_BYTES
    if device == "cuda":
        spare = _available_bytes(limit_gb) - weight_bytes(function) - WORKING_BYTES
    return (spare - context * table_bytes_per_position(function)) // max(cache_bytes_per_position(function), 1)


def host_context(function: func.FuncOp, limit: int) -> int:
    """The default context with no GPU."""
    room = HOST_CACHE_BYTES // max(cache_bytes_per_position(function) + table_bytes_per_position(function), 1)
    return min(limit, max(LEAST_HOST_CONTEXT, room // BLOCK_POSITIONS * BLOCK_POSITIONS))


def host_pages(function: func.FuncOp, ranks: int) -> int:
    return SAVED_BYTES // max(ranks * cache_bytes_per_position(function) * BLOCK_POSITIONS, 1)


def fitting_context(function: func.FuncOp, rows: int, context: int, required: bool, limit_gb: float | None) -> int:
    """`context`, or less if it is not required and the GPU has no room for `rows` of them."""
    available = _available_bytes(limit_gb)
    weights = weight_bytes(function)
    per_position = cache_bytes_per_position(function) * rows + table_bytes_per_position(function)
    room = (available - weights - WORKING_BYTES) // per_position // BLOCK_POSITIONS * BLOCK_POSITIONS
    if room <= 0:
        raise Error(
            f"the model is too large for the GPU: it needs {weights / GB:.1f} GB for weights and "
            f"{WORKING_BYTES / GB:.0f} GB to work in, and {available / GB:.1f} GB are available; "
            "use a smaller model, free the GPU's memory, or run on the CPU"
        )
    if required and room < context:
        raise Error(
            f"a context of {context} needs {per_position * context / GB:.1f} GB of KV cache, which does not fit "
            f"beside the weights in {available / GB:.1f} GB; ask for a max_context of at most {room}"
        )
    return min(context, room)
