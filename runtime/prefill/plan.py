"""A decode step as the shortest list of torch calls that fills the cache for many tokens at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from mpk.common.errors import UnsupportedError
from mpk.dialects import tensor
from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.meaning import Evaluator
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.types import element_of, shape_of
from mpk.passes.base import users_of
from mpk.runtime.interpret import torch_kernels
from mpk.runtime.prefill.attention import Chunk
from mpk.runtime.state import paged_cache
from mpk.runtime.state.storage import State, dtype_of


@dataclass(eq=False, slots=True)
class _Call:
    """Operands and results are indices into the list of values."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    result: int
    last_used: list[int] = field(default_factory=list)
    joins: bool = False


class Plan(Evaluator):
    """Loops are unrolled, so that what all layers share is made once, and the last layer stops at its cache.

    Values have the types that the IR gives them, and each is freed at its last use. To make the plan, the
    function is evaluated with indices into the list of values in place of tensors.
    """

    CHUNK = 3
    """The index of the `Chunk`, after the function's arguments."""

    def __init__(self, function: func.FuncOp, state: State) -> None:
        super().__init__(torch_kernels.TorchAlgebra(state.device))
        self.state = state
        self._values: list[Any] = [None] * (self.CHUNK + 1)
        self._calls: list[_Call] = []
        self._known: dict[object, int] = {}
        self._overwritable: set[SSAValue] = set()
        self.block(function.body.block, range(self.CHUNK))
        self._prune()

    def __call__(self, tokens: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor, chunk: Chunk) -> None:
        values = [tokens, positions, slots, chunk, *self._values[self.CHUNK + 1 :]]
        for call in self._calls:
            values[call.result] = call.function(*[values[operand] for operand in call.operands])
            for operand in call.last_used:
                values[operand] = None

    @staticmethod
    def in_step(plans: Sequence[Plan], arguments: Sequence[object]) -> None:
        """Runs the plans of ranks that are side by side, which meet at every collective op."""
        each = [[*arguments, *plan._values[Plan.CHUNK + 1 :]] for plan in plans]
        for calls in zip(*(plan._calls for plan in plans), strict=True):
            inputs = [[values[n] for n in call.operands] for call, values in zip(calls, each, strict=True)]
            joined = calls[0].function(*(own[0] for own in inputs)) if calls[0].joins else None
            for call, values, own in zip(calls, each, inputs, strict=True):
                values[call.result] = joined if call.joins else call.function(*own)
                for operand in call.last_used:
                    values[operand] = None

    def _prune(self) -> None:
        needed: set[int] = set()
        kept = []
        for call in reversed(self._calls):
            if call.result in needed or call.function is Chunk.store:
                call.last_used = list(set(call.operands) - needed)
                needed.update(call.operands)
                kept.append(call)
        self._calls = kept[::-1]

    def _constant(self, value: object) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _call(self, function: Callable[..., Any], *operands: int) -> int:
        self._calls.append(_Call(function, operands, self._constant(None)))
        return self._calls[-1].result

    def step(self, op: Operation, *operands: int) -> Sequence[int]:
        if isinstance(op, SymbolOp):
            return [self._symbol(op, self.trip if op.layered else 0)]
        if isinstance(op, tensor.ValueOp):
            return [self._value(op, *operands)]
        if not isinstance(op, tensor.RegionOp):
            raise UnsupportedError(f"{op.name} is not an mpk op, so mpk cannot run it")
        return super().step(op, *operands)

    def _symbol(self, op: SymbolOp, layer: int) -> int:
        if op.recipe.encoding:  # decoded when it is needed, and dropped after
            return self._call(partial(self.state.layers(op).__getitem__, layer))
        if (op, layer) not in self._known:
            self._known[op, layer] = self._constant(self.state[op][layer])
        return self._known[op, layer]

    def _value(self, op: tensor.ValueOp, *operands: int) -> int:
        source = op.operands[0].owner if operands else None
        match op:
            case tensor.AttentionOp():
                entries = self._constant(paged_cache.by_position(self._values[operands[3]]))
                stored = self._call(Chunk.store, self.CHUNK, entries, *operands[1:3])
                own = self._constant(as_on_trip(op, self.trip))
                averages = self._call(Chunk.attend, self.CHUNK, own, entries, operands[0], stored)
                return self._call(partial(torch_kernels.cast, dtype=_dtype(op.result)), averages)
            case tensor.ConstantOp():
                op = as_on_trip(op, self.trip)
            case tensor.MapOp() if op.function.data == "where" and isinstance(source, tensor.ConstantOp):
                taken = 1 if as_on_trip(source, self.trip).value.value.data else 2
                if op.inputs[taken].type == op.result.type:
                    return operands[taken]
            case tensor.CollectiveOp():
                joined = self._call(partial(self.state.ranks.join, op), *operands)
                self._calls[-1].joins = True
                return self._call(partial(torch_kernels.cast, dtype=_dtype(op.result)), joined)
            case tensor.LinearOp():
                return self._linear(op, op.result, 0)
            case tensor.SliceOp() if isinstance(source, tensor.LinearOp) and _is_only_sliced(source):
                # A matmul for each slice, since torch's fast kernels need contiguous operands.
                return self._linear(source, op.result, op.start.value.data)
            case tensor.MapOp() if (index := self._norm_with_gain(op) or self._in_place(op)) is not None:
                return index
            case tensor.RopeOp() if _turns_whole_heads(op):
                tables = self._once(_rope_tables, _rope_tables, *operands[1:])
                return self._call(_rope, operands[0], tables)
        return self._once(op, _typed_kernel(op, _dtype(op.result)), *operands)

    def _once(self, meaning: object, function: Callable[..., Any], *operands: int) -> int:
        if (key := (meaning, *operands)) not in self._known:
            self._known[key] = self._call(function, *operands)
        return self._known[key]

    def _linear(self, op: tensor.LinearOp, result: SSAValue, start: int) -> int:
        x, *parameters = (self.values[operand] for operand in op.operands)
        columns = slice(start, start + shape_of(result)[1])
        parts = [
            self._call(lambda whole: whole[columns], index)
            if self._values[index] is None
            else self._constant(self._values[index][columns])
            for index in parameters
        ]
        plain = self.state.device.type == "cuda" and len(set(map(_dtype, (*op.operands, result)))) == 1
        self._overwritable.add(result)
        return self._call(F.linear if plain else _typed_kernel(op, _dtype(result)), x, *parts)

    def _norm_with_gain(self, op: tensor.MapOp) -> int | None:
        for normed, gain in (op.inputs, op.inputs[::-1]) if op.function.data == "mul" else ():
            norm, width = normed.owner, shape_of(normed)[-1:]
            if isinstance(norm, tensor.RmsNormOp | tensor.LayerNormOp) and shape_of(gain) == width:
                if len({_dtype(value) for value in (norm.input, gain, op.result)}) > 1:
                    return None
                function = torch.rms_norm if isinstance(norm, tensor.RmsNormOp) else torch.layer_norm
                operands = self.values[norm.input], self._constant(width), self.values[gain]
                return self._call(partial(function, eps=norm.eps.value.data), *operands)
        return None

    def _in_place(self, op: tensor.MapOp) -> int | None:
        """Overwrites a product that nothing else reads."""
        name = op.function.data
        method = FUNCTIONS[name].aten + "_"
        function = getattr(torch.Tensor, method, None) or getattr(torch.ops.aten, method, None)  # the quicker first
        for first, *others in (op.inputs, op.inputs[::-1]) if name in ("add", "mul") else (op.inputs,):
            own = first in self._overwritable and first.has_one_use() and first.owner.parent is op.parent
            if function and own and first.type == op.result.type:
                self._overwritable.add(op.result)
                return self._call(function, *(self.values[operand] for operand in (first, *others)))
        return None


def _dtype(value: SSAValue) -> torch.dtype:
    return dtype_of(element_of(value))


def _is_only_sliced(op: tensor.LinearOp) -> bool:
    return all(isinstance(user, tensor.SliceOp) for user in users_of(op))


def _typed_kernel(op: tensor.ValueOp, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    compute = torch_kernels.torch_kernel(op, dtype)
    return lambda *inputs: torch_kernels.cast(compute(*inputs), dtype)


def _turns_whole_heads(op: tensor.RopeOp) -> bool:
    uniform = {(_dtype(value), shape_of(value)[-1:]) for value in (*op.operands, op.result)}
    return uniform == {(_dtype(op.result), (op.turned,))}


def _rope_tables(cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What the front and the back half of a head add to each half of the result, as [..., half, column]."""
    (cos_front, cos_back), (sin_front, sin_back) = (x.chunk(2, -1) for x in torch.broadcast_tensors(cos, sin))
    return torch.stack([cos_front, sin_back], -2), torch.stack([-sin_front, cos_back], -2)


def _rope(x: torch.Tensor, tables: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    front, back = x.unsqueeze(-2).chunk(2, -1)
    return (front * tables[0]).addcmul_(back, tables[1]).flatten(-2)
