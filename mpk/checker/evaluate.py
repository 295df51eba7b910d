"""Evaluates a program of tensor ops or of tasks at a point, in any algebra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import bf16, i1
from xdsl.ir import Block, Operation, SSAValue

from mpk.checker.algebra import Algebra, Array, Undecidable
from mpk.checker.floats import NOT_IN_NUMPY
from mpk.checker.point import Point
from mpk.dialects import sched, task, tensor, tile
from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.types import DYNAMIC, INDICES, Shape, element_of, shape_of, with_rows
from mpk.dialects.worker import BLOCK_POSITIONS

COMPARISONS = ("lt", "le", "eq")
Results = dict[str, Array]
"""Each result, and each entry that was written to a cache, by a name for people."""


def evaluate(function: func.FuncOp, point: Point, algebra: Algebra) -> Results:
    """Grids run in order, which is what they mean. That events keep this order is the verifier's to prove."""
    with np.errstate(all="ignore"):
        run = _Tasks(point, algebra) if any(task.grids_in(function)) else _Tensors(point, algebra)
        results = run.block(function.body.block, point.arguments)
    names = [f"result {index}" for index in range(len(results))]
    return dict(zip(names, results, strict=True)) | run.written


class _Run:
    def __init__(self, point: Point, algebra: Algebra) -> None:
        self.point = point
        self.algebra = algebra
        self.apply = algebra.apply
        self.values: dict[SSAValue, Any] = {}
        self.known: dict[SSAValue, Array] = {}
        """Plain numbers for constants, indices, and comparisons of those."""
        self.written: Results = {}
        self.entries: dict[tuple[str, int, int], dict[int, Array]] = {}
        self.trip = 0

    def block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        """Runs the ops, and gives the operands of the last."""
        self.values.update(zip(block.args, arguments, strict=True))
        inputs = []
        for op in block.ops:
            inputs = [self.values[value] for value in op.operands]
            if not isinstance(op, func.ReturnOp | tensor.YieldOp):
                self.values.update(zip(op.results, self.step(op, *inputs), strict=True))
        return inputs

    def step(self, op: Operation, *inputs: Any) -> Sequence[Any]:
        """The ops that a task and the body of a custom op share."""
        match op:
            case tile.ConstantOp():
                return [np.broadcast_to(self.constant(op), shape_of(op.result))]
            case tile.MapOp():
                return [self.map(op, *_same_width(inputs))]
            case tile.ReductionOp():
                (x,), before, after = inputs, shape_of(op.input)[1], shape_of(op.result)[1]
                total = self.algebra.sum(x) if isinstance(op, tile.SumOp) else self.algebra.max(x)
                return [total.repeat(x.shape[-1] if before == after else after, -1)]
            case tile.RotateHalfOp():
                return [self.padded(self.rotated(inputs[0][..., : op.turned]), inputs[0].shape[-1], 0)]
        raise Undecidable(f"the checker does not know {op.name}")

    def constant(self, op: tensor.ConstantOp | tile.ConstantOp) -> Array:
        value = as_on_trip(op, self.trip).value.value.data
        self.known[op.result] = np.array(value, np.float32)
        return self.algebra.constant(value)

    def map(self, op: tensor.MapOp | tile.MapOp, *inputs: Array) -> Array:
        """A choice that depends on no input is simply made."""
        function, known = op.function.data, [self.known[value] for value in op.inputs if value in self.known]
        if function in COMPARISONS and len(known) == 2:
            self.known[op.result] = outcome = np.asarray(NOT_IN_NUMPY[function](*known))
            return self.algebra.integers(np.broadcast_arrays(outcome, *inputs)[0].astype(np.int64))
        if function == "where" and op.inputs[0] in self.known:
            condition, *choices = np.broadcast_arrays(*inputs)
            return np.where(known[0][..., : condition.shape[-1]] if known[0].ndim else known[0], *choices)
        return self.apply(function, *inputs)

    def rotated(self, x: Array) -> Array:
        front, back = np.split(x, 2, -1)
        return np.concatenate([self.apply("neg", back), front], -1)

    def padded(self, x: Array, width: int, value: float) -> Array:
        return np.concatenate([x, np.full((*x.shape[:-1], width - x.shape[-1]), self.algebra.constant(value))], -1)

    def cache_name(self, op: SymbolOp, layer: int) -> str:
        return "+".join(op.recipe.sources_by_layer()[layer if op.layered else 0])

    def remember(self, place: tuple[str, int, int], position: int, key: Array, value: Array) -> None:
        entry = self.algebra.rounded(np.stack([key, value]), bf16)
        self.entries.setdefault(place, {})[position] = entry
        self.written["cache '{}', slot {}, head {}".format(*place) + f", position {position}"] = entry

    def attend(
        self, op: tensor.AttentionOp | tile.AttentionOp, queries: Array, place: tuple[str, int, int], seen: Array
    ) -> tuple[Array, Array]:
        """`seen` says for each position up to the row's own whether it counts."""
        if (window := as_on_trip(op, self.trip).window) is not None:
            seen[: -window.value.data] = False
        cache = self.point.cache(*place, len(seen), queries.shape[-1])[seen]
        for position, entry in self.entries.get(place, {}).items():
            cache = cache.astype(np.result_type(cache, entry), copy=False)
            cache[np.flatnonzero(seen) == position] = entry
        keys, values = cache[:, 0], cache[:, 1]
        products = self.algebra.dot(self.algebra.rounded(queries, bf16), keys) if len(keys) else queries[:, :0]
        scores = self.apply("mul", products, self.algebra.constant(op.scale.value.data))
        if op.softcap is not None:
            cap = self.algebra.constant(op.softcap.value.data)
            scores = self.apply("mul", self.apply("tanh", self.apply("div", scores, cap)), cap)
        shares, logarithm = self.algebra.softmax(scores)
        return self.algebra.dot(shares, values.T), logarithm


