"""Cuts a linear, with its prologue, epilogue and argmax, into tasks by columns."""

from collections.abc import Iterator
from functools import partial, reduce

from xdsl.dialects import func
from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mpk.common.errors import UnsupportedError
from mpk.dialects import program, task, tensor, tile
from mpk.dialects.encodings import INTERLEAVED_ROWS
from mpk.dialects.loop import loop_of
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.target import Target
from mpk.dialects.tile import QUAD
from mpk.dialects.types import Shape, ceil_div, element_of, round_up, shape_of, with_rows
from mpk.dialects.worker import (
    MAX_BATCH,
    MAX_ROWS,
    MAX_TILE_ROWS,
    NARROW_COLUMNS,
    STAGE_ROWS,
    TALL_ROWS,
    WIDE_DEPTH,
    batch_columns,
    roomy_outputs,
    wide_outputs,
    wide_rows,
)
from mpk.passes.base import users_of
from mpk.passes.tiling.grid_builder import GridBuilder, path_of, row_groups
from mpk.passes.tiling.task_builder import ONE, ZERO, Span, TaskBuilder, Window, parts_of, shifted
from mpk.passes.tiling.wide_cuts import Cut, WideLinear

MAX_TILE_ELEMENTS = 32768
"""A larger input of several rows would spill, or crowd the ring out of shared memory. Only Hopper takes as much."""
LEAST_WIDE_ROWS = 17
LEAST_GROUPED_ROWS = 9
WIDE_SHARED_BYTES = 160 * 1024
"""With less, a wide matmul's input would crowd the ring out."""
SPLITS = (2, 4)
LEAST_SPLIT_K = 2048
LEAST_PAIRED_ROWS = 33
STAGE_OUTPUTS = 128
"""They fill a stage of the default size. Larger stages are fewer, so they pay only if L2 is the limit."""


def is_best_wide(function: func.FuncOp, target: Target, groups: bool) -> bool:
    """`groups` says that it has experts, whose rows a wide step would group."""
    roomy = target.shared_bytes >= WIDE_SHARED_BYTES
    least = LEAST_GROUPED_ROWS if groups else LEAST_WIDE_ROWS
    return bool(loop_of(function)) and program.rows_of(function) >= least and roomy


def fits_registers(function: func.FuncOp, most_rows: int = MAX_TILE_ROWS) -> bool:
    inputs = [shape_of(op.input) for op in function.walk() if isinstance(op, tensor.ProjectionOp)]
    sizes = [with_rows(shape, program.rows_of(function)) for shape in inputs]
    most = MAX_TILE_ELEMENTS if Target.of(function).wgmma else MAX_TILE_ELEMENTS * 3 // 4
    return all(rows == 1 or (rows <= most_rows and rows * k <= most) for rows, k in sizes)


