"""The `mpk` dialect: values, with no word of buffers or SMs.

The first axis of an activation counts rows, one for each token in flight, and may be `?`. Rows mix only
through the KV cache, or in `mpk.strided` and `mpk.matmul`, which need known sizes.
An op may be computed more precisely than its type says.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import (
    DenseArrayBase,
    FloatAttr,
    IntAttr,
    IntegerAttr,
    StringAttr,
    TensorType,
    UnitAttr,
    f32,
    i32,
)
from xdsl.ir import Attribute, Dialect, Operation, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure

from mpk.dialects import tile
from mpk.dialects.functions import complaint
from mpk.dialects.layouts import Layout
from mpk.dialects.ranks import SHARE_ALIGNMENT, ShardAttr, ranks_of, spans_ranks
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.syntax import Op
from mpk.dialects.types import (
    DYNAMIC,
    FLOATS,
    INDICES,
    NUMBERS,
    Shape,
    broadcast,
    element_of,
    shape_of,
    shape_text,
    tensor_type,
)


@irdl_attr_definition
class CacheType(ParametrizedAttribute, TypeAttribute):
    """One layer's paged bfloat16 keys and values: `!mpk.cache<heads, head size>`."""

    name = "mpk.cache"

    heads: IntAttr
    size: IntAttr

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parser.in_angle_brackets():
            heads = parser.parse_integer(allow_negative=False)
            parser.parse_punctuation(",")
            return IntAttr(heads), IntAttr(parser.parse_integer(allow_negative=False))

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.heads.data}, {self.size.data}>")


class ValueOp(Op):
    """An op with one tensor result."""

    result = result_def(TensorType)

    def expect_shape(self, expected: Shape) -> None:
        actual = shape_of(self.result)
        self.require(actual == expected, f"the result must have shape {shape_text(expected)}, not {shape_text(actual)}")
        self.require(
            DYNAMIC not in actual[1:] and all(size > 0 or size == DYNAMIC for size in actual),
            f"sizes must be positive, and only the first may be '?', but got {shape_text(actual)}",
        )

    def expect_floats(self, *values: SSAValue) -> None:
        for value in (*values, self.result):
            self.require(element_of(value) in NUMBERS, f"works on bf16, f16, f32 and i1, not {element_of(value)}")

    def expect_rows(self, value: SSAValue) -> Shape:
        shape = shape_of(value)
        self.require(len(shape) >= 2, f"needs an axis of rows and one of columns, but got {shape_text(shape)}")
        self.expect_floats(value)
        return shape

    def expect_indices(self, value: SSAValue, rows: int) -> None:
        expected = tensor_type([rows], i32)
        self.require(value.type == expected, f"indices must be {expected}, not {value.type}")


class _TensorSymbolOp(SymbolOp):
    def layer_count(self) -> int:
        return trips_of(self) if self.layered else 1

    def verify_(self) -> None:
        self.verify_symbol()
        self.require(not self.layered or enclosing_loop(self), "first and step have a meaning only in mpk.repeat")


@irdl_op_definition
class WeightOp(_TensorSymbolOp):
    """A tensor that is supplied by name when the program is loaded.

    %w = mpk.weight ["q.weight", "k.weight"] : tensor<96x64xbf16>
    """

    name = "mpk.weight"
    result = result_def(TensorType)
    traits = traits_def(Pure())


@irdl_op_definition
class CacheOp(_TensorSymbolOp):
    """A KV cache, which keeps its contents from call to call.

    %cache = mpk.cache ["cache.0"] : !mpk.cache<8, 128>
    """

    name = "mpk.cache"
    result = result_def(CacheType)
    traits = traits_def(Pure())


@irdl_op_definition
class ConstantOp(ValueOp):
    """A scalar. It is 0 on the trips of a loop that `except_on` lists.

    %half = mpk.constant 0.5 : tensor<f32>
    """

    name = "mpk.constant"
    HEAD: ClassVar[str] = "value"
    value = prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    traits = traits_def(Pure())

    @classmethod
    def scalar(cls, value: float) -> ConstantOp:
        return cls.of((), [tensor_type((), f32)], value=value)

    def verify_(self) -> None:
        self.expect_shape(())
        self.expect_floats()


