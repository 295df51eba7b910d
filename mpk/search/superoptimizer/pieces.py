"""Takes a function apart into the stretches between and within its loops, and puts it together from groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.common.errors import UnsupportedError
from mpk.dialects import program, tensor
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.traits import Stateful, has
from mpk.search.superoptimizer.grouping import Group
from mpk.search.superoptimizer.terms import Term, outside, term_of


@dataclass(eq=False)
class Piece:
    ops: list[Operation]
    outputs: Sequence[SSAValue]
    roots: tuple[Term, ...]
    """The attentions in their order, since they write caches, and then a term for each output."""


def pieces_of(block: Block) -> Iterator[Piece]:
    """The block must hold only fused ops, symbols and loops. Fused ops are dissolved."""
    for is_loop, run in groupby(list(block.ops)[:-1], lambda op: isinstance(op, tensor.RepeatOp)):
        if is_loop:
            yield from (piece for loop in run for piece in pieces_of(loop.regions[0].block))
        else:
            yield _piece(list(run))


def _piece(ops: list[Operation]) -> Piece:
    terms: dict[SSAValue, Term] = {}
    attentions = []
    for op in ops:
        for inner in list(op.body.ops)[:-1] if isinstance(op, tensor.FusedOp) else [op]:
            if not isinstance(inner, tensor.ValueOp | SymbolOp):
                raise UnsupportedError(f"{inner.name} is not an mpk op, so it cannot be part of a kernel")
            terms[inner.results[0]] = term_of(inner, [terms.get(value) or outside(value) for value in inner.operands])
            if has(inner, Stateful):
                attentions.append(terms[inner.results[0]])
        if isinstance(op, tensor.FusedOp):
            terms |= {new: terms.get(old) or outside(old) for new, old in zip(op.outputs, op.yielded, strict=True)}
    members = {inner for op in ops for inner in op.walk()}
    outputs = [value for op in ops for value in op.results if any(use.operation not in members for use in value.uses)]
    return Piece(ops, outputs, (*attentions, *(terms[value] for value in outputs)))


def assemble(module: ModuleOp, choices: Mapping[Piece, tuple[Sequence[Term], Sequence[Group]]]) -> ModuleOp:
    """A copy of `module` in which each piece is made of other roots, in the given groups."""
    copies: dict[SSAValue, SSAValue] = {}
    result = module.clone(copies)
    clones = dict(zip(module.walk(), result.walk(), strict=True))
    for piece, (roots, groups) in choices.items():
        values: dict[Term, SSAValue] = {}
        place = InsertPoint.before(clones[piece.ops[0]])

        def value_of(term: Term, values: dict[Term, SSAValue] = values) -> SSAValue:
            return copies[term.head.source] if isinstance(term.head.source, SSAValue) else values[term]

        for group in groups:
            Rewriter.insert_op(fused := group.to_op(list(map(value_of, group.inputs))), place)
            values.update(zip(group.results, fused.results, strict=True))
        for output, root in zip(piece.outputs, roots[len(roots) - len(piece.outputs) :], strict=True):
            if root.head.kind is not None and root not in values:
                Rewriter.insert_op(symbol := root.to_op(()), place)
                values[root] = symbol.results[0]
            copies[output].replace_all_uses_with(value_of(root))
            copies[output] = value_of(root)
        for op in reversed(piece.ops):
            Rewriter.erase_op(clones[op])
    program.verify(result)
    return result