class _Tensors(_Run):
    def step(self, op: Operation, *inputs: Any) -> Sequence[Any]:
        match op:
            case tensor.WeightOp():
                if element_of(op.result) in INDICES:
                    raise Undecidable("a weight holds indices")
                weight = self.point.weight(op, self.trip)
                return [weight if shape_of(op.result) else weight[0, ...]]
            case tensor.CacheOp():
                return [self.cache_name(op, self.trip)]
            case tensor.FusedOp():
                return self.stored(op, self.block(op.body.block, ()))
            case tensor.RepeatOp():
                for trip in range(op.trips.value.data):
                    self.trip, carried = trip, list(inputs)
                    inputs = tuple(self.block(op.body.block, carried))
                self.trip = 0
                return inputs
            case tensor.ValueOp():
                result = [self.compute(op, *inputs)]
                return result if isinstance(op.parent_op(), tensor.FusedOp) else self.stored(op, result)
        return super().step(op, *inputs)

    def stored(self, op: Operation, values: Sequence[Array]) -> list[Array]:
        return [self.algebra.rounded(x, element_of(value)) for x, value in zip(values, op.results, strict=True)]

    def compute(self, op: tensor.ValueOp, *inputs: Any) -> Array:
        algebra, shape = self.algebra, with_rows(shape_of(op.result), self.point.sizes.rows)
        x: Array = inputs[0] if inputs else np.empty(0)
        match op:
            case tensor.ConstantOp():
                return self.constant(op)
            case tensor.MapOp():
                truthful = op.function.data in COMPARISONS or all(element_of(v) == i1 for v in op.inputs)
                if element_of(op.result) == i1 and (not truthful or op.function.data in ("add", "sub")):
                    raise Undecidable(f"{op.function.data} makes truth values of numbers")
                return self.map(op, *inputs)
            case tensor.ReductionOp():
                return {tensor.MeanOp: algebra.mean, tensor.SumOp: algebra.sum}.get(type(op), algebra.max)(x)
            case tensor.StridedOp():
                sizes, strides, offset = op.walks
                flat = x.ravel()[offset:]
                return np.lib.stride_tricks.as_strided(flat, sizes, [n * x.itemsize for n in strides]).reshape(shape)
            case tensor.MatmulOp():
                return algebra.dot(*inputs).reshape(shape)
            case tensor.ReshapeOp():
                return x.reshape(shape)
            case tensor.SliceOp():
                return x[..., op.start.value.data :][..., : shape[-1]]
            case tensor.ConcatOp():
                return np.concatenate(inputs, -1)
            case tensor.GatherOp():
                return np.asarray(x[inputs[1].ravel() % len(x)])
            case tensor.LinearOp():
                product = algebra.dot(algebra.rounded(x, element_of(op.weight)), inputs[1])
                return product if op.bias is None else self.apply("add", product, inputs[2])
            case tensor.NormOp():
                if isinstance(op, tensor.LayerNormOp):
                    x = self.apply("sub", x, algebra.mean(x))
                spread = self.apply("add", algebra.mean(self.apply("mul", x, x)), algebra.constant(op.eps.value.data))
                return self.apply("mul", x, self.apply("rsqrt", spread))
            case tensor.RopeOp():
                part, (_, cos, sin) = x[..., : op.turned], inputs
                turned = self.apply("add", self.apply("mul", part, cos), self.apply("mul", self.rotated(part), sin))
                return np.concatenate([turned, x[..., op.turned :]], -1)
            case tensor.AttentionOp():
                return self.attention(op, *inputs)
            case tensor.ArgmaxOp():
                return algebra.argmax(x, algebra.integers(np.indices(x.shape)[1]))[1][:, 0]
            case tensor.CustomOp():
                rows = [np.broadcast_to(value, shape).reshape(-1, shape[-1]) for value in inputs]
                (result,) = self.block(op.body.block, rows)
                return np.broadcast_to(result, rows[0].shape).reshape(shape)
        raise Undecidable(f"the checker does not know {op.name}")

    def attention(self, op: tensor.AttentionOp, *inputs: Any) -> Array:
        query, key, value, name, positions, slots = inputs
        parts = []
        for row, head in np.ndindex(key.shape[:2]):
            place, position = (name, int(slots[row]), head), int(positions[row])
            self.remember(place, position, key[row, head], value[row, head])
            own = np.split(query[row], key.shape[1])[head]
            parts.append(self.attend(op, own, place, np.ones(position + 1, bool))[0])
        return np.concatenate(parts).reshape(query.shape)


