"""Enumerates the forms that the axioms give a piece of a program, cheapest first."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from mpk.dialects import tensor
from mpk.search.superoptimizer.axioms import AXIOMS, Uses
from mpk.search.superoptimizer.grouping import Grouper
from mpk.search.superoptimizer.terms import Term, in_order, substitute, users_in

BEAM = 3
"""Only so many of the best forms are worked on."""
DETOUR = 3
"""The most steps in a row that gain nothing. Each must build on the one before."""
NOISE = 1e-6


@dataclass(frozen=True)
class Form:
    roots: tuple[Term, ...]
    steps: tuple[str, ...]
    cost: float


def forms_of(roots: tuple[Term, ...], grouper: Grouper, shared: frozenset[str]) -> Iterator[Form]:
    """Each form as it is priced, the given one first."""
    yield (first := Form(roots, (), grouper.groups(roots)[0]))
    seen, numbers, best = {roots}, count(), [first.cost]
    frontier: list[tuple[float, int, int, Form, set[Term]]] = [(first.cost, 0, next(numbers), first, set())]
    while frontier and frontier[0][0] <= best[-1]:
        to_beat, detour, _, old, fresh = heapq.heappop(frontier)
        terms = in_order(old.roots)
        uses = Uses(users_in(terms), shared)
        near = [term for term in terms if not detour or not fresh.isdisjoint((term, *term.operands))]
        for name, changes in ((n, c) for term in near for n, axiom in AXIOMS.items() for c in axiom(term, uses)):
            if (roots := substitute(old.roots, changes)) in seen:
                continue
            seen.add(roots)
            yield (form := Form(roots, (*old.steps, _describe(name, *changes)), grouper.groups(roots)[0]))
            if form.cost < to_beat - NOISE:
                best = sorted({*best, form.cost})[:BEAM]
                heapq.heappush(frontier, (form.cost, 0, next(numbers), form, set()))
            elif detour < DETOUR:
                made = set(in_order(changes.values(), uses.users.__contains__)) - uses.users.keys()
                heapq.heappush(frontier, (to_beat, detour + 1, next(numbers), form, made))


def _describe(axiom: str, *changed: Term) -> str:
    """With the weights that are nearest to the change, which tell a reader where it is."""
    near = [x for term in changed for operand in term.operands for x in (operand, *operand.operands)]
    direct = [operand for term in changed for operand in term.operands if operand.is_a(tensor.WeightOp)]
    weights = direct or [term for term in near if term.is_a(tensor.WeightOp)]
    names = dict.fromkeys(name for weight in weights for name in weight.sources)
    return f"{axiom} ({', '.join(names)})" if names else axiom
