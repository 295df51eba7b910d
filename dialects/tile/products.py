"""Products with streamed weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import (
    AffineMapAttr,
    IntegerAttr,
    MemRefType,
    UnitAttr,
    VectorType,
    bf16,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.irdl import operand_def, opt_prop_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import MemoryReadEffect

from mpk.dialects import worker
from mpk.dialects.encodings import INTERLEAVED_ROWS, SLICE, Encoding
from mpk.dialects.layouts import largest_index
from mpk.dialects.meaning import Evaluator, Value
from mpk.dialects.syntax import define
from mpk.dialects.target import Target
from mpk.dialects.task import GridOp, ViewOp, view_of
from mpk.dialects.tile.base import CHOICE_TYPES, FACTOR_TYPES, INTERLEAVE, MAX_EXPERTS, QUAD, TileOp, ops_in, same_width
from mpk.dialects.tile.memory import LoadOp
from mpk.dialects.traits import Streams
from mpk.dialects.types import Shape, ceil_div, element_of, round_up, shape_of
from mpk.dialects.worker import MAX_ROWS, MAX_TILE_ROWS, NARROW_COLUMNS, ROW_ALIGNMENT, STAGE_ROWS, WARPS

LINE_BYTES = 2 * worker.WIDE_DEPTH
"""A row of a box in shared memory."""
HELD_SLICES = 6
"""The most that a warp holds in registers."""
ROW_OUTPUTS = 512
"""The most products of one row's experts whose partial sums are in shared memory at once."""


