"""The identities that the search applies. Each is one step of algebra, and knows nothing of any model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import Attribute

from mpk.dialects import tensor
from mpk.dialects.layouts import Layout
from mpk.dialects.tile import QUAD
from mpk.dialects.types import FLOATS, Shape, broadcast
from mpk.search.superoptimizer.terms import Term, make

Changes = Iterator[dict[Term, Term]]
"""Each way to apply an axiom, as terms and what takes their places."""
SPLITS = (4, 16)
"""The numbers of parts that a sum may be split into, if each keeps LEAST_K."""
LEAST_K = 16


@dataclass(frozen=True)
class Uses:
    users: Mapping[Term, list[Term]]
    shared: frozenset[str]
    """The weights that several ops use. The GPU holds one copy of each, so these cannot be joined to others."""


def apply(function: str, *operands: Term, element: Attribute = f32) -> Term:
    return make(tensor.MapOp, operands, broadcast(*(x.shape for x in operands)) or (), element, function=function)


def linear(x: Term, weight: Term, element: Attribute) -> Term:
    return make(tensor.LinearOp, [x, weight], (x.shape[0], weight.shape[0]), element)


def _is_product(term: Term) -> bool:
    return term.is_a(tensor.LinearOp) and len(term.operands) == 2


def _sides(term: Term, *functions: str) -> list[tuple[Term, Term]]:
    """A map's two operands, in both orders if it commutes."""
    if term.function not in functions or term.element not in FLOATS:
        return []
    left, right = term.operands
    return [(left, right)] if term.function == "div" else [(left, right), (right, left)]


def _scales_rows(scale: Term, x: Term) -> bool:
    return scale.shape[-1:] in ((), (1,)) and broadcast(scale.shape, x.shape) == x.shape


def unfold_norm(term: Term, _: Uses) -> Changes:
    """rms_norm(x) = x * rsqrt(mean(x * x) + eps)"""
    if term.is_a(tensor.RmsNormOp) and len(term.shape) == 2:
        (x,), eps = term.operands, make(tensor.ConstantOp, (), (), f32, value=term.head.properties["eps"])
        mean = make(tensor.MeanOp, [apply("mul", x, x)], (x.shape[0], 1), f32)
        yield {term: apply("mul", x, apply("rsqrt", apply("add", mean, eps)), element=term.element)}


def unfold_bias(term: Term, _: Uses) -> Changes:
    """linear(x, W, b) = linear(x, W) + b"""
    if term.is_a(tensor.LinearOp) and not _is_product(term):
        x, weight, bias = term.operands
        yield {term: apply("add", linear(x, weight, f32), bias, element=term.element)}


def reassociate(term: Term, _: Uses) -> Changes:
    """(a * b) * c = (a * c) * b, and likewise with / for either *, or + for both"""
    family = ("add",) if term.function == "add" else ("mul", "div")
    for inner, c in _sides(term, *family):
        for a, b in _sides(inner, *family):
            first = apply(str(term.function), a, c)
            if first.shape == term.shape:
                first = apply(str(term.function), a, c, element=term.element)
            yield {term: apply(str(inner.function), first, b, element=term.element)}


def scale_after_product(term: Term, _: Uses) -> Changes:
    """linear(x * s, W) = linear(x, W) * s, for one s in each row, and likewise with /"""
    if _is_product(term):
        scaled, weight = term.operands
        for x, scale in _sides(scaled, "mul", "div"):
            if _scales_rows(scale, x):
                yield {term: apply(str(scaled.function), linear(x, weight, f32), scale, element=term.element)}


def scale_before_product(term: Term, _: Uses) -> Changes:
    """linear(x, W) * s = linear(x * s, W), for one s in each row, and likewise with /"""
    for product, scale in _sides(term, "mul", "div"):
        if _is_product(product) and _scales_rows(scale, product):
            x, weight = product.operands
            yield {term: linear(apply(str(term.function), x, scale, element=x.element), weight, term.element)}


def factor(term: Term, _: Uses) -> Changes:
    """a * c + b * c = (a + b) * c, and linear(a, W) + linear(b, W) = linear(a + b, W)"""
    for left, right in _sides(term, "add")[:1]:
        for a, c in _sides(left, "mul"):
            for b in (b for b, same in _sides(right, "mul") if same is c):
                yield {term: apply("mul", apply("add", a, b), c, element=term.element)}
        if _is_product(left) and _is_product(right) and left.operands[1] is right.operands[1]:
            total = apply("add", left.operands[0], right.operands[0], element=left.operands[0].element)
            yield {term: linear(total, left.operands[1], term.element)}


