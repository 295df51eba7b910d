"""Keeps the rows of a loaded model's RoPE tables right for the work at hand."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from mpk.dialects.types import ceil_div
from mpk.frontend.causal_lm.rope import RopeTables
from mpk.runtime.state.storage import State

BLOCK = 64
"""Dynamic scaling's rows are slow to compute, so they are made this many at a time, when a step first needs one."""


class RopeRows:
    def __init__(self, rope: RopeTables, context: int) -> None:
        self._rope, self._context = rope, context
        self._first_late = ready = int(min(context, rope.grows_from))
        self.tables = {
            name: F.pad(table, (0, 0, 0, context - ready), value=math.nan)
            for name, table in rope.compute(ready).items()
        }
        """For decode steps, on the host."""
        self._missing = set(range(ceil_div(context - ready, BLOCK)))

    def own_positions(self, length: int) -> int:
        """How many first positions a pass over `length` tokens turns otherwise than decode steps do."""
        if not self._rope.regime(length):
            return 0
        return length - 1 if length > self._rope.grows_from else int(self._rope.switch)

    def prepare(self, state: State, spans: Iterable[tuple[int, int]]) -> None:
        """For decode steps. A span is a first position and a count."""
        for position, count in spans if self._missing else ():
            first = position - self._first_late
            for block in self._missing.intersection(range(first // BLOCK, ceil_div(first + count, BLOCK))):
                start = self._first_late + block * BLOCK
                made = self._rope.compute(min(start + BLOCK, self._context), start)
                for name, table in made.items():
                    self.tables[name][start : start + BLOCK] = table
                _write(state, start, made)
                self._missing.remove(block)

    @contextmanager
    def in_one_pass(self, state: State, start: int, stop: int, length: int) -> Iterator[None]:
        """Meanwhile RoPE turns those positions as in one pass over `length` tokens, not as in decode steps."""
        tables = self._rope.in_one_pass(start, stop, length) if self._rope.regime(length) else {}
        try:
            _write(state, start, tables)
            yield
        finally:
            _write(state, start, {name: self.tables[name][start:stop] for name in tables})


def _write(state: State, start: int, tables: Mapping[str, torch.Tensor]) -> None:
    for name, rows in tables.items():
        for memory in state.copies_of(name):
            memory[start : start + len(rows)] = rows
