"""The `mpk_tile` dialect: the body of one task.

A tile is a `vector<rows x columns x f32>` in registers. Values are rounded only where they are stored
or enter a matrix product. A tile that comes from a region cut short has fewer columns that count.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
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
from xdsl.irdl import operand_def, opt_prop_def, prop_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure

from mpk.dialects import worker
from mpk.dialects.attention import AttendingOp
from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.encodings import SLICE
from mpk.dialects.layouts import largest_index
from mpk.dialects.meaning import Algebra, Evaluator, Value
from mpk.dialects.syntax import OPS, Op, define
from mpk.dialects.target import Target
from mpk.dialects.task import AllocOp, GridOp, StripeType, ViewOp, view_of
from mpk.dialects.traits import Elementwise, Picks, Streams, WholeRows, has
from mpk.dialects.types import FLOATS, INDICES, NUMBERS, Shape, ceil_div, element_of, round_up, shape_of, shape_text
from mpk.dialects.worker import MAX_ROWS, MAX_TILE_ROWS, NARROW_COLUMNS, ROW_ALIGNMENT, STAGE_ROWS, WARPS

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


def same_width(tiles: Sequence[Value]) -> list[Value]:
    """Only the columns that count in all of them."""
    width = min((x.shape[-1] for x in tiles), default=0)
    return [x[..., :width] for x in tiles]


class TileOp(Op):
    HEADER: ClassVar[str] = "core/transfer"
    """A device header that holds its function, or includes one that does."""
    ENDS_IN_BARRIER: ClassVar[bool] = False
    """Whether its scratch space is free again as soon as it returns."""

    def __init__(self, operands: Sequence[SSAValue | None], *shapes: Shape, **properties: Any) -> None:
        super().__init__(operands, [tile_type(*shape) for shape in shapes], **properties)

    @property
    def shape(self) -> Shape:
        return shape_of(self.results[0])

    @property
    def has_gpu_form(self) -> bool:
        """Whether its header takes tiles of these sizes."""
        return True

    @property
    def scratch_bytes(self) -> int:
        """The shared memory that it needs. An op that needs any holds a barrier of all compute warps."""
        return 0

    def alignment(self, region: SSAValue) -> int:
        """The groups of columns in which it moves that operand."""
        return QUAD

    def reads_in_place(self, region: SSAValue) -> bool:
        """Whether it reads that operand as it works. It does so after the task's events, but looks at no tags."""
        return has(self, Picks)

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

    def expect_fit(self, region: Shape, tile: Shape) -> None:
        self.require(
            region in (tile, (1, math.prod(tile))),
            f"a region of {shape_text(region)} does not fit a tile of {shape_text(tile)}",
        )


@define("mpk_tile.load", MemoryReadEffect())
class LoadOp(TileOp):
    """A region as a tile. A region of one row is repeated in each of the tile's rows, or cut into them.

    It reads i32 only where a task stored it. That came from a tile, so a tile holds it exactly.

    %x = mpk_tile.load %region : vector<4x16xf32>
    """

    region = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        view = self.region.owner
        elements = (*NUMBERS, i32) if isinstance(view, ViewOp) and isinstance(view.buffer.owner, AllocOp) else NUMBERS
        region, tile = self.expect_view(self.region, "read", *elements), self.expect_tile(self.result)
        if region != (1, tile[1]):
            self.expect_fit(region, tile)

    def compute(self, algebra: Algebra, region: Value) -> Value:
        rows = algebra.arrays.asarray(region, copy=True).reshape(-1, min(self.shape[1], region.shape[-1]))
        return algebra.arrays.broadcast_to(rows, (self.shape[0], rows.shape[1]))


