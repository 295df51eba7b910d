"""Chooses which values go through memory. The others stay in the registers of each task that needs them."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import Block, Region, SSAValue

from mpk.common.errors import Error
from mpk.dialects import task, tensor
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.target import Target
from mpk.dialects.traits import Picks, Streams, TakesEpilogue, View
from mpk.passes.pipeline import run_passes
from mpk.passes.tiling.tile import Tile
from mpk.search.superoptimizer.cost import estimate
from mpk.search.superoptimizer.terms import Term, in_order, users_in

IMPOSSIBLE = 1e9
"""The cost of a group that cannot be tiled. It is finite, so that mending one such group counts as a gain."""


@dataclass(frozen=True)
class Group:
    """One `mpk.fused` op."""

    results: tuple[Term, ...]
    members: list[Term]
    inputs: list[Term]

    @staticmethod
    def of(results: tuple[Term, ...], stored: Collection[Term]) -> "Group":
        def is_input(term: Term) -> bool:
            return term.head.kind is None or (term in stored and term not in results)

        terms = in_order(results, is_input)
        return Group(results, [t for t in terms if not is_input(t)], [t for t in terms if is_input(t)])

    def to_op(self, inputs: Sequence[SSAValue], in_loop: bool = True) -> tensor.FusedOp:
        body, values = Block(), dict(zip(self.inputs, inputs, strict=True))
        for term in self.members:
            changes = {} if in_loop else dict.fromkeys(("first", "step", "except_on"))
            body.add_op(op := term.to_op([values[operand] for operand in term.operands], **changes))
            values[term] = op.results[0]
        return tensor.FusedOp(body, [values[term] for term in self.results])


class Grouper:
    """Prices a group by tiling it alone, so the tiler says what is possible."""

    def __init__(self, tiling: Tile, target: Target, rows: int, context: int) -> None:
        self.tiling = tiling
        self.target = target
        self.rows = rows
        self.context = context
        self.prices: dict[Hashable, float] = {}

    def price(self, group: Group) -> float:
        places = {term: place for place, term in enumerate([*group.inputs, *group.members])}
        key = (
            tuple(term.head.nameless if term.head.kind is None else term.head.type for term in group.inputs),
            tuple((term.head.nameless, *map(places.get, term.operands)) for term in group.members),
            tuple(map(places.get, group.results)),
        )
        if key not in self.prices:
            self.prices[key] = self._tile(group)
        return self.prices[key]

    def _tile(self, group: Group) -> float:
        anchors = [term for term in group.members if term.has(Streams)]
        by_columns = any(term.has(TakesEpilogue) for term in group.members)
        viewed = [term.operands[0] for term in group.members if term.is_a(tensor.StridedOp)]
        in_memory = all(term in group.inputs or term.is_a(SymbolOp) for term in viewed)
        if len(anchors) > 1 or (by_columns and len(group.results[0].shape) != 2) or not in_memory:
            return IMPOSSIBLE
        body = Block(arg_types=[term.head.type for term in group.inputs])
        fused = group.to_op(body.args, in_loop=False)
        body.add_ops([fused, func.ReturnOp(*fused.results)])
        function = func.FuncOp("group", (body.arg_types, fused.result_types), Region(body))
        function.attributes[task.ROWS] = IntegerAttr(self.rows, i64)
        module = ModuleOp([function])
        self.target.attach(module)
        try:
            run_passes(module, [self.tiling])
        except Error:
            return IMPOSSIBLE
        return estimate(function, self.target, self.context)

    def groups(self, roots: Sequence[Term]) -> tuple[float, list[Group]]:
        """Starts with every value in memory, and again and again drops the one whose store and loads cost most."""
        terms = in_order(roots)
        users = users_in(terms)
        stored = dict.fromkeys(t for t in terms if not t.is_given and (t in roots or _starts_stored(t, users[t])))
        groups = {term: Group.of((term,), stored) for term in stored}
        prices = {term: self.price(group) for term, group in groups.items()}
        gains: dict[Term, float] = {}

        def without(term: Term) -> dict[Term, Group]:
            rest = stored.keys() - {term}
            return {user: Group.of((user,), rest) for user, group in groups.items() if term in group.inputs}

        while True:
            for term in stored.keys() - gains.keys() - set(roots):
                changed = without(term)
                gains[term] = prices[term] + sum(prices[user] - self.price(new) for user, new in changed.items())
            best = max((term for term in stored if term in gains), key=gains.__getitem__, default=None)
            if best is None or gains[best] <= 0:
                break
            for user, group in without(best).items():
                groups[user], prices[user] = group, self.price(group)
                for term in (user, *group.inputs):
                    gains.pop(term, None)
            del stored[best], groups[best], prices[best], gains[best]
        # A choice among stored values can be a second result of the tasks that store them.
        for choice in [term for term in stored if term.is_a(tensor.ArgmaxOp) and term.operands[0] in groups]:
            (values,) = choice.operands
            both = Group.of((values, choice), stored)
            if self.price(both) < prices[values] + prices[choice]:
                groups[values], prices[values] = both, self.price(both)
                del groups[choice], prices[choice]
        return sum(prices.values()), list(groups.values())


def _starts_stored(term: Term, users: Sequence[Term]) -> bool:
    """Views cost nothing, unless their users find elements by number. Nor do a linear's operands in parts."""
    if term.is_a(tensor.ConcatOp):
        return not all(user.is_a(tensor.LinearOp) and user.operands[1].is_a(tensor.ConcatOp) for user in users)
    strided = term.is_a(tensor.StridedOp)
    return not term.has(View) or any(user.has(Picks) and (user.has(View) or not strided) for user in users)
