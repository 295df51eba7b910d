"""The arithmetic that a program is evaluated in. Values are NumPy arrays, so indexing is the same in all of them."""

import math
from abc import abstractmethod
from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpk.dialects.functions import CASTS
from mpk.dialects.meaning import Algebra
from mpk.dialects.types import Shape

Array = NDArray[Any]


class Undecidable(Exception):
    """The programs are outside what the checker can judge. The message says why."""


def meaning_of(constant: float) -> Fraction | float:
    """A simple fraction if the constant is one in float32, so that times 1 / 3 is the same as divided by 3."""
    with np.errstate(over="ignore"):
        single = np.float32(constant)
    if not np.isfinite(single):
        return float(single)
    simple = Fraction(float(single)).limit_denominator(2**20)
    return simple if np.float32(float(simple)) == single else Fraction(float(single))


class Numbers(Algebra):
    """An algebra that the checker can draw inputs in."""

    @abstractmethod
    def random(self, generator: np.random.Generator, shape: Shape) -> Array: ...

    @abstractmethod
    def unwritten(self, shape: Shape) -> Array: ...


class Exact(Numbers):
    """Knows + - * / and, with `exponents`, the laws of exp. Any other function is an arbitrary one."""

    def __init__(self, exponents: bool) -> None:
        self.exponents = exponents
        self.calls: set[str] = set()
        """The functions met so far that are not rational."""

    @abstractmethod
    def add(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def multiply(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def inverse(self, x: Array) -> Array: ...

    @abstractmethod
    def call(self, function: str, *operands: Array) -> Array:
        """A function of which nothing is known but that equal operands give equal values."""

    def logarithm(self, x: Array, undo: bool = False) -> Array:
        return x

    def apply(self, function: str, *operands: Array) -> Array:
        x, y = operands[0], operands[-1]
        match function:
            case _ if function in CASTS:
                return x
            case "add":
                return self.add(x, y)
            case "mul":
                return self.multiply(x, y)
            case "neg":
                return self.multiply(x, self.constant(-1))
            case "sub":
                return self.add(x, self.apply("neg", y))
            case "div":
                return self.multiply(x, self.inverse(y))
            case "sqrt":
                return self.inverse(self.apply("rsqrt", x))
            case "silu":
                return self.multiply(x, self.apply("sigmoid", x))
            case "sigmoid" if self.exponents:
                return self.inverse(self.add(self.constant(1), self.apply("exp", self.apply("neg", x))))
        self.calls.add(function)
        return self.call(function, *operands)

    def max(self, x: Array) -> Array:
        return self.apply("max", self.sum(self.apply("member", x)))  # the same in any order

    def softmax(self, scores: Array) -> tuple[Array, Array]:
        weights = self.apply("exp", scores)
        total = self.sum(weights)
        return self.apply("div", weights, total) if scores.size else weights, self.logarithm(total)

    def shares(self, logarithms: Array) -> Array:
        totals = self.logarithm(logarithms, undo=True)
        return self.apply("div", totals, self.sum(totals))


class Degrees(Exact):
    """Bounds each value's degree as a polynomial in inputs, calls and reciprocals.

    That is the real part of a value. The imaginary part is how deeply its reciprocals nest.
    """

    def __init__(self, exponents: bool) -> None:
        super().__init__(exponents)
        self.divisors: Counter[float] = Counter()
        """The sum of the divisors' degrees at each depth."""

    def without_fractions(self, x: Array) -> float:
        """A bound on the degrees of the numerator and the denominator of any element of `x`."""
        return float(x.real.max(initial=0)) * math.prod(1.0 + total for total in self.divisors.values())

    def random(self, generator: np.random.Generator, shape: Shape) -> Array:
        return np.broadcast_to(np.complex128(1), shape)

    def unwritten(self, shape: Shape) -> Array:
        return np.ones(shape, complex)

    def constant(self, value: float) -> Array:
        return np.array(complex(not math.isfinite(value)))

    def integers(self, values: Array) -> Array:
        return np.zeros(values.shape, complex)

    def add(self, left: Array, right: Array) -> Array:
        return np.asarray(np.maximum(left.real, right.real) + 1j * np.maximum(left.imag, right.imag))

    def multiply(self, left: Array, right: Array) -> Array:
        return np.asarray(left.real + right.real + 1j * np.maximum(left.imag, right.imag))

    def inverse(self, x: Array) -> Array:
        self.divisors[float(x.imag.max())] += int(x.real.sum())
        return np.asarray(1 + 1j * (x.imag + 1))

    def call(self, function: str, *operands: Array) -> Array:
        return np.ones(np.broadcast_shapes(*(x.shape for x in operands)), complex)

    def sum(self, x: Array) -> Array:
        x = x if x.strides[-1] else x[..., :1]
        return np.asarray(x.real.max(-1, keepdims=True, initial=0) + 1j * x.imag.max(-1, keepdims=True, initial=0))

    def dot(self, left: Array, right: Array) -> Array:
        return self.multiply(self.sum(left), self.sum(right).mT)

    def argmax(self, values: Array, labels: Array) -> tuple[Array, Array]:
        return self.max(values), self.max(values)