@define("mpk_tile.gather", MemoryReadEffect())
class GatherOp(TileOp):
    """The rows of a table that the indices name. One index serves all of the tile's rows.

    %x = mpk_tile.gather %table, %indices : vector<1x64xf32>
    """

    table = operand_def(MemRefType)
    indices = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        rows, columns = self.expect_tile(self.result)
        table, indices = self.expect_view(self.table, "read", *FLOATS), self.expect_view(self.indices, "read", *INDICES)
        self.require(table[1] == columns, f"the table has {table[1]} columns, but the tile has {columns}")
        self.require(indices in ((1, 1), (1, rows)), f"needs 1 or {rows} indices, but got {shape_text(indices)}")

    def alignment(self, region: SSAValue) -> int:
        return QUAD if region is self.table else 1

    def compute(self, algebra: Algebra, table: Value, indices: Value) -> Value:
        rows = algebra.gather(table.reshape(-1, table.shape[-1]), indices)
        return algebra.arrays.broadcast_to(rows, (self.shape[0], rows.shape[1]))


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

    def alignment(self, region: SSAValue) -> int:
        return 1

    def numbers(self, task: Sequence[int], shape: Shape) -> list[Value]:
        """The map's results for each element. Affine expressions evaluate on arrays as they do on numbers."""
        places: list[Any] = [*task, *np.indices(shape, sparse=True)]
        return [np.full(shape, index) for index in self.at.data.eval(places, [])]


@define("mpk_tile.pick", MemoryReadEffect(), Picks())
class PickOp(IndexedOp):
    """A tile of any elements of a region. In the example, task d0 takes four columns of an 8 by 64 matrix, as rows.

    %x = mpk_tile.pick %region at((d0, d1, d2) -> (d0 * 4 + d1 + d2 * 64)) : vector<4x8xf32>
    """

    region = operand_def(MemRefType)

    def verify_(self) -> None:
        self.verify_reads()

    def evaluate(self, run: Evaluator, region: Value) -> list[Value]:
        return [region.ravel()[self.numbers(run.task, self.shape)[0]]]


@define("mpk_tile.dot", MemoryReadEffect(), Picks())
class DotOp(IndexedOp):
    """Each element is a sum of `terms` products of two regions' elements, in float32. The map's last `d` counts them.

    %y = mpk_tile.dot %a, %b at((d0, d1, d2, d3) -> (d1 * 16 + d3, d2 * 16 + d3)) terms(16) : vector<4x8xf32>
    """

    left = operand_def(MemRefType)
    right = operand_def(MemRefType)
    terms = prop_def(IntegerAttr)

    def verify_(self) -> None:
        self.require_positive("terms")
        self.verify_reads(self.terms.value.data)

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.shape[0] * round_up(self.shape[1], QUAD)

    def evaluate(self, run: Evaluator, left: Value, right: Value) -> list[Value]:
        first, second = self.numbers(run.task, (*self.shape, self.terms.value.data))
        return [run.algebra.sum(run.algebra.apply("mul", left.ravel()[first], right.ravel()[second]))[..., 0]]


@define("mpk_tile.index", Pure())
class IndexOp(IndexedOp):
    """The values of the map itself, which must be exact in float32.

    %columns = mpk_tile.index at((d0, d1, d2) -> (d0 * 64 + d2)) : vector<1x64xf32>
    """

    def verify_(self) -> None:
        self.verify_indices((2**24,))

    def evaluate(self, run: Evaluator) -> list[Value]:
        return [run.algebra.integers(self.numbers(run.task, self.shape)[0])]


@define("mpk_tile.store", MemoryWriteEffect())
class StoreOp(TileOp):
    """Writes a tile, rounded to the region's element type. A region of one row takes the rows end to end.

    mpk_tile.store %x, %region
    """

    value = operand_def(VectorType)
    region = operand_def(MemRefType)

    def verify_(self) -> None:
        region, tile = self.expect_view(self.region, "write", *NUMBERS, i32), self.expect_tile(self.value)
        if region != (tile[0], 1):  # one column of a reduction's result
            self.expect_fit(region, tile)

    def evaluate(self, run: Evaluator, value: Value, region: Value) -> list[Value]:
        rows = value.reshape(math.prod(region.shape[:-1]), -1)[:, : region.shape[-1]]
        region[...] = run.algebra.rounded(rows, element_of(self.region)).reshape(region.shape)
        return []


@define("mpk_tile.constant", Elementwise(), head="value")
class ConstantOp(TileOp):
    """A tile of one value, or of 0 on the trips in `except_on`.

    %half = mpk_tile.constant 0.5 : vector<1x64xf32>
    """

    value = prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    result = result_def(VectorType)

    def verify_(self) -> None:
        self.expect_tile(self.result)

    def evaluate(self, run: Evaluator) -> list[Value]:
        value = run.algebra.constant(as_on_trip(self, run.trip).value.value.data)
        return [run.algebra.arrays.broadcast_to(value, self.shape)]


