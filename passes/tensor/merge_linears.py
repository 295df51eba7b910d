"""Joins linears that share their input, such as Q, K and V, or a gated MLP's gate and up."""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import region_dce

from mpk.dialects import tensor
from mpk.dialects.target import Target
from mpk.dialects.tile import QUAD
from mpk.dialects.types import element_of, shape_of, tensor_type
from mpk.passes.base import FunctionPass


@dataclass(frozen=True)
class MergeLinears(FunctionPass):
    """Makes sibling linears one linear over joined weights, followed by slices."""

    name = "mpk-merge-linears"
    level = "tensor"

    def run(self, function: func.FuncOp, target: Target) -> None:
        families: dict[object, list[tensor.LinearOp]] = defaultdict(list)
        for op in function.body.ops:
            # The GPU holds one copy of each weight, so one that has another use cannot join a second.
            if isinstance(op, tensor.LinearOp) and shape_of(op.result)[1] % QUAD == 0:
                symbols = [_private_weight(operand) for operand in op.operands[1:]]
                if all(symbols):
                    kinds = tuple((element_of(w.result), w.transposed, w.encoding) for w in symbols if w)
                    families[op.input, element_of(op.result), kinds].append(op)
        for family in families.values():
            if len(family) > 1:
                _merge(family)
        region_dce(function.body)


def _private_weight(value: SSAValue) -> tensor.WeightOp | None:
    op = value.owner
    return op if isinstance(op, tensor.WeightOp) and value.has_one_use() and op.shard is None else None


def _merge(family: list[tensor.LinearOp]) -> None:
    first = family[0]
    total = sum(shape_of(linear.result)[1] for linear in family)
    joined = []
    for values in zip(*(linear.operands[1:] for linear in family), strict=True):
        parts = [weight for weight in map(_private_weight, values) if weight]
        joined.append(
            tensor.WeightOp.of(
                types=[tensor_type((total, *shape_of(values[0])[1:]), element_of(values[0]))],
                sources=[name for part in parts for name in part.names],
                transposed=parts[0].transposed,
                encoding=parts[0].encoding,
            )
        )
    result = tensor_type((shape_of(first.result)[0], total), element_of(first.result))
    merged = tensor.LinearOp.of([first.input, *(weight.result for weight in joined)], [result])
    Rewriter.insert_op([*joined, merged], InsertPoint.before(first))
    start = 0
    for linear in family:
        width = shape_of(linear.result)[1]
        Rewriter.replace_op(linear, tensor.SliceOp.of([merged.result], linear.result_types, start=start))
        start += width