@irdl_op_definition
class MapOp(ValueOp):
    """A scalar function of each element, with NumPy's broadcasting.

    %y = mpk.map mul %x, %gain : tensor<?x64xbf16>
    """

    name = "mpk.map"
    HEAD: ClassVar[str] = "function"
    function = prop_def(StringAttr)
    inputs = var_operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        problem = complaint(self.function.data, len(self.inputs))
        self.require(problem is None, f"{problem}")
        self.expect_floats(*self.inputs)
        common = broadcast(*map(shape_of, self.inputs))
        self.require(common is not None, f"shapes {_shapes_text(self.inputs)} do not broadcast")
        self.expect_shape(common or ())


class ReductionOp(ValueOp):
    input = operand_def(TensorType)

    def verify_(self) -> None:
        self.expect_shape((*self.expect_rows(self.input)[:-1], 1))


@irdl_op_definition
class MeanOp(ReductionOp):
    """The mean along the last axis, which keeps size 1.

    %m = mpk.mean %x : tensor<?x1xf32>
    """

    name = "mpk.mean"
    traits = traits_def(Pure())


@irdl_op_definition
class SumOp(ReductionOp):
    """The sum along the last axis, which keeps size 1.

    %s = mpk.sum %x : tensor<?x1xf32>
    """

    name = "mpk.sum"
    traits = traits_def(Pure())


@irdl_op_definition
class MaxOp(ReductionOp):
    """The largest value along the last axis, which keeps size 1.

    %m = mpk.max %x : tensor<?x1xf32>
    """

    name = "mpk.max"
    traits = traits_def(Pure())


@irdl_op_definition
class StridedOp(ValueOp):
    """Any reshape, transpose, slice or broadcast: torch's `as_strided` of the elements in order, in a new shape.

    %transposed = mpk.strided %x sizes([64, 2]) strides([1, 64]) offset(0) : tensor<64x2xbf16>
    """

    name = "mpk.strided"
    input = operand_def(TensorType)
    sizes = prop_def(DenseArrayBase)
    strides = prop_def(DenseArrayBase)
    offset = prop_def(IntegerAttr)
    traits = traits_def(Pure())

    @classmethod
    def through(cls, value: SSAValue, layout: Layout, shape: Shape) -> StridedOp:
        return cls.of([value], [tensor_type(shape, element_of(value))], **cls.properties_for(layout))

    @staticmethod
    def properties_for(layout: Layout) -> dict[str, Any]:
        sizes, strides = [walk.size for walk in layout.walks], [walk.stride for walk in layout.walks]
        return {"sizes": sizes, "strides": strides, "offset": layout.offset}

    @property
    def walks(self) -> tuple[list[int], list[int], int]:
        return (
            list(map(int, self.sizes.get_values())),
            list(map(int, self.strides.get_values())),
            self.offset.value.data,
        )

    @property
    def layout(self) -> Layout:
        return Layout.flat(*self.walks)

    def verify_(self) -> None:
        (sizes, strides, offset), before, after = self.walks, shape_of(self.input), shape_of(self.result)
        self.expect_floats(self.input)
        self.require(
            before and after and min(*before, *after, *sizes) > 0,
            f"needs shapes whose sizes are known and positive, but takes {sizes} of {shape_text(before)} "
            f"as {shape_text(after)}",
        )
        self.require(
            element_of(self.input) == element_of(self.result),
            f"cannot change the element type from {element_of(self.input)} to {element_of(self.result)}",
        )
        self.require(len(sizes) == len(strides), f"has {len(sizes)} sizes, but {len(strides)} strides")
        self.require(math.prod(sizes) == math.prod(after), f"the sizes {sizes} do not fill {shape_text(after)}")
        last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        self.require(
            min([offset, *strides]) >= 0,
            f"the strides and the offset must not be negative, but are {strides} and {offset}",
        )
        self.require(last < math.prod(before), f"reaches element {last}, outside {shape_text(before)}")


@irdl_op_definition
class MatmulOp(ValueOp):
    """left[b] @ right[b]^T in float32, for [B, M, K] and [B, N, K]. The result has B * M rows.

    %scores = mpk.matmul %queries, %keys : tensor<32x8xf32>
    """

    name = "mpk.matmul"
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        left, right = self.expect_rows(self.left), self.expect_rows(self.right)
        self.require(
            len(left) == len(right) == 3 and left[::2] == right[::2] and min(*left, *right) > 0,
            f"needs [B, M, K] and [B, N, K] of known sizes, but got {shape_text(left)} and {shape_text(right)}",
        )
        self.expect_shape((left[0] * left[1], right[1]))


