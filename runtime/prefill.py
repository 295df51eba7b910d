"""Writes a prompt's keys and values into the cache, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from xdsl.dialects import func

from mpk.errors import Error
from mpk.passes.resources import BLOCK_POSITIONS
from mpk.runtime.state import State
from mpk.runtime.tensor_interpreter import TensorInterpreter

CHUNK = 1024
"""Tokens in one pass: enough to keep the tensor cores busy, and few enough not to stall other requests."""
WIDEST_FOR_FULL_CHUNK = 16384
"""A model with a wider linear takes half as many, so that its activations stay within the working memory."""


class Prefiller:
    """Chunks start at multiples of `chunk`, so a full chunk's bits depend only on the tokens up to its end."""

    def __init__(self, function: func.FuncOp, state: State, chunk: int | None = None) -> None:
        self.state = state
        self.interpreter = TensorInterpreter(function, state, results=False)
        self.chunk = chunk or (CHUNK if self.interpreter.widest <= WIDEST_FOR_FULL_CHUNK else CHUNK // 2)
        if self.chunk % BLOCK_POSITIONS:
            raise Error(f"a chunk of prefill must be a multiple of {BLOCK_POSITIONS} tokens, not {chunk}")

    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> None:
        """At most `chunk` tokens, the first at position `start`. On a GPU it may return before they are done."""
        if not tokens:
            return
        ids = torch.tensor(tokens, dtype=torch.int32, device=self.state.device)
        positions = torch.arange(start, start + len(tokens), dtype=torch.int32, device=self.state.device)
        self.interpreter(ids, positions, torch.full_like(ids, slot))

    def run(self, tokens: Sequence[int], slot: int, goes_on: Callable[[], bool] = lambda: True) -> bool:
        """All of `tokens`, from position 0. False if it was told to stop."""
        for start in range(0, len(tokens), self.chunk):
            if not goes_on():
                return False
            self.run_chunk(tokens[start : start + self.chunk], start, slot)
        return True

    def warm_up(self, slot: int) -> None:
        """Pays now for what a GPU's first prompts would wait for. It overwrites the slot's pages."""
        if self.state.device.type == "cuda":
            self.run([0] * min(self.state.context, self.chunk + BLOCK_POSITIONS), slot)
