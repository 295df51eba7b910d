"""How many rows a step gets when prompts wait."""

import math
from collections.abc import Sequence

CHEAP_ROWS = 256
"""Up to about this many, reading the weights takes longer than multiplying them, so a row costs next to nothing."""
USUAL_ROWS = 512
"""From so many on, a row costs no less in a larger step."""
SPREAD = 6
"""Beside decoding rows, further tokens are spread over this many steps, which must run anyway."""
WORTH_ROUNDING_UP = 0.75
"""A kernel takes as long with idle rows. One that would be less full than this loses to two smaller ones."""


def step_rows(sizes: Sequence[int], decoding: int, waiting: int, most: float = math.inf) -> int:
    """One of `sizes`, with room for the `decoding` rows and some `waiting` tokens. If it can, at most `most`."""
    roomy = [size for size in sizes if size > decoding]
    allowed = [size for size in roomy if size <= most] or roomy[:1]
    wanted = min(decoding + waiting, max(USUAL_ROWS, decoding + waiting // (SPREAD if decoding else 1)))
    above = next((size for size in allowed if size >= wanted), allowed[-1])
    if above <= CHEAP_ROWS or wanted > WORTH_ROUNDING_UP * above:
        return above
    return max((size for size in allowed if size <= wanted), default=above)