@irdl_op_definition
class ReshapeOp(ValueOp):
    """Each row's elements in another shape.

    %heads = mpk.reshape %x : tensor<?x4x16xbf16>
    """

    name = "mpk.reshape"
    input = operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        before, after = self.expect_rows(self.input), self.expect_rows(self.result)
        self.expect_shape((before[0], *after[1:]))
        self.require(
            math.prod(before[1:]) == math.prod(after[1:]),
            f"the rows of {shape_text(before)} and {shape_text(after)} differ in size",
        )


@irdl_op_definition
class SliceOp(ValueOp):
    """Part of the last axis, from `start`.

    %k = mpk.slice %qkv start(64) : tensor<?x32xbf16>
    """

    name = "mpk.slice"
    input = operand_def(TensorType)
    start = prop_def(IntegerAttr)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape, width, start = self.expect_rows(self.input), self.expect_rows(self.result)[-1], self.start.value.data
        self.expect_shape((*shape[:-1], width))
        self.require(0 <= start <= shape[-1] - width, f"columns {start} to {start + width} exceed {shape[-1]}")


@irdl_op_definition
class ConcatOp(ValueOp):
    """The operands joined along the last axis.

    %y = mpk.concat %a, %b : tensor<?x96xbf16>
    """

    name = "mpk.concat"
    inputs = var_operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shapes = [self.expect_rows(value) for value in self.inputs]
        self.require(
            len({shape[:-1] for shape in shapes}) == 1,
            f"operands must differ in the last axis only, but are {_shapes_text(self.inputs)}",
        )
        self.expect_shape((*shapes[0][:-1], sum(shape[-1] for shape in shapes)))


@irdl_op_definition
class GatherOp(ValueOp):
    """One row of a table for each index. Indices of known shape may have several axes.

    %x = mpk.gather %embeddings, %tokens : tensor<?x64xbf16>
    """

    name = "mpk.gather"
    table = operand_def(TensorType)
    indices = operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        table, rows = self.expect_rows(self.table), self.expect_rows(self.result)[0]
        self.require(len(table) == 2, f"the table must be a matrix, not {shape_text(table)}")
        if element_of(self.indices) not in INDICES or math.prod(shape_of(self.indices)) != rows:
            self.expect_indices(self.indices, rows)
        self.expect_shape((rows, table[1]))


@irdl_op_definition
class LinearOp(ValueOp):
    """input @ weight^T + bias, with the weight stored as [outputs, inputs].

    %y = mpk.linear %x, %w : tensor<?x96xbf16>
    """

    name = "mpk.linear"
    input = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = opt_operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        x, weight = self.expect_rows(self.input), self.expect_rows(self.weight)
        self.require(
            len(x) == len(weight) == 2 and x[1] == weight[1],
            f"needs [rows, K] and [N, K], but got {shape_text(x)} and {shape_text(weight)}",
        )
        if self.bias is not None:
            bias = shape_of(self.bias)
            self.require(bias == weight[:1], f"the bias must have shape [{weight[0]}], not {shape_text(bias)}")
            self.expect_floats(self.bias)
        self.expect_shape((x[0], weight[0]))


@irdl_op_definition
class TopKOp(ValueOp):
    """Each row's largest values in falling order, or with `columns` where they are. Of equal values the first wins.

    %choices = mpk.top_k %scores columns : tensor<?x2xbf16>
    """

    name = "mpk.top_k"
    input = operand_def(TensorType)
    columns = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape, count = self.expect_rows(self.input), self.expect_rows(self.result)[-1]
        self.expect_shape((shape[0], count))
        self.require(
            len(shape) == 2 and count <= shape[1] <= tile.MAX_EXPERTS,
            f"needs a matrix of {count} to {tile.MAX_EXPERTS} columns, not {shape_text(shape)}",
        )


