"""Cuts a linear, with its prologue, epilogue and argmax, into tasks by columns."""

from functools import partial, reduce

from xdsl.dialects import func
from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mpk.common.errors import UnsupportedError
from mpk.dialects import program, task, tensor, tile
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.target import Target
from mpk.dialects.tile import QUAD
from mpk.dialects.types import Shape, ceil_div, element_of, round_up, shape_of, with_rows
from mpk.dialects.worker import (
    MAX_BATCH,
    MAX_ROWS,
    MAX_TILE_ROWS,
    NARROW_COLUMNS,
    ROW_ALIGNMENT,
    STAGE_ROWS,
    WIDE_DEPTH,
    wide_outputs,
)
from mpk.passes.base import users_of
from mpk.passes.tiling.grid_builder import GridBuilder, path_of
from mpk.passes.tiling.task_builder import ONE, Span, TaskBuilder, Window, parts_of, shifted

MAX_TILE_ELEMENTS = 32768
"""A larger input of several rows would spill, or crowd the ring out of shared memory."""
LEAST_WIDE_ROWS = 17
WIDE_SHARED_BYTES = 160 * 1024
"""With less, a wide matmul's input would crowd the ring out."""
SPLITS = (2, 4)
LEAST_SPLIT_K = 2048
SUMMED_COLUMNS = 4096
"""The most that a task takes, when it adds the splits of a row."""


def is_best_wide(function: func.FuncOp, target: Target) -> bool:
    roomy = target.shared_bytes >= WIDE_SHARED_BYTES
    return program.DECODE in function.attributes and program.rows_of(function) >= LEAST_WIDE_ROWS and roomy


def fits_registers(function: func.FuncOp, most_rows: int = MAX_TILE_ROWS) -> bool:
    inputs = [shape_of(op.input) for op in function.walk() if isinstance(op, tensor.ProjectionOp)]
    sizes = [with_rows(shape, program.rows_of(function)) for shape in inputs]
    return all(rows == 1 or (rows <= most_rows and rows * k <= MAX_TILE_ELEMENTS) for rows, k in sizes)


