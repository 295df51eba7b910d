"""Compares programs over finite fields, and then in floating point. docs/search.md says what a verdict means."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TensorType, bf16, f16

from mpk.dialects import program
from mpk.dialects.types import INDICES, element_of, shape_of, with_rows
from mpk.search.checker.algebra import Array, Degrees, Undecidable
from mpk.search.checker.evaluate import Results, evaluate
from mpk.search.checker.fields import LEAST_PRIME, Field, TwoFields, compared, safe_prime
from mpk.search.checker.floats import Floats
from mpk.search.checker.point import InputSizes, Point

WANTED_BOUND = 1e-6
MAX_TRIALS = 8
HARD_INPUTS: dict[str, Callable[[Array], Array]] = {
    "ordinary": lambda x: x,
    "large": lambda x: 64 * x,
    "small": lambda x: x / 1024,
    "far from zero": lambda x: 256 + x,
}
ERROR_RATIO = 8
"""A stable program errs no more than so many times the first program's error plus one rounding."""
VISIBLE = 1e-6
"""A relative difference that float64's rounding does not explain."""


@dataclass(frozen=True)
class Verdict:
    """True only if the outcome is "equivalent"."""

    outcome: Literal["equivalent", "different", "unstable", "cannot decide"]
    reason: str
    error_bound: float | None = None
    """If they are equivalent, the most that the chance can be that different programs would have passed."""

    def __bool__(self) -> bool:
        return self.outcome == "equivalent"

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


def compare(first: ModuleOp, others: Sequence[ModuleOp], seed: int = 0) -> list[Verdict]:
    """A verdict on each of `others`. They share the random points, and the first program's results there."""
    reference, *functions = map(program.entry_of, (first, *others))
    verdicts = {f: Verdict("different", why) for f in functions if (why := _other_signature(reference, f))}
    try:
        comparison = _Comparison(reference, [f for f in functions if f not in verdicts], seed)
        comparison.run()
        verdicts |= comparison.verdicts
    except Undecidable as reason:
        verdicts = dict.fromkeys(functions, Verdict("cannot decide", str(reason))) | verdicts
    return [verdicts[function] for function in functions]


def obstacle(module: ModuleOp) -> str | None:
    """Why no comparison with `module` could be decided, if that is so."""
    function = program.entry_of(module)
    try:
        _Comparison(function, [], 0).degree_of(function, exponents=False)
    except Undecidable as reason:
        return str(reason)
    return None


def _other_signature(first: func.FuncOp, second: func.FuncOp) -> str | None:
    def signature(function: func.FuncOp) -> list[list[object]]:
        rows, groups = program.rows_of(function), (function.args, program.returned_by(function))
        return [[(with_rows(shape_of(v), rows), element_of(v) in INDICES) for v in group] for group in groups]

    kinds = (*first.function_type.inputs, *first.function_type.outputs)
    tensors = all(isinstance(kind, TensorType) for kind in (*kinds, *second.function_type.inputs))
    same = tensors and signature(first) == signature(second)
    return None if same else f"the types are {first.function_type} and {second.function_type}"