@irdl_op_definition
class ExpertsOp(ValueOp):
    """A linear whose weight, [experts, N, K], is chosen by each row. `choices` holds k different experts for each.

    Without `shares`, a row of K terms gives k * N results. With them, a row of k * K terms gives N: the sum
    of its k products, each times its share. A row of k parts holds 8 columns of each part in turn, so
    that the maps and slices of a gated MLP apply to it as they would to one part.

    %wide = mpk.experts %x, %up, %choices : tensor<?x192xbf16>
    %y = mpk.experts %wide, %down, %choices, %shares : tensor<?x64xbf16>
    """

    name = "mpk.experts"
    input = operand_def(TensorType)
    weight = operand_def(TensorType)
    choices = operand_def(TensorType)
    shares = opt_operand_def(TensorType)
    traits = traits_def(Pure())

    @property
    def chosen(self) -> int:
        return shape_of(self.choices)[1]

    def verify_(self) -> None:
        x, weight, choices = map(self.expect_rows, (self.input, self.weight, self.choices))
        self.require(
            len(weight) == 3
            and len(choices) == 2
            and choices[0] == x[0]
            and choices[1] <= weight[0] <= tile.MAX_EXPERTS,
            f"needs up to {tile.MAX_EXPERTS} experts as [experts, N, K] and choices as [rows, k], "
            f"but got {shape_text(weight)} and {shape_text(choices)}",
        )
        (_, outputs, terms), sums = weight, self.shares is not None
        part, width = (terms, terms * self.chosen) if sums else (outputs, terms)
        self.require(x[1:] == (width,), f"the input must have {width} columns, but is {shape_text(x)}")
        self.require(
            part % tile.INTERLEAVE == 0,
            f"an expert's width must be a multiple of {tile.INTERLEAVE}, not {part}",
        )
        shares = choices if self.shares is None else self.expect_rows(self.shares)
        self.require(
            shares == choices, f"needs a share for each choice: {shape_text(choices)}, not {shape_text(shares)}"
        )
        self.expect_shape((x[0], outputs if sums else outputs * self.chosen))


Projection = LinearOp | ExpertsOp
"""The ops that stream a weight."""


class CollectiveOp(ValueOp):
    """All ranks get the same bits."""

    input = operand_def(TensorType)

    def expect_share(self) -> Shape:
        shape = self.expect_rows(self.input)
        self.require(spans_ranks(self), "needs a function with mpk.ranks")
        self.require(
            len(shape) == 2 and shape[1] % SHARE_ALIGNMENT == 0,
            f"needs a matrix with a multiple of {SHARE_ALIGNMENT} columns, not {shape_text(shape)}",
        )
        return shape


@irdl_op_definition
class AllReduceOp(CollectiveOp):
    """The sum of all ranks' inputs.

    %y = mpk.all_reduce %partial : tensor<?x64xbf16>
    """

    name = "mpk.all_reduce"
    traits = traits_def(Pure())

    def verify_(self) -> None:
        self.expect_shape(self.expect_share())


@irdl_op_definition
class AllGatherOp(CollectiveOp):
    """All ranks' inputs side by side, as far as the result reaches.

    %logits = mpk.all_gather %own : tensor<?x203xf32>
    """

    name = "mpk.all_gather"
    traits = traits_def(Pure())

    def verify_(self) -> None:
        (rows, share), width = self.expect_share(), self.expect_rows(self.result)[-1]
        self.expect_shape((rows, min(width, share * ranks_of(self))))


class NormOp(ValueOp):
    input = operand_def(TensorType)
    eps = prop_def(FloatAttr)

    def verify_(self) -> None:
        self.expect_shape(self.expect_rows(self.input))


@irdl_op_definition
class RmsNormOp(NormOp):
    """x / sqrt(mean(x^2) + eps) along the last axis. The gain is an ordinary `mul`.

    %y = mpk.rms_norm %x eps(1.0e-06) : tensor<?x64xbf16>
    """

    name = "mpk.rms_norm"
    traits = traits_def(Pure())


@irdl_op_definition
class LayerNormOp(NormOp):
    """(x - mean(x)) / sqrt(variance(x) + eps) along the last axis. Gain and bias are ordinary maps.

    %y = mpk.layer_norm %x eps(1.0e-05) : tensor<?x64xbf16>
    """

    name = "mpk.layer_norm"
    traits = traits_def(Pure())