@define("mpk_tile.columns", Pure())
class ColumnsOp(TileOp):
    """Each element's column in the buffer that a region lies in. The tile is cut short where the region is.

    %labels = mpk_tile.columns %region : vector<1x64xf32>
    """

    region = operand_def(MemRefType)
    result = result_def(VectorType)

    def verify_(self) -> None:
        self.require(isinstance(self.region.owner, ViewOp), "needs an mpk_task.view")
        self.expect_tile(self.result, (self.expect_tile(self.result)[0], shape_of(self.region)[-1]))

    def alignment(self, region: SSAValue) -> int:
        return 1

    def evaluate(self, run: Evaluator, region: Value) -> list[Value]:
        columns = view_of(self.region).start(run)[-1] + np.arange(region.shape[-1])
        return [run.algebra.integers(np.tile(columns, (self.shape[0], 1)))]


@define("mpk_tile.map", Elementwise(), head="function")
class MapOp(TileOp):
    """A scalar function of each element of equally shaped tiles.

    %y = mpk_tile.map silu %x : vector<1x64xf32>
    """

    function = prop_def(StringAttr)
    inputs = var_operand_def(VectorType)
    result = result_def(VectorType)

    def __init__(self, function: str, *inputs: SSAValue) -> None:
        super().__init__(inputs, shape_of(inputs[0]), function=function)

    def verify_(self) -> None:
        self.require_function(self.function.data)
        for value in self.inputs:
            self.expect_tile(value, self.expect_tile(self.result))

    def compute(self, algebra: Algebra, *inputs: Value) -> Value:
        return algebra.apply(self.function.data, *same_width(inputs))


class ReductionOp(TileOp):
    """The result may have another width, so that a task can reduce a matmul's input and scale its product."""

    ENDS_IN_BARRIER: ClassVar[bool] = True
    input = operand_def(VectorType)
    result = result_def(VectorType)
    traits = traits_def(WholeRows())

    def verify_(self) -> None:
        self.expect_tile(self.result, (self.expect_tile(self.input)[0], self.expect_tile(self.result)[1]))

    @property
    def has_gpu_form(self) -> bool:
        """Narrow rows lie in one warp each, so their totals cannot fill a wide tile."""
        return self.shape[1] <= NARROW_COLUMNS or shape_of(self.input)[1] > NARROW_COLUMNS

    @property
    def scratch_bytes(self) -> int:
        return _exchange_bytes(self.input)

    def evaluate(self, run: Evaluator, x: Value) -> list[Value]:
        width = x.shape[1] if self.shape == shape_of(self.input) else self.shape[1]
        return [run.algebra.arrays.broadcast_to(self.compute(run.algebra, x), (x.shape[0], width))]


@define("mpk_tile.sum")
class SumOp(ReductionOp):
    """Every element becomes the sum of its row.

    %sums = mpk_tile.sum %x : vector<1x64xf32>
    """

    def compute(self, algebra: Algebra, x: Value) -> Value:
        return algebra.sum(x)


@define("mpk_tile.max")
class MaxOp(ReductionOp):
    """Every element becomes the largest of its row.

    %peaks = mpk_tile.max %x : vector<1x64xf32>
    """

    def compute(self, algebra: Algebra, x: Value) -> Value:
        return algebra.max(x)


class NarrowOp(TileOp):
    result = result_def(VectorType)

    @property
    def has_gpu_form(self) -> bool:
        """Its header needs each row in one warp."""
        return self.shape[1] <= NARROW_COLUMNS


@define("mpk_tile.rotate_half", WholeRows())
class RotateHalfOp(NarrowOp):
    """Each row's halves [a, b] become [-b, a]. With `width`, those of its first columns; the others become 0.

    %turned = mpk_tile.rotate_half %x : vector<4x16xf32>
    """

    input = operand_def(VectorType)
    width = opt_prop_def(IntegerAttr)

    @property
    def turned(self) -> int:
        return self.width.value.data if self.width is not None else shape_of(self.input)[1]

    def verify_(self) -> None:
        _, columns = self.expect_tile(self.result, self.expect_tile(self.input))
        self.require(
            0 < self.turned <= columns and self.turned % 2 == 0,
            f"needs an even width up to {columns}, not {self.turned}",
        )

    def compute(self, algebra: Algebra, x: Value) -> Value:
        return algebra.rotate_half(x, self.turned)


