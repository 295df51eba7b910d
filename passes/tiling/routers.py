"""Shortens the way from a layer's input to its choice of experts, which no weights can be fetched across."""

from xdsl.dialects import func
from xdsl.dialects.builtin import bf16
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.dialects import tensor
from mpk.dialects.traits import Free, RowLocal, has
from mpk.dialects.types import element_of


def recompute_inputs_of_routers(function: func.FuncOp) -> None:
    """A linear that shares a norm with experts takes a copy as its prologue, which saves it a hand-off.

    A product rounds its input as the norm's buffer does, so the bits stay the same.
    """
    for linear in [op for op in function.walk() if isinstance(op, tensor.LinearOp)]:
        x, norm, fused = linear.input, linear.input.owner, linear.parent_op()
        if not (isinstance(norm, tensor.FusedOp) and fused and norm.parent is fused.parent and element_of(x) == bf16):
            continue
        *ops, _ = norm.body.ops
        routed = any(isinstance(use.operation, tensor.ExpertsOp) and use.index == 0 for use in x.uses)
        if routed and all(has(op, RowLocal, Free) for op in ops):
            copies: dict[SSAValue, SSAValue] = {}
            Rewriter.insert_op([op.clone(copies) for op in ops], InsertPoint.before(linear))
            linear.operands[0] = copies[norm.yielded[norm.outputs.index(x)]]
