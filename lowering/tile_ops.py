"""Prints a task's tile ops as calls into the device headers, for its compute warps and for those that fetch."""

import math

from xdsl.dialects.builtin import bf16, i64
from xdsl.ir import Operation, SSAValue

from mpk.dialects import task, tile
from mpk.dialects.by_trip import excepted_trips
from mpk.dialects.encodings import ENCODINGS
from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.syntax import float_literal
from mpk.dialects.types import element_of, shape_of
from mpk.dialects.worker import MAX_ROWS, MAX_TILE_ROWS, NARROW_COLUMNS, WARPS
from mpk.errors import UnsupportedError
from mpk.lowering.addresses import Address, index_text, moves_in_quads
from mpk.lowering.layout import C_TYPES, KernelLayout
from mpk.passes.analysis.shared_memory import batch_group

FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
"""The least number that rounds to infinity. Masks use the largest finite one, which times 0 must give 0."""


class TaskBodyPrinter:
    def __init__(self, grid: task.GridOp, layout: KernelLayout) -> None:
        self.layout = layout
        self.indices = [f"d{axis}" for axis in range(len(grid.sizes))]
        self.ops = [op for op in grid.body.ops if not isinstance(op, task.ViewOp)]
        self.loads = [op for op in self.ops if isinstance(op, tile.LoadOp | tile.GatherOp)]
        self.names: dict[SSAValue, str] = {}

    def address(self, region: SSAValue) -> Address:
        return Address(task.view_of(region), self.layout)

    def fetches(self) -> list[str]:
        lines = []
        for op in self.ops:
            if isinstance(op, tile.MatmulOp):
                lines.append(f"{self.matmul(op)}::fetch(fetcher, {self.stream(op)});")
            elif isinstance(op, tile.ExpertsOp):
                choices = self.address(op.choices_region)
                chosen = f"{{{choices.pointer}, {choices.rows(shape_of(op.choices))[0]}}}, {choices.tag('fetcher')}"
                lines.append(f"{self.experts(op)}::fetch(fetcher, {chosen}, {self.stream(op)});")
            elif isinstance(op, tile.AttentionOp):
                lines.append(f"if (fetcher.await_cache()) {self.stripe(op)}.fetch(fetcher);")
        return lines

    def stream(self, op: tile.MatmulOp | tile.ExpertsOp) -> str:
        """Where each weight's rows start, the bytes between any experts and between rows, and how many rows."""
        weights, axes = [self.address(weight) for weight in op.weights], 3 if isinstance(op, tile.ExpertsOp) else 2
        strides, *others = dict.fromkeys(weight.strides[-axes:-1] for weight in weights)
        if others:
            kinds = " and ".join(str(weight.view.buffer.type) for weight in weights)
            raise UnsupportedError(f"the weights of one {op.name} must have the same strides, but lie in {kinds}")
        starts = ", ".join(f"{{{weight.matrix}, {weight.start(-2)}}}" for weight in weights)
        pitches = ", ".join(str(stride * (1 if weights[0].encoding else bf16.size)) for stride in strides)
        return f"{{{starts}}}, {pitches}, {self.outputs(op)}"

    def requests(self) -> list[str]:
        """Every load starts here, so that all of them overlap with each other and with the wait."""
        attentions = [(index, op) for index, op in enumerate(self.ops) if isinstance(op, tile.AttentionOp)]
        return [
            *(f"const auto stripe{index} = {self.stripe(op)};" for index, op in attentions),
            *(f"auto load{index} = {self.request(op)};" for index, op in enumerate(self.loads)),
        ]

    def tagged_loads(self) -> list[str]:
        return [f"load{index}" for index, op in enumerate(self.loads) if self.address(op.operands[0]).tagged]

    def request(self, op: tile.LoadOp | tile.GatherOp) -> str:
        source, (rows, columns) = self.address(op.operands[0]), shape_of(op.result)
        if source.encoding:
            raise UnsupportedError(f"only a matmul can read an encoded weight, not {op.name}")
        element = C_TYPES[element_of(op.operands[0])]
        kind = f"Load<{rows}, {columns}, {element}>"
        if isinstance(op, tile.GatherOp):
            indices = self.address(op.indices)
            choice = f"{indices.pointer}, {int(indices.view.sizes[-1] > 1)}"
            types = element + ", int64_t" * (element_of(op.indices) == i64)
            return f"{kind}(Gathered<{types}>{{{source.pointer}, {source.strides[-2]}, {choice}}}, {source.extent(-1)})"
        pitch, width = source.rows((rows, columns))
        if source.tagged:
            return f"Tagged{kind}({{{source.pointer}, {pitch}}}, {width}, {source.tag()})"
        return f"{kind}(strided({source.pointer}, {pitch}), {width})"

    def work(self) -> list[str]:
        lines = []
        synced = scratch_in_use = False
        for op in self.ops:
            # Whoever sees one of this task's words takes all of its reads to be over.
            if (isinstance(op, tile.StoreOp) and not synced) or (_uses_scratch(op) and scratch_in_use):
                lines.append("sync_compute_warps();")
            synced |= _uses_scratch(op) or isinstance(op, tile.StoreOp)
            if _uses_scratch(op):
                scratch_in_use = not isinstance(op, tile.ReductionOp | tile.ArgmaxOp)  # these end with a barrier
            lines += self.statement(op)
        return lines

    def statement(self, op: Operation) -> list[str]:
        if _is_inlined(op):
            return []
        if isinstance(op, tile.StoreOp):
            to = self.address(op.region)
            pitch, width = to.rows(shape_of(op.value))
            tag = f", {to.tag()}" if to.tagged else ""
            call = f"put<{to.shape[-1]}>(launch, " if to.view.puts else "store("
            return [f"{call}{self.names[op.value]}, strided({to.pointer}, {pitch}), {width}{tag});"]
        expression = self.expression(op)
        name = f"{op.name.removeprefix('mpk_tile.')}{len(self.names)}".replace("load", "loaded")
        if isinstance(op, tile.MatmulOp | tile.ExpertsOp):
            members = [f".of[{index}]" for index in range(len(op.products))]
        else:
            members = [".first", ".second"] if len(op.results) == 2 else [""]
        self.names |= {value: name + member for value, member in zip(op.results, members, strict=True)}
        return [f"const auto {name} = {expression};"]

    def expression(self, op: Operation) -> str:
        tiles = ", ".join(self.names[value] for value in op.operands if value in self.names)
        rows, columns = shape_of(op.results[0])
        match op:
            case tile.LoadOp() | tile.GatherOp():
                return f"load{self.loads.index(op)}.tile()"
            case tile.MapOp() | tile.ConstantOp():
                inputs: dict[SSAValue, str] = {}
                formula = self.formula(op, inputs)
                parameters = ", ".join(f"float {name}" for name in inputs.values()) or "float"
                arguments = ", ".join(self.names[value] for value in inputs) or f"columns<{rows}, {columns}>(0)"
                return f"map([{'layer' * ('layer' in formula)}]({parameters}) {{ return {formula}; }}, {arguments})"
            case tile.IndexedOp():
                return self.indexed(op)
            case tile.ColumnsOp():
                region = self.address(op.region)
                return f"columns<{rows}, {columns}>({region.start(-1)}, {region.extent(-1)})"
            case tile.ReductionOp() if columns <= NARROW_COLUMNS or shape_of(op.input)[1] > NARROW_COLUMNS:
                width = "" if columns == shape_of(op.input)[1] else f", {columns}"
                return f"reduce_rows<{'Sum' if isinstance(op, tile.SumOp) else 'Max'}{width}>({tiles})"
            case tile.RotateHalfOp() if columns <= NARROW_COLUMNS:
                return f"rotate_half<{op.turned // 2}>({tiles})"
            case tile.PadOp() if columns <= NARROW_COLUMNS:
                return f"pad<{columns}>({tiles}, {_literal(op.value.value.data)})"
            case tile.MatmulOp() if op.batched and rows <= MAX_ROWS and columns <= NARROW_COLUMNS:
                arguments = f"{self.in_place(op.input)}, {self.outputs(op)}{self.decoder(op)}"
                return f"{self.matmul(op)}::run(worker.ring, {arguments})"
            case tile.MatmulOp() if not op.batched and rows <= MAX_TILE_ROWS:
                return f"{self.matmul(op)}::run(worker.ring, {tiles}, {self.outputs(op)}{self.decoder(op)})"
            case tile.ExpertsOp() if rows <= MAX_ROWS and columns <= NARROW_COLUMNS:
                operands = f"{self.in_place(op.input)}, {tiles}" if op.batched else tiles
                return (
                    f"{self.experts(op)}::{'sum' if op.sums else 'spread'}(worker.ring, {operands}, {self.outputs(op)})"
                )
            case tile.TopKOp():
                return f"top_k<{columns}>({tiles}).{'second' if op.columns else 'first'}"
            case tile.AttentionOp() if shape_of(op.key)[1] in range(16, NARROW_COLUMNS + 1, 16) and op.stripes <= WARPS:
                return (
                    f"stripe{self.ops.index(op)}.attend(worker.ring, {tiles}, [](float dot) {{ return {_score(op)}; }})"
                )
            case tile.MergeOp() if columns <= NARROW_COLUMNS:
                return f"merge_stripes({tiles})"
            case tile.MergeHeadsOp() if columns <= NARROW_COLUMNS and columns % tile.QUAD == 0:
                regions = ", ".join(map(self.in_place, op.operands))
                return f"merge_heads<{rows}, {columns}, {shape_of(op.log_weights)[-1]}>({regions})"
            case tile.ArgmaxOp() if rows <= WARPS or shape_of(op.values)[1] <= NARROW_COLUMNS:
                return f"argmax({tiles})"
        raise UnsupportedError(f"{op.name} has no GPU form for a tile of {rows} by {columns}")

    def indexed(self, op: tile.IndexedOp) -> str:
        (rows, columns), indices = shape_of(op.result), op.at.data.results
        own = ["row", "column", "term"][: op.at.data.num_dims - len(self.indices)]
        names, head = [*self.indices, *own], f"[&]({', '.join(f'int {name}' for name in own)})"
        if isinstance(op, tile.IndexOp):
            return f"numbers<{rows}, {columns}>({head} {{ return {index_text(indices[0], names)}; }})"
        regions = list(map(self.address, op.operands))
        offsets = [region.offset_of(index) for region, index in zip(regions, indices, strict=True)]
        count = op.terms.value.data if isinstance(op, tile.DotOp) else columns
        quads = count % tile.QUAD == 0 and all(moves_in_quads(offset, len(names) - 1) for offset in offsets)
        pointers = ", ".join(
            f"{head} {{ return {region.pointer} + {index_text(offset, names)}; }}"
            for region, offset in zip(regions, offsets, strict=True)
        )
        kind = f"dot<{rows}, {columns}, {count}" if isinstance(op, tile.DotOp) else f"pick<{rows}, {columns}"
        return f"{kind}, {tile.QUAD if quads else 1}>({pointers})"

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
        source, shape = self.address(region), tile.as_matrix(shape_of(region)) or ()
        pitch, width = source.rows(shape)
        if source.encoding or width != str(shape[1]):
            raise UnsupportedError(
                f"@{source.view.grid.label} reads in place from a region that is encoded or cut short"
            )
        return f"strided<const {C_TYPES[element_of(region)]}>({source.pointer}, {pitch})"

    def experts(self, op: tile.ExpertsOp) -> str:
        sizes = (*shape_of(op.choices), batch_group(op), *shape_of(op.weights[0])[-3:], len(op.weights))
        return f"Experts<{', '.join(map(str, sizes))}>"

    def outputs(self, op: tile.MatmulOp | tile.ExpertsOp) -> str:
        first, *others = dict.fromkeys(self.address(weight).extent(-2) for weight in op.weights)
        for other in others:
            first = f"least({first}, {other})"
        return first

    def matmul(self, op: tile.MatmulOp) -> str:
        rows, columns = shape_of(op.products[0])
        sizes = f"{columns}, {op.terms}, {len(op.weights)}"
        kind = f"BatchMatmul<{rows}, {batch_group(op)}, {sizes}" if op.batched else f"Matmul<{sizes}"
        weights = [self.address(weight) for weight in op.weights]
        if not any(weight.encoding for weight in weights):
            return f"{kind}>"
        if any(
            weight.buffer is not weights[0].buffer or weight.view.sizes[-1] != weight.shape[-1] for weight in weights
        ):
            raise UnsupportedError("a matmul takes whole rows of one encoded weight")
        return f"{kind}, {str(weights[0].encoding).capitalize()}>"

    def decoder(self, op: tile.MatmulOp) -> str:
        weight = self.address(op.weights[0])
        if weight.buffer is None or weight.encoding is None or not ENCODINGS[weight.encoding].spills:
            return ""
        return f", {{{weight.base} + {weight.buffer.spills_offset}}}"

    def stripe(self, op: tile.AttentionOp) -> str:
        cache = self.address(op.stripe)
        _, _, heads, stripes = cache.shape
        position, slot = (f"*({self.address(region).pointer})" for region in (op.position, op.slot))
        where = ", ".join([cache.base, cache.start(0), cache.start(2), cache.start(3), position, slot])
        window = f", {op.window.value.data}" if op.window is not None else ""
        if op.window is not None and op.except_on is not None:
            where += ", " + _by_trip(op, str(op.window.value.data), "INT32_MAX")
        kind = f"CacheStripes<{op.stripes}, " if op.stripes > 1 else "CacheStripe<"
        return f"{kind}{heads}, {shape_of(op.queries)[1]}, {stripes}{window}>(launch, {where})"


def _score(op: tile.AttentionOp) -> str:
    """The base-2 logarithm of a position's weight."""
    scale = op.scale.value.data
    if op.softcap is None:
        return f"dot * {_literal(scale / math.log(2))}"
    cap = op.softcap.value.data
    return f"tanhf(dot * {_literal(scale / cap)}) * {_literal(cap / math.log(2))}"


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


def _uses_scratch(op: Operation) -> bool:
    """These ops also hold a barrier of all compute warps."""
    if isinstance(op, tile.ReductionOp | tile.ArgmaxOp):
        return shape_of(op.operands[0])[1] > NARROW_COLUMNS
    return isinstance(op, tile.MatmulOp | tile.ExpertsOp | tile.AttentionOp | tile.MergeOp | tile.DotOp)
