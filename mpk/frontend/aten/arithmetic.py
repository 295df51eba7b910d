"""The ATen ops that are made of maps. Both importers, of decode steps and of modules, take them from here."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from mpk.dialects.functions import CASTS, FUNCTIONS
from mpk.dialects.types import Shape

MAPS = {function.aten: name for name, function in FUNCTIONS.items() if name not in CASTS}

Operand = Node | SSAValue | float


class Refusal(Exception):
    """Why the op in hand cannot be imported."""


class Arithmetic(ABC):
    """Has one method for each op that is more than a single map, named after it."""

    @abstractmethod
    def map(self, function: str, *operands: Operand) -> SSAValue:
        """Adds one map, with its operands lined up with the node in hand."""

    def handler_for(self, node: Node, name: str) -> Callable[..., Any] | None:
        assert isinstance(node.target, torch._ops.OpOverload)
        handler: Callable[..., Any] | None = getattr(self, f"{node.target.namespace}_{name}", None)
        if handler is None and node.target.namespace == "aten" and name in MAPS:
            if node.kwargs or len(node.args) != FUNCTIONS[MAPS[name]].arity:
                raise Refusal("it is supported only without options")
            return lambda *operands: self.map(MAPS[name], *operands)
        if handler is not None:
            try:
                inspect.signature(handler).bind(*node.args, **node.kwargs)
            except TypeError:
                raise Refusal("mpk does not have this form of it") from None
        return handler

    def affine(self, value: SSAValue, gain: Node | None, bias: Node | None) -> SSAValue:
        value = value if gain is None else self.map("mul", value, gain)
        return value if bias is None else self.map("add", value, bias)

    def aten_add(self, x: Operand, y: Operand, alpha: float = 1) -> SSAValue:
        return self.map("add", x, self.scaled(y, alpha))

    def aten_sub(self, x: Operand, y: Operand, alpha: float = 1) -> SSAValue:
        return self.map("sub", x, self.scaled(y, alpha))

    def aten_rsub(self, x: Operand, y: Operand, alpha: float = 1) -> SSAValue:
        return self.aten_sub(y, x, alpha)

    def scaled(self, x: Operand, factor: float) -> Operand:
        if factor == 1:
            return x
        return self.map("mul", x, factor) if isinstance(x, Node | SSAValue) else x * factor

    def aten_reciprocal(self, x: Operand) -> SSAValue:
        return self.map("div", 1.0, x)

    def aten_square(self, x: Operand) -> SSAValue:
        return self.map("mul", x, x)

    def aten_pow(self, x: Operand, exponent: Operand) -> SSAValue:
        if exponent in (-0.5, 0.5):
            return self.map("sqrt" if exponent == 0.5 else "rsqrt", x)
        if exponent in (2, 3):
            return self.map("mul", self.aten_square(x), x) if exponent == 3 else self.aten_square(x)
        return self.map("pow", x, exponent)

    def aten_clamp(self, x: Node, min: Operand | None = None, max: Operand | None = None) -> SSAValue:
        raised = self.map("maximum", x, -math.inf if min is None else min)
        return raised if max is None else self.map("minimum", raised, max)

    aten_clamp_min = aten_clamp

    def aten_clamp_max(self, x: Node, max: Operand) -> SSAValue:
        return self.map("minimum", x, max)

    def aten_gelu(self, x: Node, approximate: str = "none") -> SSAValue:
        if approximate == "none":
            gate = self.map("erf", self.map("mul", x, math.sqrt(0.5)))
        else:
            cubic = self.map("add", x, self.map("mul", self.aten_pow(x, 3), 0.044715))
            gate = self.map("tanh", self.map("mul", cubic, math.sqrt(2 / math.pi)))
        return self.map("mul", self.map("mul", x, 0.5), self.map("add", gate, 1.0))


def shape_at(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def dtype_at(node: Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
