"""The kernel of a decode step, which loops over tokens: the host's side of include/mpk/loop/decode.cuh."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp

from mpk.runtime.interpret.decoding import IDLE, InterpretedDecoder, Listener, Row, Segment
from mpk.runtime.interpret.sampling import GREEDY, Sampling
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
        self.new_tokens = self._host_words(FIRST_STEPS * self.layout.requests)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        self._generate(torch.stack(arguments).cpu().numpy(), [Row(0, 0, 0, 1)] * self.layout.requests, (), None)
        return self._results()

    def _results(self) -> list[torch.Tensor]:
        logits, tokens = (self.memories[0][buffer].clone() for buffer in self.layout.result_buffers())
        return [logits.reshape(self.layout.requests, -1), tokens.flatten()]

    def generate(
        self,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None = None,
        segments: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """Every row's new tokens, from one launch. Only a step of segments takes `segments`, or leaves rows idle."""
        arguments, first = np.zeros((3, self.layout.rows), np.int32), len(rows)
        arguments[2] = IDLE
        arguments.T[:first] = np.reshape([row[:3] for row in rows], (-1, 3))
        for slot, position, tokens in segments:
            own, first = arguments[:, first : first + len(tokens)], first + len(tokens)
            own[0], own[1], own[2] = tokens, np.arange(position, position + len(tokens)), slot
        return self._generate(arguments, rows, stop_tokens, listener)

    def _generate(
        self, arguments: np.ndarray, rows: Sequence[Row], stop_tokens: Sequence[int], listener: Listener | None
    ) -> list[list[int]]:
        """`arguments` are the first step's. Of the `rows`, only what they want counts."""
        steps, width = max((row.wanted for row in rows), default=0), self.layout.requests
        if steps * width > len(self.new_tokens):
            self.new_tokens = self._host_words(steps * width)
        table = self.new_tokens.numpy()[: steps * width].reshape(steps, width)
        table[:] = NOT_YET
        words = [*arguments.ravel().tolist(), *(row.wanted for row in rows), *[0] * (width - len(rows))]
        if not all(row.sampling.greedy for row in rows if row.wanted):
            settings = [*(row.sampling for row in rows), *[GREEDY] * (width - len(rows))]
            words += [word for sampling in settings for word in _words_of(sampling)]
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
        self._run(fields, collect, lambda: max([1, *map(len, made)]), (words, stop_tokens))
        return made


Decoder = DecodeKernel | InterpretedDecoder
