"""Prints a task's tile ops as calls into the device headers, for its compute warps and for those that fetch."""

import math
from collections.abc import Callable
from itertools import filterfalse
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, bf16, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineExpr

from mpk.dialects import task, tile
from mpk.dialects.attention import AttendingOp
from mpk.dialects.by_trip import excepted_trips
from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.syntax import float_literal
from mpk.dialects.traits import Streams, has
from mpk.dialects.types import element_of, shape_of
from mpk.lowering.addresses import Address, index_text, moves_in_quads
from mpk.lowering.caches import layer_of
from mpk.lowering.layout import C_TYPES, KernelLayout, cached_type, piece_rows
from mpk.lowering.slot_state import state_object, update
from mpk.passes.analysis.barriers import ops_after_barriers

FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
"""The least number that rounds to infinity. Masks use the largest finite one, which times 0 must give 0."""


class TaskPrinter:
    def __init__(self, grid: task.GridOp, layout: KernelLayout) -> None:
        self.layout = layout
        self.indices = [f"d{axis}" for axis in range(len(grid.sizes))]
        self.ops = tile.ops_in(grid)
        self.after_barriers = set(ops_after_barriers(grid))
        self.loads = [op for op in self.ops if isinstance(op, tile.LoadOp | tile.GatherOp)]
        self.names: dict[SSAValue, str] = {}
        self.held: tile.MatmulOp | None = None
        first = next((op for op in self.ops if op.scratch_bytes), None)
        matmul = first if isinstance(first, tile.MatmulOp) else None
        self.leading = matmul if matmul and matmul.fills_registers and not self.tagged_loads() else None
        """A matmul that sums before the loads are requested, since it leaves no registers for them."""

    def address(self, region: SSAValue) -> Address:
        return Address(task.view_of(region), self.layout)

    def fetches(self) -> list[str]:
        lines = []
        for op in self.ops:
            if isinstance(op, tile.MatmulOp) and op.wide and op.encoding:
                lines.append(
                    f"{self.matmul(op)}::fetch(fetcher, {self.starts(op)}, {self.outputs(op)}{self.part(op)});"
                )
            elif isinstance(op, tile.MatmulOp) and op.wide:
                weights = ", ".join(self.boxes(op, weight) for weight in op.weights)
                once = str(op.shape[0] == shape_of(task.view_of(op.input).buffer)[0]).lower()
                lines.append(f"{self.matmul(op)}::fetch(fetcher, {{{weights}}}, {once}{self.part(op)});")
            elif isinstance(op, tile.MatmulOp):
                lines.append(f"{self.matmul(op)}::fetch(fetcher, {self.stream(op)});")
            elif isinstance(op, tile.ExpertsOp):
                choices = self.address(op.choices_region)
                chosen = f"{{{choices.pointer}, {choices.rows(shape_of(op.choices))[0]}}}, {choices.tag('fetcher')}"
                kind = "" if element_of(op.choices_region) == bf16 else "<f16>"
                lines.append(f"{self.experts(op)}::fetch{kind}(fetcher, {chosen}, {self.stream(op)});")
            elif isinstance(op, tile.GroupedExpertsOp):
                summaries, boxes = self.address(op.polled[0]), (self.boxes(op, weight) for weight in op.weights)
                sources = self.starts(op) if op.encoding else _braces(*boxes)
                chosen = f"{summaries.pointer}, {summaries.tag('fetcher')}, {sources}"
                rows, tasks = task.view_of(op.weights[0]).extents[-2], summaries.view.grid.count
                lines.append(f"{self.grouped(op)}::fetch(fetcher, {chosen}, {rows}, task, {tasks});")
            elif isinstance(op, tile.DenseAttentionOp):
                stripe, keys, values, *_ = self.dense_places(op)
                lines.append(f"{_dense(op)}::fetch<{_truth(op.follows_writes)}>(fetcher, {keys}, {values}, {stripe});")
            elif isinstance(op, tile.CacheAccessOp) and has(op, Streams):
                grid = task.view_of(op.stripe).grid
                claims = f", {self.layout.claims_of(grid)}" * isinstance(op, tile.SegmentAttentionOp)
                fetch = "fetch_appended" if isinstance(op, tile.AttendOp) else "fetch"
                lines.append(f"if (fetcher.await_cache()) {self.stripe(op)}.{fetch}(fetcher{claims});")
        return lines

    def stream(self, op: tile.ProductOp) -> str:
        """Where each weight's rows start, the bytes between any experts and between rows, and how many rows."""
        first, axes = self.address(op.weights[0]), 3 if isinstance(op, tile.ExpertsOp) else 2
        pitches = ", ".join(
            str(stride * (1 if first.view.encoding else bf16.size)) for stride in first.strides[-axes:-1]
        )
        return f"{self.starts(op)}, {pitches}, {self.outputs(op)}"

    def starts(self, op: tile.ProductOp | tile.GroupedExpertsOp) -> str:
        return _braces(*(_braces(weight.matrix, weight.start(-2)) for weight in map(self.address, op.weights)))

    def boxes(self, op: tile.TileOp, region: SSAValue) -> str:
        """A region by its tensor map, which takes all of the buffer's axes but the last as rows."""
        address = self.address(region)
        index = self.layout.tensor_maps.index((address.view.buffer, op.box_rows(region)))
        paired = isinstance(op, tile.MatmulOp) and region is op.input and address.view.grid.label in self.layout.paired
        return f"{{launch.tensor_maps + {index}, {address.row}, {address.start(-1)}{', true' * paired}}}"

    def requests(self) -> list[str]:
        """Every load starts here, so that all of them overlap with each other and with the wait."""
        attentions = [(index, op) for index, op in enumerate(self.ops) if isinstance(op, tile.CacheAccessOp)]
        states = [(index, op) for index, op in enumerate(self.ops) if isinstance(op, tile.StateAccessOp)]
        return [
            *(f"auto state{index} = {state_object(self, op)};" for index, op in states),
            *(f"const auto stripe{index} = {self.stripe(op)};" for index, op in attentions),
            *(f"stripe{index}.announce();" for index, op in attentions if isinstance(op, tile.AttendOp)),
            *("announce_inputs();" for op in self.ops if isinstance(op, tile.DenseAttentionOp) and op.follows_writes),
            *(f"auto load{index} = {self.request(op)};" for index, op in enumerate(self.loads)),
        ]

    def hold(self) -> list[str]:
        """Takes a row's first weights while its tagged inputs are on their way."""
        first = next((op for op in self.ops if has(op, Streams)), None)
        if not (isinstance(first, tile.MatmulOp) and not first.batched and first.shape[0] == 1):
            return []
        self.held = first
        return [f"const auto held = {self.matmul(first)}::hold(worker.ring, {self.outputs(first)});"]

    def multiply(self, op: tile.MatmulOp) -> str:
        if op.wide:
            return f"{self.matmul(op)}::products({'sums' if op is self.leading else self.sums(op)}, {self.outputs(op)})"
        arguments = f"worker.ring, {self.operands(op)}, {self.outputs(op)}"
        if op.encoding:
            rows = (self.address(weight).start(-2) for weight in op.weights)
            arguments += f", {_braces(self.decoder(op), _braces(*rows))}"
        return f"{self.matmul(op)}::run({'held, ' * (op is self.held)}{arguments})"

    def sums(self, op: tile.MatmulOp) -> str:
        decoder = f", {self.decoder(op)}" if op.encoding else ""
        return f"{self.matmul(op)}::multiply(worker.ring, {self.boxes(op, op.input)}{decoder}{self.part(op)})"

    def tagged_loads(self) -> list[str]:
        return [f"load{index}" for index, op in enumerate(self.loads) if self.address(op.operands[0]).tagged]

    def request(self, op: tile.LoadOp | tile.GatherOp) -> str:
        source, (rows, columns) = self.address(op.operands[0]), shape_of(op.result)
        element = C_TYPES[element_of(op.operands[0])]
        kind = f"Load<{rows}, {columns}, {element}>"
        if isinstance(op, tile.GatherOp):
            indices = self.address(op.indices)
            choice = f"{indices.pointer}, {int(indices.view.sizes[-1] > 1)}"
            types = element + ", int64_t" * (element_of(op.indices) == i64)
            return f"{kind}(Gathered<{types}>{{{source.pointer}, {source.strides[-2]}, {choice}}}, {source.extent(-1)})"
        pitch, width = (op.pitch, str(columns)) if op.others else source.rows((rows, columns))
        if source.tagged:
            return f"Tagged{kind}({{{source.pointer}, {pitch}}}, {width}, {source.tag()})"
        return f"{kind}(strided({source.pointer}, {pitch}), {width})"

    def work(self) -> list[str]:
        wide = self.leading if self.leading and self.leading.wide else None
        lines = [f"const auto sums = {self.sums(wide)};", *self.requests()] if wide else []
        for op in sorted(self.ops, key=lambda op: op is not self.leading):
            lines += ["sync_compute_warps();"] if op in self.after_barriers else []
            lines += [] if _is_inlined(op) else [self.statement(op)]
            if op is self.leading and not wide and (requests := self.requests()):
                lines += [*requests, "sync_compute_warps();"]  # its own barriers do not part these from the stores
        return lines

    def statement(self, op: tile.TileOp) -> str:
        if isinstance(op, tile.StoreOp):
            to = self.address(op.region)
            pitch, width = to.rows(shape_of(op.value))
            tag = f", {to.tag()}" if to.tagged else ""
            call = f"put<{to.shape[-1]}>(launch, " if to.view.puts else "store("
            call = call if to.view.on_trip is None else f"if (layer == {to.view.on_trip.value.data}) {call}"
            return f"{call}{self.names[op.value]}, strided({to.pointer}, {pitch}), {width}{tag});"
        expression = CALLS.get(type(op), TaskPrinter.call_by_name)(self, op)
        if not op.results:
            return f"{expression};"
        name = f"{op.name.removeprefix('mpk_tile.')}{len(self.names)}".replace("load", "loaded")
        if isinstance(op, tile.ProductOp):
            members = [f".of[{index}]" for index in range(len(op.products))]
        else:
            members = [".first", ".second"] if len(op.results) == 2 else [""]
        self.names |= {value: name + member for value, member in zip(op.results, members, strict=True)}
        return f"const auto {name} = {expression};"

    def operands(self, op: tile.TileOp) -> str:
        """Its tiles, and the regions that it reads in place."""
        return ", ".join(
            self.names.get(x) or self.in_place(x) for x in op.operands if x in self.names or op.reads_in_place(x)
        )

    def call_by_name(self, op: tile.TileOp) -> str:
        """The function of the op's own name, with any integer properties as template arguments."""
        numbers = ", ".join(str(x.value.data) for _, x in sorted(op.properties.items()) if isinstance(x, IntegerAttr))
        return f"{op.name.removeprefix('mpk_tile.')}{numbers and f'<{numbers}>'}({self.operands(op)})"

    def map(self, op: tile.MapOp | tile.ConstantOp) -> str:
        inputs: dict[SSAValue, str] = {}
        formula = self.formula(op, inputs)
        parameters = ", ".join(f"float {name}" for name in inputs.values()) or "float"
        arguments = ", ".join(self.names[value] for value in inputs) or f"columns<{_sizes(*op.shape)}>(0)"
        return f"map([{'layer' * ('layer' in formula)}]({parameters}) {{ return {formula}; }}, {arguments})"

    def columns(self, op: tile.ColumnsOp) -> str:
        region = self.address(op.region)
        return f"columns<{_sizes(*op.shape)}>({region.start(-1)}, {region.extent(-1)})"

    def reduce(self, op: tile.ReductionOp, kind: str) -> str:
        width = "" if op.shape == shape_of(op.input) else f", {op.shape[1]}"
        return f"reduce_rows<{kind}{width}>({self.operands(op)})"

    def shuffle(self, op: tile.ShuffleOp) -> str:
        index = op.layout.index(AffineExpr.dimension(0))
        source = f"[](int column) {{ return {index_text(index, ['column'])}; }}"
        return f"shuffle<{op.shape[1]}, {str(moves_in_quads(index, 0)).lower()}>({self.operands(op)}, {source})"

    def indexed(self, op: tile.IndexedOp) -> str:
        (rows, columns), indices = shape_of(op.result), op.at.data.results
        own = ["row", "column", "k"][: op.at.data.num_dims - len(self.indices)]
        names, head = [*self.indices, *own], f"[&]({', '.join(f'int {name}' for name in own)})"
        if isinstance(op, tile.IndexOp):
            return f"numbers<{rows}, {columns}>({head} {{ return {index_text(indices[0], names)}; }})"
        regions = list(map(self.address, op.operands))
        offsets = [region.offset_of(index) for region, index in zip(regions, indices, strict=True)]
        count = op.terms.value.data if isinstance(op, tile.DotOp) else columns
        steps = [tile.QUAD if count % tile.QUAD == 0 and moves_in_quads(x, len(names) - 1) else 1 for x in offsets]
        pointers = ", ".join(
            f"{head} {{ return {region.pointer} + {index_text(offset, names)}; }}"
            for region, offset in zip(regions, offsets, strict=True)
        )
        if isinstance(op, tile.DotOp) and op.mma is not None:
            return f"dot_by_mma<{_sizes(C_TYPES[element_of(op.left)], rows, columns, count, *steps)}>({pointers})"
        kind = f"dot<{rows}, {columns}, {count}" if isinstance(op, tile.DotOp) else f"pick<{rows}, {columns}"
        return f"{kind}, {min(steps)}>({pointers})"

    def formula(self, op: Operation, inputs: dict[SSAValue, str]) -> str:
        """A map and the maps that only it uses, as one scalar expression."""
        if isinstance(op, tile.ConstantOp):
            return _by_trip(op, _literal(op.value.value.data), "0.0f")
        assert isinstance(op, tile.MapOp)
        operands = [
            self.formula(value.owner, inputs)
            if isinstance(value.owner, tile.ConstantOp)
            or (isinstance(value.owner, tile.MapOp) and _is_inlined(value.owner))
            else inputs.setdefault(value, f"x{len(inputs)}")
            for value in op.inputs
        ]
        return FUNCTIONS[op.function.data].cuda.format(*operands)

    def in_place(self, region: SSAValue) -> str:
        source = self.address(region)
        pitch, _ = source.rows(tile.as_matrix(shape_of(region)) or ())
        return f"strided<{'const ' * source.view.reads}{C_TYPES[element_of(region)]}>({source.pointer}, {pitch})"

    def experts(self, op: tile.ExpertsOp) -> str:
        rows, chosen = shape_of(op.choices)
        sizes = _sizes(chosen, *shape_of(op.weights[0])[-3:], len(op.weights), *_decoders(op))
        return f"RowExperts<{sizes}>" if op.one_stream else f"Experts<{rows}, {sizes}>"

    def multiply_experts(self, op: tile.ExpertsOp) -> str:
        arguments = _sizes(self.operands(op), self.outputs(op), *[self.decoder(op)] * bool(op.encoding))
        return f"{self.experts(op)}::{'sum' if op.sums else 'spread'}(worker.ring, {arguments})"

    def find_group(self, op: tile.GroupOp) -> str:
        choices, members = tile.as_matrix(shape_of(op.choices)) or (), self.address(op.members)
        sizes = _sizes(*choices, op.experts.value.data, members.view.sizes[1])
        return f"find_group<{sizes}>({self.in_place(op.choices)}, {members.pointer}, {members.start(0)})"

    def grouped(self, op: tile.GroupedExpertsOp) -> str:
        counts = (math.prod(shape_of(region)[:-1]) for region in (op.input, op.output, op.members))
        weights = *shape_of(op.weights[0])[-3:], len(op.weights)
        return f"GroupedExperts<{_sizes(*counts, op.shape[0], *weights, op.input_stages, *_decoders(op))}>"

    def multiply_groups(self, op: tile.GroupedExpertsOp) -> str:
        x, members, output, *biases = map(self.in_place, (op.input, op.members, op.output, *op.biases))
        tasks, function = task.view_of(op.output).grid.count, self.function(op.body.block)
        arguments = _sizes(
            x, self.names[op.summaries], members, output, "task", tasks, self.decoder(op), function, *biases
        )
        return f"{self.grouped(op)}::run(worker.ring, {arguments})"

    def chosen_rows(self, op: tile.ChosenRowsOp) -> str:
        table = f"{self.in_place(op.table)}, {self.address(op.table).extent(-1)}"
        return f"chosen_rows<{_sizes(*shape_of(op.table)[-2:])}>({table}, {self.operands(op)})"

    def function(self, body: Block) -> str:
        """A body of maps, as a lambda of scalars."""
        names: dict[SSAValue, str] = {value: f"x{value.index}" for value in body.args}
        parameters, (*work, end), lines = ", ".join(f"float {name}" for name in names.values()), body.ops, []
        for op in filterfalse(_is_inlined, work):
            formula = self.formula(op, names)
            lines.append(f"const float {names.setdefault(op.results[0], f'x{len(names)}')} = {formula}; ")
        return f"[&]({parameters}) {{ {''.join(lines)}return {names[end.operands[0]]}; }}"

    def outputs(self, op: tile.ProductOp) -> str:
        first, *others = dict.fromkeys(self.address(weight).extent(-2) for weight in op.weights)
        for other in others:
            first = f"least({first}, {other})"
        return first

    def matmul(self, op: tile.MatmulOp) -> str:
        (rows, columns), encoding = op.shape, op.encoding
        if op.folded:
            return f"FoldedMatmul<{_sizes(columns, op.k)}>"
        sizes = _sizes(columns, op.k, len(op.weights))
        if op.wide:
            sizes = f"{rows}, {sizes}, {_sizes(op.split_count, 1 if op.part else op.split_count, op.input_stages)}"
            return f"WideEncoded<{sizes}, {encoding.decoder}>" if encoding else f"WideMatmul<{sizes}>"
        if encoding or op.splits or op.element != bf16:
            sizes += f", {encoding.decoder if encoding else 'Plain'}, {op.split_count}" + ", f16" * (op.element != bf16)
        return f"BatchMatmul<{rows}, {op.group}, {sizes}>" if op.batched else f"Matmul<{sizes}>"

    def part(self, op: tile.MatmulOp) -> str:
        return f", {index_text(op.part.data.results[0], self.indices)}" if op.part else ""

    def decoder(self, op: tile.ProductOp | tile.GroupedExpertsOp) -> str:
        weight = self.address(op.weights[0])
        if weight.buffer and op.encoding and op.encoding.spills:
            return _braces(f"{weight.base} + {weight.buffer.spills_offset}")
        return _braces()

    def stripe(self, op: tile.CacheAccessOp) -> str:
        """The object through which the op reaches its cache."""
        cache = self.address(op.stripe)
        _, _, heads, stripes = cache.shape
        row = [f"*({self.address(region).pointer})" for region in (op.position, op.slot)]
        sizes: list[int | str]
        if isinstance(op, tile.SegmentAttentionOp):
            step = (cache.view.grid.loop or cache.view.grid).parent_op()
            assert step is not None
            sight = "kSkipsFirst" if op.skips_first else "kMutual" if op.mutual else "kCausal"
            kind, where = "SegmentAttention", ["task"]
            sizes = [cache.view.grid.count, piece_rows(step), sight, op.job_heads, heads, op.size, stripes]
        elif isinstance(op, tile.StripeAttentionOp):
            kind, sizes = ("LargeStripe", []) if op.large else ("CacheStripes", [op.stripes])
            sizes, where = [*sizes, heads, op.size, stripes], [cache.start(2), cache.start(3), *row]
        else:
            kind = "EntryBefore" if isinstance(op, tile.RecallOp) else "CacheEntry"
            sizes, where = [heads, op.size], [cache.start(2), *row]
        if isinstance(op, AttendingOp) and op.window is not None:
            sizes.append(op.window.value.data)
            where.append(_by_trip(op, str(op.window.value.data), "INT32_MAX"))
        if isinstance(op, tile.CacheReadingOp) and op.large:
            sizes += [*[0] * (op.window is None), 0 if op.latent is None else op.value_size]
            sizes += [op.heads // op.job_heads, op.piece_rows] if isinstance(op, tile.SegmentAttentionOp) else []
        kind += f"<{_sizes(cached_type(op.stripe), *sizes)}>"
        return f"{kind}(launch, {cache.base}, {layer_of(cache)}, {', '.join(where)})"

    def attend(self, op: tile.StripeAttentionOp) -> str:
        """The score comes first wherever the number of tiles varies."""
        reads, tiles = isinstance(op, tile.AttendOp), self.operands(op)
        arguments = f"{_score(op)}, {tiles}" if reads or op.large else f"{tiles}, {_score(op)}"
        return f"stripe{self.ops.index(op)}.{'read' if reads else 'attend'}(worker.ring, {arguments})"

    def dense_places(self, op: tile.DenseAttentionOp) -> list[str]:
        """The stripe, and where the keys, the values and any mask of a `line` begin."""
        (stripe, *firsts), names = op.at.data.results, [*self.indices, "line"]
        places = zip(map(self.address, op.operands[1:]), firsts, strict=True)
        pointers = (f"{region.pointer} + {index_text(region.offset_of(first), names)}" for region, first in places)
        return [index_text(stripe, names), *pointers]

    def attend_densely(self, op: tile.DenseAttentionOp) -> str:
        stripe, _, _, *row = self.dense_places(op)
        arguments = [self.names[op.queries], stripe, _literal(op.scale.value.data)]
        if op.mask is not None:
            kind, fields = "AddedMask", [_truth(op.safe is not None)]
            if op.fill is not None:
                kind, fields = "ChoosingMask", [*fields, _truth(op.hides is not None), _literal(op.fill.value.data)]
            mask = f"{kind}<{C_TYPES[element_of(op.mask)]}>{_braces(*fields)}"
            arguments += [mask, f"[&](int line) {{ return {row[0]}; }}"]
        return f"{_dense(op)}::run(worker.ring, {_sizes(*arguments)})"

    def attend_by_segments(self, op: tile.SegmentAttentionOp) -> str:
        further = [self.in_place(region) if region else "Absent()" for region in op.named(op.further) if op.further]
        arguments = self.in_place(op.queries), self.in_place(op.output), _score(op), *further
        return f"stripe{self.ops.index(op)}.attend(worker.ring, {', '.join(arguments)})"


CALLS: dict[type[tile.TileOp], Callable[[TaskPrinter, Any], str]] = {
    tile.LoadOp: lambda p, op: f"load{p.loads.index(op)}.tile()",
    tile.GatherOp: lambda p, op: f"load{p.loads.index(op)}.tile()",
    tile.PickOp: TaskPrinter.indexed,
    tile.DotOp: TaskPrinter.indexed,
    tile.IndexOp: TaskPrinter.indexed,
    tile.ConstantOp: TaskPrinter.map,
    tile.MapOp: TaskPrinter.map,
    tile.ColumnsOp: TaskPrinter.columns,
    tile.SumOp: lambda p, op: p.reduce(op, "Sum"),
    tile.MaxOp: lambda p, op: p.reduce(op, "Max"),
    tile.RotateHalfOp: lambda p, op: f"rotate_half<{op.turned // 2}>({p.operands(op)})",
    tile.ShuffleOp: TaskPrinter.shuffle,
    tile.PadOp: lambda p, op: f"pad<{op.shape[1]}>({p.operands(op)}, {_literal(op.value.value.data)})",
    tile.TopKOp: lambda p, op: f"top_k<{op.shape[1]}>({p.operands(op)}).{'second' if op.columns else 'first'}",
    tile.MatmulOp: TaskPrinter.multiply,
    tile.ExpertsOp: TaskPrinter.multiply_experts,
    tile.ChosenRowsOp: TaskPrinter.chosen_rows,
    tile.GroupOp: TaskPrinter.find_group,
    tile.GroupedExpertsOp: TaskPrinter.multiply_groups,
    tile.WeighOp: lambda p, op: f"weigh<{op.shape[1]}, {op.experts.value.data}>({p.operands(op)})",
    tile.AttentionOp: TaskPrinter.attend,
    tile.AttendOp: TaskPrinter.attend,
    tile.DenseAttentionOp: TaskPrinter.attend_densely,
    tile.SegmentAttentionOp: TaskPrinter.attend_by_segments,
    tile.AppendOp: lambda p, op: (
        f"stripe{p.ops.index(op)}.append{'_latent' * (op.latent is not None)}({p.operands(op)})"
    ),
    tile.RecallOp: lambda p, op: f"stripe{p.ops.index(op)}.recall()",
    **dict.fromkeys((tile.ScanOp, tile.SegmentScanOp, tile.ConvolveOp, tile.SegmentConvolveOp), update),
    tile.MergeOp: lambda p, op: f"{'call_' * (op.called is not None)}merge_stripes({p.operands(op)})",
    tile.MergeHeadsOp: lambda p, op: (
        f"merge_heads<{_sizes(*op.shape, shape_of(op.log_weights)[-1])}>({p.operands(op)})"
    ),
}
"""Each op as a C++ expression. One that is not here is a `call_by_name`."""


def _sizes(*sizes: int | str) -> str:
    return ", ".join(map(str, sizes))


def _braces(*values: str) -> str:
    return "{" + ", ".join(values) + "}"


def _truth(value: bool) -> str:
    return str(value).lower()


def _dense(op: tile.DenseAttentionOp) -> str:
    return f"DenseAttention<{_sizes(*op.shape, op.positions.value.data, op.span, op.stripes.value.data)}>"


def _decoders(op: tile.ExpertsOp | tile.GroupedExpertsOp) -> list[str]:
    return [op.encoding.decoder] if op.encoding else []


def _score(op: AttendingOp) -> str:
    """A lambda that gives the base-2 logarithm of a position's weight."""
    scale, dot = op.scale.value.data, "dot"
    if op.softcap is not None:
        scale, dot = op.softcap.value.data, f"tanhf(scaled(dot, {_literal(scale / op.softcap.value.data)}))"
    return f"[](float dot) {{ return scaled({dot}, {_literal(scale / math.log(2))}); }}"


def _by_trip(op: Operation, usual: str, excepted: str) -> str:
    masks: dict[int, int] = {}
    for trip in excepted_trips(op):
        masks[trip // 64] = masks.get(trip // 64, 0) | 1 << trip % 64
    tests = [f"(layer / 64 == {word} && {mask:#x}ull >> layer % 64 & 1)" for word, mask in masks.items()]
    return f"({' || '.join(tests)} ? {excepted} : {usual})" if tests else usual


def _literal(value: float) -> str:
    text = f"{float_literal(value)}f" if abs(value) < FLOAT32_OVERFLOW else "INFINITY" if value > 0 else "-INFINITY"
    return f"({text})" if text.startswith("-") else text


def _is_inlined(op: Operation) -> bool:
    if not isinstance(op, tile.MapOp | tile.ConstantOp):
        return False
    only_maps = all(isinstance(use.operation, tile.MapOp) for use in op.result.uses)
    return only_maps and (isinstance(op, tile.ConstantOp) or op.result.has_one_use())