@define("mpk_tile.cumsum", WholeRows())
class CumsumOp(NarrowOp):
    """Every element becomes the sum of its row up to it.

    %totals = mpk_tile.cumsum %x : vector<1x64xf32>
    """

    HEADER: ClassVar[str] = "ops/scan"
    input = operand_def(VectorType)

    def verify_(self) -> None:
        self.expect_tile(self.result, self.expect_tile(self.input))

    @staticmethod
    def compute(algebra: Algebra, x: Value) -> Value:
        for step in (2**power for power in range((x.shape[-1] - 1).bit_length())):
            x = algebra.join([x[..., :step], algebra.apply("add", x[..., step:], x[..., :-step])])
        return x


@define("mpk_tile.pad", Pure())
class PadOp(NarrowOp):
    """A tile with more columns, which hold `value`.

    %wide = mpk_tile.pad %x value(1.0) : vector<4x64xf32>
    """

    input = operand_def(VectorType)
    value = prop_def(FloatAttr)

    def verify_(self) -> None:
        before, after = self.expect_tile(self.input), self.expect_tile(self.result)
        self.require(
            before[0] == after[0] and before[1] <= after[1], f"cannot pad {shape_text(before)} to {shape_text(after)}"
        )

    def compute(self, algebra: Algebra, x: Value) -> Value:
        return algebra.pad(x, x.shape[1], self.shape[1], self.value.value.data)


