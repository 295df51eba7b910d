"""The `mpk_tile` dialect: the body of one task.

A tile is a `vector<rows x columns x f32>` in registers. Values are rounded only where they are stored
or enter a matrix product. A tile that comes from a region cut short has fewer columns that count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import (
    AffineMapAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    MemRefType,
    StringAttr,
    UnitAttr,
    VectorType,
    bf16,
    f32,
    i32,
)
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from mpk.dialects.functions import complaint
from mpk.dialects.layouts import largest_index
from mpk.dialects.syntax import Op
from mpk.dialects.task import GridOp, StripeType, ViewOp, view_of
from mpk.dialects.types import FLOATS, INDICES, NUMBERS, Shape, element_of, shape_of, shape_text

QUAD = 4
"""Columns move between registers and memory in fours."""
MAX_EXPERTS = 256
"""Their numbers are exact in bfloat16."""
INTERLEAVE = 8
"""A row that holds a part for each chosen expert has so many columns of each in turn."""


def tile_type(rows: int, columns: int) -> VectorType[Attribute]:
    return VectorType(f32, [rows, columns])


def as_matrix(sizes: Shape) -> Shape | None:
    """A region as rows and columns, if at most one axis besides the last is longer than 1."""
    rows = math.prod(sizes[:-1])
    return (rows, sizes[-1]) if rows == max(sizes[:-1], default=1) else None


class TileOp(Op):
    def expect_tile(self, value: SSAValue, expected: Shape | None = None) -> Shape:
        is_tile = isinstance(value.type, VectorType) and len(shape_of(value)) == 2 and element_of(value) == f32
        self.require(is_tile, f"a tile is a matrix of f32, not {value.type}")
        shape = shape_of(value)
        self.require(
            expected in (None, shape), f"expected a tile of {shape_text(expected or ())}, but got {shape_text(shape)}"
        )
        return shape

    def expect_view(self, value: SSAValue, mode: str, *elements: Attribute) -> Shape:
        owner = value.owner
        modes = ("write", "put") if mode == "write" else (mode,)
        self.require(isinstance(owner, ViewOp) and owner.mode.data in modes, f"needs an mpk_task.view {mode}")
        self.require(element_of(value) in elements, f"needs {' or '.join(map(str, elements))}, not {element_of(value)}")
        matrix = as_matrix(shape_of(value))
        self.require(matrix, f"the region {value.type} is not a matrix")
        return matrix or ()

    def expect_input(self, value: SSAValue) -> Shape:
        """What a product takes: a tile, or a region to read in place."""
        return self.expect_view(value, "read", bf16) if isinstance(value.type, MemRefType) else self.expect_tile(value)

    def expect_products(self, weights: Sequence[SSAValue]) -> None:
        self.require(
            len(weights) == len(self.results) > 0,
            f"needs one result for each weight, but has {len(self.results)} for {len(weights)}",
        )
        for weight in weights:
            self.require(
                weight.type == weights[0].type,
                f"the weights' regions must have one size, but are {weights[0].type} and {weight.type}",
            )

    def expect_fit(self, region: Shape, tile: Shape) -> None:
        self.require(
            region in (tile, (1, math.prod(tile))),
            f"a region of {shape_text(region)} does not fit a tile of {shape_text(tile)}",
        )


@irdl_op_definition
class LoadOp(TileOp):
    """A region as a tile. A region of one row is repeated in each of the tile's rows, or cut into them.

    %x = mpk_tile.load %region : vector<4x16xf32>
    """

    name = "mpk_tile.load"
    region = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        region, tile = self.expect_view(self.region, "read", *NUMBERS), self.expect_tile(self.result)
        if region != (1, tile[1]):
            self.expect_fit(region, tile)


@irdl_op_definition
class GatherOp(TileOp):
    """The rows of a table that the indices name. One index serves all of the tile's rows.

    %x = mpk_tile.gather %table, %indices : vector<1x64xf32>
    """

    name = "mpk_tile.gather"
    table = operand_def(MemRefType)
    indices = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        rows, columns = self.expect_tile(self.result)
        table, indices = self.expect_view(self.table, "read", *FLOATS), self.expect_view(self.indices, "read", *INDICES)
        self.require(table[1] == columns, f"the table has {table[1]} columns, but the tile has {columns}")
        self.require(indices in ((1, 1), (1, rows)), f"needs 1 or {rows} indices, but got {shape_text(indices)}")


class IndexedOp(TileOp):
    """The map `at` takes the task's indices, then a row and a column of the tile. It may add, and multiply, divide
    and take remainders by constants. It numbers a region's elements row by row.
    """

    at = prop_def(AffineMapAttr)
    result = result_def(VectorType)

    def verify_indices(self, limits: Shape, *more: int) -> None:
        grid, at = self.parent_op(), self.at.data
        self.require(isinstance(grid, GridOp), "needs an mpk_task.grid around it")
        assert isinstance(grid, GridOp)
        sizes = (*grid.sizes, *self.expect_tile(self.result), *more)
        self.require(
            (at.num_dims, at.num_symbols, len(at.results)) == (len(sizes), 0, len(limits)),
            f"the map needs {len(sizes)} dimensions, no symbol and {len(limits)} results, but is {at}",
        )
        for index, limit in zip(at.results, limits, strict=True):
            largest = largest_index(index, sizes)
            self.require(largest is not None and largest < limit, f"{index} may lie outside 0 to {limit - 1}")

    def verify_reads(self, *more: int) -> None:
        for region in self.operands:
            owner = region.owner
            self.require(isinstance(owner, ViewOp) and not owner.writes, "needs an mpk_task.view read")
            self.require(element_of(region) in NUMBERS, f"cannot read {element_of(region)}")
        self.verify_indices(tuple(math.prod(shape_of(region)) for region in self.operands), *more)


@irdl_op_definition
class PickOp(IndexedOp):
    """A tile of any elements of a region. In the example, task d0 takes four columns of an 8 by 64 matrix, as rows.

    %x = mpk_tile.pick %region at((d0, d1, d2) -> (d0 * 4 + d1 + d2 * 64)) : vector<4x8xf32>
    """

    name = "mpk_tile.pick"
    region = operand_def(MemRefType)

    def verify_(self) -> None:
        self.verify_reads()


@irdl_op_definition
class DotOp(IndexedOp):
    """Each element is a sum of `terms` products of two regions' elements, in float32. The map's last `d` counts them.

    %y = mpk_tile.dot %a, %b at((d0, d1, d2, d3) -> (d1 * 16 + d3, d2 * 16 + d3)) terms(16) : vector<4x8xf32>
    """

    name = "mpk_tile.dot"
    left = operand_def(MemRefType)
    right = operand_def(MemRefType)
    terms = prop_def(IntegerAttr)

    def verify_(self) -> None:
        self.require_positive("terms")
        self.verify_reads(self.terms.value.data)


@irdl_op_definition
class IndexOp(IndexedOp):
    """The values of the map itself, which must be exact in float32.

    %columns = mpk_tile.index at((d0, d1, d2) -> (d0 * 64 + d2)) : vector<1x64xf32>
    """

    name = "mpk_tile.index"
    traits = traits_def(Pure())

    def verify_(self) -> None:
        self.verify_indices((2**24,))


@irdl_op_definition
class StoreOp(TileOp):
    """Writes a tile, rounded to the region's element type. A region of one row takes the rows end to end.

    mpk_tile.store %x, %region
    """

    name = "mpk_tile.store"
    value = operand_def(VectorType)
    region = operand_def(MemRefType)

    def verify_(self) -> None:
        region, tile = self.expect_view(self.region, "write", *NUMBERS, i32), self.expect_tile(self.value)
        if region != (tile[0], 1):  # one column of a reduction's result
            self.expect_fit(region, tile)


@irdl_op_definition
class ConstantOp(TileOp):
    """A tile of one value, or of 0 on the trips in `except_on`.

    %half = mpk_tile.constant 0.5 : vector<1x64xf32>
    """

    name = "mpk_tile.constant"
    HEAD: ClassVar[str] = "value"
    value = prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        self.expect_tile(self.result)


@irdl_op_definition
class ColumnsOp(TileOp):
    """Each element's column in the buffer that a region lies in. The tile is cut short where the region is.

    %labels = mpk_tile.columns %region : vector<1x64xf32>
    """

    name = "mpk_tile.columns"
    region = operand_def(MemRefType)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        self.require(isinstance(self.region.owner, ViewOp), "needs an mpk_task.view")
        self.expect_tile(self.result, (self.expect_tile(self.result)[0], shape_of(self.region)[-1]))


@irdl_op_definition
class MapOp(TileOp):
    """A scalar function of each element of equally shaped tiles.

    %y = mpk_tile.map silu %x : vector<1x64xf32>
    """

    name = "mpk_tile.map"
    HEAD: ClassVar[str] = "function"
    function = prop_def(StringAttr)
    inputs = var_operand_def(VectorType)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        problem = complaint(self.function.data, len(self.inputs))
        self.require(problem is None, f"{problem}")
        for value in self.inputs:
            self.expect_tile(value, self.expect_tile(self.result))


class ReductionOp(TileOp):
    """The result may have another width, so that a task can reduce a matmul's input and scale its product."""

    input = operand_def(VectorType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        self.expect_tile(self.result, (self.expect_tile(self.input)[0], self.expect_tile(self.result)[1]))


@irdl_op_definition
class SumOp(ReductionOp):
    """Every element becomes the sum of its row.

    %sums = mpk_tile.sum %x : vector<1x64xf32>
    """

    name = "mpk_tile.sum"
    traits = traits_def(Pure())


@irdl_op_definition
class MaxOp(ReductionOp):
    """Every element becomes the largest of its row.

    %peaks = mpk_tile.max %x : vector<1x64xf32>
    """

    name = "mpk_tile.max"
    traits = traits_def(Pure())


@irdl_op_definition
class RotateHalfOp(TileOp):
    """Each row's halves [a, b] become [-b, a]. With `width`, those of its first columns; the others become 0.

    %turned = mpk_tile.rotate_half %x : vector<4x16xf32>
    """

    name = "mpk_tile.rotate_half"
    input = operand_def(VectorType)
    width = opt_prop_def(IntegerAttr)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    @property
    def turned(self) -> int:
        return self.width.value.data if self.width is not None else shape_of(self.input)[1]

    def verify_(self) -> None:
        _, columns = self.expect_tile(self.result, self.expect_tile(self.input))
        self.require(
            0 < self.turned <= columns and self.turned % 2 == 0,
            f"needs an even width up to {columns}, not {self.turned}",
        )


@irdl_op_definition
class PadOp(TileOp):
    """A tile with more columns, which hold `value`.

    %wide = mpk_tile.pad %x value(1.0) : vector<4x64xf32>
    """

    name = "mpk_tile.pad"
    input = operand_def(VectorType)
    value = prop_def(FloatAttr)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        before, after = self.expect_tile(self.input), self.expect_tile(self.result)
        self.require(
            before[0] == after[0] and before[1] <= after[1], f"cannot pad {shape_text(before)} to {shape_text(after)}"
        )


@irdl_op_definition
class MatmulOp(TileOp):
    """input @ weight^T for each weight. The weights are streamed: they may be fetched before the task starts.

    The input is a tile, or, if it is too large for registers, a region. Both give the same bits.

    %gate, %up = mpk_tile.matmul %x, %w_gate, %w_up : vector<1x24xf32>, vector<1x24xf32>
    """

    name = "mpk_tile.matmul"
    input = operand_def(VectorType | MemRefType)
    weights = var_operand_def(MemRefType)
    products = var_result_def(VectorType)

    @property
    def batched(self) -> bool:
        return isinstance(self.input.type, MemRefType)

    @property
    def terms(self) -> int:
        return shape_of(self.input)[-1]

    def verify_(self) -> None:
        rows, terms = self.expect_input(self.input)
        self.expect_products(self.weights)
        for weight, product in zip(self.weights, self.products, strict=True):
            columns, depth = self.expect_view(weight, "read", bf16)
            self.require(depth == terms, f"the input has {terms} columns, but a weight has {depth}")
            self.require(
                shape_of(weight)[-2:] == (columns, depth), f"a weight must be the last two axes of {weight.type}"
            )
            self.expect_tile(product, (rows, columns))


@irdl_op_definition
class TopKOp(TileOp):
    """Each row's largest values in falling order, or with `columns` where they are, as in `mpk.top_k`.

    %choices = mpk_tile.top_k %scores columns : vector<1x2xf32>
    """

    name = "mpk_tile.top_k"
    input = operand_def(VectorType)
    columns = opt_prop_def(UnitAttr)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        before, after = self.expect_tile(self.input), self.expect_tile(self.result)
        self.require(
            before[0] == after[0] and after[1] <= before[1] <= MAX_EXPERTS,
            f"cannot take {shape_text(after)} from {shape_text(before)}; the limit is {MAX_EXPERTS} columns",
        )


@irdl_op_definition
class ExpertsOp(TileOp):
    """As `mpk.experts`, for each weight. Only the chosen experts' parts of those regions are streamed, each once.

    The input is a tile or a region. The choices must come straight from a load, since the loader reads them too.
    With `sums`, the last operand is the shares.

    %gate, %up = mpk_tile.experts %x, %choices, %w_gate, %w_up : vector<1x16xf32>, vector<1x16xf32>
    """

    name = "mpk_tile.experts"
    input = operand_def(VectorType | MemRefType)
    choices = operand_def(VectorType)
    others = var_operand_def()
    sums = opt_prop_def(UnitAttr)
    products = var_result_def(VectorType)

    @property
    def batched(self) -> bool:
        return isinstance(self.input.type, MemRefType)

    @property
    def weights(self) -> tuple[SSAValue, ...]:
        return tuple(self.others[:-1] if self.sums else self.others)

    @property
    def choices_region(self) -> SSAValue:
        assert isinstance(self.choices.owner, LoadOp)
        return self.choices.owner.region

    def verify_(self) -> None:
        rows, width = self.expect_input(self.input)
        self.require(isinstance(self.choices.owner, LoadOp), "the choices must come from mpk_tile.load")
        chosen = self.expect_tile(self.choices, self.expect_view(self.choices_region, "read", bf16))[1]
        self.expect_tile(self.choices, (rows, chosen))
        self.expect_products(self.weights)
        if self.sums:
            self.expect_tile(self.others[-1], (rows, chosen))
        for weight, product in zip(self.weights, self.products, strict=True):
            view = weight.owner
            self.require(
                isinstance(view, ViewOp) and not view.writes and element_of(weight) == bf16,
                f"the weights must be views that read bf16, not {weight.type}",
            )
            sizes = shape_of(weight)
            self.require(
                len(sizes) >= 3 and math.prod(sizes[:-2]) == sizes[-3] <= MAX_EXPERTS,
                f"a weight must be up to {MAX_EXPERTS} experts by outputs by terms, not {weight.type}",
            )
            outputs, terms = sizes[-2:]
            self.require(width == terms * (chosen if self.sums else 1), f"{width} columns do not fit {weight.type}")
            part = terms if self.sums else outputs
            self.require(part % INTERLEAVE == 0, f"parts must be multiples of {INTERLEAVE} columns, not {part}")
            self.expect_tile(product, (rows, outputs * (1 if self.sums else chosen)))


@irdl_op_definition
class AttentionOp(TileOp):
    """Attention of query heads over one stripe of their KV head's cache, which is streamed.

    The key and value are first stored in the cache if their position lies in the stripe. The results
    are each head's average, and the base-2 logarithm of its total weight. The properties are those
    of `mpk.attention`. Several stripes give the same bits as each would alone, side by side.

    %mean, %log = mpk_tile.attention %q, %k, %v, %stripe, %position, %slot scale(0.25)
        : vector<2x16xf32>, vector<2x1xf32>
    """

    name = "mpk_tile.attention"
    queries = operand_def(VectorType)
    key = operand_def(VectorType)
    value = operand_def(VectorType)
    stripe = operand_def(MemRefType)
    position = operand_def(MemRefType)
    slot = operand_def(MemRefType)
    scale = prop_def(FloatAttr)
    window = opt_prop_def(IntegerAttr)
    softcap = opt_prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    average = result_def(VectorType)
    log_weight = result_def(VectorType)

    @property
    def stripes(self) -> int:
        return shape_of(self.stripe)[-1]

    def verify_(self) -> None:
        self.require_positive("window", "softcap")
        heads, size = self.expect_tile(self.queries)
        self.expect_tile(self.key, (1, size))
        self.expect_tile(self.value, (1, size))
        stripe = element_of(self.stripe)
        self.require(
            isinstance(stripe, StripeType) and stripe.size.data == size, f"needs a stripe of size {size}, not {stripe}"
        )
        self.require(
            self.expect_view(self.stripe, "update", stripe)[0] == 1, f"needs one head's stripes, not {self.stripe.type}"
        )
        self.expect_tile(self.average, (heads, self.stripes * size))
        self.expect_tile(self.log_weight, (heads, self.stripes))
        for view in (self.position, self.slot):
            self.require(self.expect_view(view, "read", i32) == (1, 1), f"needs one element, not {view.type}")


@irdl_op_definition
class MergeOp(TileOp):
    """One head's attention from its stripes' results, one in each row.

    %head = mpk_tile.merge %means, %logs : vector<1x16xf32>
    """

    name = "mpk_tile.merge"
    averages = operand_def(VectorType)
    log_weights = operand_def(VectorType)
    result = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        stripes, size = self.expect_tile(self.averages)
        self.expect_tile(self.log_weights, (stripes, 1))
        self.expect_tile(self.result, (1, size))


@irdl_op_definition
class MergeHeadsOp(TileOp):
    """`mpk_tile.merge` for several heads, from regions in which a row holds one head's stripes side by side.

    %heads = mpk_tile.merge_heads %means, %logs : vector<8x16xf32>
    """

    name = "mpk_tile.merge_heads"
    averages = operand_def(MemRefType)
    log_weights = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        (heads, size), stripes = self.expect_tile(self.result), shape_of(self.log_weights)[-1]
        for view, element, width in ((self.averages, bf16, stripes * size), (self.log_weights, f32, stripes)):
            self.require(
                self.expect_view(view, "read", element) == (heads, width),
                f"needs a region of {shape_text((heads, width))}, not {view.type}",
            )


@irdl_op_definition
class ArgmaxOp(TileOp):
    """Each row's largest value and its label, each four times over. Of equal values the lowest label wins.

    %best, %label = mpk_tile.argmax %values, %labels : vector<1x4xf32>, vector<1x4xf32>
    """

    name = "mpk_tile.argmax"
    values = operand_def(VectorType)
    labels = operand_def(VectorType)
    best = result_def(VectorType)
    label = result_def(VectorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        rows, _ = self.expect_tile(self.labels, self.expect_tile(self.values))
        self.expect_tile(self.best, (rows, QUAD))
        self.expect_tile(self.label, (rows, QUAD))


ROW_FUNCTIONS = (ConstantOp, MapOp, ReductionOp, RotateHalfOp)
"""The ops that keep a tile's shape and touch no memory."""


def reads_in_place(op: Operation, region: SSAValue) -> bool:
    """Whether `op` reads `region` as it works. It does so after the task's events, but looks at no tags."""
    return isinstance(op, MergeHeadsOp | PickOp | DotOp) or (
        isinstance(op, MatmulOp | ExpertsOp) and region not in op.weights
    )


def is_batched(function: Operation) -> bool:
    return any(isinstance(op, MatmulOp | ExpertsOp) and op.batched for op in function.walk())


def streamed_weights(grid: GridOp) -> list[SSAValue]:
    """The regions that the grid's matmuls stream, or choose experts from."""
    return [region for op in grid.body.ops if isinstance(op, MatmulOp | ExpertsOp) for region in op.weights]


def choice_buffers(function: Operation) -> list[SSAValue]:
    """The buffers that loaders read. A loader waits for no event, so they need tags."""
    return list(dict.fromkeys(view_of(op.choices_region).buffer for op in function.walk() if isinstance(op, ExpertsOp)))


MPK_TILE = Dialect(
    "mpk_tile",
    [
        LoadOp,
        GatherOp,
        PickOp,
        DotOp,
        IndexOp,
        StoreOp,
        ConstantOp,
        ColumnsOp,
        MapOp,
        SumOp,
        MaxOp,
        RotateHalfOp,
        PadOp,
        MatmulOp,
        TopKOp,
        ExpertsOp,
        AttentionOp,
        MergeOp,
        MergeHeadsOp,
        ArgmaxOp,
    ],
)
