"""A kernel's layers, compiled and loaded: what one call does."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from xdsl.dialects import func
from xdsl.passes import ModulePass

from mpk.common.errors import Error
from mpk.dialects import loop, program
from mpk.dialects.symbols import SymbolOp
from mpk.dialects.target import Target
from mpk.engine.building import cached_ir
from mpk.layers.graph import Graph
from mpk.runtime.distributed.ranks import Ranks
from mpk.runtime.interpret.decoding import InterpretedDecoder, Row
from mpk.runtime.launch import devices
from mpk.runtime.launch.kernel import Kernel
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state import paged_cache
from mpk.runtime.state.storage import State, is_cache, symbols_in

DIFFERENT_LAYERS = "have different layers, sizes or options; build the same kernel in every rank"
CHUNK_POSITIONS = 1024
"""Bounds the memory that a copy of a cache takes on its way."""


class Caches:
    """Copies between attached KV caches, [request, position, head, size], and a kernel's paged ones.

    All layers of a loop go at once, since a call's cost on the host is in the number of torch ops.
    """

    def __init__(self, function: func.FuncOp, state: State, attached: Mapping[str, list[torch.Tensor]]) -> None:
        """`attached` has the keys and the values for each cache's name."""
        self.page_table = state.page_table.long()
        self.blocks = [
            (
                # [page, half, position % 8, layer, key or value, head, size / 8, 8]
                state[op].permute(1, 4, 6, 0, 3, 2, 5, 7),
                [tensor for (name,) in op.recipe.sources_by_layer() for tensor in attached[name]],
            )
            for op in symbols_in(function)
            if is_cache(op)
        ]

    def copy_in(self, row: int, stop: int) -> None:
        for chunk, places in self._chunks(row, 0, stop):
            for paged, attached in self.blocks:
                entries = torch.stack([tensor[row, chunk] for tensor in attached], dim=1)
                paged[places] = entries.to(paged).view(-1, *paged.shape[3:])

    def copy_out(self, row: int, start: int, stop: int) -> None:
        for chunk, places in self._chunks(row, start, stop):
            for paged, attached in self.blocks:
                entries = paged[places].flatten(4).flatten(1, 2).transpose(0, 1).contiguous()
                torch._foreach_copy_([tensor[row, chunk] for tensor in attached], entries.unbind())

    def _chunks(self, row: int, start: int, stop: int) -> Iterator[tuple[slice, tuple[torch.Tensor, ...]]]:
        for first in range(start, stop, CHUNK_POSITIONS):
            last = min(first + CHUNK_POSITIONS, stop)
            positions = torch.arange(first, last, device=self.page_table.device)
            yield slice(first, last), paged_cache.places(self.page_table[row], positions)


class Loaded:
    def __init__(self, graph: Graph, device: str, length: int, options: Sequence[ModulePass], ranks: Ranks) -> None:
        """`graph` is fused already, and `length` bounds the sequences."""
        function = program.entry_of(graph.module)
        self.graph, self.vocabulary = graph, graph.vocabulary
        self.rows = program.rows_of(function)
        self.loops = loop.loop_of(function) is not None
        # A token loop never embeds the last token of a sequence.
        self.context = min([length - self.loops, *graph.lengths])
        # The names of weights may differ from rank to rank.
        layers = [
            (op.name, op.result_types, None if isinstance(op, SymbolOp) else op.properties)
            for op in function.body.walk()
        ]
        ranks.agree((device, Target.of(graph.module), self.rows, self.context, options, layers), DIFFERENT_LAYERS)
        memory = devices.memory_of(device)
        self.state = state = State(graph.weights, memory, self.rows, max(self.context, 1), None, ranks)
        self.executor: InterpretedDecoder | Kernel
        # The schedule comes first: if it is refused, no attached tensor has moved.
        scheduled = None if device == "cpu" else cached_ir.scheduled(graph.module, options)
        graph.weights.load(function, state)
        if scheduled is None:
            self.executor = InterpretedDecoder(function, state)
        else:
            self.executor = (DecodeKernel if self.loops else Kernel)(scheduled[0], state, scheduled[1])
        attached = {name: [handle.memory for handle in pair] for name, pair in graph.caches.items()}
        self.caches = Caches(function, state, attached)

    def __call__(self, step: torch.Tensor, tokens: torch.Tensor, stop_tokens: Sequence[int]) -> None:
        self.graph.weights.refresh()
        if self.vocabulary is None and not self.caches.blocks:
            return self._run_once([Row(0, 0, slot, 1) for slot in range(self.rows)])
        rows = self._rows_at(step.flatten().expand(self.rows).tolist(), tokens)
        for row in rows:
            self.caches.copy_in(row.slot, row.position)
        if not self.loops:
            return self._run_once(rows)
        assert isinstance(self.executor, InterpretedDecoder | DecodeKernel)
        made = self.executor.generate(rows, stop_tokens) if any(row.wanted for row in rows) else [[] for _ in rows]
        for row, new in zip(rows, made, strict=True):
            if new:
                self.caches.copy_out(row.slot, row.position, row.position + len(new))
                tokens[row.slot, row.position + 1 : row.position + 1 + len(new)] = torch.tensor(new)
                for output in self.graph.outputs():
                    output.memory[torch.unravel_index(torch.tensor(row.slot), output.dims)] = new[-1]
        counts = [len(new) for new in made]
        step += max(counts) if step.numel() == 1 else torch.tensor(counts).to(step).view_as(step)

    def _rows_at(self, positions: list[int], tokens: torch.Tensor) -> list[Row]:
        rows = []
        last = self.context - (not self.loops)
        for slot, position in enumerate(positions):
            if not 0 <= position <= last:
                raise Error(
                    f"step is {position}, but tokens, max_seq_length, the caches and the RoPE tables allow 0 to {last}"
                )
            if position == self.context:
                rows.append(Row(0, 0, slot, 0))
                continue
            token = int(tokens[slot, position])
            if self.vocabulary is not None and not 0 <= token < self.vocabulary:
                raise Error(f"tokens[{slot}, {position}] is {token}, but the embedding has {self.vocabulary} rows")
            rows.append(Row(token if self.vocabulary else 0, position, slot, self.context - position))
        return rows

    def _run_once(self, rows: list[Row]) -> None:
        device = self.state.device
        indices = torch.tensor([row[:3] for row in rows], dtype=torch.int32, device=device).T
        inputs = [handle.memory[:, order].to(device, torch.bfloat16) for handle, order in self.graph.inputs]
        for output, result in zip(self.graph.outputs(), self.executor(*indices, *inputs), strict=True):
            output.memory.copy_(result.view(output.dims))
        for row in rows:
            self.caches.copy_out(row.slot, row.position, row.position + 1)