@irdl_op_definition
class RopeOp(ValueOp):
    """x * cos + [-b, a] * sin, where a and b are the halves of x's last axis.

    With `width`, that holds for the first so many columns, and the others pass through.

    %y = mpk.rope %heads, %cos, %sin : tensor<?x4x16xbf16>
    """

    name = "mpk.rope"
    input = operand_def(TensorType)
    cos = operand_def(TensorType)
    sin = operand_def(TensorType)
    width = opt_prop_def(IntegerAttr)
    traits = traits_def(Pure())

    @property
    def turned(self) -> int:
        return self.width.value.data if self.width is not None else shape_of(self.input)[-1]

    def verify_(self) -> None:
        shape = self.expect_rows(self.input)
        part = (*shape[:-1], self.turned)
        self.require(0 < part[-1] <= shape[-1], f"width must be from 2 to {shape[-1]}, not {part[-1]}")
        self.require(part[-1] % 2 == 0, f"the last axis must be even, not {part[-1]}")
        self.expect_floats(self.cos, self.sin)
        self.require(
            broadcast(part, shape_of(self.cos), shape_of(self.sin)) == part,
            f"cos and sin must broadcast to {shape_text(part)}, but are {_shapes_text([self.cos, self.sin])}",
        )
        self.expect_shape(shape)


@irdl_op_definition
class AttentionOp(ValueOp):
    """Causal attention over a KV cache.

    Each row's key and value are stored at its position in its slot of the cache. Each query head then
    attends to that slot's positions up to its own. Neighbouring query heads share a KV head. With `window`,
    it attends to at most so many positions. With `softcap`, a scaled score s becomes softcap * tanh(s / softcap).
    The window does not hold on the trips of a loop that `except_on` lists.

    %y = mpk.attention %q, %k, %v, %cache, %positions, %slots scale(0.25) : tensor<?x4x16xbf16>
    """

    name = "mpk.attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    cache = operand_def(CacheType)
    positions = operand_def(TensorType)
    slots = operand_def(TensorType)
    scale = prop_def(FloatAttr)
    window = opt_prop_def(IntegerAttr)
    softcap = opt_prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)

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


@irdl_op_definition
class ArgmaxOp(ValueOp):
    """The column of each row's largest value; of equal values, the first.

    %next = mpk.argmax %logits : tensor<?xi32>
    """

    name = "mpk.argmax"
    input = operand_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape = shape_of(self.input)
        self.require(
            len(shape) == 2 and element_of(self.input) in FLOATS, f"needs a matrix of floats, not {self.input.type}"
        )
        self.expect_indices(self.result, shape[0])


@irdl_op_definition
class CustomOp(ValueOp):
    """A function of rows, written in tile ops. The body gets one row of each operand, which must broadcast.

    %y = mpk.custom square %x {
    ^bb0(%row: vector<1x64xf32>):
      %squares = mpk_tile.map mul %row, %row : vector<1x64xf32>
      mpk.yield %squares
    } : tensor<?x64xbf16>
    """

    name = "mpk.custom"
    HEAD: ClassVar[str] = "label"
    label = prop_def(StringAttr)
    inputs = var_operand_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(Pure())

    @property
    def elementwise(self) -> bool:
        """Whether a task can compute any columns of the result from just those columns of the operands."""
        return all(isinstance(op, tile.MapOp | tile.ConstantOp | YieldOp) for op in self.body.ops)

    def verify_(self) -> None:
        shapes, block = [shape_of(value) for value in self.inputs], self.body.block
        self.require(
            shapes and broadcast(*shapes) is not None,
            f"needs operands whose shapes broadcast, not {_shapes_text(self.inputs)}",
        )
        self.expect_floats(*self.inputs)
        self.expect_shape(broadcast(*shapes) or ())
        row = tile.tile_type(1, self.expect_rows(self.result)[-1])
        self.require(
            list(block.arg_types) == [row] * len(shapes),
            f"the body takes one {row} for each operand, not {_types_text(block.arg_types)}",
        )
        last = block.last_op
        self.require(isinstance(last, YieldOp) and list(last.operand_types) == [row], f"the body must yield one {row}")
        for op in block.ops:
            self.require(op is last or isinstance(op, tile.ROW_FUNCTIONS), f"cannot hold {op.name}")
            self.require("except_on" not in op.properties, "the body cannot differ from trip to trip")
            self.require(
                all(kind == row for kind in op.result_types),
                f"{op.name} must give a {row}, not {_types_text(op.result_types)}",
            )
            self.require(
                all(value.owner is block or value.owner.parent is block for value in op.operands),
                f"{op.name} uses a value from outside the body",
            )


