"""Copies between attached KV caches, [request, position, head, size], and a kernel's paged ones."""

from collections.abc import Iterator, Mapping

import torch
from xdsl.dialects import func

from mpk.dialects.worker import BLOCK_POSITIONS
from mpk.runtime.state.storage import State, is_cache, symbols_in

CHUNK_POSITIONS = 1024
"""Bounds the memory that a copy takes on its way."""


class Caches:
    """All layers of a loop go at once, since a call's cost on the host is in the number of torch ops."""

    def __init__(self, function: func.FuncOp, state: State, attached: Mapping[str, list[torch.Tensor]]) -> None:
        """`attached` has the keys and the values for each cache's name."""
        self.page_table = state.page_table.long()
        self.blocks = [
            (
                # [page, position in it, layer, key or value, head, size / 8, 8]
                state[op].permute(1, 5, 0, 3, 2, 4, 6),
                [tensor for (name,) in op.recipe.sources_by_layer() for tensor in attached[name]],
            )
            for op in symbols_in(function)
            if is_cache(op)
        ]

    def copy_in(self, row: int, stop: int) -> None:
        for chunk, places in self._chunks(row, 0, stop):
            for paged, attached in self.blocks:
                entries = torch.stack([tensor[row, chunk] for tensor in attached], dim=1)
                paged[places] = entries.to(paged).view(-1, *paged.shape[2:])

    def copy_out(self, row: int, start: int, stop: int) -> None:
        for chunk, places in self._chunks(row, start, stop):
            for paged, attached in self.blocks:
                entries = paged[places].flatten(4).flatten(1, 2).transpose(0, 1).contiguous()
                torch._foreach_copy_([tensor[row, chunk] for tensor in attached], entries.unbind())

    def _chunks(self, row: int, start: int, stop: int) -> Iterator[tuple[slice, tuple[torch.Tensor, torch.Tensor]]]:
        for first in range(start, stop, CHUNK_POSITIONS):
            last = min(first + CHUNK_POSITIONS, stop)
            positions = torch.arange(first, last, device=self.page_table.device)
            yield slice(first, last), (self.page_table[row, positions // BLOCK_POSITIONS], positions % BLOCK_POSITIONS)
