"""Translates a `torch.export` graph of ATen ops into the tensor dialect.

The graph is traced at a length that no other axis has. That axis becomes the IR's rows, and an op that
would mix rows is refused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.builtin import IntAttr, bf16, f32
from xdsl.ir import Attribute, Block, SSAValue

from mpk.dialects import tensor
from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.shapes import DYNAMIC, Shape, element_of, shape_of, tensor_type
from mpk.dialects.syntax import Op
from mpk.errors import UnsupportedError

ELEMENTS: dict[torch.dtype, Attribute] = {torch.bfloat16: bf16, torch.float32: f32}
RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten")
COPIES = ("alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as")
MAPS = {function.aten: name for name, function in FUNCTIONS.items() if name != "cast"}
SEE_DOCS = "docs/models.md lists what it can compile"


class _Refusal(Exception):
    """Why the op in hand cannot be imported."""


@dataclass(frozen=True)
class Parameter:
    name: str
    transposed: bool = False


Operand = Node | float


class GraphImporter:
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
        live = {output} | {node for node in nodes if _mutates(node)}
        for node in reversed(nodes):
            if node in live:
                live.update(node.all_input_nodes)
        for self.node in nodes:
            if self.node in live and self.node not in self.values:
                try:
                    self.values[self.node] = self.translate(self.node)
                except _Refusal as refusal:
                    raise UnsupportedError(f"cannot compile {_describe(self.node)}: {refusal}") from None
        return self.value(output)

    def translate(self, node: Node) -> Any:
        if node.target is operator.getitem:
            parts, index = node.args
            return self.values[parts][index]  # type: ignore[index]
        if not isinstance(node.target, torch._ops.OpOverload):
            raise _Refusal(f"mpk takes only parameters and single numbers from a model, no other tensors; {SEE_DOCS}")
        name = node.target.overloadpacket.__name__
        if _mutates(node):
            target = node.all_input_nodes[0]
            maker = getattr(self.values[target], "owner", None)
            aliases = [other for other, value in self.values.items() if value is self.values[target]]
            if any(len(alias.users) > 1 for alias in aliases) or not isinstance(maker, tensor.MapOp | tensor.LinearOp):
                raise _Refusal("it changes a tensor in place that is also used elsewhere")
            name = name.removesuffix("_")
        handler: Callable[..., Any] | None = getattr(self, f"{node.target.namespace}_{name}", None)
        if handler:
            return handler(*node.args, **node.kwargs)
        if name in MAPS and not node.kwargs and len(node.args) == FUNCTIONS[MAPS[name]].arity:
            return self.map(MAPS[name], *node.args)  # type: ignore[arg-type]
        if name in RESHAPES or name in COPIES:
            return self.view(node.all_input_nodes[0])
        raise _Refusal(f"mpk has no such op yet; {SEE_DOCS}")

    # Shapes

    def rows_axis(self, node: Node) -> int | None:
        axes = [axis for axis, size in enumerate(_shape(node)) if size % self.length == 0]
        if len(axes) > 1 or (axes and _shape(node)[axes[0]] != self.length):
            raise _Refusal("it mixes the values of different tokens")
        return axes[0] if axes else None

    def kept_axes(self, node: Node) -> list[int]:
        """The axes that follow the rows in the IR: all but the rows themselves and a batch of one."""
        shape, rows = _shape(node), self.rows_axis(node)
        if rows is None:
            raise _Refusal("it does not give one result for each token")
        return [axis for axis in range(len(shape)) if axis != rows and (axis, shape[axis]) != (0, 1)]

    def shape(self, node: Node) -> Shape:
        if self.rows_axis(node) is None:
            return _shape(node)
        return (DYNAMIC, *(_shape(node)[axis] for axis in self.kept_axes(node)))

    def expect_last_axis(self, node: Node, axis: int) -> None:
        if self.kept_axes(node)[-1:] != [axis % len(_shape(node))] or axis % len(_shape(node)) != len(_shape(node)) - 1:
            raise _Refusal("it is supported along the last axis only")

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
            raise _Refusal("one of its operands is empty")
        return self.weight(node) if isinstance(value, Parameter) else value

    def weight(self, node: Node, transpose: bool = False) -> SSAValue:
        parameter, shape = self.values[node], _shape(node)
        if not isinstance(parameter, Parameter):
            raise _Refusal("its weight is computed, not a parameter")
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
            raise _Refusal("only activations can be reshaped")
        return self.add(tensor.ReshapeOp.of([value], [tensor_type(shape, element_of(value))]))

    def broadcast(self, operand: Operand | SSAValue) -> SSAValue:
        """The operand with its axes lined up with those of the node in hand."""
        if isinstance(operand, SSAValue):
            return operand
        if not isinstance(operand, Node):
            return self.add(tensor.ConstantOp.scalar(operand))
        _element(operand)
        value, rows, missing = (
            self.value(operand),
            self.rows_axis(self.node),
            len(_shape(self.node)) - len(_shape(operand)),
        )
        if self.rows_axis(operand) is None:
            if rows is not None and missing <= rows:
                raise _Refusal("one operand has more axes than a token's values")
            return value
        aligned = (1,) * missing + _shape(operand)
        return self.reshaped(value, (DYNAMIC, *(aligned[axis] for axis in self.kept_axes(self.node))))

    def map(self, function: str, *operands: Operand | SSAValue) -> SSAValue:
        return self.emit(tensor.MapOp, [self.broadcast(operand) for operand in operands], function=function)

    def view(self, source: Node) -> Any:
        before, after = (math.prod(_shape(node)[: self.rows_axis(node) or 0]) for node in (source, self.node))
        if before != after:
            raise _Refusal("it mixes the values of different tokens")
        if (_dtype(source), self.shape(source)) == (_dtype(self.node), self.shape(self.node)):
            return self.values[source]
        if _dtype(source) != _dtype(self.node):
            return self.map("cast", source)
        return self.reshaped(self.value(source), self.shape(self.node))

    def affine(self, value: SSAValue, gain: Node | None, bias: Node | None) -> SSAValue:
        value = value if gain is None else self.map("mul", value, gain)
        return value if bias is None else self.map("add", value, bias)

    def linear(self, x: Node, weight: SSAValue, bias: Node | None) -> SSAValue:
        if len(self.shape(x)) != 2 or self.rows_axis(x) is None:
            raise _Refusal("it needs one input vector for each token")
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
            raise _Refusal("dropout is on")
        return self.values[x]

    def aten_transpose(self, x: Node, first: int, second: int) -> Any:
        order = list(range(len(_shape(x))))
        order[first], order[second] = order[second], order[first]
        return self.aten_permute(x, order)

    def aten_t(self, x: Node) -> Any:
        return self.aten_transpose(x, 0, -1)

    aten_numpy_T = aten_t

    def aten_permute(self, x: Node, order: Sequence[int]) -> Any:
        source, order = self.values[x], [axis % len(order) for axis in order]
        if isinstance(source, Parameter) and order == [1, 0]:
            return Parameter(source.name, not source.transposed)
        long = [axis for axis in order if axis in self.kept_axes(x) and _shape(x)[axis] > 1]
        if long != sorted(long):
            raise _Refusal("it reorders a token's values")
        return self.reshaped(self.value(x), self.shape(self.node))

    def aten_slice(
        self, x: Node, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Any:
        if _shape(x) == _shape(self.node):
            return self.values[x]
        if 0 in _shape(self.node):
            return None  # `cat` leaves it out
        if step != 1:
            raise _Refusal("it has a step")
        return self.slices(x, axis, [slice(start, stop).indices(_shape(x)[axis])[:2]])[0]

    def aten_split(self, x: Node, _: object, axis: int = 0) -> list[SSAValue]:
        stops = list(accumulate(part.shape[axis] for part in self.node.meta["val"]))
        return self.slices(x, axis, list(zip([0, *stops], stops, strict=False)))

    aten_split_with_sizes = aten_chunk = aten_split

    def aten_cat(self, parts: Sequence[Node], axis: int = 0) -> SSAValue:
        self.expect_last_axis(self.node, axis)
        values = [self.value(part) for part in parts if _shape(part)[-1]]
        return values[0] if len(values) == 1 else self.emit(tensor.ConcatOp, values)

    def aten_pow(self, x: Operand, exponent: Operand) -> SSAValue:
        if not isinstance(x, Node) or exponent not in (-0.5, 0.5, 2, 3):
            raise _Refusal("the exponent must be -0.5, 0.5, 2 or 3")
        if exponent in (-0.5, 0.5):
            return self.map("sqrt" if exponent == 0.5 else "rsqrt", x)
        return self.map("mul", self.aten_square(x), x) if exponent == 3 else self.aten_square(x)

    def aten_square(self, x: Node) -> SSAValue:
        return self.map("mul", x, x)

    def aten_gelu(self, x: Node, approximate: str = "none") -> SSAValue:
        if approximate == "none":
            gate = self.map("erf", self.map("mul", x, math.sqrt(0.5)))
        else:
            cubic = self.map("add", x, self.map("mul", self.aten_pow(x, 3), 0.044715))
            gate = self.map("tanh", self.map("mul", cubic, math.sqrt(2 / math.pi)))
        return self.map("mul", self.map("mul", x, 0.5), self.map("add", gate, 1.0))

    def aten_mean(self, x: Node, axes: Sequence[int] = (), keepdim: bool = False, dtype: object = None) -> SSAValue:
        if len(axes) != 1 or not keepdim:
            raise _Refusal("it is supported along one axis, with keepdim=True")
        self.expect_last_axis(x, axes[0])
        return self.emit(tensor.MeanOp, [self.value(x)])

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
        if any(scale != 1 for scale in scales.values()) or _shape(bias) != _shape(weight)[1:]:
            raise _Refusal("it is more than a linear with a bias")
        return self.linear(x, self.weight(weight, transpose=True), bias)

    def aten_matmul(self, x: Node, weight: Node) -> SSAValue:
        return self.linear(x, self.weight(weight, transpose=True), None)

    aten_mm = aten_matmul

    def aten_embedding(self, table: Node, indices: Node, *_: object) -> SSAValue:
        return self.emit(tensor.GatherOp, [self.weight(table), self.value(indices)])

    def mpk_table_rows(self, indices: Node, name: str, width: int) -> SSAValue:
        return self.emit(tensor.GatherOp, [self.symbol(Parameter(name), (DYNAMIC, width), f32), self.value(indices)])

    def mpk_attention(self, query: Node, key: Node, value: Node, layer: int) -> SSAValue:
        _, heads, _, size = _shape(key)
        if _shape(value) != _shape(key) or size % 8:
            raise _Refusal("keys and values must have one size, a multiple of 8")
        kind = tensor.CacheType(IntAttr(heads), IntAttr(size))
        cache = self.add(tensor.CacheOp.of(types=[kind], sources=[f"cache.{layer}"]))
        operands = [self.value(query), self.value(key), self.value(value), cache, *self.block.args[1:]]
        return self.emit(tensor.AttentionOp, operands, **self.attentions[layer])


def _shape(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def _dtype(node: Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def _element(node: Node) -> Attribute:
    if _dtype(node) not in ELEMENTS:
        raise _Refusal(f"it computes in {_dtype(node)}, and mpk has only bfloat16 and float32 arithmetic")
    return ELEMENTS[_dtype(node)]


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _describe(node: Node) -> str:
    if node.op == "placeholder":
        return f"the tensor {node.name.partition('_model_')[2] or node.name}"
    path = [entry[0] for entry in node.meta.get("nn_module_stack", {}).values()]
    return f"{node.target}" + (f" in {path[-1].removeprefix('model.')}" if path and path[-1] else "")
