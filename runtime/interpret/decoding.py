"""What every executor's token loop has in common, and that loop for the CPU executor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mpk.runtime.interpret.sampling import GREEDY, Sampling, sample
from mpk.runtime.interpret.tensor_interpreter import TensorInterpreter

DIFFERENT_REQUESTS = "were given different tokens or steps; give all ranks the same"


class Row(NamedTuple):
    """Where one request stands."""

    token: int
    position: int
    slot: int
    wanted: int
    sampling: Sampling = GREEDY


class Segment(NamedTuple):
    """A piece of a prompt. It writes keys and values, and has no results."""

    slot: int
    position: int
    tokens: Sequence[int]


IDLE = -1
"""The slot of an idle row, in a step of segments."""

Listener = Callable[[list[list[int]]], bool]
"""Is shown every row's new tokens so far, and answers whether to go on."""


class InterpretedDecoder(TensorInterpreter):
    """Like a `DecodeKernel`, a call is one step: from (tokens, positions, slots) to (logits, next tokens)."""

    def generate(
        self,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None = None,
        segments: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """New tokens for each row, up to and including a stop token. The first step takes the `segments` too."""
        made: list[list[int]] = [[] for _ in rows]
        running = {index: row for index, row in enumerate(rows) if row.wanted}
        self.state.ranks.agree((rows, stop_tokens, segments), DIFFERENT_REQUESTS)
        for slot, first, tokens in segments:
            for position, token in enumerate(tokens, first):
                self(*torch.tensor([[token, position, slot]], dtype=torch.int32).T)
        while running:
            for index, row in running.copy().items():  # one by one, since torch's rounding depends on the batch
                logits, likeliest = self(*torch.tensor([row[:3]], dtype=torch.int32).T)
                token = sample(logits[0], int(likeliest), row.sampling, row.position)
                made[index].append(token)
                running[index] = row._replace(token=token, position=row.position + 1, wanted=row.wanted - 1)
                if row.wanted == 1 or token in stop_tokens:
                    del running[index]
            if any(self.state.ranks.numbers(listener is not None and not listener(made))):
                break
        return made
