"""A model compiled and loaded on one device, in terms of token ids."""

from __future__ import annotations

import json
import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig
from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.passes import ModulePass

from mpk import stages, tuning
from mpk.dialects import program, task, tensor
from mpk.dialects.shapes import ceil_div, shape_of
from mpk.dialects.target import Target
from mpk.errors import Error, expect_integer
from mpk.importer.causal_lm import context_limit
from mpk.importer.checkpoint import experts_apart
from mpk.lowering.layout import KernelLayout
from mpk.notices import notice
from mpk.passes.grid_builder import path_of
from mpk.passes.resources import BLOCK_POSITIONS, MAX_ROWS
from mpk.passes.shard import Shard
from mpk.runtime import devices, gpu
from mpk.runtime.decoding import Decoder, InterpretedDecoder, Listener, Row
from mpk.runtime.emulator import EmulatorLauncher
from mpk.runtime.prefill import Prefiller
from mpk.runtime.ranks import Ranks
from mpk.runtime.stacked import Stacked
from mpk.runtime.state import State, cache_bytes_per_position, weight_bytes
from mpk.runtime.token_loop import DecodeKernel

BATCH_SIZES = (1, 2, 4, 8, 16, 32)
"""For batching there is a kernel for each of these below `rows`, and one for `rows` itself."""
DEFAULT_CONTEXT = 8192
WORKING_BYTES = 10**9
"""GPU memory left for prefill's activations, the kernel's buffers and the libraries."""
HOST_CACHE_BYTES = 2 * 10**9
"""With no GPU, a pool of pages takes no more than this, unless one context does."""
GB = 10**9