class _Tasks(_Run):
    indices: Shape = ()

    def start(self, region: SSAValue) -> Shape:
        return task.view_of(region).at.data.eval(self.indices, [self.trip])

    def step(self, op: Operation, *inputs: Any) -> Sequence[Any]:
        match op:
            case task.AllocOp():
                return [self.algebra.unwritten(shape_of(op.buffer))]
            case task.ArgumentOp():
                return [inputs[0].reshape(shape_of(op.buffer))]
            case task.ResultOp():
                return [inputs[0].reshape(with_rows(shape_of(op.tensor), self.point.sizes.rows))]
            case task.WeightOp() | task.CacheOp():
                return [op]
            case task.RepeatOp():
                for trip in range(op.trips.value.data):
                    self.trip = trip
                    self.block(op.body.block, ())
                self.trip = 0
            case task.GridOp():
                for indices in np.ndindex(op.sizes):
                    self.indices = indices
                    self.block(op.body.block, ())
            case task.ViewOp():
                return [self.region(op, inputs[0])]
            case tile.TileOp():
                try:
                    return self.compute(op, shape_of(op.results[0]) if op.results else (), *inputs)
                except (ValueError, IndexError):
                    raise Undecidable(f"{op.name} got a region that its buffer's end cuts too short") from None
            case _ if not isinstance(op, task.EventsOp | sched.ScheduleOp):
                return super().step(op, *inputs)
        return []

    def region(self, op: task.ViewOp, whole: Any) -> Any:
        starts, limits = self.start(op.view), shape_of(op.buffer)
        if not all(0 <= start < (limit if limit > 0 else np.inf) for start, limit in zip(starts, limits, strict=True)):
            raise Undecidable(f"a region of @{op.grid.label} starts outside its buffer")
        spans = tuple(slice(start, start + size) for start, size in zip(starts, op.sizes, strict=True))
        if isinstance(whole, task.WeightOp):
            if element_of(op.buffer) in INDICES or (whole.layered and op.sizes[0] > 1):
                raise Undecidable("a region of a weight holds indices, or several layers")
            if DYNAMIC in limits:  # a table, whose length is known only when it is loaded
                spans = (*spans[:-2], slice(starts[-2], None), spans[-1])
            return self.point.weight(whole, starts[0])[spans[whole.layered :]]
        return whole if isinstance(whole, task.CacheOp) else whole[spans]

    def compute(self, op: tile.TileOp, shape: Shape, *inputs: Any) -> Sequence[Array]:
        algebra = self.algebra
        match op:
            case tile.LoadOp():
                rows = inputs[0].reshape(-1, min(shape[1], inputs[0].shape[-1]))
                return [np.broadcast_to(rows, (shape[0], rows.shape[1])).copy()]
            case tile.GatherOp():
                rows = inputs[0][inputs[1].ravel() % len(inputs[0])]
                return [np.broadcast_to(rows, (shape[0], rows.shape[1]))]
            case tile.IndexOp():
                self.known[op.result] = self.numbers(op, shape)[0]
                return [algebra.integers(self.known[op.result])]
            case tile.PickOp():
                return [inputs[0].ravel()[self.numbers(op, shape)[0]]]
            case tile.DotOp():
                numbers = self.numbers(op, (*shape, op.terms.value.data))
                left, right = (region.ravel()[n] for region, n in zip(inputs, numbers, strict=True))
                return [algebra.sum(self.apply("mul", left, right))[..., 0]]
            case tile.StoreOp():
                value, region = inputs
                rows = value.reshape(region.size // region.shape[-1], -1)[:, : region.shape[-1]]
                region[...] = algebra.rounded(rows, element_of(op.region)).reshape(region.shape)
                return []
            case tile.ColumnsOp():
                columns = self.start(op.region)[-1] + np.arange(inputs[0].shape[-1])
                return [algebra.integers(np.tile(columns, (shape[0], 1)))]
            case tile.PadOp():
                return [self.padded(inputs[0], shape[1], op.value.value.data)]
            case tile.MatmulOp():
                x = algebra.rounded(inputs[0].reshape(-1, op.terms), bf16)
                return _same_width([algebra.dot(x, weight.reshape(-1, op.terms)) for weight in inputs[1:]])
            case tile.AttentionOp():
                return self.stripes(op, *inputs)
            case tile.MergeOp():
                return [algebra.dot(algebra.shares(inputs[1].T), inputs[0].T)]
            case tile.MergeHeadsOp():
                shares = algebra.shares(inputs[1].reshape(shape[0], 1, -1))
                return [algebra.dot(shares, inputs[0].reshape(shape[0], -1, shape[1]).mT)[:, 0]]
            case tile.ArgmaxOp():
                return [result.repeat(tile.QUAD, -1) for result in algebra.argmax(*_same_width(inputs))]
        return super().step(op, *inputs)

    def numbers(self, op: tile.IndexedOp, shape: Shape) -> list[Array]:
        places: list[Any] = [*self.indices, *np.indices(shape, sparse=True)]
        return [np.broadcast_to(index, shape) for index in op.at.data.eval(places, [])]

    def stripes(self, op: tile.AttentionOp, *inputs: Any) -> list[Array]:
        queries, key, value, cache, position, slot = inputs
        (layer, _, head, first), count = self.start(op.stripe), shape_of(cache.buffer)[3]
        place = self.cache_name(cache, layer), slot.item(), head
        owners, own = np.arange(position.item() + 1) // BLOCK_POSITIONS % count, range(first, count)[: op.stripes]
        if owners[-1] in own:
            self.remember(place, position.item(), key[0], value[0])
        parts = [self.attend(op, queries, place, owners == stripe) for stripe in own]
        return [np.concatenate(results, 1) for results in zip(*parts, strict=True)]


def _same_width(tiles: Sequence[Array]) -> list[Array]:
    width = min(x.shape[-1] for x in tiles)
    return [x[..., :width] for x in tiles]