def is_best_batched(function: func.FuncOp) -> bool:
    """Handing many rows on with tags is slower than reading them in place, and segments have no tags."""
    hands_on = any(
        isinstance(op, tensor.FusedOp) and not all(isinstance(user, func.ReturnOp) for user in users_of(op))
        for op in function.walk()
    )
    return program.has_segments(function) or not fits_registers(function, MAX_TILE_ROWS // (2 if hands_on else 1))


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
        weights = [weight.owner for _, weight in parts_of(self.linear)] if self.linear else []
        recipes = [weight.recipe for weight in weights if isinstance(weight, tensor.WeightOp)]
        self.encoded = any(recipe.encoding for recipe in recipes)
        self.splits = self.count_splits(width)
        self.wide = builder.wide and self.can_be_wide()
        most = wide_rows(self.splits > 1 and not self.encoded, Target.of(fused))
        self.height = even_height(self.rows, most) if self.wide else MAX_ROWS
        self.size, self.parts = self.cut(width)
        self.tasks = ceil_div(width, self.size)
        may_pair = self.wide and self.height >= LEAST_PAIRED_ROWS and Target.of(fused).multicast
        self.pairs = may_pair and self.tasks % 2 == 0
        """Whether neighbouring tasks take neighbouring columns of the same rows, and so can share their input."""
        self.inputs: list[SSAValue] = []
        """The buffers that hold the parts of the linear's input, if tasks read it in place."""
        self.choices: SSAValue | None = None
        self.partial: list[SSAValue] = []

    def count_splits(self, width: int) -> int:
        """As many as give each worker 128 outputs. That sets the order of sums, so it may not depend on the rows."""
        linear, workers = self.linear, self.builder.workers
        if not isinstance(linear, tensor.LinearOp) or not loop_of(self.builder.function):
            return 1
        alone = self.starts == [0] and len(parts_of(linear)) == 1 and not (self.choice or self.collective)
        if not alone or shape_of(linear.input)[1] < LEAST_SPLIT_K:
            return 1
        return max([1, *(count for count in SPLITS if width <= workers // count * STAGE_OUTPUTS)])

    def count_columns(self, width: int, parts: int) -> int:
        """Those of a task, so that the grid is as near as it can be to whole waves of tasks."""
        experts = self.linear if isinstance(self.linear, tensor.ExpertsOp) else None
        grain = tile.INTERLEAVE * experts.chosen if experts and not experts.shares else QUAD
        grain = max(grain, INTERLEAVED_ROWS) if self.encoded else grain
        if grain > NARROW_COLUMNS:
            raise UnsupportedError(f"a row may choose at most {NARROW_COLUMNS // tile.INTERLEAVE} experts on a GPU")
        workers, together = self.builder.workers, ceil_div(self.rows, self.height) * parts
        shares, target = max(1, workers // together), Target.of(self.fused)
        if self.wide:
            grain = STAGE_ROWS
            fewest = ceil_div(width, max(roomy_outputs(self.height, target) // len(self.starts) // grain, 1) * grain)
            shares = ceil_div(fewest * together, workers) * workers // together
        elif self.batched or experts or isinstance(self.collective, tensor.AllReduceOp):
            rows, dense = min(self.rows, self.height), isinstance(self.linear, tensor.LinearOp)
            most = batch_columns(rows, len(self.starts), target) if dense else NARROW_COLUMNS
            shares *= ceil_div(width, shares * (most // grain * grain))
        return round_up(max(ceil_div(width, shares), min(width, STAGE_ROWS)), grain)

    def count_choice_cuts(self) -> int:
        """Narrow experts have too few columns for all workers, so a lone row's tasks may also share out its choices."""
        experts = self.linear
        if not isinstance(experts, tensor.ExpertsOp) or experts.shares or self.rows > 1 or self.batched or self.choice:
            return 1
        most = self.builder.workers // self.tasks if self.size == tile.INTERLEAVE * experts.chosen else 1
        return max([1, *(count for count in range(2, most + 1) if experts.chosen % (QUAD * count) == 0)])

    def cut(self, width: int) -> Cut:
        groups, target = ceil_div(self.rows, self.height), Target.of(self.fused)
        if not (self.wide and self.linear and groups > 1):
            parts = self.splits if self.wide else 1
            return Cut(self.count_columns(width, parts), parts)
        sizes = groups, self.height, shape_of(self.linear.input)[1], width, len(self.starts), self.builder.workers
        tall = self.height >= TALL_ROWS and not self.encoded
        most = wide_outputs(tall, target)
        return WideLinear(*sizes, target.multicast, 16 if tall else most).best_cut(most, self.splits)

    def can_be_wide(self) -> bool:
        parts = parts_of(self.linear) if isinstance(self.linear, tensor.LinearOp) else []
        stored = all(isinstance(weight.owner, tensor.WeightOp) and element_of(weight) == bf16 for _, weight in parts)
        aligned = not (self.encoded and any(start % INTERLEAVED_ROWS for start in self.starts))
        fits = stored and aligned and len(self.starts) * STAGE_ROWS <= STAGE_OUTPUTS
        return bool(parts) and fits and all(shape_of(source)[1] % WIDE_DEPTH == 0 for source, _ in parts)

    def run(self) -> None:
        if self.linear and self.batched:
            self.inputs = [self.input_buffer(part, element_of(weight)) for part, weight in parts_of(self.linear)]
        if isinstance(self.linear, tensor.ExpertsOp):
            kind = tile.choice_type(shape_of(self.linear.weight)[0])
            self.choices = self.builder.in_memory(self.linear.choices, kind, self.fused)
            if not isinstance(self.choices.owner, task.AllocOp):  # only such a buffer can have tags
                self.choices = self.builder.copy(self.linear.choices, self.builder.allocate_for(self.linear.choices))
        if self.choice:
            if (self.linear or self.collective) and self.choice.input not in self.outputs:
                raise UnsupportedError("an argmax after a linear needs its values in memory; yield them too")
            if not (self.linear or self.collective):
                self.builder.buffers[self.choice.input] = self.builder.in_memory(
                    self.choice.input, element_of(self.choice.input), self.fused
                )
            shape = (self.rows, QUAD * self.tasks)
            self.partial = [self.builder.allocate(shape, f32, f"best_{kind}") for kind in ("values", "columns")]
        if self.parts > 1:
            self.add_split_grids()
        else:
            for groups, rows in task_rows(self.rows, self.height, axis=1):
                self.add_grid(groups, rows)
        if self.choice:
            self.choose(self.outputs[self.choice.result])

    def input_buffer(self, value: SSAValue, element: Attribute) -> SSAValue:
        """A wide matmul's input has a tensor map, so it must stay where it is from call to call."""
        buffer = self.builder.in_memory(value, element, self.fused)
        if self.wide and isinstance(buffer.owner, task.ArgumentOp):
            buffer = self.builder.allocate(shape_of(buffer), bf16, None)
            self.builder.lower_by_rows("copy", value, buffer, self.fused)
        return buffer

    def start_grid(self, inner: Shape) -> tuple[TaskBuilder, AffineExpr]:
        """A body whose grid has these axes after the first, and the number of a task's share of the columns."""
        sizes, share = (self.tasks, *inner), AffineExpr.dimension(0)
        if self.pairs:
            sizes, share = (self.tasks // 2, *inner, 2), share * 2 + AffineExpr.dimension(len(sizes))
        return TaskBuilder(sizes, self.builder.buffer_of, self.fused), share

    def add_grid(self, groups: Shape, rows: Span) -> None:
        cuts = self.count_choice_cuts()
        body, share = self.start_grid((cuts,) if cuts > 1 else groups)
        cut = AffineExpr.dimension(1) if cuts > 1 else ZERO
        window = Window(rows, Span(share * self.size + cut * (self.size // cuts), self.size // cuts))
        if self.linear:
            windows = [shifted(window, start) for start in self.starts]
            if isinstance(self.linear, tensor.LinearOp):
                splits = self.splits if self.splits > 1 else None
                products = body.multiply(self.linear, windows, self.inputs, splits=splits, wide=self.wide)
                body.add_bias(self.linear, windows, products)
            elif isinstance(self.linear, tensor.ExpertsOp) and self.choices:
                chosen = Span(cut * (self.linear.chosen // cuts), self.linear.chosen // cuts)
                body.multiply_experts(self.linear, windows, self.inputs, self.choices, chosen)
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
                body.store(best, buffer, rows, Span(share * QUAD, QUAD))
        name = self.collective.name.removeprefix("mpk.") if self.collective else "argmax"
        self.builder.add_grid(body, name_after_weight(self.linear.weight) if self.linear else name)

    def add_split_grids(self) -> None:
        """One grid sums each split of K. Another adds those sums, and goes on with the epilogue."""
        linear = self.linear
        assert isinstance(linear, tensor.LinearOp)
        width = self.builder.static_shape(self.fused.yielded[0])[1]
        sums = self.builder.allocate((self.splits * self.rows, width), f32, "split_sums")
        name = name_after_weight(linear.weight)
        for groups, own in task_rows(self.rows, self.height, axis=2):
            body, share = self.start_grid((self.splits, *groups))
            window, split = Window(own, Span(share * self.size, self.size)), AffineExpr.dimension(1)
            part = AffineMap(len(body.sizes), 0, (split,))
            (product,) = body.multiply(linear, [window], self.inputs, splits=self.splits, wide=True, part=part)
            body.store(product, sums, Span(own.start + split * self.rows, own.size), window.columns)
            self.builder.add_grid(body, name)

        # Whole rows, as the norm that follows has: then no counter stands between the two.
        for count, rows in row_groups(self.rows, self.builder.row_height(self.rows, width), 1):
            body = TaskBuilder((count,), self.builder.buffer_of, self.fused)
            window = Window(rows, Span.whole(width))
            places = (Span(rows.start + split * self.rows, rows.size) for split in range(self.splits))
            parts = (body.load(body.view("read", sums, own, window.columns), window.tile_shape) for own in places)
            body.add_bias(linear, [window], [reduce(partial(body.map, "add"), parts)])
            for value, buffer in self.outputs.items():
                body.store(body.tile_of(value, window), buffer, rows, window.columns)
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


def task_rows(rows: int, height: int, axis: int) -> Iterator[tuple[Shape, Span]]:
    """An axis of a grid for the whole groups of rows, and a grid with none for the rest.

    Tasks that differ only on that axis run side by side, so they share their weights through L2.
    """
    groups, rest = divmod(rows, height)
    if groups:
        yield (groups,), Span.part(axis, height)
    if rest:
        yield (), Span(AffineExpr.constant(rows - rest), rest)


def even_height(rows: int, most: int = MAX_BATCH) -> int:
    """The rows of a wide task."""
    return ceil_div(rows, ceil_div(rows, most))


def name_after_weight(weight: SSAValue) -> str:
    """Such as "o_proj" for the weight "layers.{}.o_proj.weight"."""
    names = weight.owner.names if isinstance(weight.owner, SymbolOp) else ["linear"]
    parts = [path_of(name)[-2:][0].split("_") for name in names]
    if len({tuple(part[1:]) for part in parts}) == 1:  # q_proj, k_proj and v_proj give q_k_v_proj
        parts = [*(part[:1] for part in parts), parts[0][1:]]
    return program.identifier("_".join(word for part in parts for word in part))