class Engine:
    def __init__(
        self,
        config: PreTrainedConfig,
        weights: Mapping[str, torch.Tensor],
        device: str,
        *,
        context: int | None = None,
        rows: int = 1,
        gpu_memory: float | None = None,
        target: Target | None = None,
        options: Sequence[ModulePass] = (),
        tuned: bool = True,
        batching: bool = False,
        cache_tokens: int | None = None,
        chunk: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`options` are passes that take the place of the pipeline's own of the same kind, and of a tuning record's.

        Without `batching` there is one kernel, and each slot has a whole context. With it there are smaller kernels
        too, and a `pool` of pages to `deal`, for `cache_tokens` or by default for as many as fit. With `ranks`,
        the model is split between them, and every process among them must make the same calls.
        """
        limit = context_limit(config)
        context = None if context is None else expect_integer("for this model, max_context", context, 1, limit)
        rows = expect_integer("max_batch", rows, 1, MAX_ROWS)
        if gpu_memory is not None and not (isinstance(gpu_memory, int | float) and 0 < gpu_memory < math.inf):
            raise Error(f"gpu_memory must be a positive number of GB, not {gpu_memory!r}")
        if gpu_memory is not None and device != "cuda":
            notice("gpu_memory has no effect on the %s", device)
        memory = devices.memory_of(device)
        self.device = device
        self.rows = rows
        target = target or (gpu.target_of(memory) if device == "cuda" else Target.named("h100"))
        together = ranks or Ranks()
        if ranks:
            target, options, tuned = target.shared_by(len(ranks.own)), [Shard(ranks.count), *options], False
            settings = json.dumps(config.to_dict() | {"_name_or_path": None}, sort_keys=True, default=str)
            ranks.agree(settings, "have different models; give all the same --model")
            given = device, target, options, context, rows, batching, cache_tokens, chunk
            ranks.agree(given, "have different options or kinds of GPU; give all the same")
        self.fused, rope = stages.fused(config, rows, target, options)
        function = program.entry_of(self.fused)
        self.vocabulary = shape_of(program.returned_by(function)[0])[1]
        self.context = context or min(limit, DEFAULT_CONTEXT)
        if device == "cuda":
            contexts = 1 if batching else rows
            self.context = fitting_context(function, contexts, self.context, context is not None, gpu_memory)
        self.context = min(together.numbers(self.context))
        pages = rows * ceil_div(self.context, BLOCK_POSITIONS)
        if batching:
            cache_tokens = cache_tokens or max(self.context, cache_room(function, device, gpu_memory))
            pages = min(pages, *together.numbers(ceil_div(cache_tokens, BLOCK_POSITIONS)))
        # An idle row still writes a key and a value, so each row has a page of its own before the pool.
        self.pool = range(rows, rows + pages) if batching else range(pages)
        positions = pages * BLOCK_POSITIONS
        sizes = weight_bytes(function) / GB, cache_bytes_per_position(function) * positions / GB, positions
        notice(
            "context %d, batch %d: %.2f GB of weights, %.2f GB of KV cache for %d tokens", self.context, rows, *sizes
        )
        if ranks:
            notice("those sizes are for each of %d ranks%s", ranks.count, _left_whole(function))
        self.options = [
            *(tuning.load(self.tuning_record, self.context) if tuned and device == "cuda" else ()),
            *options,
        ]
        self.tables = rope.compute(self.context)
        if weight_bytes(function) > GB:
            notice("loading the weights")
        began = time.perf_counter()
        apart = experts_apart(weights) if ranks else {}
        sources = ChainMap[str, torch.Tensor | Stacked](self.tables, apart, weights)  # type: ignore[arg-type]
        self.state = State(sources, memory, rows, self.context, self.pool.stop, ranks)
        self.state.load(function)
        marks = [(name, mark) for name, mark in sorted(self.state.marks.items()) if name not in self.tables]
        together.agree(marks, "have different weights; give all the same --model")
        self.state.sources = {}
        self.loading_seconds = time.perf_counter() - began
        smaller = [size for size in BATCH_SIZES if size < rows and batching and device != "cpu"]
        *decoders, self.decoder = self._compile_each([*map(self._with_rows, smaller), self.fused], self.options)
        self._smaller = dict(zip(smaller, decoders, strict=True))
        self.prefiller = Prefiller(function, self.state, chunk)
        if batching:
            Engine.deal(self, [self.pool[: self.state.page_table.shape[1]]])
            self.prefiller.warm_up(0)

    @property
    def tuning_record(self) -> Path:
        return tuning.record_path(program.entry_of(self.fused), torch.cuda.get_device_name())

    def compile(self, options: Sequence[ModulePass] = ()) -> Decoder:
        """Another decoder on the same weights and cache."""
        return self._compile_each([self.fused], options)[0]

    def in_use(self) -> AbstractContextManager[object]:
        """Makes the engine's GPU the calling thread's, if it has one."""
        return torch.cuda.device(self.state.device if self.device == "cuda" else -1)

    def deal(self, pages: Sequence[Sequence[int]]) -> None:
        """Gives the first slots these pages. All other entries lead to their row's own page, never to a request's."""
        table = np.empty(self.state.page_table.shape, np.int32)
        table[:] = np.arange(self.rows)[:, None]
        for entries, own in zip(table, pages, strict=False):
            entries[: len(own)] = own
        self.state.page_table.copy_(torch.from_numpy(table))

    def prefill(self, tokens: Sequence[int], start: int) -> None:
        """One chunk, into the first slot."""
        self.prefiller.run_chunk(tokens, start, 0)

    def decode(
        self, rows: Sequence[Row], stop_tokens: Sequence[int], listener: Listener | None = None
    ) -> list[list[int]]:
        """One launch of the smallest kernel that holds `rows`, which are in the first slots."""
        size, decoder = self._smallest(len(rows))
        idle = [Row(0, 0, slot, 0) for slot in range(len(rows), size)]
        return decoder.generate([*rows, *idle], stop_tokens, listener)

    def start(
        self, prompts: Sequence[Sequence[int]], wanted: Sequence[int], goes_on: Callable[[], bool] = lambda: True
    ) -> list[Row]:
        """Prefills all but each prompt's last token, which the decode step takes. Spare and cancelled rows idle."""
        rows = [Row(0, 0, slot, 0) for slot in range(self.rows)]
        for slot, (prompt, count) in enumerate(zip(prompts, wanted, strict=True)):
            if count and self.prefiller.run(prompt[:-1], slot, goes_on):
                rows[slot] = Row(prompt[-1], len(prompt) - 1, slot, count)
        return rows

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        wanted: Sequence[int],
        stop_tokens: Sequence[int] = (),
        listener: Listener | None = None,
    ) -> list[list[int]]:
        rows = self.start(prompts, wanted, lambda: listener is None or listener([[] for _ in range(self.rows)]))
        if not any(row.wanted for row in rows):
            return [[] for _ in prompts]
        return self.decoder.generate(rows, stop_tokens, listener)[: len(prompts)]

    def logits(self, sequences: Sequence[Sequence[int]], prefilled: int = 0) -> torch.Tensor:
        """[sequence, position, vocabulary] from position `prefilled` on, for sequences of one length."""
        for slot, sequence in enumerate(sequences):
            self.prefiller.run(sequence[:prefilled], slot)
        size, decoder = self._smallest(len(sequences))
        slots = torch.arange(size, dtype=torch.int32)
        steps = []
        for position in range(prefilled, len(sequences[0])):
            tokens = [sequence[position] for sequence in sequences]
            spare = [0] * (size - len(tokens))
            columns = ([*tokens, *spare], [*[position] * len(tokens), *spare])
            logits, _ = decoder(*(torch.tensor(column, dtype=torch.int32) for column in columns), slots)
            steps.append(logits[: len(sequences)].cpu())
        return torch.stack(steps, dim=1)

    def release(self) -> None:
        """Drops the weights and the cache now, though a traceback may keep this object for long."""
        for name in ("decoder", "_smaller", "prefiller"):
            vars(self).pop(name, None)
        self.state.tensors.clear()

    def _smallest(self, rows: int) -> tuple[int, Decoder]:
        return next((entry for entry in self._smaller.items() if entry[0] >= rows), (self.rows, self.decoder))

    def _with_rows(self, rows: int) -> ModuleOp:
        module = self.fused.clone()
        program.entry_of(module).attributes[task.ROWS] = IntegerAttr(rows, i64)
        return module

    def _compile_each(self, modules: Sequence[ModuleOp], options: Sequence[ModulePass]) -> list[Decoder]:
        """All with the same options: those that split a sum would make a request's bits depend on its batch."""
        if self.device == "cpu":
            return [InterpretedDecoder(program.entry_of(module), self.state) for module in modules]
        programs, builds = [], []
        with ThreadPoolExecutor() as threads:
            for module in reversed(modules):  # the largest is the slowest to build, and the likeliest to be refused
                programs.append(stages.scheduled(module, options))
                if len(modules) > 1:
                    builds.append(threads.submit(self._build, *programs[-1]))
        for build in builds:
            build.result()
        return [DecodeKernel(module, self.state, source) for module, source in reversed(programs)]

    def _build(self, module: ModuleOp, source: str) -> None:
        """Only fills the compile cache: PyCUDA can unload a kernel only on the thread that loaded it."""
        if self.device == "cuda":
            gpu.compile_source(source, Target.of(module).arch)
        else:
            EmulatorLauncher(source, KernelLayout(module))


