"""Runs the tensor dialect with torch's own kernels: the CPU executor, and prefill on any device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from xdsl.dialects import func
from xdsl.dialects.builtin import f32
from xdsl.ir import Block, Operation, SSAValue

from mpk.dialects import program, tensor
from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.shapes import element_of, shape_of
from mpk.dialects.symbols import SymbolOp
from mpk.errors import UnsupportedError
from mpk.passes.resources import MAX_ROWS
from mpk.runtime.state import State, dtype_of
from mpk.runtime.torch_attention import SlotRows, by_slot

# cuDNN's attention does not repeat its results from run to run.
REPEATABLE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

WIDENED_ELEMENTS = 2**20
"""How much of a weight the CPU turns into float32 at a time: little enough to stay in its cache."""

Step = Callable[["_Call"], None]


def torch_function(name: str) -> Callable[..., torch.Tensor]:
    function: Callable[..., torch.Tensor] = getattr(torch.ops.aten, FUNCTIONS[name].aten)
    return function


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    front, back = x.chunk(2, dim=-1)
    return torch.cat([-back, front], dim=-1)


class TensorInterpreter:
    def __init__(self, function: func.FuncOp, state: State, *, results: bool = True) -> None:
        """Without `results`, it runs only what the KV cache depends on."""
        self.function = function
        self.state = state
        self.returned = program.returned_by(function) if results else []
        self.widest = 0
        """The most columns that any of its linears makes."""
        self.steps = self._plan(function.body.block, set(self.returned))

    def __call__(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        call = _Call(dict(zip(self.function.args, arguments, strict=True)), {})
        with torch.no_grad(), sdpa_kernel(REPEATABLE_ATTENTION):
            for step in self.steps:
                step(call)
        return [call.values[value] for value in self.returned]

    def _plan(self, block: Block, needed: set[SSAValue]) -> list[Step]:
        """One closure for each op that matters. `needed` grows by the values that they use."""
        steps = []
        for op in reversed(list(block.ops)[:-1]):
            if not needed.isdisjoint(op.results) or any(isinstance(inner, tensor.AttentionOp) for inner in op.walk()):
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

        def run(call: _Call) -> None:
            values = [call.values[value] for value in initial]
            for trip in range(trips or 1):
                call.trip = trip if trips else call.trip
                call.values.update(zip(arguments, values, strict=True))
                for step in body:
                    step(call)
                values = [_cast(call.values[value], dtype) for value, dtype in zip(yielded, dtypes, strict=True)]
            for value in temporaries:
                call.values.pop(value, None)
            call.values.update(zip(results, values, strict=True))

        return run

    def _step(self, op: Operation) -> Step:
        if isinstance(op, SymbolOp):
            layers, layered, symbol = self.state.layers(op), op.layered, op.results[0]
            return lambda call: call.values.__setitem__(symbol, layers[call.trip if layered else 0])
        if not isinstance(op, tensor.ValueOp):
            raise UnsupportedError(f"{op.name} is not an mpk op, so mpk cannot run it")
        if isinstance(op, tensor.LinearOp):
            self.widest = max(self.widest, shape_of(op.result)[1])
        operands, result, dtype = tuple(op.operands), op.result, dtype_of(element_of(op.result))
        # As a kernel does. On a GPU this is only prefill, where wider values would cost time and memory.
        if self.state.device.type == "cpu" and isinstance(op.parent_op(), tensor.FusedOp) and dtype.is_floating_point:
            dtype = torch.float32
        compute = None if isinstance(op, tensor.AttentionOp) else torch_kernel(op, dtype)

        def run(call: _Call) -> None:
            inputs = [call.values[value] for value in operands]
            output = compute(*inputs) if compute else self._attend(op, call, *inputs)
            call.values[result] = _cast(output, dtype)

        return run

    def _attend(self, op: Any, call: _Call, *inputs: torch.Tensor) -> torch.Tensor:
        query, key, value, cache, positions, slots = inputs
        if (op.positions, op.slots) not in call.sequences:
            call.sequences[op.positions, op.slots] = by_slot(positions, slots, self.state.page_table)
        output = torch.empty_like(query, dtype=cache.dtype)
        for sequence in call.sequences[op.positions, op.slots]:
            output[sequence.rows] = sequence.attend(op, cache, query, key, value)
        return output


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Faster than `to` when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def torch_kernel(op: tensor.ValueOp, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    shape = shape_of(op.result)
    match op:
        case tensor.ConstantOp():
            constant = torch.tensor(op.value.value.data, dtype=dtype)
            return lambda: constant
        case tensor.MapOp():
            function = torch_function(op.function.data)
            return (
                (lambda *inputs: function(*(_cast(x, dtype) for x in inputs))) if dtype == torch.float32 else function
            )
        case tensor.MeanOp():
            return lambda x: x.mean(-1, keepdim=True, dtype=torch.float32)
        case tensor.ReshapeOp():
            return lambda x: x.reshape(-1, *shape[1:])
        case tensor.SliceOp():
            start = op.start.value.data
            return lambda x: x[..., start : start + shape[-1]]
        case tensor.ConcatOp():
            return lambda *inputs: torch.cat(inputs, dim=-1)
        case tensor.GatherOp():
            return lambda table, indices: table.index_select(0, indices)
        case tensor.LinearOp():
            # Logits leave as float32. Rounded on the way, the best few would often tie.
            group = parent if isinstance(parent := op.parent_op(), tensor.FusedOp) else op
            return partial(_linear, wide=any(element_of(result) == f32 for result in group.results))
        case tensor.NormOp():
            norm, eps = F.rms_norm if isinstance(op, tensor.RmsNormOp) else F.layer_norm, op.eps.value.data
            return lambda x: norm(x.float(), shape[-1:], eps=eps)
        case tensor.RopeOp():
            return partial(_rope, op.turned)
        case tensor.ArgmaxOp():
            return lambda x: x.argmax(-1)
    raise AssertionError(op.name)


def _rope(width: int, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    if width < x.shape[-1]:
        return torch.cat([_rope(width, x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return torch.addcmul(x.float() * cos, rotate_half(x), sin)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, wide: bool) -> torch.Tensor:
    """With `wide`, the CPU does not round the products to the weight's type."""
    x, narrow_bias = x.to(weight.dtype), bias if bias is None else bias.to(weight.dtype)
    if not x.is_cpu or (len(x) == 1 and not wide):
        return F.linear(x, weight, narrow_bias)
    # A decode step goes row by row, so that the order of a sum does not depend on the batch.
    decoding = len(x) <= MAX_ROWS
    if decoding and not wide:
        return torch.cat([F.linear(row, weight, narrow_bias) for row in x.split(1)])
    # Widening the weight slows one row down, but most CPUs multiply many rows several times faster in float32.
    groups = x.float().split(1 if decoding else len(x))
    parts = (part.float() for part in weight.split(max(1, WIDENED_ELEMENTS // weight.shape[1])))
    products = [[F.linear(group, part) for group in groups] for part in parts]
    y = torch.cat([torch.cat(columns, dim=1) for columns in zip(*products, strict=True)])
    return y if bias is None else y.add_(bias)


@dataclass
class _Call:
    values: dict[SSAValue, torch.Tensor]
    sequences: dict[tuple[SSAValue, SSAValue], list[SlotRows]]
    trip: int = 0
