"""Cuts attention over a KV cache into tasks, by row, KV head and stripe, or for a step of segments by worker."""

import math
from collections.abc import Sequence
from itertools import count

from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import SSAValue

from mpk.common.errors import UnsupportedError
from mpk.dialects import program, task, tensor, tile
from mpk.dialects.types import ceil_div, element_of, shape_of
from mpk.dialects.worker import NARROW_COLUMNS, WARPS
from mpk.passes.base import users_of
from mpk.passes.tiling.grid_builder import QUADS_IN_A_PASS, GridBuilder, cuts_heads
from mpk.passes.tiling.task_builder import ONE, ZERO, Span, TaskBuilder, Window

ROW = Span.part(0, 1)
APPENDED_COLUMNS = 8192
"""The most of a row's queries that one task prepares."""
MOST_MERGED_HEADS = 4
HEADS_IN_AN_MMA = 8

Part = tuple[SSAValue, Span]
"""Some columns of each head of a value."""


def lower_attention(builder: GridBuilder, fused: tensor.FusedOp, op: tensor.AnyAttentionOp) -> None:
    """Splits each KV head's context into stripes, so that all workers share the reading of the cache."""
    if not (op.is_causal or program.has_segments(builder.function)):
        raise UnsupportedError("attention with skips_first or mutual needs a step of segments")
    if not tile.has_kernel(op, op.cached[1]):
        sizes = " and ".join(map(str, dict.fromkeys(op.sizes(op.cached[1]))))
        most = tile.LARGEST_HEAD if op.latent is None else tile.LARGEST_LATENT_ENTRY
        raise UnsupportedError(f"attention needs a head size that is a multiple of 16 up to {most}, not {sizes}")
    if op.sinks is not None and not (
        isinstance(op.sinks.owner, tensor.WeightOp) and element_of(op.sinks) in (bf16, f32)
    ):
        raise UnsupportedError("attention's sinks must be a weight, of bf16 or f32")
    cut = _Attention(builder, fused, op)
    if op.only_stores or not fused.outputs[0].uses:
        cut.prepare([], appends=bool(op.entry))
    elif program.has_segments(builder.function):
        cut.by_segments()
    else:
        cut.by_stripes()


def _gate_in(fused: tensor.FusedOp, op: tensor.AnyAttentionOp) -> SSAValue | None:
    if list(fused.yielded) == [op.result]:
        return None
    if not (gated := op.gated_by) or list(fused.yielded) != [gated[0].result]:
        raise UnsupportedError(
            "a group with attention must yield just its result, with any gate; move what follows to another group"
        )
    return gated[1]


