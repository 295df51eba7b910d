"""Reading and writing one layer of the paged KV cache with torch.

It is [page, head, key or value, half of the page, size / 8, position % 8, 8], as include/mpk/ops/cache.cuh explains.
"""

import torch

from mpk.dialects.types import ceil_div
from mpk.dialects.worker import BLOCK_POSITIONS

CELL = torch.complex128
"""Stands for the 8 values that lie together in the cache, so that torch moves 16 bytes at a time."""


def by_position(cache: torch.Tensor) -> torch.Tensor:
    """A view of cells, as [page, half, position % 8, key or value, head, size / 8]."""
    return cache.view(CELL)[..., 0].permute(0, 3, 5, 2, 1, 4)


def places(pages: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The first three indices of `by_position`. `pages` is one slot's row of the page table."""
    return pages[positions // BLOCK_POSITIONS], positions % BLOCK_POSITIONS // 8, positions % 8


def write(
    cache: torch.Tensor, pages: torch.Tensor, positions: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    """Stores [row, head, size] keys and values."""
    entries = torch.stack([key, value], dim=2).to(cache.dtype).unflatten(-1, (-1, 8))
    page, half, line = places(pages, positions)
    cache[page, :, :, half, :, line] = entries


def read(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A slot's first `length` keys and values, each as [head, position, size]."""
    blocks = cache[pages[: ceil_div(length, BLOCK_POSITIONS)]]
    keys, values = blocks.permute(2, 1, 0, 3, 5, 4, 6).flatten(5).flatten(2, 4)[:, :, :length]
    return keys, values