@irdl_op_definition
class YieldOp(Op):
    """Ends the region of `mpk.fused`, `mpk.repeat` or `mpk.custom` with its results.

    mpk.yield %logits, %next
    """

    name = "mpk.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


class RegionOp(Op):
    outputs = var_result_def(TensorType)
    body = region_def("single_block")

    @property
    def yielded(self) -> Sequence[SSAValue]:
        last = self.body.block.last_op
        assert last is not None
        return last.operands

    def verify_yield(self) -> None:
        self.require(isinstance(self.body.block.last_op, YieldOp), "the region must end with mpk.yield")
        actual = [value.type for value in self.yielded]
        self.require(
            actual == list(self.result_types),
            f"yields {_types_text(actual)} but has results {_types_text(self.result_types)}",
        )


@irdl_op_definition
class FusedOp(RegionOp):
    """Ops that run as one grid of tasks, with no trip through memory between them.

    The region holds at most one `mpk.linear`, `mpk.experts` or `mpk.attention`. The ops before it are its
    prologue, which every task recomputes, and those after it are its epilogue.

    %y = mpk.fused {
      %n = mpk.rms_norm %x eps(1.0e-06) : tensor<?x64xbf16>
      %p = mpk.linear %n, %w : tensor<?x96xbf16>
      mpk.yield %p
    } : tensor<?x96xbf16>
    """

    name = "mpk.fused"

    @property
    def anchors(self) -> list[Projection | AttentionOp]:
        return [op for op in self.body.ops if isinstance(op, Projection | AttentionOp)]

    def verify_(self) -> None:
        self.verify_yield()
        self.require(not self.body.block.args, "the region takes no arguments; it uses outer values directly")
        self.require(len(self.anchors) <= 1, f"holds {len(self.anchors)} linear or attention ops; at most one fits")
        self.require(not any(isinstance(op, RegionOp) for op in self.body.ops), "cannot hold mpk.fused or mpk.repeat")


@irdl_op_definition
class RepeatOp(RegionOp):
    """Runs its region `trips` times. Each trip gets what the last one yielded, and the first the operands.

    %out = mpk.repeat %x trips(28) {
    ^bb0(%h: tensor<?x64xbf16>):
      %w = mpk.weight ["layers.{}.weight"] first(0) step(1) : tensor<64x64xbf16>
      %next = mpk.linear %h, %w : tensor<?x64xbf16>
      mpk.yield %next
    } : tensor<?x64xbf16>
    """

    name = "mpk.repeat"
    initial = var_operand_def(TensorType)
    trips = prop_def(IntegerAttr)

    def verify_(self) -> None:
        self.verify_yield()
        self.require_positive("trips")
        types = [tuple(self.operand_types), tuple(self.body.block.arg_types), tuple(self.result_types)]
        self.require(
            types[0] == types[1] == types[2],
            f"operands, block arguments and results must have the same types, not {', '.join(map(_types_text, types))}",
        )
        self.require(enclosing_loop(self) is None, "loops do not nest")


def _shapes_text(values: Sequence[SSAValue]) -> str:
    return " and ".join(shape_text(shape_of(value)) for value in values) or "none"


def _types_text(types: Sequence[Attribute]) -> str:
    return f"({', '.join(map(str, types))})"


def enclosing_loop(op: Operation) -> RepeatOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, RepeatOp):
        parent = parent.parent_op()
    return parent


def trips_of(op: Operation) -> int:
    """How many times `op` runs in one call."""
    loop = enclosing_loop(op)
    return loop.trips.value.data if loop else 1


MPK = Dialect(
    "mpk",
    [
        WeightOp,
        CacheOp,
        ConstantOp,
        MapOp,
        MeanOp,
        SumOp,
        MaxOp,
        StridedOp,
        MatmulOp,
        ReshapeOp,
        SliceOp,
        ConcatOp,
        GatherOp,
        LinearOp,
        TopKOp,
        ExpertsOp,
        AllReduceOp,
        AllGatherOp,
        RmsNormOp,
        LayerNormOp,
        RopeOp,
        AttentionOp,
        ArgmaxOp,
        CustomOp,
        FusedOp,
        RepeatOp,
        YieldOp,
    ],
    [CacheType, ShardAttr],
)
