"""Tensor IR as immutable terms. Equal terms are one object, so a program that was seen before is known at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from xdsl.dialects.builtin import StringAttr, TensorType
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.traits import OpTrait

from mpk.dialects import tensor
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.syntax import Op
from mpk.dialects.traits import has
from mpk.dialects.types import Shape, tensor_type


@dataclass(frozen=True, eq=False)
class Head:
    """An op without its operands. One with no `kind` stands for `source`, a value from outside."""

    kind: type[Op] | None
    properties: Mapping[str, Any]
    type: Attribute
    source: SSAValue | Region | None

    @cached_property
    def nameless(self) -> str:
        """The same for heads that cost the same."""
        properties = {name: str(value) for name, value in self.properties.items() if name != "sources"}
        return f"{self.kind} {properties} {self.type} {id(self.source) if self.kind else ''}"


@dataclass(frozen=True, eq=False)
class Term:
    head: Head
    operands: tuple[Term, ...]

    def is_a(self, *kinds: type[Op]) -> bool:
        return self.head.kind is not None and issubclass(self.head.kind, kinds)

    def has(self, trait: type[OpTrait]) -> bool:
        return has(self.head.kind, trait)

    @property
    def function(self) -> str | None:
        name = self.head.properties.get("function")
        return name.data if isinstance(name, StringAttr) else None

    @property
    def sources(self) -> list[str]:
        """The names that a symbol is made of."""
        return [name.data for name in self.head.properties["sources"]]

    @property
    def shape(self) -> Shape:
        return tuple(self.head.type.get_shape()) if isinstance(self.head.type, TensorType) else ()

    @property
    def element(self) -> Attribute:
        assert isinstance(self.head.type, TensorType)
        element: Attribute = self.head.type.get_element_type()
        return element

    @property
    def is_given(self) -> bool:
        """Whether no task has to compute it."""
        return self.head.kind is None or self.is_a(SymbolOp, tensor.ConstantOp)

    def to_op(self, operands: Sequence[SSAValue], **changes: Any) -> Operation:
        assert self.head.kind is not None
        regions = [self.head.source.clone()] if isinstance(self.head.source, Region) else []
        return self.head.kind.of(operands, [self.head.type], regions, **{**self.head.properties, **changes})


_heads: WeakValueDictionary[Hashable, Head] = WeakValueDictionary()
_terms: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def _term(head: Head, operands: Iterable[Term]) -> Term:
    key = head, tuple(operands)
    return _terms.setdefault(key, Term(*key))


def outside(value: SSAValue) -> Term:
    return _term(_heads.setdefault(value, Head(None, {}, value.type, value)), ())


def term_of(op: Op, operands: Iterable[Term]) -> Term:
    head = Head(type(op), dict(op.properties), op.result_types[0], next(iter(op.regions), None))
    key = head.kind, frozenset(op.properties.items()), head.type, head.source
    return _term(_heads.setdefault(key, head), operands)


def make(kind: type[Op], operands: Iterable[Term], shape: Shape, element: Attribute, **properties: Any) -> Term:
    return term_of(kind.of((), [tensor_type(shape, element)], **properties), operands)


def in_order(roots: Iterable[Term], is_end: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """The roots and what they use, each after its operands. The operands of an end are left out."""
    done: dict[Term, None] = {}
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        term, ready = waiting.pop()
        if ready or is_end(term):
            done[term] = None
        elif term not in done:
            waiting += [(term, True), *((operand, False) for operand in reversed(term.operands))]
    return list(done)


def users_in(terms: Sequence[Term]) -> dict[Term, list[Term]]:
    users: dict[Term, list[Term]] = {term: [] for term in terms}
    for term in terms:
        for operand in dict.fromkeys(term.operands):
            users[operand].append(term)
    return users


def substitute(roots: Sequence[Term], changes: Mapping[Term, Term]) -> tuple[Term, ...]:
    new = dict(changes)
    for term in in_order(roots, changes.__contains__):
        if term not in new:
            operands = tuple(new[operand] for operand in term.operands)
            new[term] = term if operands == term.operands else _folded(_term(term.head, operands))
    return tuple(new[root] for root in roots)


def _folded(term: Term) -> Term:
    """A slice of a slice is one slice."""
    if not (term.is_a(tensor.SliceOp) and term.operands[0].is_a(tensor.SliceOp)):
        return term
    start = sum(part.head.properties["start"].value.data for part in (term, *term.operands))
    return make(tensor.SliceOp, term.operands[0].operands, term.shape, term.element, start=start)