def _left_whole(function: func.FuncOp) -> str:
    weights = [op.weight.owner for op in function.walk() if isinstance(op, tensor.Projection)]
    whole = [name for op in weights if isinstance(op, tensor.WeightOp) and not op.shard for name in op.names]
    names = dict.fromkeys(path_of(name.removesuffix(".weight"))[-1] for name in whole)
    return f"; each has the whole of {', '.join(names)}" if names else ""


def _available_bytes(limit_gb: float | None) -> int:
    torch.cuda.empty_cache()
    return min(torch.cuda.mem_get_info()[0], int(limit_gb * GB) if limit_gb is not None else 2**63)


def cache_room(function: func.FuncOp, device: str, limit_gb: float | None) -> int:
    """The tokens of KV cache that there is memory for."""
    spare = HOST_CACHE_BYTES
    if device == "cuda":
        spare = _available_bytes(limit_gb) - weight_bytes(function) - WORKING_BYTES
    return spare // max(cache_bytes_per_position(function), 1)


def fitting_context(function: func.FuncOp, rows: int, context: int, required: bool, limit_gb: float | None) -> int:
    """`context`, or less if it is not required and the GPU has no room for `rows` of them."""
    available = _available_bytes(limit_gb)
    weights, per_position = weight_bytes(function), cache_bytes_per_position(function) * rows
    room = (available - weights - WORKING_BYTES) // per_position // BLOCK_POSITIONS * BLOCK_POSITIONS
    if room <= 0:
        raise Error(
            f"the model is too large for the GPU: it needs {weights / GB:.1f} GB for weights and "
            f"{WORKING_BYTES / GB:.0f} GB to work in, and {available / GB:.1f} GB are available; "
            "use a smaller model, free the GPU's memory, or run on the CPU"
        )
    if required and room < context:
        raise Error(
            f"a context of {context} needs {per_position * context / GB:.1f} GB of KV cache, which does not fit "
            f"beside the weights in {available / GB:.1f} GB; ask for a max_context of at most {room}"
        )
    return min(context, room)
