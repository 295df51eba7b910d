"""Turns each `mpk.fused` op into grids of SM-sized tasks, and its values into buffers."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, bf16, f32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mpk.dialects import program, task, tensor, tile
from mpk.dialects.shapes import DYNAMIC, Shape, ceil_div, element_of, round_up, shape_of, shape_text
from mpk.dialects.symbols import LAYER_MARK, SymbolOp
from mpk.dialects.target import Target
from mpk.dialects.tile import QUAD
from mpk.errors import Error, UnsupportedError
from mpk.passes.base import FunctionPass, users_of
from mpk.passes.fuse import Fuse
from mpk.passes.resources import MAX_ROWS, PAGE_ROWS
from mpk.passes.task_body import ONE, Span, TaskBody, Window, row_size, shifted

ELEMENTWISE_COLUMNS = 4096
WHOLE_ROWS = (tensor.MeanOp, tensor.NormOp, tensor.RopeOp, tile.ReductionOp, tile.RotateHalfOp)


@dataclass(frozen=True)
class Tile(FunctionPass):
    """Cuts fused ops into tasks: a linear by columns, attention by KV head and stripe, the rest by rows.

    `workers` is how many SMs to spread over, all by default. `stripes` caps the split of the context.
    """

    name = "mpk-tile"
    level = "tensor"

    workers: int | None = None
    stripes: int = 16

    def run(self, function: func.FuncOp, target: Target) -> None:
        workers = target.sms if self.workers is None else self.workers
        if min(workers, self.stripes) < 1:
            raise Error(f"{self.name}: workers and stripes must be positive")
        Fuse(neighbours=False).run(function, target)
        _Tiler(function, workers, self.stripes).run()


class _Tiler:
    def __init__(self, function: func.FuncOp, workers: int, stripes: int) -> None:
        self.function = function
        self.workers = workers
        self.stripes = stripes
        self.buffers: dict[object, SSAValue] = {}
        self.declarations: list[Operation] = []
        self.grids: list[Operation] = []
        self.names: set[str] = set()

    def run(self) -> None:
        *old, end = self.function.body.ops
        for op in old:
            self.lower(op)
        results = []
        for value in end.operands:
            buffer = self.buffer_of(value)
            if not isinstance(buffer.owner, task.AllocOp):
                buffer = self.copy(value, self.allocate_for(value))
            results.append(task.ResultOp.of([buffer], [value.type]))
        Rewriter.insert_op([*self.declarations, *self.grids, *results], InsertPoint.before(end))
        end.operands = [result.tensor for result in results]
        for op in reversed(old):
            Rewriter.erase_op(op)

    def lower(self, op: Operation) -> None:
        if isinstance(op, tensor.RepeatOp):
            return self.lower_loop(op)
        if not isinstance(op, tensor.FusedOp):
            raise UnsupportedError(f"{op.name} is not an mpk op, so it cannot be part of a kernel")
        for output in op.outputs:
            self.buffers[output] = self.allocate_for(output)
        anchor = next(iter(op.anchors), None)
        if isinstance(anchor, tensor.AttentionOp):
            self.lower_attention(op, anchor)
        elif anchor or any(isinstance(inner, tensor.ArgmaxOp) for inner in op.body.ops):
            self.lower_by_columns(op, anchor)
        else:
            for value, output in zip(op.yielded, op.outputs, strict=True):
                gathers = any(isinstance(inner, tensor.GatherOp) for inner in op.body.ops)
                self.lower_by_rows("gather" if gathers else "rowwise", value, self.buffers[output], op)

    def lower_loop(self, loop: tensor.RepeatOp) -> None:
        *body, _ = loop.body.ops
        for initial, argument, output in zip(loop.initial, loop.body.block.args, loop.outputs, strict=True):
            buffer = self.buffer_of(initial)
            if not (isinstance(buffer.owner, task.AllocOp) and initial.has_one_use()):
                buffer = self.copy(initial, self.allocate_for(initial))
            buffer.name_hint = "carried"
            self.buffers[argument] = self.buffers[output] = buffer
        outer, self.grids = self.grids, []
        for op in body:
            self.lower(op)
        for value, argument in zip(loop.yielded, loop.body.block.args, strict=True):
            if not isinstance(value.owner, tensor.FusedOp) or value.owner.parent_op() is not loop:
                raise UnsupportedError("mpk.repeat must yield values that it computes")
            made, carried = self.buffers[value], self.buffers[argument]
            if list(loop.yielded).count(value) == 1 and self.can_overwrite(carried, made):
                made.replace_all_uses_with(carried)
                self.declarations = [op for op in self.declarations if op is not made.owner]
            else:
                self.copy(value, carried)
        self.grids = [*outer, task.RepeatOp.of(regions=[Region(Block(self.grids))], trips=loop.trips)]

    def can_overwrite(self, old: SSAValue, new: SSAValue) -> bool:
        """Whether, once `new` is being written, `old` is read only by the very task that writes that place."""
        views = [view for grid in self.grids if isinstance(grid, task.GridOp) for view in grid.views]
        write = next(view for view in views if view.buffer is new and view.writes)
        later = self.grids[self.grids.index(write.grid) :]
        return all(
            view.grid is write.grid and (view.at, view.sizes) == (write.at, write.sizes)
            for view in views
            if view.buffer is old and view.grid in later
        )

    def lower_by_columns(self, fused: tensor.FusedOp, linear: tensor.LinearOp | None) -> None:
        """One task for each worker: every task streams its share of the weight, and they finish together."""
        choice = next((op for op in fused.body.ops if isinstance(op, tensor.ArgmaxOp)), None)
        rows, width = self.static_shape(choice.input if choice else fused.yielded[0])
        if rows > MAX_ROWS:
            raise UnsupportedError(f"a kernel takes at most {MAX_ROWS} rows at once, not {rows}; use a smaller batch")
        size = round_up(max(ceil_div(width, self.workers), min(width, PAGE_ROWS)), QUAD)
        tasks = ceil_div(width, size)
        body = TaskBody((tasks,), self.buffer_of, fused)
        window = Window(Span.whole(rows), Span.part(0, size))
        name = "argmax"
        if linear:
            name = _name_after_weight(linear.weight)
            users = list(users_of(linear))
            starts = sorted({user.start.value.data if isinstance(user, tensor.SliceOp) else 0 for user in users})
            body.multiply(linear, [shifted(window, start) for start in starts])
        stored = {
            value: body.store(body.tile_of(value, window), self.buffers[output], window.rows, window.columns)
            for value, output in zip(fused.yielded, fused.outputs, strict=True)
            if value.owner is not choice
        }
        if choice is None:
            return self.add_grid(body, name)

        # A region of the values' own buffer numbers the columns, and ends where the values do.
        if choice.input in stored:
            values, region = body.tile_of(choice.input, window), stored[choice.input]
        elif linear:
            raise UnsupportedError("an argmax after a linear needs its values in memory; yield them too")
        else:
            if choice.input.owner in fused.body.ops:
                self.buffers[choice.input] = self.allocate_for(choice.input)
                self.lower_by_rows("rowwise", choice.input, self.buffers[choice.input], fused)
            region = body.view("read", self.buffer_of(choice.input), window.rows, window.columns)
            values = body.load(region, window.tile_shape)
        partial = [self.allocate((rows, QUAD * tasks), f32, f"best_{kind}") for kind in ("values", "columns")]
        (labels,) = body.emit(tile.ColumnsOp, [region], window.tile_shape)
        bests = body.emit(tile.ArgmaxOp, [values, labels], (rows, QUAD), (rows, QUAD))
        for best, buffer in zip(bests, partial, strict=True):
            body.store(best, buffer, window.rows, Span.part(0, QUAD))
        self.add_grid(body, name)

        body = TaskBody((1,), self.buffer_of, fused)
        everything = Window(window.rows, Span.whole(QUAD * tasks))
        tiles = [
            body.load(body.view("read", b, window.rows, everything.columns), everything.tile_shape) for b in partial
        ]
        _, label = body.emit(tile.ArgmaxOp, tiles, (rows, QUAD), (rows, QUAD))
        body.store(label, self.buffers[fused.outputs[list(fused.yielded).index(choice.result)]], window.rows, ONE)
        self.add_grid(body, "argmax")

    def lower_attention(self, fused: tensor.FusedOp, op: tensor.AttentionOp) -> None:
        """Splits each KV head's context into stripes, so that all workers share the reading of the cache."""
        rows, heads, size = self.static_shape(op.query)
        kv_heads = shape_of(op.key)[1]
        if size % 16 or size > 256 or list(fused.yielded) != [op.result]:
            raise UnsupportedError(f"attention needs a head size that is a multiple of 16 up to 256, not {size}")
        # The split does not depend on the rows, so a row's result is the same in any batch.
        stripes = max(1, min(self.stripes, self.workers // kv_heads))
        row, kv_head, stripe = (Span.part(axis, 1) for axis in range(3))
        group, columns = Span.part(1, heads // kv_heads), Span.whole(size)
        body = TaskBody((rows, kv_heads, stripes), self.buffer_of, fused)
        operands = [
            body.tile_of(op.query, Window(row, columns, group)),
            body.tile_of(op.key, Window(row, columns, kv_head)),
            body.tile_of(op.value, Window(row, columns, kv_head)),
            body.view("update", self.cache_buffer(op.cache, rows, stripes), row, kv_head, stripe),
            body.view("read", self.buffer_of(op.positions), row),
            body.view("read", self.buffer_of(op.slots), row),
        ]
        average, log_weight = body.emit(
            tile.AttentionOp, operands, (group.size, size), (group.size, 1), **op.properties
        )
        output = self.buffers[fused.outputs[0]]
        if stripes == 1:
            body.store(average, output, row, Span.part(1, group.size * size))
            return self.add_grid(body, "attention")
        averages = self.allocate((rows, heads, stripes, size), bf16, "stripe_averages")
        log_weights = self.allocate((rows, heads, stripes, 1), f32, "stripe_weights")
        body.store(average, averages, row, group, stripe, columns)
        body.store(log_weight, log_weights, row, group, stripe, ONE)
        self.add_grid(body, "attention")

        body = TaskBody((rows, heads), self.buffer_of, fused)
        parts = [
            body.load(body.view("read", buffer, row, Span.part(1, 1), Span.whole(stripes), span), (stripes, span.size))
            for buffer, span in ((averages, columns), (log_weights, ONE))
        ]
        body.store(body.emit(tile.MergeOp, parts, (1, size))[0], output, row, Span.part(1, size))
        self.add_grid(body, "merge")

    def lower_by_rows(self, name: str, value: SSAValue, buffer: SSAValue, fused: Operation | None) -> None:
        shape = self.static_shape(value)
        if len(shape) not in (2, 3):
            raise UnsupportedError(f"a kernel's values need 2 or 3 axes, but one has shape {shape_text(shape)}")
        row, width = Span.part(0, 1), shape[-1]
        reduces = fused and any(isinstance(op, WHOLE_ROWS) for op in fused.walk())
        if len(shape) == 3:
            parts, window = shape[1], Window(row, Span.whole(width), Span.part(1, 1))
        elif reduces or width <= ELEMENTWISE_COLUMNS:
            parts, window = 1, Window(row, Span.whole(width))
        else:
            parts, window = ceil_div(width, ELEMENTWISE_COLUMNS), Window(row, Span.part(1, ELEMENTWISE_COLUMNS))
        body = TaskBody((shape[0], parts), self.buffer_of, fused)
        body.store(body.tile_of(value, window), buffer, row, Span.part(1, window.columns.size))
        self.add_grid(body, name)

    def copy(self, value: SSAValue, buffer: SSAValue) -> SSAValue:
        self.lower_by_rows("copy", value, buffer, None)
        return buffer

    def add_grid(self, body: TaskBody, name: str) -> None:
        numbered = (name if n == 1 else f"{name}{n}" for n in range(1, len(self.names) + 2))
        name = next(candidate for candidate in numbered if candidate not in self.names)
        self.names.add(name)
        grid = body.finish(name)
        for view in grid.views:
            view.buffer.name_hint = view.buffer.name_hint or f"{name}_out"
        self.grids.append(grid)

    def static_shape(self, value: SSAValue) -> Shape:
        return tuple(program.rows_of(self.function) if size == DYNAMIC else size for size in shape_of(value))

    def declare(self, op: Operation, name: str | None) -> SSAValue:
        self.declarations.append(op)
        op.results[0].name_hint = name
        return op.results[0]

    def allocate(self, shape: Shape, element: Attribute, name: str | None) -> SSAValue:
        return self.declare(task.AllocOp.of(types=[MemRefType(element, shape)]), name)

    def allocate_for(self, value: SSAValue) -> SSAValue:
        return self.allocate((self.static_shape(value)[0], row_size(value)), element_of(value), None)

    def buffer_of(self, value: SSAValue) -> SSAValue:
        op = value.owner
        if isinstance(op, tensor.WeightOp):
            shape = (op.layer_count(),) * op.layered + shape_of(value)
            return self.symbol_buffer(task.WeightOp, op, MemRefType(element_of(value), shape))
        if value not in self.buffers:
            shape = self.static_shape(value)
            stored = MemRefType(element_of(value), shape if len(shape) < 3 else (shape[0], row_size(value)))
            name = program.input_names(self.function)[self.function.args.index(value)]
            self.buffers[value] = self.declare(task.ArgumentOp.of([value], [stored]), program.identifier(name))
        return self.buffers[value]

    def cache_buffer(self, value: SSAValue, rows: int, stripes: int) -> SSAValue:
        op, kind = value.owner, value.type
        if not isinstance(op, tensor.CacheOp) or not isinstance(kind, tensor.CacheType):
            raise UnsupportedError("attention's cache must come from mpk.cache")
        shape = (op.layer_count(), rows, kind.heads.data, stripes)
        return self.symbol_buffer(task.CacheOp, op, MemRefType(task.StripeType(kind.size), shape))

    def symbol_buffer(self, kind: type[SymbolOp], op: SymbolOp, stored: Attribute) -> SSAValue:
        if (op.recipe, stored) not in self.buffers:
            name = program.identifier("_".join(_path(op.names[0])[-2:]))
            self.buffers[op.recipe, stored] = self.declare(kind.like(op, [stored]), name)
        return self.buffers[op.recipe, stored]


def _path(name: str) -> list[str]:
    return [part for part in name.split(".") if part != LAYER_MARK] or ["weight"]


def _name_after_weight(weight: SSAValue) -> str:
    """Such as "o_proj" for the weight "layers.{}.o_proj.weight"."""
    names = weight.owner.names if isinstance(weight.owner, SymbolOp) else ["linear"]
    parts = [_path(name)[-2:][0].split("_") for name in names]
    if len({tuple(part[1:]) for part in parts}) == 1:  # q_proj, k_proj and v_proj give q_k_v_proj
        parts = [*(part[:1] for part in parts), parts[0][1:]]
    return program.identifier("_".join(word for part in parts for word in part))
