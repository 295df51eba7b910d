"""What outlives a call: weights, KV caches, and attention over those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import IntAttr, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_attr_definition, operand_def, result_def, traits_def

from mpk.dialects.attention import AttendingOp
from mpk.dialects.meaning import Evaluator, Value
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.syntax import define
from mpk.dialects.tensor.base import ValueOp, enclosing_loop, trips_of
from mpk.dialects.traits import Free
from mpk.dialects.types import Shape, SizedType, shape_of, shape_text, tensor_type


@irdl_attr_definition
class CacheType(SizedType):
    """One layer's paged bfloat16 keys and values: `!mpk.cache<heads, head size>`."""

    name = "mpk.cache"

    heads: IntAttr
    size: IntAttr


class _TensorSymbolOp(SymbolOp):
    traits = traits_def(Free())

    def layer_count(self) -> int:
        return trips_of(self) if self.layered else 1

    def verify_(self) -> None:
        self.verify_symbol()
        self.require(not self.layered or enclosing_loop(self), "first and step have a meaning only in mpk.repeat")


@define("mpk.weight")
class WeightOp(_TensorSymbolOp):
    """A tensor that is supplied by name when the program is loaded.

    %w = mpk.weight ["q.weight", "k.weight"] : tensor<96x64xbf16>
    """

    result = result_def(TensorType)

    def __init__(self, sources: Sequence[str], shape: Shape, element: Attribute, **recipe: Any) -> None:
        super().__init__((), [tensor_type(shape, element)], sources=sources, **recipe)


@define("mpk.cache")
class CacheOp(_TensorSymbolOp):
    """A KV cache, which keeps its contents from call to call.

    %cache = mpk.cache ["cache.0"] : !mpk.cache<8, 128>
    """

    result = result_def(CacheType)

    def __init__(self, name: str, heads: int, size: int) -> None:
        super().__init__((), [CacheType(IntAttr(heads), IntAttr(size))], sources=[name])


@define("mpk.attention")
class AttentionOp(ValueOp, AttendingOp):
    """Causal attention over a KV cache.

    All rows' keys and values are first stored at their positions in their slots of the cache. Each query head then
    attends to its slot's positions up to its own. Neighbouring query heads share a KV head. A row with a negative slot
    is idle, and gives zeros. With `window`, a head attends to at most so many positions. With `softcap`, a scaled
    score s becomes softcap * tanh(s / softcap).
    The window does not hold on the trips of a loop that `except_on` lists.

    %y = mpk.attention %q, %k, %v, %cache, %positions, %slots scale(0.25) : tensor<?x4x16xbf16>
    """

    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    cache = operand_def(CacheType)
    positions = operand_def(TensorType)
    slots = operand_def(TensorType)

    def __init__(self, query: SSAValue, *others: SSAValue, element: Attribute | None = None, **properties: Any) -> None:
        super().__init__([query, *others], shape_of(query), element, **properties)

    def verify_(self) -> None:
        self.require_positive("window", "softcap")
        query, cache = self.expect_rows(self.query), self.cache.type
        assert isinstance(cache, CacheType)
        heads, size = cache.heads.data, cache.size.data
        self.require(
            len(query) == 3 and heads > 0 and query[1] % heads == 0 and query[2] == size,
            f"the query must be [rows, a multiple of {heads}, {size}], not {shape_text(query)}",
        )
        self.require(size % 8 == 0, f"the head size must be a multiple of 8, not {size}")
        for operand in (self.key, self.value):
            expected, actual = (query[0], heads, size), self.expect_rows(operand)
            self.require(actual == expected, f"key and value must be {shape_text(expected)}, not {shape_text(actual)}")
        self.expect_indices(self.positions, query[0])
        self.expect_indices(self.slots, query[0])
        self.expect_shape(query)

    def evaluate(self, run: Evaluator, query: Value, key: Value, value: Value, *others: Value) -> list[Value]:
        (cache, positions, slots), groups = others, query.reshape(*key.shape[:2], -1, key.shape[2])
        places = [(row, head, int(slots[row]), int(positions[row])) for row, head in np.ndindex(*key.shape[:2])]
        for row, head, slot, position in places:
            if slot >= 0:
                run.append(cache, slot, head, position, key[row, head], value[row, head])
        parts = [self.attend_to_all(run, groups[row, head], cache, head, *place) for row, head, *place in places]
        return [run.algebra.arrays.concatenate(parts).reshape(query.shape)]
