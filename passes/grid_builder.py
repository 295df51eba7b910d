"""The buffers and grids of a function that is being tiled."""

from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute, Operation, SSAValue

from mpk.dialects import program, task, tensor, tile
from mpk.dialects.shapes import DYNAMIC, Shape, ceil_div, element_of, shape_of, shape_text
from mpk.dialects.symbols import LAYER_MARK, SymbolOp
from mpk.errors import UnsupportedError
from mpk.passes.task_body import Span, TaskBody, Window, row_size

ELEMENTWISE_COLUMNS = 4096
WHOLE_ROWS = (tensor.MeanOp, tensor.NormOp, tensor.RopeOp, tile.ReductionOp, tile.RotateHalfOp)


class GridBuilder:
    def __init__(self, function: func.FuncOp, workers: int, batched: bool) -> None:
        self.function = function
        self.workers = workers
        self.batched = batched
        """Whether tasks read their inputs in place, a part at a time, since all rows would not fit registers."""
        self.buffers: dict[object, SSAValue] = {}
        self.declarations: list[Operation] = []
        self.grids: list[Operation] = []
        self.names: set[str] = set()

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
            name = program.identifier("_".join(path_of(op.names[0])[-2:]))
            self.buffers[op.recipe, stored] = self.declare(kind.like(op, [stored]), name)
        return self.buffers[op.recipe, stored]


def path_of(name: str) -> list[str]:
    return [part for part in name.split(".") if part != LAYER_MARK] or ["weight"]
