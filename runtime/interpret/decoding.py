"""What every executor's token loop has in common, and the CPU executor's reading of `mpk_loop`."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects import func
from xdsl.ir import Operation

from mpk.common.errors import Error
from mpk.dialects import loop
from mpk.dialects.meaning import Evaluator
from mpk.runtime.interpret.sampling import GREEDY, Sampling, sample
from mpk.runtime.interpret.tensor_interpreter import TensorInterpreter
from mpk.runtime.state.storage import State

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

    def __init__(self, function: func.FuncOp, state: State) -> None:
        super().__init__(function, state)
        self.loop = loop.loop_of(function)

    def generate(
        self,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None = None,
        segments: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """New tokens for each row, from a run of the step's loop. The first step takes the `segments` too."""
        self.state.ranks.agree((rows, stop_tokens, segments), DIFFERENT_REQUESTS)
        assert self.loop is not None
        launch = _Launch(self, rows, stop_tokens, listener, segments)
        launch.step(self.loop)
        return launch.made


class _Entry(NamedTuple):
    """A row of a batch."""

    token: int
    position: int
    slot: int
    request: int | None


class _Launch(Evaluator):
    """The meaning of the `mpk_loop` ops. Logits and tokens are kept by request."""

    def __init__(
        self,
        decoder: InterpretedDecoder,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None,
        segments: Sequence[Segment],
    ) -> None:
        super().__init__(decoder.algebra)
        self.decoder, self.stop_tokens, self.listener = decoder, stop_tokens, listener
        self.made: list[list[int]] = [[] for _ in rows]
        self.running = {request: row for request, row in enumerate(rows) if row.wanted}
        self.prompts = [
            _Entry(token, position, slot, None)
            for slot, first, tokens in segments
            for position, token in enumerate(tokens, first)
        ]

    def step(self, op: Operation, *inputs: Any) -> Sequence[Any]:
        match op:
            case loop.ServeOp():
                while self.running or self.prompts:
                    self.block(op.body.block)
            case loop.PhaseOp() if self.running or self.prompts:
                self.block(op.body.block)
            case loop.PageTableOp():
                return [self.decoder.state.page_table]
            case loop.BatchOp():
                return [[*(_Entry(*row[:3], request) for request, row in self.running.items()), *self.prompts]]
            case loop.SegmentsOp():  # each row then comes after those whose keys it needs
                return [sorted(inputs[0], key=lambda entry: (entry.slot, entry.position))]
            case loop.CallOp():
                if self.prompts and not isinstance(op.rows.type, loop.SegmentsType):
                    raise Error(f"pieces of prompts need a loop whose {op.name} takes an mpk_loop.segments")
                return self.call(*inputs)
            case loop.SampleOp():
                (_, logits, likeliest), rows = inputs, self.running.items()
                return [{n: sample(logits[n], likeliest[n], row.sampling, row.position) for n, row in rows}]
            case loop.IsStopOp():
                return [{request for request, token in inputs[0].items() if token in self.stop_tokens}]
            case loop.CommitOp():
                self.commit(*inputs[1:])
        return []

    def call(self, rows: list[_Entry], *pages: torch.Tensor) -> tuple[dict[int, torch.Tensor], dict[int, int]]:
        logits, tokens = {}, {}
        for *arguments, request in rows:  # one by one, since torch's rounding depends on the batch
            scores, likeliest = self.decoder(*torch.tensor([arguments], dtype=torch.int32).T, *pages)
            if request is not None:
                logits[request], tokens[request] = scores[0], int(likeliest)
        return logits, tokens

    def commit(self, tokens: dict[int, int], ends: Container[int] = ()) -> None:
        for request, row in list(self.running.items()):
            self.made[request].append(token := tokens[request])
            self.running[request] = row._replace(token=token, position=row.position + 1, wanted=row.wanted - 1)
            if row.wanted == 1 or request in ends:
                del self.running[request]
        self.prompts = []  # a kernel repeats them, which writes the same keys and values again
        if any(self.decoder.state.ranks.numbers(self.listener is not None and not self.listener(self.made))):
            self.running.clear()
