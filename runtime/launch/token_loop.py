"""The kernel of a decode step, which loops over tokens: the host's side of include/mpk/loop/decode.cuh."""

import time
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import compress
from operator import attrgetter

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
POLL_SECONDS = 1e-4
WORD_BYTES = 4


class DecodeKernel(Kernel):
    """Under traffic most steps are launches of their own, so the GPU rests for as long as this code takes."""

    def __init__(self, module: ModuleOp, state: State, source: str | None = None, cubin: bytes | None = None) -> None:
        super().__init__(module, state, source, cubin)
        self._rows, self._width = self.layout.rows, self.layout.requests
        self._arguments = np.zeros((3, self._rows), np.int32)
        self._counting = np.arange(self._rows, dtype=np.int32)
        self._make_room_for_tokens(FIRST_STEPS)
        self._make_room_for_words(3 * self._rows + self._width)

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        self._arguments[:] = torch.stack(arguments).cpu().numpy()
        self._generate([1] * self._width, (), (), None, self._width)
        return self._results()

    def _results(self) -> list[torch.Tensor]:
        logits, tokens = (self.memories[0][buffer].clone() for buffer in self.layout.result_buffers())
        return [logits.reshape(self._width, -1), tokens.flatten()]

    def generate(
        self,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None = None,
        segments: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """Every row's new tokens, from one launch. Only a step of segments takes `segments`, or leaves rows idle."""
        *given, wanted, samplings, _ = zip(*rows, strict=True) if rows else [()] * len(Row._fields)
        arguments, first = self._arguments, len(rows)
        arguments[:, :first] = given
        for slot, position, tokens in segments:
            own, first = arguments[:, first : first + len(tokens)], first + len(tokens)
            own[0], own[1], own[2] = tokens, self._counting[: len(tokens)] + position, slot
        arguments[:2, first:], arguments[2, first:] = 0, IDLE
        return self._generate(wanted, samplings, stop_tokens, listener, len(rows))

    def steps_so_far(self, made: list[list[int]]) -> list[int]:
        """How many the latest launch has taken to make each row's tokens."""
        return list(map(len, made))

    def _generate(
        self,
        wanted: Sequence[int],
        samplings: Sequence[Sampling],
        stop_tokens: Sequence[int],
        listener: Listener | None,
        requests: int,
        appendix: bytes = b"",
    ) -> list[list[int]]:
        steps, idle = max(wanted, default=0), self._width - len(wanted)
        if (steps + 1) * self._width > len(self._new_tokens):
            self._make_room_for_tokens(steps)
        self._new_tokens[: (steps + 1) * self._width] = NOT_YET
        parts = [self._arguments.tobytes(), array("i", wanted).tobytes(), bytes(WORD_BYTES * idle)]
        if not all(map(attrgetter("greedy"), compress(samplings, wanted))):
            parts += [*map(attrgetter("packed"), samplings), GREEDY.packed * idle]
        words = b"".join([*parts, array("i", stop_tokens).tobytes(), appendix])
        if len(words) > len(self._staged_bytes):
            self._make_room_for_words(len(words) // WORD_BYTES)
        # The last launch has ended, so its copy has too.
        self._staged_bytes[: len(words)] = words
        self._requests.copy_(self._staged, non_blocking=True)
        fields = {
            "requests": (address := self._requests.data_ptr()),
            "stop_tokens": address + len(words) - len(appendix) - WORD_BYTES * len(stop_tokens),
            "stop_count": len(stop_tokens),
            "new_tokens": self._new_tokens.ctypes.data,
        }
        made: list[list[int]] = []
        self._run(fields, partial(self._follow, made, requests, steps, listener), words)
        return made

    def _follow(self, made: list[list[int]], rows: int, steps: int, listener: Listener | None) -> tuple[int, bool]:
        """Fills `made`. Once the end is near it waits for the kernel, which is prompter than polling."""
        made += [[] for _ in range(rows)]
        while not self.launcher.finished():
            done = self._collect(made)
            if listener and not listener(made):
                self._cancel[0] = 1
                break
            if done + 1 >= steps:
                break
            time.sleep(POLL_SECONDS)
        self.launcher.wait()
        done = self._collect(made)
        if listener:
            listener(made)
        # After a fault the kernel gives no token, so one from its last step shows that there was none.
        return max(done, 1), 0 < steps == done

    def _collect(self, made: list[list[int]]) -> int:
        """Gives the most tokens that a row has."""
        table, width = self._new_tokens.data, self._width
        for place, tokens in enumerate(made):
            while (token := table[len(tokens) * width + place]) != NOT_YET:
                tokens.append(token)
        return max(map(len, made), default=0)

    def _make_room_for_tokens(self, steps: int) -> None:
        """One more step's words stay NOT_YET, and end each row's tokens."""
        self._new_tokens = self._host_words((steps + 1) * self._width).numpy()

    def _make_room_for_words(self, count: int) -> None:
        self._staged, self._requests = self._host_words(count), self._words(count)
        self._staged_bytes = self._staged.numpy().view(np.uint8).data


Decoder = DecodeKernel | InterpretedDecoder
