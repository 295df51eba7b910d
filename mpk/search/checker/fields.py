"""Arithmetic modulo a prime of 31 bits, and with a second prime for exponents."""

import zlib
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partialmethod
from typing import Any

import numpy as np

from mpk.dialects.types import Shape
from mpk.search.checker.algebra import Array, Exact, meaning_of

LEAST_PRIME = 2**30
LIMB_BITS, K_AT_ONCE = 8, 2**14
"""31 bits times a limb, added so many times, stay exact in float64."""
ELEMENTS_AT_ONCE = 2**17
FEW = 256
"""So many values are inverted sooner one by one."""


@cache
def safe_prime(seed: int) -> int:
    """A random prime p of 31 bits for which (p - 1) / 2 is prime too."""
    generator, divisors = np.random.default_rng(seed), np.arange(3, 46342, 2)
    while True:
        for half in (generator.integers(LEAST_PRIME // 2, LEAST_PRIME, 256) | 1).tolist():
            if all(pow(2, n - 1, n) == 1 and (n % divisors).all() for n in (half, 2 * half + 1)):
                return int(2 * half + 1)


def _scrambled(x: Array) -> Array:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's constants
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(x ^ (x >> np.uint64(31)))


class Field(Exact):
    """The integers modulo `prime`. `seed` picks the arbitrary functions."""

    def __init__(self, prime: int, seed: int, exponents: bool = False) -> None:
        super().__init__(exponents)
        self.prime = prime
        self.seed = seed
        self.generator = np.random.default_rng([seed, prime])
        self.logarithms: dict[int, int] = {}
        self.contests: dict[tuple[int, int], frozenset[tuple[int, int]]] = {}
        """For each result of an argmax, the values and labels that it is the best of."""

    def random(self, generator: np.random.Generator, shape: Shape) -> Array:
        return generator.integers(self.prime, size=shape, dtype=np.int32)

    def unwritten(self, shape: Shape) -> Array:
        return self.random(self.generator, shape).astype(np.int64)

    def constant(self, value: float) -> Array:
        exact = meaning_of(value)
        if not isinstance(exact, Fraction):
            return self.apply(str(exact), np.array(0))
        return np.array(exact.numerator * pow(exact.denominator, -1, self.prime) % self.prime)

    def integers(self, values: Array) -> Array:
        return values % self.prime

    def add(self, left: Array, right: Array) -> Array:
        return np.asarray(np.add(left, right, dtype=np.int64) % self.prime)

    def multiply(self, left: Array, right: Array) -> Array:
        return np.asarray(np.multiply(left, right, dtype=np.int64) % self.prime)

    def power(self, base: Array, exponent: Array | int) -> Array:
        result = np.array(1)
        for bit in range(31):
            result = np.where(exponent >> bit & 1, self.multiply(result, base), result)
            base = self.multiply(base, base)
        return result

    def inverse(self, x: Array) -> Array:
        if not x.all():
            raise ZeroDivisionError
        distinct, places = np.unique(x, return_inverse=True)
        if len(distinct) > FEW:
            return self.power(x, self.prime - 2)
        return np.asarray(np.array([pow(n, -1, self.prime) for n in distinct.tolist()])[places])

    def call(self, function: str, *operands: Array) -> Array:
        if function in ("maximum", "minimum"):
            operands = np.minimum(*operands), np.maximum(*operands)
        state = _scrambled(np.array((self.seed << 32) % 2**64 + zlib.crc32(function.encode()), np.uint64))
        for x in operands:
            state = _scrambled(state + x.astype(np.uint64))
        return np.asarray(state % np.uint64(self.prime)).astype(np.int64)

    def sum(self, x: Array) -> Array:
        return np.asarray(x.sum(-1, keepdims=True, dtype=np.int64) % self.prime)

    def dot(self, left: Array, right: Array) -> Array:
        shifts = range(0, 31, LIMB_BITS)
        limbs = np.concatenate([left >> shift & 2**LIMB_BITS - 1 for shift in shifts], -2, dtype=float, casting="safe")
        total = np.zeros((*limbs.shape[:-1], right.shape[-2]), np.int64)
        step = max(8, ELEMENTS_AT_ONCE // max(1, right[..., 0, :].size))
        for first in range(0, right.shape[-2], step):
            for start in range(0, right.shape[-1], K_AT_ONCE):
                rows, inner = slice(first, first + step), slice(start, start + K_AT_ONCE)
                total[..., rows] += (limbs[..., inner] @ right[..., rows, inner].astype(float).mT).astype(np.int64)
        parts = np.split(total % self.prime, len(shifts), -2)
        return np.asarray(sum(part << shift for part, shift in zip(parts, shifts, strict=True)) % self.prime)

    def logarithm(self, x: Array, undo: bool = False) -> Array:
        """An arbitrary function that remembers its operands, so that it can be undone."""
        if undo:
            others = self.call("exp2", x).ravel().tolist()
            return np.reshape(list(map(self.logarithms.get, x.ravel().tolist(), others)), x.shape)
        result = self.call("log2", x)
        self.logarithms.update(zip(result.ravel().tolist(), x.ravel().tolist(), strict=True))
        return result

    def argmax(self, values: Array, labels: Array) -> tuple[Array, Array]:
        """An arbitrary function of the set of candidates, so the best of several bests is the best of all."""
        self.calls.add("argmax")
        results = []
        for row, names in zip(values.tolist(), labels.tolist(), strict=True):
            pairs = frozenset().union(*(self.contests.get(pair, [pair]) for pair in zip(row, names, strict=True)))
            total = self.sum(self.call("candidate", *np.array(list(pairs)).T))[0]
            results.append((int(self.call("best", total)), int(self.call("label", total))))
            self.contests[results[-1]] = pairs
        best, label = np.array(results).T
        return best[:, None], label[:, None]


class TwoFields(Field):
    """Each value has a residue modulo p in its low half, and one modulo q = (p - 1) / 2 in its high half.

    exp(x) is g to the power of the second, for a g of order q, so that exp(a + b) is exp(a) * exp(b).
    A function's value is a new variable among the exponents, so that law holds only for the outermost exp.
    """

    def __init__(self, prime: int, seed: int) -> None:
        super().__init__(prime, seed, exponents=True)
        self.values, self.powers = Field(prime, seed), Field(prime // 2, seed)
        self.base = np.array(int(self.generator.integers(2, prime - 1)) ** 2 % prime)

    def _in_both(self, operation: Callable[..., Array], *arguments: Any) -> Array:
        """For an operation whose arguments are no values of the fields."""
        return _joined(operation(self.values, *arguments), operation(self.powers, *arguments))

    def _on_halves(self, operation: Callable[..., Array], *operands: Array) -> Array:
        low = operation(self.values, *(x & 2**32 - 1 for x in operands))
        return _joined(low, operation(self.powers, *(x >> 32 for x in operands)))

    random = partialmethod(_in_both, Field.random)
    constant = partialmethod(_in_both, Field.constant)
    integers = partialmethod(_in_both, Field.integers)
    add = partialmethod(_on_halves, Field.add)
    multiply = partialmethod(_on_halves, Field.multiply)
    inverse = partialmethod(_on_halves, Field.inverse)
    sum = partialmethod(_on_halves, Field.sum)
    dot = partialmethod(_on_halves, Field.dot)

    def call(self, function: str, *operands: Array) -> Array:
        if function == "exp":
            value = self.values.power(self.base, operands[0] >> 32)
        else:
            value = self.values.call(function, *map(compared, operands))
        return _joined(value, self.powers.call("exponent", value))


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(low | high.astype(np.int64) << 32)


def compared(x: Array) -> Array:
    """The part of a value that equal programs agree on."""
    return np.asarray(x.astype(np.int64) & 2**32 - 1)
