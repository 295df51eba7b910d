"""Keeps a device's page table in step with the pages that the host deals out."""

from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np
import torch


class PageTable:
    """An entry with no page leads to one of the first `spare` pages, by its slot's number, and never to a request's."""

    def __init__(self, table: torch.Tensor, spare: int) -> None:
        self._entries, self._pitch, self._spare = table.view(-1), table.shape[1], spare
        self._pages: list[list[int]] = [[] for _ in table]
        table.copy_(torch.arange(len(table), device=table.device)[:, None] % spare)

    def set(self, pages: Sequence[Sequence[int]]) -> None:
        """Gives the first slots these pages, and the others none. Only the entries that change are copied."""
        places: list[int] = []
        entries: list[int] = []
        for slot, (given, old) in enumerate(zip(chain(pages, repeat([])), self._pages, strict=False)):
            if given != old:
                self._pages[slot] = new = list(given)
                kept = len(old) if new[: len(old)] == old else 0
                places += range(slot * self._pitch + kept, slot * self._pitch + max(len(new), len(old)))
                entries += new[kept:] + [slot % self._spare] * (len(old) - len(new))
        if places:
            index, values = torch.from_numpy(np.array([places, entries], np.int32)).to(self._entries.device).unbind()
            self._entries.index_put_((index,), values)
