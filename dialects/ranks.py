"""Programs that run on several GPUs: each is a rank, and all ranks run the same program."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Data, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mpk.common.errors import Error

RANKS = "mpk.ranks"
"""On a function: how many ranks run it together."""
MAX_RANKS = 8
SHARE_ALIGNMENT = 8
"""What ranks exchange has a multiple of so many columns."""


def spans_ranks(op: Operation) -> bool:
    """Whether the function of `op` is made for ranks, even if for just one."""
    return RANKS in _function_of(op).attributes


def ranks_of(op: Operation) -> int:
    ranks = _function_of(op).attributes.get(RANKS)
    if ranks is None:
        return 1
    if not isinstance(ranks, IntegerAttr) or not 1 <= ranks.value.data <= MAX_RANKS:
        raise Error(f"{RANKS} must be an integer from 1 to {MAX_RANKS}, not {ranks}")
    return ranks.value.data


def _function_of(op: Operation) -> Operation:
    parent = op.parent_op()
    return op if isinstance(op, func.FuncOp) or parent is None else _function_of(parent)


class Stretch(NamedTuple):
    """Rank 0 has `size` places from `start`. After every `sharers` ranks, the next places follow."""

    start: int
    size: int
    sharers: int = 1


class Shard(NamedTuple):
    """A rank's part of a weight: stretches of one axis of `whole` places, end to end. Places past that hold zeros."""

    axis: int
    whole: int
    stretches: tuple[Stretch, ...]

    @property
    def size(self) -> int:
        return sum(stretch.size for stretch in self.stretches)

    def places(self, rank: int) -> Iterator[range]:
        for start, size, sharers in self.stretches:
            first = start + rank // sharers * size
            yield range(first, first + size)


@irdl_attr_definition
class ShardAttr(Data[Shard]):
    """The axis, its whole size, and rank 0's stretches: `0 of 192 [0:32, 128:160 shared 2]`.

    Later ranks take the places that follow, and `shared 2` gives each stretch to two ranks.
    """

    name = "mpk.shard"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shard:
        def number() -> int:
            return parser.parse_integer(allow_boolean=False, allow_negative=False)

        def stretch() -> Stretch:
            start = number()
            parser.parse_punctuation(":")
            return Stretch(start, number() - start, number() if parser.parse_optional_keyword("shared") else 1)

        axis = number()
        parser.parse_keyword("of")
        return Shard(axis, number(), tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, stretch)))

    def print_parameter(self, printer: Printer) -> None:
        axis, whole, stretches = self.data
        texts = [f"{start}:{start + size}" + f" shared {n}" * (n != 1) for start, size, n in stretches]
        printer.print_string(f"{axis} of {whole} [{', '.join(texts)}]")