def concatenate_inputs(term: Term, _: Uses) -> Changes:
    """linear(a, V) + linear(b, W) = linear([a, b], [V, W])"""

    def joined(*sides: Term) -> Term:
        parts = [part for x in sides for part in (x.operands if x.is_a(tensor.ConcatOp) else [x])]
        return make(tensor.ConcatOp, parts, (parts[0].shape[0], sum(part.shape[1] for part in parts)), bf16)

    for left, right in _sides(term, "add")[:1]:
        if _is_product(left) and _is_product(right) and left.shape == right.shape:
            (a, first), (b, second) = left.operands, right.operands
            if first.element == second.element == bf16:
                yield {term: linear(joined(a, b), joined(first, second), term.element)}


def concatenate_outputs(term: Term, uses: Uses) -> Changes:
    """[linear(x, V), linear(x, W)] = linear(x, V stacked on W)"""

    def traits(product: Term) -> object:
        weights = product.operands[1:]
        if not product.is_a(tensor.LinearOp) or not all(weight.is_a(tensor.WeightOp) for weight in weights):
            return product
        if product.shape[1] % QUAD or any(uses.shared & {*weight.sources} for weight in weights):
            return product
        settings = [({**weight.head.properties, "sources": None}, weight.element) for weight in weights]
        return product.operands[0], product.element, settings

    def stacked(upper: Term, lower: Term) -> Term:
        properties = {**upper.head.properties, "sources": upper.sources + lower.sources}
        return make(
            tensor.WeightOp, (), (upper.shape[0] + lower.shape[0], *upper.shape[1:]), upper.element, **properties
        )

    siblings = uses.users[term.operands[0]] if term.is_a(tensor.LinearOp) else [term]
    for other in siblings[siblings.index(term) + 1 :]:
        if traits(term) == traits(other):
            operands = [term.operands[0], *map(stacked, term.operands[1:], other.operands[1:])]
            both = make(tensor.LinearOp, operands, (term.shape[0], operands[1].shape[0]), term.element)
            starts = (term, 0), (other, term.shape[1])
            yield {part: make(tensor.SliceOp, [both], part.shape, part.element, start=at) for part, at in starts}


def split_reduction(term: Term, _: Uses) -> Changes:
    """A sum of products is the sum of the sums over its parts."""
    if not term.is_a(tensor.MatmulOp):
        return
    (rows, width), k = term.shape, term.operands[0].shape[2]
    for count in (count for count in SPLITS if k % count == 0 and k // count >= LEAST_K):
        if None not in (operands := [_in_parts(x, count) for x in term.operands]):
            partial = make(tensor.MatmulOp, filter(None, operands), (count * rows, width), f32)
            size = rows * width
            *parts, last = (_view(partial, Layout.flat([size], [1], n * size), term.shape) for n in range(count))
            yield {term: apply("add", reduce(lambda a, b: apply("add", a, b), parts), last, element=term.element)}


def _in_parts(x: Term, count: int) -> Term | None:
    """[B, M, K] as [count * B, M, K / count]."""
    (batch, rows, k), source, layout = x.shape, x, Layout.dense(x.shape)
    if x.is_a(tensor.StridedOp):
        source, layout = x.operands[0], tensor.StridedOp.of(**x.head.properties).layout
    cut = layout.reshaped((batch, rows, count, k // count))
    return _view(source, cut.permuted([2, 0, 1, 3]), (count * batch, rows, k // count)) if cut else None


def _view(x: Term, layout: Layout, shape: Shape) -> Term:
    return make(tensor.StridedOp, [x], shape, x.element, **tensor.StridedOp.properties_for(layout))


AXIOMS: dict[str, Callable[[Term, Uses], Changes]] = {
    "unfold a norm": unfold_norm,
    "unfold a bias": unfold_bias,
    "reassociate": reassociate,
    "move a scale after a matmul": scale_after_product,
    "move a scale before a matmul": scale_before_product,
    "factor": factor,
    "concatenate along the terms": concatenate_inputs,
    "concatenate along the outputs": concatenate_outputs,
    "split a reduction": split_reduction,
}
