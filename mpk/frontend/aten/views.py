"""The ATen ops that only rearrange elements. They cost nothing until an op that computes needs their result."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import Attribute, Block, SSAValue

from mpk.dialects import tensor
from mpk.dialects.layouts import Layout
from mpk.dialects.syntax import Op
from mpk.dialects.types import NUMBERS, Shape, element_of, shape_of
from mpk.frontend.aten.tracing import shape_at


class Refusal(Exception):
    """Why the op in hand cannot be imported."""


@dataclass(frozen=True)
class View:
    """A torch tensor as some elements of an IR value, times a factor."""

    value: SSAValue
    layout: Layout
    factor: float = 1.0

    @staticmethod
    def of(value: SSAValue, shape: Shape) -> View:
        return View(value, Layout.dense(shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_whole(self) -> bool:
        return self.layout.is_all_of(shape_of(self.value))

    def is_exact_in(self, element: Attribute) -> bool:
        """Whether rounding to `element` would change nothing. A computed value may be more precise than its type."""
        stored = self.factor == 1 and not isinstance(self.value.owner, tensor.ValueOp)
        return stored and element == element_of(self.value)

    def permuted(self, order: Sequence[int]) -> View:
        return replace(self, layout=self.layout.permuted(order))

    def expanded(self, shape: Shape) -> View:
        return replace(self, layout=self.layout.expanded(shape))


def aliases(node: Node) -> bool:
    """Whether in PyTorch the node shares the memory of its first operand."""
    if node.target is operator.getitem:
        return aliases(node.all_input_nodes[0])
    unsafe = node.target is torch.ops.aten._unsafe_view.default
    return isinstance(node.target, torch._ops.OpOverload) and (node.target.is_view or unsafe)


def as_matrix(shape: Shape) -> Shape:
    return torch.Size(shape[:-1]).numel(), (shape or (1,))[-1]


class Views:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.values: dict[Node, Any] = {}
        self.picked: dict[tuple[SSAValue, Layout, Shape], SSAValue] = {}
        self.node: Node

    def add(self, op: Op) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def view(self, node: Node) -> View:
        view = self.values.get(node)
        if not isinstance(view, View):
            raise Refusal(why_no_type(node.meta.get("val")))
        return view

    def strided(self, view: View, shape: Shape) -> SSAValue:
        """The view's elements in `shape`, without its factor."""
        if element_of(view.value) not in NUMBERS:
            raise Refusal("integers can only be the indices of an embedding")
        key = view.value, view.layout, shape
        if key not in self.picked:
            self.picked[key] = self.add(tensor.StridedOp(*key))
        return self.picked[key]

    def dense(self, view: View) -> View:
        """The same elements, copied into their order."""
        return View(self.strided(view, as_matrix(view.shape)), Layout.dense(view.shape), view.factor)

    def reshaped(self, view: View, shape: Shape) -> View:
        layout = view.layout.reshaped(shape)
        return replace(view, layout=layout) if layout else self.reshaped(self.dense(view), shape)

    def sliced(self, view: View, axis: int, start: int, size: int, step: int = 1) -> View | None:
        if size == 0:
            return None  # `cat` leaves it out
        layout = view.layout.sliced(axis, start, size, step)
        return replace(view, layout=layout) if layout else self.sliced(self.dense(view), axis, start, size, step)

    def aten_view(self, x: Node, *arguments: object, **options: object) -> View:
        if self.node.target is torch.ops.aten.view.dtype:
            raise Refusal("it reads bits as another type")
        return self.reshaped(self.view(x), shape_at(self.node))

    aten__unsafe_view = aten_squeeze = aten_unsqueeze = aten_alias = aten_detach = aten_clone = aten_view

    def aten_permute(self, x: Node, order: Sequence[int]) -> View:
        return self.view(x).permuted(order)

    def aten_transpose(self, x: Node, first: int = 0, second: int = -1) -> View:
        order = list(range(len(shape_at(x))))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.aten_permute(x, order)

    aten_t = aten_transpose

    def aten_expand(self, x: Node, _: object, implicit: bool = False) -> View:
        return self.view(x).expanded(shape_at(self.node))

    def aten_repeat(self, x: Node, counts: Sequence[int]) -> View:
        sizes = (1,) * (len(counts) - len(shape_at(x))) + shape_at(x)
        spaced = self.reshaped(self.view(x), tuple(n for size in sizes for n in (1, size)))
        repeated = spaced.expanded(tuple(n for pair in zip(counts, sizes, strict=True) for n in pair))
        return self.reshaped(repeated, shape_at(self.node))

    def aten_slice(
        self, x: Node, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> View | None:
        taken = range(shape_at(x)[axis])[start:stop:step]
        return self.sliced(self.view(x), axis, taken.start, len(taken), step)

    def aten_select(self, x: Node, axis: int, index: int) -> View:
        part = self.sliced(self.view(x), axis, index % shape_at(x)[axis], 1)
        assert part is not None
        shape = list(part.shape)
        del shape[axis]
        return self.reshaped(part, tuple(shape))

    def aten_unbind(self, x: Node, axis: int = 0) -> list[View]:
        return [self.aten_select(x, axis, index) for index in range(shape_at(x)[axis])]

    def aten_split(self, x: Node, _: object, axis: int = 0) -> list[View | None]:
        sizes = [part.shape[axis] for part in self.node.meta["val"]]
        return [self.sliced(self.view(x), axis, *part) for part in zip(accumulate([0, *sizes]), sizes, strict=False)]

    aten_split_with_sizes = aten_split


def why_no_type(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"mpk has no values of {type(value).__name__}"
    if not all(isinstance(size, int) for size in value.shape):
        return "a size depends on a tensor's values, and a kernel's sizes are constants"
    if not value.numel():
        return f"mpk does not compute with empty tensors, and one here has shape {list(value.shape)}"
    return f"mpk has no tensors like {value.dtype}{list(value.shape)}"
