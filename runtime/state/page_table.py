"""Keeps a device's page table in step with the pages that the host deals out."""

from collections.abc import Sequence

import torch


class PageTable:
    """An entry with no page leads to the page that has its slot's number, and so never to a request's."""

    def __init__(self, table: torch.Tensor) -> None:
        self._table = table
        self._staged = torch.empty(table.shape, dtype=table.dtype, device="cpu", pin_memory=table.is_cuda)
        self._entries = self._staged.numpy()
        self._entries[:] = [[slot] for slot in range(len(table))]
        self._pages: list[list[int]] = [[] for _ in table]
        table.copy_(self._staged)

    def set(self, pages: Sequence[Sequence[int]]) -> None:
        """Gives the first slots these pages, and the others none. Only the span of slots that change is copied."""
        changed = []
        for slot, old in enumerate(self._pages):
            if (new := list(pages[slot]) if slot < len(pages) else []) != old:
                kept = len(old) if new[: len(old)] == old else 0
                self._entries[slot, kept : len(new)] = new[kept:]
                self._entries[slot, len(new) : len(old)] = slot
                self._pages[slot] = new
                changed.append(slot)
        if changed:
            span = slice(changed[0], changed[-1] + 1)
            self._table[span].copy_(self._staged[span])