def is_best_batched(function: func.FuncOp) -> bool:
    """Handing many rows on with tags is slower than reading them in place."""
    hands_on = any(
        isinstance(op, tensor.FusedOp) and not all(isinstance(user, func.ReturnOp) for user in users_of(op))
        for op in function.walk()
    )
    return not fits_registers(function, MAX_TILE_ROWS // (2 if hands_on else 1))


class ColumnCut:
    """Every worker streams an equal share of the weight, so that they finish together."""

    def __init__(self, builder: GridBuilder, fused: tensor.FusedOp) -> None:
        self.builder = builder
        self.fused = fused
        self.linear = next((op for op in fused.body.ops if isinstance(op, tensor.ProjectionOp)), None)
        self.choice = next((op for op in fused.body.ops if isinstance(op, tensor.ArgmaxOp)), None)
        self.collective = next((op for op in fused.body.ops if isinstance(op, tensor.CollectiveOp)), None)
        self.outputs = {
            value: builder.buffers[output] for value, output in zip(fused.yielded, fused.outputs, strict=True)
        }
        self.rows, width = builder.static_shape(self.choice.input if self.choice else fused.yielded[0])
        self.batched = builder.batched or self.rows > MAX_TILE_ROWS
        users = list(users_of(self.linear)) if self.linear else []
        self.starts = sorted({user.start.value.data if isinstance(user, tensor.SliceOp) else 0 for user in users})
        """Where the windows of the linear's result start, such as those of the gate and the up projection."""
        self.splits = self.count_splits(width)
        self.wide = builder.wide and self.can_be_wide()
        self.height = MAX_BATCH if self.wide else MAX_ROWS
        shares = max(1, builder.workers // ceil_div(self.rows, self.height) // (self.splits if self.wide else 1))
        experts = self.linear if isinstance(self.linear, tensor.ExpertsOp) else None
        grain = tile.INTERLEAVE * experts.chosen if experts and not experts.shares else QUAD
        if grain > NARROW_COLUMNS:
            raise UnsupportedError(f"a row may choose at most {NARROW_COLUMNS // tile.INTERLEAVE} experts on a GPU")
        if self.batched or experts or isinstance(self.collective, tensor.AllReduceOp):
            most = wide_outputs(self.rows) // len(self.starts) if self.wide else NARROW_COLUMNS
            shares *= ceil_div(width, shares * (most // grain * grain))
        self.size = round_up(max(ceil_div(width, shares), min(width, STAGE_ROWS)), grain)
        self.tasks = ceil_div(width, self.size)
        self.inputs: list[SSAValue] = []
        """The buffers that hold the parts of the linear's input, if tasks read it in place."""
        self.choices: SSAValue | None = None
        self.partial: list[SSAValue] = []

    def count_splits(self, width: int) -> int:
        """As many as give each worker 128 outputs. That sets the order of sums, so it may not depend on the rows."""
        linear, workers = self.linear, self.builder.workers
        if not isinstance(linear, tensor.LinearOp) or program.DECODE not in self.builder.function.attributes:
            return 1
        alone = self.starts == [0] and len(parts_of(linear)) == 1 and not (self.choice or self.collective)
        if not alone or shape_of(linear.input)[1] < LEAST_SPLIT_K:
            return 1
        return max([1, *(count for count in SPLITS if width <= workers // count * wide_outputs(MAX_BATCH))])

    def can_be_wide(self) -> bool:
        parts = parts_of(self.linear) if isinstance(self.linear, tensor.LinearOp) else []
        plain = all(isinstance(weight.owner, tensor.WeightOp) and not weight.owner.encoding for _, weight in parts)
        return bool(parts) and plain and all(shape_of(source)[1] % WIDE_DEPTH == 0 for source, _ in parts)

    def run(self) -> None:
        if self.linear and self.batched:
            self.inputs = [self.in_memory(part, bf16) for part, _ in parts_of(self.linear)]
        if isinstance(self.linear, tensor.ExpertsOp):
            self.choices = self.in_memory(self.linear.choices, bf16)
            if not isinstance(self.choices.owner, task.AllocOp):  # only such a buffer can have tags
                self.choices = self.builder.copy(self.linear.choices, self.builder.allocate_for(self.linear.choices))
        if self.choice:
            if (self.linear or self.collective) and self.choice.input not in self.outputs:
                raise UnsupportedError("an argmax after a linear needs its values in memory; yield them too")
            if not (self.linear or self.collective):
                self.builder.buffers[self.choice.input] = self.in_memory(
                    self.choice.input, element_of(self.choice.input)
                )
            shape = (self.rows, QUAD * self.tasks)
            self.partial = [self.builder.allocate(shape, f32, f"best_{kind}") for kind in ("values", "columns")]
        groups, rest = divmod(self.rows, self.height)
        if self.wide and self.splits > 1:
            self.add_split_grids()
        else:
            if groups:
                self.add_grid((self.tasks, groups), Span.part(1, self.height))
            if rest:
                self.add_grid((self.tasks,), Span(AffineExpr.constant(self.rows - rest), rest))
        if self.choice:
            self.choose(self.outputs[self.choice.result])

    def in_memory(self, value: SSAValue, element: Attribute) -> SSAValue:
        """A buffer of just `value`. A prologue is then computed once for each row, and not by every task."""
        source = value
        while isinstance(source.owner, tensor.ReshapeOp):
            source = source.owner.input
        view = source.owner
        if isinstance(view, tensor.StridedOp) and view.layout.is_all_of(shape_of(view.input)):
            in_rows = view.input in self.builder.function.args and shape_of(value)[1] % ROW_ALIGNMENT == 0
            if in_rows and element_of(view.input) == element:
                return self.builder.buffer_of(view.input, shape_of(value))
        stored = source.owner not in self.fused.body.ops and not isinstance(source.owner, SymbolOp)
        if stored and element_of(source) == element:
            return self.builder.buffer_of(source)
        buffer = self.builder.allocate(self.builder.static_shape(value), element, None)
        self.builder.lower_by_rows("prologue" if self.linear else "rowwise", value, buffer, self.fused)
        return buffer

    def add_grid(self, sizes: Shape, rows: Span) -> None:
        body = TaskBuilder(sizes, self.builder.buffer_of, self.fused)
        window = Window(rows, Span.part(0, self.size))
        if self.linear:
            windows = [shifted(window, start) for start in self.starts]
            if isinstance(self.linear, tensor.LinearOp):
                splits = self.splits if self.splits > 1 else None
                products = body.multiply(self.linear, windows, self.inputs, splits=splits, wide=self.wide)
                body.add_bias(self.linear, windows, products)
            elif isinstance(self.linear, tensor.ExpertsOp) and self.choices:
                body.multiply_experts(self.linear, windows, self.inputs, self.choices)
        stored = {
            value: body.store(body.tile_of(value, window), buffer, rows, window.columns)
            for value, buffer in self.outputs.items()
            if value.owner is not self.choice
        }
        if self.choice:
            # A region of the values' own buffer numbers the columns, and ends where the values do.
            if self.choice.input in stored:
                values, region = body.tile_of(self.choice.input, window), stored[self.choice.input]
            else:
                region = body.view("read", self.builder.buffer_of(self.choice.input), rows, window.columns)
                values = body.load(region, window.tile_shape)
            labels = body.add(tile.ColumnsOp([region], window.tile_shape))
            for best, buffer in zip(body.emit(tile.ArgmaxOp(values, labels)), self.partial, strict=True):
                body.store(best, buffer, rows, Span.part(0, QUAD))
        name = self.collective.name.removeprefix("mpk.") if self.collective else "argmax"
        self.builder.add_grid(body, _name_after_weight(self.linear.weight) if self.linear else name)

    def add_split_grids(self) -> None:
        """One grid sums each split of K. Another adds those sums, a row at a time, and goes on with the epilogue."""
        linear = self.linear
        assert isinstance(linear, tensor.LinearOp)
        width = self.builder.static_shape(self.fused.yielded[0])[1]
        sums = self.builder.allocate((self.splits * self.rows, width), f32, "split_sums")
        body = TaskBuilder((self.tasks, self.splits), self.builder.buffer_of, self.fused)
        window = Window(Span.whole(self.rows), Span.part(0, self.size))
        part = AffineMap(2, 0, (AffineExpr.dimension(1),))
        (product,) = body.multiply(linear, [window], self.inputs, splits=self.splits, wide=True, part=part)
        body.store(product, sums, Span.part(1, self.rows), window.columns)
        self.builder.add_grid(body, name := _name_after_weight(linear.weight))

        size = min(SUMMED_COLUMNS, round_up(ceil_div(width, max(1, self.builder.workers // self.rows)), QUAD))
        body = TaskBuilder((self.rows, ceil_div(width, size)), self.builder.buffer_of, self.fused)
        window = Window(Span.part(0, 1), Span.part(1, size))
        rows = (Span(window.rows.start + split * self.rows, 1) for split in range(self.splits))
        parts = (body.load(body.view("read", sums, own, window.columns), window.tile_shape) for own in rows)
        body.add_bias(linear, [window], [reduce(partial(body.map, "add"), parts)])
        for value, buffer in self.outputs.items():
            body.store(body.tile_of(value, window), buffer, window.rows, window.columns)
        self.builder.add_grid(body, f"{name}_sum")

    def choose(self, output: SSAValue) -> None:
        """The best of the tasks' candidates."""
        rows = Span.part(0, 1) if self.batched else Span.whole(self.rows)
        body = TaskBuilder((self.rows // rows.size,), self.builder.buffer_of, self.fused)
        columns = Span.whole(QUAD * self.tasks)
        tiles = [body.load(body.view("read", b, rows, columns), (rows.size, columns.size)) for b in self.partial]
        _, label = body.emit(tile.ArgmaxOp(*tiles))
        body.store(label, output, rows, ONE)
        self.builder.add_grid(body, "argmax")


def _name_after_weight(weight: SSAValue) -> str:
    """Such as "o_proj" for the weight "layers.{}.o_proj.weight"."""
    names = weight.owner.names if isinstance(weight.owner, SymbolOp) else ["linear"]
    parts = [path_of(name)[-2:][0].split("_") for name in names]
    if len({tuple(part[1:]) for part in parts}) == 1:  # q_proj, k_proj and v_proj give q_k_v_proj
        parts = [*(part[:1] for part in parts), parts[0][1:]]
    return program.identifier("_".join(word for part in parts for word in part))
