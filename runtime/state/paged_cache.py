"""Reading and writing one layer of the paged KV cache with torch."""

import torch

from mpk.dialects.types import ceil_div
from mpk.dialects.worker import BLOCK_POSITIONS

CELL = torch.complex128
"""Stands for the 8 values that lie together in the cache, so that torch moves 16 bytes at a time."""


def by_position(cache: torch.Tensor) -> torch.Tensor:
    """A view of cells, as [page, position % 16, key or value, head, size / 8]."""
    return cache.view(CELL)[..., 0].permute(0, 4, 2, 1, 3)


def write(
    cache: torch.Tensor, pages: torch.Tensor, positions: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    """Stores [row, head, size] keys and values. `pages` is one slot's row of the page table."""
    entries = torch.stack([key, value], dim=2).to(cache.dtype).unflatten(-1, (-1, 8))
    cache[pages[positions // BLOCK_POSITIONS], :, :, :, positions % BLOCK_POSITIONS] = entries


def read(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A slot's first `length` keys and values, each as [head, position, size]."""
    blocks = cache[pages[: ceil_div(length, BLOCK_POSITIONS)]]
    keys, values = blocks.permute(2, 1, 0, 4, 3, 5).flatten(4).flatten(2, 3)[:, :, :length]
    return keys, values
