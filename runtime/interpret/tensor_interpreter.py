"""Runs the tensor dialect with torch's own kernels: the CPU executor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from mpk.common.errors import UnsupportedError
from mpk.dialects import program, tensor
from mpk.dialects.by_trip import as_on_trip, excepted_trips
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.traits import Stateful, holds
from mpk.dialects.types import element_of
from mpk.runtime.interpret.torch_attention import SlotRows, by_slot
from mpk.runtime.interpret.torch_kernels import cast, torch_kernel
from mpk.runtime.state.storage import State, dtype_of

Step = Callable[[list["_Call"]], None]
"""Runs one op for each of this process's ranks."""


class TensorInterpreter:
    def __init__(self, function: func.FuncOp, state: State) -> None:
        self.function = function
        self.state = state
        self.returned = program.returned_by(function)
        self.steps = self._plan(function.body.block, set(self.returned))

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        calls = [_Call(dict(zip(self.function.args, arguments, strict=True)), {}) for _ in self.state.ranks.own]
        with torch.no_grad():
            for step in self.steps:
                step(calls)
        return [calls[0].values[value] for value in self.returned]

    def _plan(self, block: Block, needed: set[SSAValue]) -> list[Step]:
        """One closure for each op that matters. `needed` grows by the values that they use."""
        steps = []
        for op in reversed(list(block.ops)[:-1]):
            if not needed.isdisjoint(op.results) or holds(op, Stateful):
                needed.update(op.operands)
                steps.append(self._region_step(op, needed) if isinstance(op, tensor.RegionOp) else self._step(op))
        return steps[::-1]

    def _region_step(self, op: tensor.RegionOp, needed: set[SSAValue]) -> Step:
        yielded, initial, arguments, results = (
            tuple(v) for v in (op.yielded, op.operands, op.body.block.args, op.results)
        )
        needed.update(yielded)
        body = self._plan(op.body.block, needed)
        temporaries = [value for inner in op.body.ops for value in inner.results]
        dtypes = [dtype_of(element_of(value)) for value in results]
        trips = op.trips.value.data if isinstance(op, tensor.RepeatOp) else None

        def run(calls: list[_Call]) -> None:
            carried = [[call.values[value] for value in initial] for call in calls]
            for trip in range(trips or 1):
                for call, values in zip(calls, carried, strict=True):
                    call.trip = trip if trips else call.trip
                    call.values.update(zip(arguments, values, strict=True))
                for step in body:
                    step(calls)
                carried = [list(map(cast, map(call.values.__getitem__, yielded), dtypes)) for call in calls]
            for call, values in zip(calls, carried, strict=True):
                for value in temporaries:
                    call.values.pop(value, None)
                call.values.update(zip(results, values, strict=True))

        return run

    def _step(self, op: Operation) -> Step:
        if isinstance(op, tensor.CollectiveOp):
            return partial(self._join, op)
        own = [self._step_of_rank(op, state) for state in self.state.of_each_rank()]

        def run(calls: list[_Call]) -> None:
            for step, call in zip(own, calls, strict=True):
                step(call)

        return run

    def _join(self, op: tensor.CollectiveOp, calls: list[_Call]) -> None:
        joined = self.state.ranks.join(op, *(call.values[op.input] for call in calls))
        dtype = torch.float32 if isinstance(op.parent_op(), tensor.FusedOp) else dtype_of(element_of(op.result))
        for call in calls:
            call.values[op.result] = cast(joined, dtype)

    def _step_of_rank(self, op: Operation, state: State) -> Callable[[_Call], None]:
        if isinstance(op, SymbolOp):
            layers, layered, symbol = state.layers(op), op.layered, op.results[0]
            return lambda call: call.values.__setitem__(symbol, layers[call.trip if layered else 0])
        if not isinstance(op, tensor.ValueOp):
            raise UnsupportedError(f"{op.name} is not an mpk op, so mpk cannot run it")
        operands, result, dtype = tuple(op.operands), op.result, dtype_of(element_of(op.result))
        # As a kernel does. On a GPU, wider values would cost time and memory.
        if self.state.device.type == "cpu" and isinstance(op.parent_op(), tensor.FusedOp) and dtype.is_floating_point:
            dtype = torch.float32
        compute = None if isinstance(op, tensor.AttentionOp) else torch_kernel(op, dtype)
        if compute and excepted_trips(op):
            return lambda call: call.values.__setitem__(result, torch_kernel(as_on_trip(op, call.trip), dtype)())

        def run(call: _Call) -> None:
            inputs = [call.values[value] for value in operands]
            output = compute(*inputs) if compute else self._attend(op, call, *inputs)
            call.values[result] = cast(output, dtype)

        return run

    def _attend(self, op: Any, call: _Call, *inputs: torch.Tensor) -> torch.Tensor:
        query, key, value, cache, positions, slots = inputs
        if (op.positions, op.slots) not in call.sequences:
            call.sequences[op.positions, op.slots] = by_slot(positions, slots, self.state.page_table)
        output = torch.empty_like(query, dtype=cache.dtype)
        for sequence in call.sequences[op.positions, op.slots]:
            output[sequence.rows] = sequence.attend(as_on_trip(op, call.trip), cache, query, key, value)
        return output


@dataclass
class _Call:
    values: dict[SSAValue, torch.Tensor]
    sequences: dict[tuple[SSAValue, SSAValue], list[SlotRows]]
    trip: int = 0