class _Attention:
    def __init__(self, builder: GridBuilder, fused: tensor.FusedOp, op: tensor.AnyAttentionOp) -> None:
        self.builder, self.fused, self.op, self.gate = builder, fused, op, _gate_in(fused, op)
        self.rows, self.heads, self.size = builder.static_shape(op.result)
        self.cache, (self.kv_heads, cached) = _cache_buffer(builder, op.cache, self.rows), op.cached
        self.stripes, self.large = shape_of(self.cache)[-1], tile.is_large(cached, op.latent)
        self.group = tile.heads_at_once(self.heads // self.kv_heads, cached, op.latent)
        """The query heads that attend together."""
        if self.large and not builder.batched:
            self.group = self.spread_group()
        self.queries: list[Part] = [(op.query, Span.whole(self.size))]
        if rest := shape_of(op.query)[2] - self.size:
            self.queries.append((op.query, Span(ZERO + self.size, rest)))

    def spread_group(self) -> int:
        """Many large heads overflow a task's registers, so workers that would be idle take some."""
        few = max(n for n in range(1, HEADS_IN_AN_MMA + 1) if self.group % n == 0)
        return few if self.rows * self.heads // few * self.stripes <= self.builder.workers else self.group

    @property
    def output(self) -> SSAValue:
        return self.builder.buffers[self.fused.outputs[0]]

    @property
    def has_groups(self) -> bool:
        """Whether a KV head's query heads are too many for one task."""
        return self.group * self.kv_heads < self.heads

    def places(self, body: TaskBuilder, rows: Span) -> list[SSAValue]:
        return [body.view("read", self.builder.buffer_of(value), rows) for value in (self.op.positions, self.op.slots)]

    def entry(self, body: TaskBuilder, row: Span, heads: Span) -> list[SSAValue]:
        return [body.tile_of(value, Window(row, Span.whole(shape_of(value)[2]), heads)) for value in self.op.entry]

    def sinks(self, body: TaskBuilder, heads: Span) -> SSAValue | None:
        return None if self.op.sinks is None else body.view("read", self.builder.buffer_of(self.op.sinks), heads)

    def gated(self, body: TaskBuilder, result: SSAValue, window: Window) -> SSAValue:
        """Both factors are rounded, as in a step of segments."""
        if self.gate is None:
            return result
        return body.map("mul", *(body.map("round_bf16", x) for x in (result, body.tile_of(self.gate, window))))

    def prepare(self, parts: list[Part], appends: bool) -> list[SSAValue]:
        """A grid that leaves each of `parts` in a buffer. If it `appends`, it also caches the keys and values."""
        builder, heads, kv_heads = self.builder, self.heads, self.kv_heads
        if not (parts or appends):
            return []
        size = QUADS_IN_A_PASS * tile.QUAD if self.size > NARROW_COLUMNS else self.size  # what a head takes of a tile
        most = kv_heads if appends else heads // self.group
        fitting = (n for n in range(1, most) if most % n == 0 and heads * size <= n * APPENDED_COLUMNS)
        cuts = most if cuts_heads(self.fused) else next(fitting, most)
        tiles = (heads * (1 + (self.gate is not None)) + 2 * kv_heads) // cuts
        size = max(size, 32 * tile.QUAD)  # a narrower head takes as many registers
        height = math.gcd(self.rows, builder.row_height(self.rows, tiles * size))
        body, own = TaskBuilder((self.rows // height, cuts), builder.buffer_of, self.fused), Span.part(1, heads // cuts)
        buffers = [
            builder.allocate((self.rows, heads * columns.size), bf16, "queries" if value is self.op.query else "gates")
            for value, columns in parts
        ]
        for row in (Span(Span.part(0, height).start + index, 1) for index in range(height)):
            entry = self.entry(body, row, Span.part(1, kv_heads // cuts)) if appends else []
            made = [body.tile_of(value, Window(row, columns, own)) for value, columns in parts]
            if appends:
                places, spans = self.places(body, row), (row, Span.part(1, kv_heads // cuts), Span.whole(self.stripes))
                regions = body.view("update", self.cache, *spans), *places
                body.emit(tile.AppendOp([*entry, *regions], latent=self.op.latent is not None))
            for value, buffer in zip(made, buffers, strict=True):
                body.store(value, buffer, row, Span.part(1, math.prod(shape_of(value))))
        builder.add_grid(body, "append" if appends else "queries")
        return buffers

    def appends_apart(self) -> bool:
        """Several tasks cannot all append one entry, so it then takes a grid of its own. True if that leaves none."""
        if self.op.entry and self.has_groups:
            self.prepare([], appends=True)
        return self.has_groups or not self.op.entry

    def by_segments(self) -> None:
        builder = self.builder
        if element_of(self.output) != bf16:
            raise UnsupportedError(f"attention in a step of segments gives bf16, not {element_of(self.output)}")
        gates = [] if self.gate is None else [(self.gate, Span.whole(self.size))]
        queries, *further = self.prepare([*self.queries, *gates], appends=not self.appends_apart())
        body = TaskBuilder((builder.workers,), builder.buffer_of, None)
        places = builder.buffer_of(self.op.positions), builder.buffer_of(self.op.slots)
        regions = [
            body.view("share" if buffer is self.output else "read", buffer, *map(Span.whole, shape_of(buffer)[-3:]))
            for buffer in (queries, self.cache, *places, self.output, *further)
        ]
        sinks = self.sinks(body, Span.whole(self.heads))
        body.emit(tile.SegmentAttentionOp([*regions, sinks], **self.op.properties, gated=bool(gates)))
        builder.add_grid(body, "attention")

    def by_stripes(self) -> None:
        builder, size, stripes, reads = self.builder, self.size, self.stripes, self.appends_apart()
        in_place = builder.batched and not self.large
        own, kv_head = Span.part(2, min(stripes, WARPS) if in_place else 1), Span.part(1, 1)
        group, sizes = (
            Span.part(1, self.heads // self.kv_heads),
            [self.rows, self.kv_heads, ceil_div(stripes, own.size)],
        )
        if self.has_groups:
            sizes.append(group.size // self.group)
            group = Span(group.start + Span.part(3, self.group).start, self.group)

        body = TaskBuilder(tuple(sizes), builder.buffer_of, self.fused)
        queries, *rest = (body.tile_of(value, Window(ROW, columns, group)) for value, columns in self.queries)
        entry = [] if reads else self.entry(body, ROW, kv_head)
        regions = body.view("read" if reads else "update", self.cache, ROW, kv_head, own), *self.places(body, ROW)
        shapes, kind = (
            ((group.size, own.size * size), (group.size, own.size)),
            tile.AttendOp if reads else tile.AttentionOp,
        )
        average, log_weight = body.emit(kind([queries, *entry, *regions, *rest], *shapes, **self.op.properties))
        if stripes == 1 and self.op.sinks is None:
            result = self.gated(body, average, Window(ROW, Span.whole(size), group))
            body.store(result, self.output, ROW, Span.part(1, group.size * size))
            return builder.add_grid(body, "attention")

        parts = []
        for value, width, element, name in ((average, size, bf16, "averages"), (log_weight, 1, f32, "weights")):
            shape = (stripes * width,) if in_place else (stripes, width)
            spans = [Span.part(2, own.size * width)] if in_place else [own, Span.whole(width)]
            parts.append(builder.allocate((self.rows, self.heads, *shape), element, f"stripe_{name}"))
            body.store(value, parts[-1], ROW, group, *spans)
        builder.add_grid(body, "attention")
        if self.is_merged_by_user():
            builder.declarations = [op for op in builder.declarations if op is not self.output.owner]
            builder.unmerged[self.fused.outputs[0]] = parts
        else:
            (self.merge_heads if in_place else self.merge)(*parts)

    def is_merged_by_user(self) -> bool:
        """A task of `mpk.head_linear` takes one head. With one row it can merge that itself, which saves a hand-off."""
        plain = self.op.sinks is None and self.gate is None and element_of(self.output) == bf16
        users = all(isinstance(user, tensor.HeadLinearOp) for user in users_of(self.fused))
        return plain and users and self.rows == 1 and not self.builder.batched

    def merge(self, averages: SSAValue, log_weights: SSAValue) -> None:
        """A task takes a head, or as much of one as a narrow tile holds. In a very large batch it takes several."""
        size = self.size
        cuts = next(n for n in count(ceil_div(size, NARROW_COLUMNS)) if size % (tile.QUAD * n) == 0)
        shares = [n for n in range(1, MOST_MERGED_HEADS + 1) if self.heads % n == 0]
        each = next((n for n in shares if self.rows * self.heads * cuts <= n * task.MAX_TASKS_IN_GRID), shares[-1])
        body = TaskBuilder((self.rows, self.heads // each, *[cuts] * (cuts > 1)), self.builder.buffer_of, self.fused)
        columns = Span.part(2, size // cuts) if cuts > 1 else Span.whole(size)
        for head in (Span(Span.part(1, each).start + index, 1) for index in range(each)):
            tiles = load_stripes(body, (averages, log_weights), Window(ROW, columns, head))
            merged = body.add(tile.MergeOp([*tiles, self.sinks(body, head)], (1, columns.size)))
            result = self.gated(body, merged, Window(ROW, columns, head))
            body.store(result, self.output, ROW, Span(head.start * size + columns.start, columns.size))
        self.builder.add_grid(body, "merge")

    def merge_heads(self, *parts: SSAValue) -> None:
        """A warp takes a head."""
        own = Span.part(1, max(n for n in range(1, WARPS + 1) if self.heads % n == 0))
        body = TaskBuilder((self.rows, self.heads // own.size), self.builder.buffer_of, self.fused)
        regions = [body.view("read", part, ROW, own, Span.whole(shape_of(part)[2])) for part in parts]
        merged = body.add(tile.MergeHeadsOp([*regions, self.sinks(body, own)], (own.size, self.size)))
        result = self.gated(body, merged, Window(ROW, Span.whole(self.size), own))
        body.store(result, self.output, ROW, Span.part(1, own.size * self.size))
        self.builder.add_grid(body, "merge")


def load_stripes(body: TaskBuilder, buffers: Sequence[SSAValue], window: Window) -> list[SSAValue]:
    """The averages and the log weights of one head, a stripe in each row."""
    assert window.heads is not None
    spans = window.rows, window.heads, Span.whole(shape_of(buffers[0])[2])
    regions = [body.view("read", part, *spans, own) for part, own in zip(buffers, (window.columns, ONE), strict=True)]
    return [body.load(region, shape_of(region)[2:]) for region in regions]


def lower_recall(builder: GridBuilder, fused: tensor.FusedOp, op: tensor.RecallOp) -> None:
    if list(fused.yielded) != [op.result]:
        raise UnsupportedError(f"a group with {op.name} must yield just its result; move what follows to another group")
    rows, width = builder.static_shape(op.result)
    cache, body = _cache_buffer(builder, op.cache, rows), TaskBuilder((rows,), builder.buffer_of, None)
    places = [body.view("read", builder.buffer_of(value), ROW) for value in (op.positions, op.slots)]
    layer, halves = body.view("read", cache, *map(Span.whole, shape_of(cache)[1:])), 2 * shape_of(cache)[2]
    entry = body.add(tile.RecallOp([layer, *places], (halves, width // halves), **op.properties))
    body.store(entry, builder.buffers[fused.outputs[0]], ROW, Span.whole(width))
    builder.add_grid(body, "recall")


def _cache_buffer(builder: GridBuilder, cache: SSAValue, rows: int) -> SSAValue:
    """The split does not depend on the rows, so a row's result is the same in any batch."""
    assert isinstance(cache.type, tensor.CacheType)
    return builder.cache_buffer(
        cache, rows, max(1, min(builder.most_stripes, builder.workers // cache.type.heads.data))
    )
