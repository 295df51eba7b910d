"""A model compiled and loaded on one device, in terms of token ids."""

from __future__ import annotations

import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedConfig
from xdsl.dialects import func
from xdsl.passes import ModulePass

from mpk import stages, tuning
from mpk.dialects import program
from mpk.dialects.shapes import shape_of
from mpk.dialects.target import Target
from mpk.errors import Error, expect_integer
from mpk.importer.causal_lm import context_limit
from mpk.notices import notice
from mpk.passes.resources import BLOCK_POSITIONS, MAX_ROWS
from mpk.runtime import devices, gpu
from mpk.runtime.decoding import Decoder, InterpretedDecoder, Listener, Row, prefill
from mpk.runtime.state import State, cache_bytes_per_position, weight_bytes
from mpk.runtime.tensor_interpreter import TensorInterpreter
from mpk.runtime.token_loop import DecodeKernel

DEFAULT_CONTEXT = 8192
WORKING_BYTES = 10**9
"""GPU memory left for prefill's activations, the kernel's buffers and the libraries."""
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
    ) -> None:
        """`options` are passes that take the place of the pipeline's own of the same kind, and of a tuning record's."""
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
        self.fused, rope = stages.fused(config, rows, target, options)
        function = program.entry_of(self.fused)
        self.vocabulary = shape_of(program.returned_by(function)[0])[1]
        self.context = context or min(limit, DEFAULT_CONTEXT)
        if device == "cuda":
            self.context = fitting_context(function, rows, self.context, context is not None, gpu_memory)
        sizes = weight_bytes(function) / GB, cache_bytes_per_position(function) * self.context * rows / GB
        notice("context %d, batch %d: %.2f GB of weights, %.2f GB of KV cache", self.context, rows, *sizes)
        self.options = [
            *(tuning.load(self.tuning_record, self.context) if tuned and device == "cuda" else ()),
            *options,
        ]
        self.tables = rope.compute(self.context)
        began = time.perf_counter()
        self.state = State(ChainMap(self.tables, weights), memory, rows, self.context)  # type: ignore[arg-type]
        self.state.load(function)
        self.state.sources = {}
        self.loading_seconds = time.perf_counter() - began
        self.decoder = self.compile(self.options)
        self.prefiller = TensorInterpreter(function, self.state, results=False)

    @property
    def tuning_record(self) -> Path:
        return tuning.record_path(program.entry_of(self.fused), torch.cuda.get_device_name())

    def compile(self, options: Sequence[ModulePass] = ()) -> Decoder:
        """Another decoder on the same weights and cache."""
        if self.device == "cpu":
            return InterpretedDecoder(program.entry_of(self.fused), self.state)
        module, source = stages.scheduled(self.fused, options)
        return DecodeKernel(module, self.state, source)

    def start(
        self, prompts: Sequence[Sequence[int]], wanted: Sequence[int], goes_on: Callable[[], bool] = lambda: True
    ) -> list[Row]:
        """Prefills all but each prompt's last token, which the decode step takes. Spare and cancelled rows idle."""
        rows = [Row(0, 0, slot, 0) for slot in range(self.rows)]
        for slot, (prompt, count) in enumerate(zip(prompts, wanted, strict=True)):
            if count and prefill(self.prefiller, prompt[:-1], slot, goes_on):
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
            prefill(self.prefiller, sequence[:prefilled], slot)
        slots = torch.arange(self.rows, dtype=torch.int32)
        steps = []
        for position in range(prefilled, len(sequences[0])):
            tokens = [sequence[position] for sequence in sequences]
            spare = [0] * (self.rows - len(tokens))
            columns = ([*tokens, *spare], [*[position] * len(tokens), *spare])
            logits, _ = self.decoder(*(torch.tensor(column, dtype=torch.int32) for column in columns), slots)
            steps.append(logits[: len(sequences)].cpu())
        return torch.stack(steps, dim=1)

    def release(self) -> None:
        """Drops the weights and the cache now, though a traceback may keep this object for long."""
        del self.decoder, self.prefiller
        self.state.tensors.clear()


def fitting_context(function: func.FuncOp, rows: int, context: int, required: bool, limit_gb: float | None) -> int:
    """`context`, or less if it is not required and the GPU has no room for it."""
    torch.cuda.empty_cache()
    available = min(torch.cuda.mem_get_info()[0], int(limit_gb * GB) if limit_gb is not None else 2**63)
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
