"""Floating-point arithmetic: in float64, or rounded where a kernel rounds."""

import math
from collections.abc import Callable

import numpy as np
from xdsl.dialects.builtin import bf16, f16
from xdsl.ir import Attribute

from mpk.dialects.functions import ROUNDINGS
from mpk.dialects.types import Shape
from mpk.search.checker.algebra import Array, Numbers, meaning_of
from mpk.search.checker.fields import ELEMENTS_AT_ONCE

NOT_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "cast": np.positive,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
}
"""The functions that NumPy does not have under their own names."""


def round_to(x: Array, element: Attribute) -> Array:
    single = x.astype(np.float32)
    if element == f16:
        return single.astype(np.float16).astype(np.float32)
    if element != bf16:
        return single
    bits = single.view(np.uint32)
    return np.where(np.isnan(single), single, ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


class Floats(Numbers):
    def __init__(self, rounding: bool) -> None:
        self.rounding = rounding
        self.type = np.float32 if rounding else np.float64

    def random(self, generator: np.random.Generator, shape: Shape) -> Array:
        """Of about unit variance, and exact in bfloat16."""
        steps = np.frombuffer(generator.bytes(math.prod(shape)), np.int8).reshape(shape)
        return np.asarray(steps * np.float32(1 / 64))

    def unwritten(self, shape: Shape) -> Array:
        return np.full(shape, np.nan, self.type)

    def constant(self, value: float) -> Array:
        return np.array(float(meaning_of(value)), self.type)

    def integers(self, values: Array) -> Array:
        return values.astype(self.type)

    def apply(self, function: str, *operands: Array) -> Array:
        if function in ROUNDINGS:
            return self.rounded(np.asarray(operands[0], self.type), ROUNDINGS[function])
        compute = NOT_IN_NUMPY.get(function) or getattr(np, function)
        return np.asarray(compute(*(np.asarray(x, self.type) for x in operands)), self.type)

    def sum(self, x: Array) -> Array:
        return np.asarray(x.sum(-1, keepdims=True, dtype=self.type))

    def max(self, x: Array) -> Array:
        return np.asarray(x.max(-1, keepdims=True, initial=-np.inf))

    def dot(self, left: Array, right: Array) -> Array:
        step, left = max(8, ELEMENTS_AT_ONCE // max(1, right[..., 0, :].size)), np.asarray(left, self.type)
        parts = (
            np.asarray(right[..., first : first + step, :], self.type) for first in range(0, right.shape[-2], step)
        )
        return np.concatenate([left @ part.mT for part in parts], -1)

    def argmax(self, values: Array, labels: Array) -> tuple[Array, Array]:
        best = self.max(values)
        return best, np.where(values == best, labels, np.inf).min(-1, keepdims=True)

    def softmax(self, scores: Array) -> tuple[Array, Array]:
        weights = np.exp(scores - self.max(scores))
        return weights / self.sum(weights), self.max(scores) / math.log(2) + np.log2(self.sum(weights))

    def shares(self, logarithms: Array) -> Array:
        return self.softmax(logarithms * math.log(2))[0]

    def rounded(self, x: Array, element: Attribute) -> Array:
        return round_to(x, element) if self.rounding else x