class _Comparison:
    def __init__(self, reference: func.FuncOp, functions: Sequence[func.FuncOp], seed: int) -> None:
        self.reference = reference
        self.functions = functions
        self.seeds = np.random.default_rng(seed).integers(2**31, size=2 * MAX_TRIALS).tolist()
        self.sizes = InputSizes([reference, *functions])
        self.verdicts: dict[func.FuncOp, Verdict] = {}

    def run(self) -> None:
        # One field is cheaper, and its bound assumes less. Only what differs there may need the laws of exp.
        differing = self.in_fields(self.functions, exponents=False)
        differing = self.in_fields([f for f in differing if self.verdicts[f].outcome != "different"], exponents=True)
        if waiting := [f for f, verdict in self.verdicts.items() if verdict or f in differing]:
            self.in_floats(waiting)

    def evaluate_each(self, functions: Sequence[func.FuncOp], point: Point) -> Iterator[tuple[func.FuncOp, Results]]:
        """Leaves out a program that divides by zero at this point."""
        for function in list(functions):
            try:
                yield function, evaluate(function, point, point.algebra)
            except Undecidable as reason:
                if function is self.reference:
                    raise
                self.verdicts[function] = Verdict("cannot decide", str(reason))
            except ZeroDivisionError:
                continue

    def degree_of(self, function: func.FuncOp, exponents: bool) -> tuple[float, set[str]] | None:
        degrees = Degrees(exponents)
        for _, results in self.evaluate_each([function], Point(self.sizes, degrees, 0)):
            return max(map(degrees.without_fractions, results.values()), default=0), degrees.calls
        return None

    def in_fields(self, functions: Sequence[func.FuncOp], exponents: bool) -> list[func.FuncOp]:
        """Gives each a verdict, and returns those that differ."""
        if not functions:
            return []
        own, own_calls = self.degree_of(self.reference, exponents) or (0, set())
        found = {f: traits for f in functions if (traits := self.degree_of(f, exponents))}
        trials, differing = dict.fromkeys(found, 0), []
        self.verdicts |= dict.fromkeys(found, Verdict("cannot decide", "a program divides by zero at every point"))
        for trial, seed in enumerate(self.seeds):
            if not trials:
                break
            point = Point(self.sizes, (TwoFields if exponents else Field)(safe_prime(seed), seed), seed)
            point.draw_arguments(trial)
            for _, expected in self.evaluate_each([self.reference], point):
                for function, results in self.evaluate_each(list(trials), point):
                    degree, calls = own + found[function][0], sorted(own_calls | found[function][1])
                    trials[function] += 1
                    least = LEAST_PRIME // 2 if exponents else LEAST_PRIME
                    bound = (degree / (least - degree) if 2 * degree < least else 1) ** trials[function]
                    if place := _first_difference(expected, results, _same_residues):
                        certain = not calls or expected.keys() != results.keys()
                        self.verdicts[function] = _mismatch(place, [] if certain else calls)
                        differing.append(function)
                    else:
                        self.verdicts[function] = _match(trials[function], bound, exponents)
                    if place or bound <= WANTED_BOUND or trials[function] == MAX_TRIALS:
                        del trials[function]
        return differing

    def in_floats(self, functions: list[func.FuncOp]) -> None:
        exact, rounding = Floats(rounding=False), Floats(rounding=True)
        point = Point(self.sizes, exact, self.seeds[0])
        returned = program.returned_by(self.reference)
        choices = [f"result {index}" for index, value in enumerate(returned) if element_of(value) in INDICES]
        values = [value for op in self.reference.walk() for value in (*op.results, *op.operands)]
        narrow = any(isinstance(v.type, TensorType) and element_of(v) in (bf16, f16) for v in values)
        for trial, (name, spread) in enumerate(HARD_INPUTS.items()):
            point.draw_arguments(trial, spread)
            truth, usual = (evaluate(self.reference, point, algebra) for algebra in (exact, rounding))
            for function in functions:
                verdict = self.verdicts[function]
                if verdict.outcome == "cannot decide":
                    if place := _first_difference(truth, evaluate(function, point, exact), _same_numbers):
                        self.verdicts[function] = Verdict("different", f"{place} differs in float64, on {name} inputs")
                elif verdict:
                    results = evaluate(function, point, rounding)
                    # Rounding may tip a choice either way. Entries of caches are too small to judge one by one.
                    places = [[p] for p in truth if p.startswith("result") and p not in choices]
                    for group in filter(None, [*places, [p for p in truth if p.startswith("cache")]]):
                        theirs, ours = _errors(*(_joined(each, group) for each in (truth, usual, results)))
                        if not ours <= ERROR_RATIO * (theirs + (2**-9 if narrow else 2**-22)):
                            reason = f"on {name} inputs {group[0]} errs by {ours:.2g}, and in the first by {theirs:.2g}"
                            self.verdicts[function] = Verdict("unstable", f"they are equal, but {reason}")


def _match(trials: int, bound: float, exponents: bool) -> Verdict:
    if bound >= 1:
        return Verdict("cannot decide", "they agree at every point, but their degree is too high to bound the error")
    where = f"{trials} random point{'s' * (trials > 1)} of {'two finite fields' if exponents else 'a finite field'}"
    return Verdict("equivalent", f"they agree at {where}, so the chance of an error is at most {bound:.1g}", bound)


def _mismatch(place: str, calls: Sequence[str]) -> Verdict:
    if not calls:
        return Verdict("different", f"{place} differs over a finite field")
    names = ", ".join(name for name in calls if name != "member")
    return Verdict("cannot decide", f"they agree in float64, but only by properties of {names} that the check lacks")


def _first_difference(first: Results, second: Results, same: Callable[[Array, Array], bool]) -> str | None:
    unmatched = sorted(first.keys() ^ second.keys())
    return unmatched[0] if unmatched else next((p for p in first if not same(first[p], second[p])), None)


def _same_residues(first: Array, second: Array) -> bool:
    return np.array_equal(compared(first), compared(second))


def _same_numbers(first: Array, second: Array) -> bool:
    """Where both are finite: one of two equal forms may overflow."""
    finite = np.isfinite(first) & np.isfinite(second)
    scale = max(np.abs(first[finite]).max(initial=0), 1e-6)
    return bool(np.abs(first[finite] - second[finite]).max(initial=0) <= VISIBLE * scale)


def _joined(results: Results, places: Sequence[str]) -> Array:
    return np.concatenate([results[place].ravel() for place in places])


def _errors(truth: Array, usual: Array, results: Array) -> tuple[float, float]:
    """The relative errors of the first program and of another, wherever the first is finite."""
    finite = np.isfinite(truth) & np.isfinite(usual)
    size = max(float(np.linalg.norm(truth[finite])), 1e-30)
    first, second = (float(np.linalg.norm(x[finite] - truth[finite])) / size for x in (usual, results))
    return first, second
