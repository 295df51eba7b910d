"""The kernel of a decode step, which loops over tokens: the host's side of include/mpk/loop/decode.cuh."""

import struct
from collections.abc import Sequence

import torch
from xdsl.dialects.builtin import ModuleOp

from mpk.runtime.interpret.decoding import InterpretedDecoder, Listener, Row
from mpk.runtime.interpret.sampling import Sampling
from mpk.runtime.launch.kernel import Kernel
from mpk.runtime.state.storage import State

NOT_YET = -1
FIRST_STEPS = 1024
"""The buffer of new tokens has room for this many, and grows for a longer launch."""


def _words_of(sampling: Sampling) -> tuple[int, ...]:
    """As `Sampling` in include/mpk/loop/sample.cuh."""
    top_k = sampling.top_k if sampling.top_k < 2**31 else 0
    fields = sampling.inverse_temperature, top_k, sampling.top_p, *sampling.seed_words
    return struct.unpack("5i", struct.pack("fifII", *fields))


class DecodeKernel(Kernel):
    def __init__(self, module: ModuleOp, state: State, source: str | None = None, cubin: bytes | None = None) -> None:
        super().__init__(module, state, source, cubin)
        self.new_tokens = self._host_words(FIRST_STEPS * self.layout.rows)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        rows = [Row(int(token), int(position), int(slot), 1) for token, position, slot in zip(*arguments, strict=True)]
        self.generate(rows, ())
        return self._results()

    def _results(self) -> list[torch.Tensor]:
        logits, tokens = (self.memories[0][buffer].clone() for buffer in self.layout.result_buffers())
        return [logits.reshape(self.layout.rows, -1), tokens.flatten()]

    def generate(
        self, rows: Sequence[Row], stop_tokens: Sequence[int], listener: Listener | None = None
    ) -> list[list[int]]:
        """Every row's new tokens, from one launch."""
        steps = max(row.wanted for row in rows)
        if steps * len(rows) > len(self.new_tokens):
            self.new_tokens = self._host_words(steps * len(rows))
        table = self.new_tokens.numpy()[: steps * len(rows)].reshape(steps, len(rows))
        table[:] = NOT_YET
        words = [value for field in zip(*(row[:4] for row in rows), strict=True) for value in field]
        if not all(row.sampling.greedy for row in rows if row.wanted):
            words += [word for row in rows for word in _words_of(row.sampling)]
        requests = torch.tensor([*words, *stop_tokens], dtype=torch.int32, device=self.state.device)
        made: list[list[int]] = [[] for _ in rows]

        def collect() -> bool:
            for index, tokens in enumerate(made):
                while len(tokens) < steps and (token := int(table[len(tokens), index])) != NOT_YET:
                    tokens.append(token)
            return listener is not None and not listener(made)

        fields = {
            "requests": requests.data_ptr(),
            "stop_tokens": requests.data_ptr() + requests.element_size() * len(words),
            "stop_count": len(stop_tokens),
            "new_tokens": self.new_tokens.data_ptr(),
        }
        self._run(fields, collect, lambda: max(map(len, made)), (words, stop_tokens))
        return made


Decoder = DecodeKernel | InterpretedDecoder
