"""What each op of the tensor dialect computes, in torch's own kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import Operation, SSAValue

from mpk.dialects import tensor, tile
from mpk.dialects.functions import FUNCTIONS, ROUNDINGS
from mpk.dialects.types import element_of, shape_of
from mpk.dialects.worker import MAX_ROWS
from mpk.runtime import torch_experts
from mpk.runtime.state import dtype_of

WIDENED_ELEMENTS = 2**20
"""How much of a weight the CPU turns into float32 at a time: little enough to stay in its cache."""


def torch_function(name: str) -> Callable[..., torch.Tensor]:
    function: Callable[..., torch.Tensor] = getattr(torch.ops.aten, FUNCTIONS[name].aten)
    if name in ROUNDINGS:
        return lambda x: x.to(dtype_of(ROUNDINGS[name])).float()
    if name in ("maximum", "minimum"):  # of 0.0 and -0.0 the first, as in a kernel and in torch's clamp
        return lambda x, y: torch.where(x == y, x, function(x, y))
    if name == "where":
        return lambda condition, *choices: function(condition != 0, *choices)
    if name in ("lt", "le", "eq"):
        return lambda *inputs: function(*inputs).float()
    return function


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    front, back = x.chunk(2, dim=-1)
    return torch.cat([-back, front], dim=-1)


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Faster than `to` when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def torch_kernel(op: tensor.ValueOp, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    shape = shape_of(op.result)
    match op:
        case tensor.ConstantOp():
            constant = torch.tensor(op.value.value.data, dtype=dtype, device="cpu")
            return lambda: constant
        case tensor.MapOp():
            function = torch_function(op.function.data)
            narrow = dtype == torch.bfloat16 and i1 not in map(element_of, op.inputs)
            return function if narrow else lambda *inputs: function(*(cast(x, torch.float32) for x in inputs))
        case tensor.MeanOp():
            return lambda x: x.mean(-1, keepdim=True, dtype=torch.float32)
        case tensor.SumOp():
            return lambda x: x.sum(-1, keepdim=True, dtype=torch.float32)
        case tensor.MaxOp():
            return lambda x: x.amax(-1, keepdim=True)
        case tensor.StridedOp():
            sizes, strides, offset = op.walks
            return lambda x: x.flatten().contiguous()[offset:].as_strided(sizes, strides).reshape(shape)
        case tensor.MatmulOp():
            return lambda left, right: (left.float() @ right.float().mT).reshape(shape)
        case tensor.ReshapeOp():
            return lambda x: x.reshape(-1, *shape[1:])
        case tensor.SliceOp():
            start = op.start.value.data
            return lambda x: x[..., start : start + shape[-1]]
        case tensor.ConcatOp():
            return lambda *inputs: torch.cat(inputs, dim=-1)
        case tensor.GatherOp():
            return lambda table, indices: table.index_select(0, indices.flatten())
        case tensor.LinearOp():
            # Logits leave as float32. Rounded on the way, the best few would often tie.
            group = parent if isinstance(parent := op.parent_op(), tensor.FusedOp) else op
            return partial(_linear, wide=any(element_of(result) == f32 for result in group.results))
        case tensor.TopKOp():
            return partial(torch_experts.top_k, count=shape[1], columns=op.columns is not None)
        case tensor.ExpertsOp():
            return torch_experts.experts
        case tensor.NormOp():
            norm, eps = F.rms_norm if isinstance(op, tensor.RmsNormOp) else F.layer_norm, op.eps.value.data
            return lambda x: norm(x.float(), shape[-1:], eps=eps)
        case tensor.RopeOp():
            return partial(_rope, op.turned)
        case tensor.ArgmaxOp():
            return lambda x: x.argmax(-1)
        case tensor.CustomOp():
            return partial(_custom, op)
    raise AssertionError(op.name)


def row_function(op: Operation, *inputs: torch.Tensor) -> torch.Tensor:
    """One of `tile.ROW_FUNCTIONS` that has operands, along their last axis."""
    match op, inputs:
        case tile.MapOp(), _:
            return torch_function(op.function.data)(*inputs)
        case tile.SumOp(), [x]:
            return x.sum(-1, keepdim=True).expand_as(x)
        case tile.MaxOp(), [x]:
            return x.amax(-1, keepdim=True).expand_as(x)
        case tile.RotateHalfOp(), [x]:
            return F.pad(rotate_half(x[..., : op.turned]), (0, x[..., op.turned :].shape[-1]))
    raise AssertionError(op.name)


def _custom(op: tensor.CustomOp, *inputs: torch.Tensor) -> torch.Tensor:
    rows = torch.broadcast_tensors(*(x.float() for x in inputs))
    values: dict[SSAValue, torch.Tensor] = dict(zip(op.body.block.args, rows, strict=True))
    *work, end = op.body.ops
    for inner in work:
        if isinstance(inner, tile.ConstantOp):
            values[inner.result] = rows[0].new_full((), inner.value.value.data).expand_as(rows[0])
        else:
            values[inner.results[0]] = row_function(inner, *(values[value] for value in inner.operands))
    return values[end.operands[0]]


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
