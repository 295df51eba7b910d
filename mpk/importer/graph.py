"""Translates a `torch.export` graph of ATen ops into the tensor dialect.

The graph is traced at a length that no other axis has. That axis becomes the IR's rows, and an op that
would mix rows is refused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.builtin import IntAttr, bf16, f32
from xdsl.ir import Attribute, Block, SSAValue

from mpk.dialects import tensor
from mpk.dialects.syntax import Op
from mpk.dialects.tile import MAX_EXPERTS
from mpk.dialects.types import DYNAMIC, Shape, element_of, shape_of, tensor_type
from mpk.errors import UnsupportedError
from mpk.importer.arithmetic import Arithmetic, Operand, Refusal, dtype_at, mutates, shape_at
from mpk.importer.experts import keeps_experts_apart
from mpk.language import lower

ELEMENTS: dict[torch.dtype, Attribute] = {torch.bfloat16: bf16, torch.float32: f32}
RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten")
COPIES = ("alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as")
FRESH = (tensor.MapOp, tensor.LinearOp, tensor.ReductionOp, tensor.TopKOp, tensor.ExpertsOp)
"""Ops whose results share no memory with their operands."""
SEE_DOCS = "docs/models.md lists what it can compile"


@dataclass(frozen=True)
class Parameter:
    name: str
    transposed: bool = False


class GraphImporter(Arithmetic):
    def __init__(
        self, block: Block, length: int, inputs: dict[Node, SSAValue | Parameter], attentions: list[dict[str, Any]]
    ) -> None:
        """`block` takes (tokens, positions, slots), and receives the ops. `attentions` are each layer's properties."""
        self.attentions = attentions
        self.block = block
        self.length = length
        self.values: dict[Node, Any] = dict(inputs)
        self.weights: dict[tuple[Parameter, Shape], SSAValue] = {}
        self.node: Node

    def run(self, output: Node) -> SSAValue:
        # An op that writes in place may matter even though nothing uses its result.
        nodes = list(output.graph.nodes)
        live = {output} | {node for node in nodes if mutates(node)}
        for node in reversed(nodes):
            if node in live:
                live.update(node.all_input_nodes)
        for self.node in nodes:
            if self.node in live and self.node not in self.values:
                try:
                    self.values[self.node] = self.translate(self.node)
                except Refusal as refusal:
                    raise UnsupportedError(f"cannot compile {_describe(self.node)}: {refusal}") from None
        return self.value(output)

    def translate(self, node: Node) -> Any:
        if node.target is operator.getitem:
            parts, index = node.args
            return self.values[parts][index]  # type: ignore[index]
        if not isinstance(node.target, torch._ops.OpOverload):
            raise Refusal(f"mpk takes only parameters and single numbers from a model, no other tensors; {SEE_DOCS}")
        name = node.target.overloadpacket.__name__
        if mutates(node):
            target = node.all_input_nodes[0]
            maker = getattr(self.values[target], "owner", None)
            aliases = [other for other, value in self.values.items() if value is self.values[target]]
            # Ops that have already made new values from the tensor do not see the change.
            others = [user for alias in aliases for user in alias.users if user is not node and user not in aliases]
            used_up = all(isinstance(getattr(self.values.get(user), "owner", None), FRESH) for user in others)
            if not (used_up and isinstance(maker, FRESH)):
                raise Refusal("it changes a tensor in place that is also used elsewhere")
            name = name.removesuffix("_")
        if handler := self.handler_for(node, name):
            return handler(*node.args, **node.kwargs)
        if name in RESHAPES or name in COPIES:
            return self.view(node.all_input_nodes[0])
        raise Refusal(f"mpk has no such op yet; {SEE_DOCS}")

    # Shapes

    def rows_axis(self, node: Node) -> int | None:
        axes = [axis for axis, size in enumerate(shape_at(node)) if size % self.length == 0]
        if len(axes) > 1 or (axes and shape_at(node)[axes[0]] != self.length):
            raise Refusal("it mixes the values of different tokens")
        return axes[0] if axes else None

    def kept_axes(self, node: Node) -> list[int]:
        """The axes that follow the rows in the IR: all but the rows themselves and a batch of one."""
        shape, rows = shape_at(node), self.rows_axis(node)
        if rows is None:
            raise Refusal("it does not give one result for each token")
        return [axis for axis in range(len(shape)) if axis != rows and (axis, shape[axis]) != (0, 1)]

    def shape(self, node: Node) -> Shape:
        if self.rows_axis(node) is None:
            return shape_at(node)
        return (DYNAMIC, *(shape_at(node)[axis] for axis in self.kept_axes(node)))

    def expect_last_axis(self, node: Node, axis: int) -> None:
        if (
            self.kept_axes(node)[-1:] != [axis % len(shape_at(node))]
            or axis % len(shape_at(node)) != len(shape_at(node)) - 1
        ):
            raise Refusal("it is supported along the last axis only")

    # Building

    def emit(
        self, kind: type[Op], operands: Sequence[SSAValue], shape: Shape | None = None, **properties: Any
    ) -> SSAValue:
        """Adds an op with the element type, and by default the shape, of the node in hand."""
        result = tensor_type(self.shape(self.node) if shape is None else shape, _element(self.node))
        return self.add(kind.of(operands, [result], **properties))

    def add(self, op: Op) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def value(self, node: Node) -> SSAValue:
        value = self.values[node]
        if value is None:
            raise Refusal("one of its operands is empty")
        return self.weight(node) if isinstance(value, Parameter) else value

    def weight(self, node: Node, transpose: bool = False) -> SSAValue:
        parameter, shape = self.values[node], shape_at(node)
        if not isinstance(parameter, Parameter):
            raise Refusal("its weight is computed, not a parameter")
        if transpose:
            parameter, shape = Parameter(parameter.name, not parameter.transposed), shape[::-1]
        return self.symbol(parameter, shape, _element(node))

    def symbol(self, parameter: Parameter, shape: Shape, element: Attribute) -> SSAValue:
        if (parameter, shape) not in self.weights:
            kind = tensor_type(shape, element)
            op = tensor.WeightOp.of(types=[kind], sources=[parameter.name], transposed=parameter.transposed)
            self.weights[parameter, shape] = self.add(op)
        return self.weights[parameter, shape]

    def reshaped(self, value: SSAValue, shape: Shape) -> SSAValue:
        if shape_of(value) == shape:
            return value
        if len(shape) < 2 or len(shape_of(value)) < 2 or shape[0] != DYNAMIC:
            raise Refusal("only activations can be reshaped")
        return self.add(tensor.ReshapeOp.of([value], [tensor_type(shape, element_of(value))]))

    def broadcast(self, operand: Operand) -> SSAValue:
        """The operand with its axes lined up with those of the node in hand."""
        if isinstance(operand, SSAValue):
            return operand
        if not isinstance(operand, Node):
            return self.add(tensor.ConstantOp.scalar(float(operand)))
        _element(operand)
        value, rows, missing = (
            self.value(operand),
            self.rows_axis(self.node),
            len(shape_at(self.node)) - len(shape_at(operand)),
        )
        if self.rows_axis(operand) is None:
            if rows is not None and missing <= rows:
                raise Refusal("one operand has more axes than a token's values")
            return value
        aligned = (1,) * missing + shape_at(operand)
        return self.reshaped(value, (DYNAMIC, *(aligned[axis] for axis in self.kept_axes(self.node))))

    def map(self, function: str, *operands: Operand) -> SSAValue:
        return self.emit(tensor.MapOp, [self.broadcast(operand) for operand in operands], function=function)

    def view(self, source: Node) -> Any:
        before, after = (math.prod(shape_at(node)[: self.rows_axis(node) or 0]) for node in (source, self.node))
        if before != after:
            raise Refusal("it mixes the values of different tokens")
        if (dtype_at(source), self.shape(source)) == (dtype_at(self.node), self.shape(self.node)):
            return self.values[source]
        if dtype_at(source) != dtype_at(self.node):
            return self.map("cast", source)
        return self.reshaped(self.value(source), self.shape(self.node))

    def linear(self, x: Node, weight: SSAValue, bias: Node | None) -> SSAValue:
        if len(self.shape(x)) != 2 or self.rows_axis(x) is None:
            raise Refusal("it needs one input vector for each token")
        return self.emit(tensor.LinearOp, [self.value(x), weight, *([self.value(bias)] if bias else [])])

    def slices(self, x: Node, axis: int, bounds: Sequence[tuple[int, int]]) -> list[SSAValue]:
        self.expect_last_axis(x, axis)
        kinds = [tensor_type((*self.shape(x)[:-1], stop - start), _element(x)) for start, stop in bounds]
        return [
            self.add(tensor.SliceOp.of([self.value(x)], [k], start=b[0])) for k, b in zip(kinds, bounds, strict=True)
        ]

    # One method for each op that is more than a map or a view, named after it

    def aten_dropout(self, x: Node, probability: float, train: bool) -> Any:
        if train and probability:
            raise Refusal("dropout is on")
        return self.values[x]

    def aten_transpose(self, x: Node, first: int, second: int) -> Any:
        order = list(range(len(shape_at(x))))
        order[first], order[second] = order[second], order[first]
        return self.aten_permute(x, order)

    def aten_t(self, x: Node) -> Any:
        return self.aten_transpose(x, 0, -1)

    aten_numpy_T = aten_t

    def aten_permute(self, x: Node, order: Sequence[int]) -> Any:
        source, order = self.values[x], [axis % len(order) for axis in order]
        if isinstance(source, Parameter) and order == [1, 0]:
            return Parameter(source.name, not source.transposed)
        long = [axis for axis in order if axis in self.kept_axes(x) and shape_at(x)[axis] > 1]
        if long != sorted(long):
            raise Refusal("it reorders a token's values")
        return self.reshaped(self.value(x), self.shape(self.node))

    def aten_slice(
        self, x: Node, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Any:
        if shape_at(x) == shape_at(self.node):
            return self.values[x]
        if 0 in shape_at(self.node):
            return None  # `cat` leaves it out
        if step != 1:
            raise Refusal("it has a step")
        return self.slices(x, axis, [slice(start, stop).indices(shape_at(x)[axis])[:2]])[0]

    def aten_split(self, x: Node, _: object, axis: int = 0) -> list[SSAValue]:
        stops = list(accumulate(part.shape[axis] for part in self.node.meta["val"]))
        return self.slices(x, axis, list(zip([0, *stops], stops, strict=False)))

    aten_split_with_sizes = aten_chunk = aten_split

    def aten_cat(self, parts: Sequence[Node], axis: int = 0) -> SSAValue:
        self.expect_last_axis(self.node, axis)
        values = [self.value(part) for part in parts if shape_at(part)[-1]]
        return values[0] if len(values) == 1 else self.emit(tensor.ConcatOp, values)

    def reduce(self, kind: type[tensor.ReductionOp], x: Node, axes: Sequence[int], keepdim: bool) -> SSAValue:
        if len(axes or ()) != 1 or not keepdim:
            raise Refusal("it is supported along one axis, with keepdim=True")
        self.expect_last_axis(x, axes[0])
        return self.emit(kind, [self.broadcast(x)])

    def aten_mean(self, x: Node, axes: Sequence[int] = (), keepdim: bool = False, dtype: object = None) -> SSAValue:
        return self.reduce(tensor.MeanOp, x, axes, keepdim)

    def aten_sum(self, x: Node, axes: Sequence[int] = (), keepdim: bool = False, dtype: object = None) -> SSAValue:
        return self.reduce(tensor.SumOp, x, axes, keepdim)

    def aten_softmax(self, x: Node, axis: int, dtype: object = None) -> SSAValue:
        self.expect_last_axis(x, axis)
        column = (*self.shape(x)[:-1], 1)
        weights = self.map("exp", self.map("sub", x, self.emit(tensor.MaxOp, [self.value(x)], column)))
        return self.map("div", weights, self.emit(tensor.SumOp, [weights], column))

    def aten_topk(
        self, x: Node, count: int, axis: int = -1, largest: bool = True, sorted: bool = True
    ) -> list[SSAValue]:
        self.expect_last_axis(x, axis)
        if not largest or len(self.shape(x)) != 2 or self.shape(x)[1] > MAX_EXPERTS:
            raise Refusal(f"it is supported for the largest of up to {MAX_EXPERTS} values for each token")
        # A softmax keeps the order, so the choices need not wait for it.
        scores = x.all_input_nodes[0] if x.target is torch.ops.aten.softmax.int else x
        choices = tensor.TopKOp.of([self.value(scores)], [tensor_type((DYNAMIC, count), bf16)], columns=True)
        self.add(choices)
        return [
            self.add(tensor.TopKOp.of([self.value(x)], [tensor_type((DYNAMIC, count), _element(x))])),
            choices.result,
        ]

    def mpk_experts(self, x: Node, weight: Node, choices: Node, shares: Node | None) -> SSAValue:
        if not isinstance(self.value(choices).owner, tensor.TopKOp):
            raise Refusal("its experts must be chosen by torch.topk")
        if shares and not keeps_experts_apart(x):
            raise Refusal("the activation of its experts must work on each element alone")
        operands = [self.value(x), self.weight(weight), self.value(choices), *([self.value(shares)] if shares else [])]
        return self.emit(tensor.ExpertsOp, operands)

    def aten_layer_norm(
        self,
        x: Node,
        shape: Shape,
        gain: Node | None = None,
        bias: Node | None = None,
        eps: float = 1e-5,
        _: bool = True,
    ) -> SSAValue:
        self.expect_last_axis(x, -len(shape))
        return self.affine(self.emit(tensor.LayerNormOp, [self.value(x)], eps=eps), gain, bias)

    def aten_rms_norm(self, x: Node, shape: Shape, gain: Node | None = None, eps: float | None = None) -> SSAValue:
        self.expect_last_axis(x, -len(shape))
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        return self.affine(self.emit(tensor.RmsNormOp, [self.value(x)], eps=eps), gain, None)

    def aten_linear(self, x: Node, weight: Node, bias: Node | None = None) -> SSAValue:
        return self.linear(x, self.weight(weight), bias)

    def aten_addmm(self, bias: Node, x: Node, weight: Node, **scales: float) -> SSAValue:
        if any(scale != 1 for scale in scales.values()) or shape_at(bias) != shape_at(weight)[1:]:
            raise Refusal("it is more than a linear with a bias")
        return self.linear(x, self.weight(weight, transpose=True), bias)

    def aten_matmul(self, x: Node, weight: Node) -> SSAValue:
        return self.linear(x, self.weight(weight, transpose=True), None)

    aten_mm = aten_matmul

    def aten_embedding(self, table: Node, indices: Node, *_: object) -> SSAValue:
        return self.emit(tensor.GatherOp, [self.weight(table), self.value(indices)])

    def mpk_table_rows(self, indices: Node, name: str, width: int) -> SSAValue:
        return self.emit(tensor.GatherOp, [self.symbol(Parameter(name), (DYNAMIC, width), f32), self.value(indices)])

    def mpk_custom(self, inputs: Sequence[Node], source: str) -> SSAValue:
        ops = lower.build(source, [self.broadcast(x) for x in inputs])
        self.block.add_ops(ops)
        if shape_of(ops[-1].results[0]) != self.shape(self.node):
            raise Refusal("its result must depend on the token")
        return ops[-1].results[0]

    def mpk_attention(self, query: Node, key: Node, value: Node, layer: int) -> SSAValue:
        _, heads, _, size = shape_at(key)
        if shape_at(value) != shape_at(key) or size % 8:
            raise Refusal("keys and values must have one size, a multiple of 8")
        kind = tensor.CacheType(IntAttr(heads), IntAttr(size))
        cache = self.add(tensor.CacheOp.of(types=[kind], sources=[f"cache.{layer}"]))
        operands = [self.value(query), self.value(key), self.value(value), cache, *self.block.args[1:]]
        return self.emit(tensor.AttentionOp, operands, **self.attentions[layer])


def _element(node: Node) -> Attribute:
    if dtype_at(node) not in ELEMENTS:
        raise Refusal(f"it computes in {dtype_at(node)}, and mpk has only bfloat16 and float32 arithmetic")
    return ELEMENTS[dtype_at(node)]


def _describe(node: Node) -> str:
    if node.op == "placeholder":
        return f"the tensor {node.name.partition('_model_')[2] or node.name}"
    path = [entry[0] for entry in node.meta.get("nn_module_stack", {}).values()]
    return f"{node.target}" + (f" in {path[-1].removeprefix('model.')}" if path and path[-1] else "")