class ProductOp(TileOp):
    input = operand_def(VectorType | MemRefType)
    products = var_result_def(VectorType)
    traits = traits_def(Streams(), MemoryReadEffect())

    @property
    def weights(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands[1:])

    @property
    def streamed(self) -> tuple[SSAValue, ...]:
        return self.weights

    @property
    def encoding(self) -> Encoding | None:
        return view_of(self.weights[0]).encoding

    @property
    def element(self) -> Attribute:
        """That of both factors."""
        return bf16

    @property
    def stage_bytes(self) -> int:
        return self.encoding.stage_bytes if self.encoding else 0

    @property
    def batched(self) -> bool:
        return isinstance(self.input.type, MemRefType)

    @property
    def k(self) -> int:
        return shape_of(self.weights[0])[-1]

    @property
    def group(self) -> int:
        """How many outputs a batched one sums at once: all, or else an even share of one weight's."""
        most, columns = worker.batch_outputs(self.shape[0]), round_up(shape_of(self.weights[0])[-2], STAGE_ROWS)
        if len(self.weights) * columns <= most:
            return len(self.weights) * columns
        return min(columns, round_up(ceil_div(columns, ceil_div(columns, most)), 2 * STAGE_ROWS))

    @property
    def has_gpu_form(self) -> bool:
        return self.shape[0] <= MAX_ROWS and self.shape[1] <= NARROW_COLUMNS

    def alignment(self, region: SSAValue) -> int:
        return ROW_ALIGNMENT

    def reads_in_place(self, region: SSAValue) -> bool:
        return region not in self.weights

    def expect_input(self) -> Shape:
        """A tile, or a region to read in place."""
        return self.expect_view(self.input, "read", self.element) if self.batched else self.expect_tile(self.input)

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
    A `folded` one streams as many neighbouring rows of a weight together as give each warp a slice.

    %gate, %up = mpk_tile.matmul %x, %w_gate, %w_up : vector<1x24xf32>, vector<1x24xf32>
    """

    input = operand_def(VectorType | MemRefType)
    matrices = var_operand_def(MemRefType)
    splits = opt_prop_def(IntegerAttr)
    wide = opt_prop_def(UnitAttr)
    part = opt_prop_def(AffineMapAttr)
    folded = opt_prop_def(UnitAttr)

    @property
    def split_count(self) -> int:
        return self.splits.value.data if self.splits is not None else 1

    @property
    def element(self) -> Attribute:
        return next((kind for kind in map(element_of, self.weights) if kind in FACTOR_TYPES), bf16)

    def verify_(self) -> None:
        rows, k = self.expect_input()
        self.require(self.split_count in (1, 2, 4, 8), f"splits must be 1, 2, 4 or 8, not {self.split_count}")
        self.require(self.batched or not self.wide, "a wide one reads its input in place")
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
            columns, depth = self.expect_view(weight, "read", self.element)
            self.require(depth == k, f"the input has {k} columns, but a weight has {depth}")
            self.require(
                shape_of(weight)[-2:] == (columns, depth), f"a weight must be the last two axes of {weight.type}"
            )
            self.expect_tile(product, (rows, columns))

    @property
    def tall(self) -> bool:
        """Whether a wide one deals its rows to the warpgroups. Only their outputs' operand can come from registers."""
        return self.shape[0] >= worker.TALL_ROWS and not self.encoding

    @property
    def fills_registers(self) -> bool:
        """Whether it leaves none for other tiles while it sums."""
        return self.wide is not None or (self.batched and worker.input_fills_registers(self.shape[0], Target.of(self)))

    @property
    def stage_lines(self) -> int:
        """The outputs that a wide one's MMAs take."""
        return round_up(len(self.weights) * round_up(self.shape[1], STAGE_ROWS), 16 if self.tall else 128)

    @property
    def input_stages(self) -> int:
        """The boxes of a wide one's input that are in shared memory, or on their way there."""
        return min(worker.WIDE_INPUT_BYTES // (LINE_BYTES * self.box_rows(self.input)), worker.MAX_INPUT_STAGES)

    def box_rows(self, region: SSAValue) -> int:
        if not self.wide or view_of(region).encoding:
            return 0
        return round_up(self.shape[0], 16) if region is self.input else round_up(self.shape[1], 8)

    @property
    def has_gpu_form(self) -> bool:
        if self.element != bf16 and (self.folded or self.wide or self.encoding):
            return False
        if self.folded:
            weight, (rows, columns) = view_of(self.weights[0]), self.shape
            plain = len(self.weights) == 1 and not (self.batched or self.splits or self.encoding or weight.cut_axes)
            return plain and rows <= MAX_TILE_ROWS and weight.extents[-1] == self.k and can_fold(columns, self.k)
        if self.wide:
            (rows, columns), most = self.shape, worker.wide_outputs(self.tall, Target.of(self))
            fits = rows <= worker.MAX_BATCH and self.stage_lines <= most and self.k % worker.WIDE_DEPTH == 0
            return fits and columns % QUAD == 0 and starts_at_units(self.weights)
        return super().has_gpu_form if self.batched else self.shape[0] <= MAX_TILE_ROWS

    @property
    def scratch_bytes(self) -> int:
        rows, columns = self.shape
        if self.wide:
            lines, tall = self.box_rows(self.input), self.tall
            inputs = LINE_BYTES * (self.input_stages * lines + tall * (worker.MAX_BATCH - lines)) + 512
            return max(inputs, 4 * 64 * (self.stage_lines + 8) if tall else 4 * lines * (self.stage_lines + 4))
        if self.batched:
            return 4 * self.group * (WARPS * rows + 1) + 1024 * WARPS
        group = min(round_up(columns, STAGE_ROWS), worker.GROUP_COLUMNS)
        return rows * (2 * round_up(self.k, 128) + 4 * len(self.weights) * WARPS * group)

    def evaluate(self, run: Evaluator, x: Value, *weights: Value) -> list[Value]:
        own: Any = slice(None)
        if self.part is not None:
            split_of_k = np.arange(self.k) // SLICE % WARPS * self.split_count // WARPS
            own = np.flatnonzero(split_of_k == self.part.data.eval(run.task, [])[0])
        x, *matrices = (value.reshape(-1, value.shape[-1])[:, own] for value in (x, *weights))
        return same_width([run.algebra.dot(run.algebra.rounded(x, self.element), matrix) for matrix in matrices])


@define("mpk_tile.experts")
class ExpertsOp(ProductOp):
    """As `mpk.experts`, for each weight. Only the chosen experts' parts of those regions are streamed, each once.

    The input is a tile or a region. The choices must come straight from a load, since the loader reads them too.
    With `sums`, the last operand is the shares. With `one_stream`, a lone row takes all of its experts with no barrier
    between them, which gives the same bits.

    %gate, %up = mpk_tile.experts %x, %choices, %w_gate, %w_up : vector<1x16xf32>, vector<1x16xf32>
    """

    input = operand_def(VectorType | MemRefType)
    choices = operand_def(VectorType)
    others = var_operand_def()
    sums = opt_prop_def(UnitAttr)
    one_stream = opt_prop_def(UnitAttr)

    @property
    def weights(self) -> tuple[SSAValue, ...]:
        return tuple(self.others[:-1] if self.sums else self.others)

    @property
    def choices_region(self) -> SSAValue:
        assert isinstance(self.choices.owner, LoadOp)
        return self.choices.owner.region

    @property
    def polled(self) -> tuple[SSAValue, ...]:
        return (self.choices_region,)

    def verify_(self) -> None:
        rows, width = self.expect_input()
        self.require(isinstance(self.choices.owner, LoadOp), "the choices must come from mpk_tile.load")
        chosen = self.expect_tile(self.choices, self.expect_view(self.choices_region, "read", *CHOICE_TYPES))[1]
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
    def outputs(self) -> int:
        """The products of one row with all of its experts, in whole eights."""
        return shape_of(self.choices)[1] * len(self.weights) * round_up(shape_of(self.weights[0])[-2], STAGE_ROWS)

    @property
    def fits_one_stream(self) -> bool:
        rows, chosen = shape_of(self.choices)
        return rows == 1 and not self.batched and chosen <= MAX_ROWS and self.outputs <= ROW_OUTPUTS

    @property
    def has_gpu_form(self) -> bool:
        return super().has_gpu_form and starts_at_units(self.weights) and (self.fits_one_stream or not self.one_stream)

    @property
    def stage_bytes(self) -> int:
        return min(super().stage_bytes, self.encoding.matrix_bytes(STAGE_ROWS, self.k)) if self.encoding else 0

    @property
    def scratch_bytes(self) -> int:
        (rows, chosen), staged = shape_of(self.choices), 0 if self.batched else shape_of(self.input)[1]
        if self.one_stream:
            x = staged // self.k * round_up(self.k, SLICE)
            return 4 * (WARPS + 1) * self.outputs + 12 * round_up(chosen, QUAD) + 2 * x
        return rows * (4 * WARPS * 20 + 8 * round_up(chosen, QUAD) + 2 * round_up(staged, ROW_ALIGNMENT) + 16)

    def evaluate(self, run: Evaluator, x: Value, choices: Value, *others: Value) -> list[Value]:
        rows, count = x.reshape(-1, x.shape[-1]), len(self.weights)
        weights = [weight.reshape(weight.shape[-3:]) for weight in others[:count]]
        return same_width([run.algebra.experts(rows, weight, choices, *others[count:]) for weight in weights])


def starts_at_units(weights: Sequence[SSAValue]) -> bool:
    """Whether the regions of encoded weights begin where a run of interleaved rows does."""
    views = [view for view in map(view_of, weights) if view.encoding]
    return not any(row[-2] % INTERLEAVED_ROWS for view in views for row in view.coefficients)


def is_batched(function: Operation) -> bool:
    return any(isinstance(op, ProductOp) and op.batched for op in function.walk())


def is_wide(function: Operation) -> bool:
    return any(isinstance(op, TileOp) and any(map(op.box_rows, op.operands)) for op in function.walk())


def can_fold(columns: int, k: int) -> bool:
    """Whether a matmul's task is short enough in K to be `folded`, and has no more weights than its warps can hold."""
    fold = WARPS // ceil_div(k, SLICE)
    whole = fold > 1 and k % ROW_ALIGNMENT == columns % fold == columns % QUAD == 0
    return whole and columns <= min(fold * STAGE_ROWS * HELD_SLICES, NARROW_COLUMNS)


def can_pair(grid: GridOp) -> bool:
    """Whether tasks 2n and 2n + 1 always read the same boxes of input, for its wide matmuls."""
    last = AffineExpr.dimension(len(grid.sizes) - 1)
    ops = [op for op in grid.body.ops if isinstance(op, MatmulOp) and op.wide]
    maps = [at.data for op in ops for at in (view_of(op.input).at, op.part) if at is not None]
    moves = any(last in index.dfs() for at in maps for index in at.results)
    return bool(ops) and grid.sizes[-1] % 2 == 0 and not moves


def fewest_slices(function: Operation) -> int:
    """Those of the smallest stage that holds the boxes of every wide matmul, and a block of every cache."""
    lines = [op.stage_lines for op in function.walk() if isinstance(op, MatmulOp) and op.wide]
    most = max((op.stage_bytes for op in function.walk() if isinstance(op, TileOp)), default=0)
    slices = next((count for count in worker.STAGE_SLICES if worker.stage_bytes(count) >= most), WARPS)
    return max(slices, ceil_div(max(lines, default=0) * worker.WIDE_DEPTH, STAGE_ROWS * SLICE))


def streamed_weights(grid: GridOp) -> list[SSAValue]:
    """The regions that the grid's matmuls stream, or choose experts from."""
    return [region for op in ops_in(grid) for region in op.streamed]


def choice_buffers(function: Operation) -> list[SSAValue]:
    """The buffers that loaders read. A loader waits for no event, so they need tags."""
    regions = (region for op in function.walk() if isinstance(op, TileOp) for region in op.polled)
    return list(dict.fromkeys(view_of(region).buffer for region in regions))