class ProductOp(TileOp):
    input = operand_def(VectorType | MemRefType)
    products = var_result_def(VectorType)
    traits = traits_def(Streams(), MemoryReadEffect())

    @property
    def weights(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands[1:])

    @property
    def batched(self) -> bool:
        return isinstance(self.input.type, MemRefType)

    @property
    def k(self) -> int:
        return shape_of(self.weights[0])[-1]

    @property
    def group(self) -> int:
        """How many stages' outputs it sums at once, if it is batched or chooses experts."""
        rows, stages = self.shape[0], len(self.weights) * ceil_div(shape_of(self.weights[0])[-2], STAGE_ROWS)
        budget = worker.BATCH_SUMS_BYTES if rows > MAX_TILE_ROWS else worker.BATCH_SUMS_BYTES // 2
        return ceil_div(stages, ceil_div(stages, max(1, budget // (4 * WARPS * rows * STAGE_ROWS))))

    @property
    def sums_bytes(self) -> int:
        return self.group * 4 * STAGE_ROWS * (WARPS * self.shape[0] + 1)

    @property
    def has_gpu_form(self) -> bool:
        return self.shape[0] <= MAX_ROWS and self.shape[1] <= NARROW_COLUMNS

    def alignment(self, region: SSAValue) -> int:
        return ROW_ALIGNMENT

    def reads_in_place(self, region: SSAValue) -> bool:
        return region not in self.weights

    def expect_input(self) -> Shape:
        """A tile, or a region to read in place."""
        return self.expect_view(self.input, "read", bf16) if self.batched else self.expect_tile(self.input)

    def expect_products(self) -> None:
        weights = self.weights
        self.require(
            len(weights) == len(self.results) > 0,
            f"needs one result for each weight, but has {len(self.results)} for {len(weights)}",
        )
        for weight in weights:
            self.require(
                weight.type == weights[0].type,
                f"the weights' regions must have one size, but are {weights[0].type} and {weight.type}",
            )


@define("mpk_tile.matmul")
class MatmulOp(ProductOp):
    """input @ weight^T for each weight. The weights are streamed: they may be fetched before the task starts.

    The input is a tile, or, if it is too large for registers, a region. A `wide` one takes a region of up to 128
    rows. All give the same bits: slice n of 128 elements of K belongs to chain n % 8 of the sum, and the chains are
    dealt in order to so many `splits`. With `part`, which maps the task's indices to a split, it sums only that one.

    %gate, %up = mpk_tile.matmul %x, %w_gate, %w_up : vector<1x24xf32>, vector<1x24xf32>
    """

    input = operand_def(VectorType | MemRefType)
    matrices = var_operand_def(MemRefType)
    splits = opt_prop_def(IntegerAttr)
    wide = opt_prop_def(UnitAttr)
    part = opt_prop_def(AffineMapAttr)

    @property
    def split_count(self) -> int:
        return self.splits.value.data if self.splits is not None else 1

    def verify_(self) -> None:
        rows, k = self.expect_input()
        self.require(self.split_count in (1, 2, 4, 8), f"splits must be 1, 2, 4 or 8, not {self.split_count}")
        self.require(self.batched or not self.wide, "a wide one reads its input in place")
        self.require(self.part or not (self.wide and self.splits), "a wide one with splits needs a part")
        if self.part is not None:
            grid, part = self.parent_op(), self.part.data
            sizes = grid.sizes if isinstance(grid, GridOp) else ()
            fits = self.wide and (part.num_dims, part.num_symbols, len(part.results)) == (len(sizes), 0, 1)
            self.require(
                fits and largest_index(part.results[0], sizes) in range(self.split_count),
                f"part must map a wide task to one of its splits, but is {part}",
            )
        self.expect_products()
        for weight, product in zip(self.weights, self.products, strict=True):
            columns, depth = self.expect_view(weight, "read", bf16)
            self.require(depth == k, f"the input has {k} columns, but a weight has {depth}")
            self.require(
                shape_of(weight)[-2:] == (columns, depth), f"a weight must be the last two axes of {weight.type}"
            )
            self.expect_tile(product, (rows, columns))

    @property
    def has_gpu_form(self) -> bool:
        if self.wide:
            (rows, columns), plain = self.shape, not view_of(self.weights[0]).encoding
            fits = rows <= worker.MAX_BATCH and len(self.weights) * columns <= worker.wide_outputs(rows)
            return plain and fits and columns % QUAD == 0 and self.k % worker.WIDE_DEPTH == 0
        return super().has_gpu_form if self.batched else self.shape[0] <= MAX_TILE_ROWS

    @property
    def scratch_bytes(self) -> int:
        rows, columns = self.shape
        if self.wide:
            inputs = min(worker.WIDE_INPUT_BYTES, 8 * 2 * worker.WIDE_DEPTH * max(16, 1 << (rows - 1).bit_length()))
            return max(inputs + 512, 4 * rows * (round_up(len(self.weights) * columns, 16) + 4))
        if self.batched:
            stages_input = Target.of(self).shared_bytes >= worker.STAGING_SHARED_BYTES
            return self.sums_bytes + stages_input * rows * 2 * 128 * WARPS
        group = min(round_up(columns, STAGE_ROWS), worker.GROUP_COLUMNS)
        return rows * (2 * round_up(self.k, 128) + 4 * len(self.weights) * WARPS * group)

    def evaluate(self, run: Evaluator, x: Value, *weights: Value) -> list[Value]:
        own: Any = slice(None)
        if self.part is not None:
            split_of_k = np.arange(self.k) // SLICE % WARPS * self.split_count // WARPS
            own = np.flatnonzero(split_of_k == self.part.data.eval(run.task, [])[0])
        x, *matrices = (value.reshape(-1, value.shape[-1])[:, own] for value in (x, *weights))
        return same_width([run.algebra.dot(run.algebra.rounded(x, bf16), matrix) for matrix in matrices])


@define("mpk_tile.top_k", Pure())
class TopKOp(TileOp):
    """Each row's largest values in falling order, or with `columns` where they are, as in `mpk.top_k`.

    %choices = mpk_tile.top_k %scores columns : vector<1x2xf32>
    """

    input = operand_def(VectorType)
    columns = opt_prop_def(UnitAttr)
    result = result_def(VectorType)

    def verify_(self) -> None:
        before, after = self.expect_tile(self.input), self.expect_tile(self.result)
        self.require(
            before[0] == after[0] and after[1] <= before[1] <= MAX_EXPERTS,
            f"cannot take {shape_text(after)} from {shape_text(before)}; the limit is {MAX_EXPERTS} columns",
        )

    def compute(self, algebra: Algebra, x: Value) -> Value:
        return algebra.top_k(x, self.shape[1], self.columns is not None)


@define("mpk_tile.experts")
class ExpertsOp(ProductOp):
    """As `mpk.experts`, for each weight. Only the chosen experts' parts of those regions are streamed, each once.

    The input is a tile or a region. The choices must come straight from a load, since the loader reads them too.
    With `sums`, the last operand is the shares.

    %gate, %up = mpk_tile.experts %x, %choices, %w_gate, %w_up : vector<1x16xf32>, vector<1x16xf32>
    """

    input = operand_def(VectorType | MemRefType)
    choices = operand_def(VectorType)
    others = var_operand_def()
    sums = opt_prop_def(UnitAttr)

    @property
    def weights(self) -> tuple[SSAValue, ...]:
        return tuple(self.others[:-1] if self.sums else self.others)

    @property
    def choices_region(self) -> SSAValue:
        assert isinstance(self.choices.owner, LoadOp)
        return self.choices.owner.region

    def verify_(self) -> None:
        rows, width = self.expect_input()
        self.require(isinstance(self.choices.owner, LoadOp), "the choices must come from mpk_tile.load")
        chosen = self.expect_tile(self.choices, self.expect_view(self.choices_region, "read", bf16))[1]
        self.expect_tile(self.choices, (rows, chosen))
        self.expect_products()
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
            outputs, k = sizes[-2:]
            self.require(width == k * (chosen if self.sums else 1), f"{width} columns do not fit {weight.type}")
            part = k if self.sums else outputs
            self.require(part % INTERLEAVE == 0, f"parts must be multiples of {INTERLEAVE} columns, not {part}")
            self.expect_tile(product, (rows, outputs * (1 if self.sums else chosen)))

    @property
    def scratch_bytes(self) -> int:
        (rows, chosen), staged = shape_of(self.choices), 0 if self.batched else shape_of(self.input)[1]
        return self.sums_bytes + rows * (8 * round_up(chosen, QUAD) + 2 * round_up(staged, ROW_ALIGNMENT) + 16)

    def evaluate(self, run: Evaluator, x: Value, choices: Value, *others: Value) -> list[Value]:
        rows, count = x.reshape(-1, x.shape[-1]), len(self.weights)
        weights = [weight.reshape(weight.shape[-3:]) for weight in others[:count]]
        return same_width([run.algebra.experts(rows, weight, choices, *others[count:]) for weight in weights])


@define("mpk_tile.attention")
class AttentionOp(TileOp, AttendingOp):
    """Attention of query heads over one stripe of their KV head's cache, which is streamed.

    The key and value are first stored in the cache if their position lies in the stripe. The results
    are each head's average, and the base-2 logarithm of its total weight. The properties are those
    of `mpk.attention`. Several stripes give the same bits as each would alone, side by side.

    %mean, %log = mpk_tile.attention %q, %k, %v, %stripe, %position, %slot scale(0.25)
        : vector<2x16xf32>, vector<2x1xf32>
    """

    queries = operand_def(VectorType)
    key = operand_def(VectorType)
    value = operand_def(VectorType)
    stripe = operand_def(MemRefType)
    position = operand_def(MemRefType)
    slot = operand_def(MemRefType)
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

    @property
    def has_gpu_form(self) -> bool:
        return shape_of(self.key)[1] in range(16, NARROW_COLUMNS + 1, 16) and self.stripes <= WARPS

    @property
    def scratch_bytes(self) -> int:
        heads, size = shape_of(self.queries)
        return _softmax_bytes(WARPS * heads, size) + 2 * heads * (size + 8) + 4 * size

    def alignment(self, region: SSAValue) -> int:
        return 1

    def evaluate(self, run: Evaluator, queries: Value, key: Value, value: Value, *regions: Value) -> list[Value]:
        view, cache, position, slot = view_of(self.stripe), regions[0], regions[1].item(), regions[2].item()
        (_, _, head, first), count = view.start(run), shape_of(view.buffer)[3]
        owners, own = np.arange(position + 1) // worker.BLOCK_POSITIONS % count, range(first, count)[: self.stripes]
        if owners[-1] in own:
            run.append(cache, slot, head, position, key[0], value[0])
        parts = [self.attend(run, queries, cache, slot, head, owners == stripe) for stripe in own]
        return [run.algebra.join(results) for results in zip(*parts, strict=True)]


@define("mpk_tile.merge", Pure())
class MergeOp(NarrowOp):
    """One head's attention from its stripes' results, one in each row.

    %head = mpk_tile.merge %means, %logs : vector<1x16xf32>
    """

    averages = operand_def(VectorType)
    log_weights = operand_def(VectorType)

    def verify_(self) -> None:
        stripes, size = self.expect_tile(self.averages)
        self.expect_tile(self.log_weights, (stripes, 1))
        self.expect_tile(self.result, (1, size))

    @property
    def scratch_bytes(self) -> int:
        return _softmax_bytes(*shape_of(self.averages))

    def compute(self, algebra: Algebra, averages: Value, log_weights: Value) -> Value:
        return algebra.dot(algebra.shares(log_weights.T), averages.T)


@define("mpk_tile.merge_heads", MemoryReadEffect(), Picks())
class MergeHeadsOp(NarrowOp):
    """`mpk_tile.merge` for several heads, from regions in which a row holds one head's stripes side by side.

    %heads = mpk_tile.merge_heads %means, %logs : vector<8x16xf32>
    """

    averages = operand_def(MemRefType)
    log_weights = operand_def(MemRefType)

    def verify_(self) -> None:
        (heads, size), stripes = self.expect_tile(self.result), shape_of(self.log_weights)[-1]
        for view, element, width in ((self.averages, bf16, stripes * size), (self.log_weights, f32, stripes)):
            self.require(
                self.expect_view(view, "read", element) == (heads, width),
                f"needs a region of {shape_text((heads, width))}, not {view.type}",
            )

    @property
    def has_gpu_form(self) -> bool:
        return super().has_gpu_form and self.shape[1] % QUAD == 0

    def compute(self, algebra: Algebra, averages: Value, log_weights: Value) -> Value:
        heads, size = self.shape
        shares = algebra.shares(log_weights.reshape(heads, 1, -1))
        return algebra.dot(shares, averages.reshape(heads, -1, size).mT)[:, 0]


@define("mpk_tile.argmax", Pure())
class ArgmaxOp(TileOp):
    """Each row's largest value and its label, each four times over. Of equal values the lowest label wins.

    %best, %label = mpk_tile.argmax %values, %labels : vector<1x4xf32>, vector<1x4xf32>
    """

    ENDS_IN_BARRIER: ClassVar[bool] = True
    values = operand_def(VectorType)
    labels = operand_def(VectorType)
    best = result_def(VectorType)
    label = result_def(VectorType)

    def __init__(self, values: SSAValue, labels: SSAValue) -> None:
        super().__init__([values, labels], *[(shape_of(values)[0], QUAD)] * 2)

    def verify_(self) -> None:
        rows, _ = self.expect_tile(self.labels, self.expect_tile(self.values))
        self.expect_tile(self.best, (rows, QUAD))
        self.expect_tile(self.label, (rows, QUAD))

    @property
    def has_gpu_form(self) -> bool:
        return self.shape[0] <= WARPS or shape_of(self.values)[1] <= NARROW_COLUMNS

    @property
    def scratch_bytes(self) -> int:
        return _exchange_bytes(self.values)

    def evaluate(self, run: Evaluator, *tiles: Value) -> list[Value]:
        return [run.algebra.arrays.broadcast_to(x, self.shape) for x in run.algebra.argmax(*same_width(tiles))]


def _exchange_bytes(tile: SSAValue) -> int:
    """What the warps that share a wide row need to join their parts of a reduction."""
    rows, columns = shape_of(tile)
    return 8 * WARPS * rows if columns > NARROW_COLUMNS else 0


def _softmax_bytes(rows: int, size: int) -> int:
    return round_up(4 * rows * (size + 6), 16)


def ops_in(grid: GridOp) -> list[TileOp]:
    return [op for op in grid.body.ops if isinstance(op, TileOp)]


def users_of(view: ViewOp) -> list[TileOp]:
    return [use.operation for use in view.view.uses if isinstance(use.operation, TileOp)]


def is_batched(function: Operation) -> bool:
    return any(isinstance(op, ProductOp) and op.batched for op in function.walk())


def is_wide(function: Operation) -> bool:
    return any(isinstance(op, MatmulOp) and op.wide for op in function.walk())


def streamed_weights(grid: GridOp) -> list[SSAValue]:
    """The regions that the grid's matmuls stream, or choose experts from."""
    return [region for op in grid.body.ops if isinstance(op, ProductOp) for region in op.weights]


def choice_buffers(function: Operation) -> list[SSAValue]:
    """The buffers that loaders read. A loader waits for no event, so they need tags."""
    return list(dict.fromkeys(view_of(op.choices_region).buffer for op in function.walk() if isinstance(op, ExpertsOp)))


MPK_TILE = Dialect("mpk_tile", OPS["mpk_tile"])
