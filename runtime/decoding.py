"""What every executor's token loop has in common, and that loop for the CPU executor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from mpk.runtime.sampling import GREEDY, Sampling, sample
from mpk.runtime.tensor_interpreter import TensorInterpreter

PREFILL_CHUNK = 1024
"""Tokens in one pass of prefill: whole pages of the cache, and enough to keep the tensor cores busy."""
WIDEST_FOR_FULL_CHUNK = 16384
"""A model with a wider linear takes half as many, so that its activations stay within the working memory."""


class Row(NamedTuple):
    """Where one request stands."""

    token: int
    position: int
    slot: int
    wanted: int
    sampling: Sampling = GREEDY


Listener = Callable[[list[list[int]]], bool]
"""Is shown every row's new tokens so far, and answers whether to go on."""


class Decoder(Protocol):
    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        """One step, from (tokens, positions, slots) to (logits, next tokens)."""

    def generate(
        self, rows: Sequence[Row], stop_tokens: Sequence[int], listener: Listener | None = None
    ) -> list[list[int]]:
        """New tokens for each row, up to and including a stop token."""


class InterpretedDecoder(TensorInterpreter):
    def generate(
        self, rows: Sequence[Row], stop_tokens: Sequence[int], listener: Listener | None = None
    ) -> list[list[int]]:
        made: list[list[int]] = [[] for _ in rows]
        running = {index: row for index, row in enumerate(rows) if row.wanted}
        while running:
            logits, likeliest = self(*torch.tensor([row[:3] for row in running.values()], dtype=torch.int32).T)
            for (index, row), scores, best in zip(running.copy().items(), logits, likeliest.tolist(), strict=True):
                token = sample(scores, best, row.sampling, row.position)
                made[index].append(token)
                running[index] = row._replace(token=token, position=row.position + 1, wanted=row.wanted - 1)
                if row.wanted == 1 or token in stop_tokens:
                    del running[index]
            if listener and not listener(made):
                break
        return made


def prefill(
    interpreter: TensorInterpreter, tokens: Sequence[int], slot: int, goes_on: Callable[[], bool] = lambda: True
) -> bool:
    """Writes the keys and values of `tokens` into a slot of the cache. False if it was told to stop."""
    device = interpreter.state.device
    ids = torch.tensor(tokens, dtype=torch.int32, device=device)
    positions = torch.arange(len(tokens), dtype=torch.int32, device=device)
    size = PREFILL_CHUNK if interpreter.widest <= WIDEST_FOR_FULL_CHUNK else PREFILL_CHUNK // 2
    for start in range(0, len(tokens), size):
        if not goes_on():
            return False
        chunk = slice(start, start + size)
        interpreter(ids[chunk], positions[chunk], torch.full_like(ids[chunk], slot))
    return True
