"""A model compiled and loaded on one device, in terms of token ids."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mpk.checkpoint.checkpoint import experts_apart
from mpk.checkpoint.heads import DrafterCheckpoint
from mpk.common.errors import Error, expect_integer
from mpk.common.notices import notice
from mpk.dialects import program, tensor
from mpk.dialects.target import Target
from mpk.dialects.types import shape_of
from mpk.dialects.worker import BLOCK_POSITIONS, MAX_BATCH
from mpk.engine.building import cached_ir, kernels, tuning
from mpk.engine.building.cache_format import Scales, scale_weights
from mpk.engine.building.memory_budget import GB, Budget
from mpk.engine.follower import Follower
from mpk.engine.rope_rows import RopeRows
from mpk.engine.saved.program import SavedProgram
from mpk.engine.scoring import Scorer
from mpk.engine.step_rows import step_rows
from mpk.frontend.causal_lm.rope import RopeTables, context_limit
from mpk.frontend.causal_lm.skeleton import Architecture, config_of
from mpk.frontend.causal_lm.trace import DecodeStep
from mpk.passes.tensor.drafting import DraftPass
from mpk.passes.tensor.shard import Shard
from mpk.passes.tiling.grid_builder import path_of
from mpk.runtime.distributed.ranks import Ranks
from mpk.runtime.interpret.decoding import IDLE, InterpretedDecoder, Listener, Row, Segment
from mpk.runtime.interpret.processing import Score
from mpk.runtime.launch import devices, gpu
from mpk.runtime.launch.draft_loop import DraftKernel
from mpk.runtime.launch.token_loop import DecodeKernel, Decoder
from mpk.runtime.prefill.prefiller import CHUNK, Prefiller
from mpk.runtime.state import copies
from mpk.runtime.state.copies import Held
from mpk.runtime.state.page_table import NO_SNAPSHOT, PageTable, Run, rings
from mpk.runtime.state.storage import State, weight_bytes
from mpk.runtime.weights.stacked import Stacked

EARLY_SIZES = 3
"""For a batch of one, so many of the kernels for prompts are built at the start, if there are cores to spare."""


@dataclass(frozen=True)
class EngineOptions:
    context: int | None = None
    """By default the model's limit, or what fits."""
    rows: int = 1
    gpu_memory: float | None = None
    target: Target | None = None
    """By default the GPU that is present, or else an H100."""
    passes: Sequence[ModulePass] = ()
    """Each takes the place of the pipeline's own of the same kind, and of a tuning record's."""
    tuned: bool = True
    batching: bool = False
    """Without it one kernel decodes, and each slot has a whole context. With it there are smaller kernels too, and
    a pool of pages."""
    cache_tokens: int | None = None
    """What that pool holds; by default as many as fit."""
    window_tokens: int | None = None
    """The same for the layers that keep only a window."""
    snapshots: int | None = None
    """The same for copies of recurrent state."""
    chunk: int | None = None
    """The tokens in one pass of torch's prefill."""
    draft: DraftPass | None = None
    drafter: DrafterCheckpoint | None = None
    """The model that `draft` calls, if any. Its weights must be among the engine's."""
    cache_scales: Scales = ()

    def check(self, device: str, context_limit: int) -> None:
        if self.context is not None:
            expect_integer("for this model, max_context", self.context, 1, context_limit)
        expect_integer("max_batch", self.rows, 1, MAX_BATCH)
        if self.gpu_memory is not None:
            if not (isinstance(self.gpu_memory, int | float) and 0 < self.gpu_memory < math.inf):
                raise Error(f"gpu_memory must be a positive number of GB, not {self.gpu_memory!r}")
            if device != "cuda":
                notice("gpu_memory has no effect on the %s", device)


class Engine:
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, torch.Tensor],
        device: str,
        options: EngineOptions,
        ranks: Ranks | None = None,
        saved: SavedProgram | None = None,
    ) -> None:
        """With `ranks`, the model is split between them, and every process among them must make the same calls.

        A `saved` program, which the caller has checked, takes the place of the compiler and its options.
        """
        limit, drafter = context_limit(config_of(architecture)), options.drafter
        limit = min(limit, drafter.context) if drafter and drafter.context else limit
        if drafter and ranks:
            raise Error(f"{drafter.title} cannot be split over ranks; use one GPU, or the drafter 'ngram'")
        options.check(device, limit)
        self.device, self.rows = device, int(options.rows)
        self.passes = [Shard(ranks.count), *options.passes] if ranks else list(options.passes)
        self.fused, self.rope, draft_step = self._import(architecture, options, ranks, saved)
        outdated = kernels.allow_drafts(options.draft, self.fused, draft_step)
        self.function = program.entry_of(self.fused)
        drafting = kernels.all_with_drafts(self.fused, options.draft, draft_step, device)
        self.whole = program.entry_of(drafting[max(drafting)]) if drafting else self.function
        """A function whose kernel has all weights and caches, a drafter's too."""
        self.vocabulary = shape_of(program.returned_by(self.function)[0])[1]
        self._batch_sizes = kernels.batch_sizes(self.rows) if options.batching and device != "cpu" else [self.rows]
        self.segment_sizes = (saved.segment_sizes if saved else kernels.segment_sizes)(self.fused, device)
        """The rows of the kernels that take prompts. If there are none, torch prefills."""
        self.draft_width = options.draft.width if options.draft else 1
        self.budget, everyone = self._budget(options), ranks or Ranks()
        self.context = min(everyone.numbers(self.budget.context(limit, options.context and int(options.context))))
        given = options.cache_tokens, options.window_tokens, options.snapshots
        self.plan = self.budget.plan(self.context, everyone, *given)
        self.pool = self.plan.pages
        self._announce_sizes(ranks)
        if options.tuned and device == "cuda" and not (ranks or saved):
            self.passes[:0] = tuning.load(self.tuning_record, self.context)
        if saved:  # the kernels that it lacks must add in the same order
            self.passes[:0] = saved.passes()
        self.cache_scales = scale_weights(self.whole, options.cache_scales)
        self.rope_rows = RopeRows(self.rope, self.context)
        self._program, self._chunk = None if outdated else saved, options.chunk
        pending = self._start_building(self._first_sizes(options.batching, bool(ranks or saved)))
        drafters = self._start_drafting(drafting, options.draft)
        self.state, self.loading_seconds = self._load_weights(weights, ranks)
        self._decoders = self._load(pending)
        self._drafters = drafters()
        self.has_head, self.follower = bool(drafter and not drafter.alone), None
        if draft_step and not self.has_head:
            self.follower = Follower(
                program.entry_of(draft_step), self.state, self._drafters.pop(kernels.FOLLOWER, None)
            )
        self._scorer = Scorer(partial(kernels.build_scoring, self.fused, self.passes, device), self.state)
        self.waits_for_masks = ranks is None
        """Ranks could disagree on whether a mask came in time, so theirs are made before a launch."""
        self.decoder: Decoder = self._decoders.pop(self.rows, None) or InterpretedDecoder(self.function, self.state)
        self._latest = self.decoder
        self.host_pages = self.budget.host_pages(len(self.state.ranks.own))
        """The most that `save_held` may hold."""
        self._saved: dict[int, list[torch.Tensor]] = {}
        if options.batching:
            spare = range(self.pool.start)
            self._page_table = PageTable(self.state.page_table, spare)
            self._window_table = PageTable(self.state.window_table, spare) if self.plan.window else None
            self._snapshot_table = PageTable(self.state.snapshot_table, [NO_SNAPSHOT]) if self.plan.snapshots else None
            Engine.set_page_table(self, [self.pool[: self.state.page_table.shape[1]]])
            if not self.segment_sizes:
                self.prefiller.warm_up(0)

    def _first_sizes(self, batching: bool, all_now: bool) -> list[int]:
        """A kernel for prompts is otherwise built when it is first needed, which would hold up a batch's others."""
        if self.device != "cuda" or not batching:
            return [] if self.device == "cpu" else self._batch_sizes
        count = None if all_now or self.rows > 1 else min(EARLY_SIZES, kernels.cores() - 1)
        return sorted({*self._batch_sizes, *self.segment_sizes[:count]})

    def _import(
        self, architecture: Architecture, options: EngineOptions, ranks: Ranks | None, saved: SavedProgram | None
    ) -> tuple[ModuleOp, RopeTables, ModuleOp | None]:
        if saved:
            rope = DecodeStep(architecture, options.drafter.module() if options.drafter else None).rope
            return kernels.with_rows(saved.fused, self.rows), rope, saved.draft_step
        present = gpu.target_of(devices.memory_of("cuda")) if self.device == "cuda" else Target.named("h100")
        target = options.target or present
        if not ranks:
            return cached_ir.with_drafter(architecture, self.rows, target, self.passes, options.drafter)
        different_models = "have different models; give all the same --model"
        ranks.agree(cached_ir.settings_of(config_of(architecture)), different_models)
        given = self.device, target, replace(options, gpu_memory=None)
        ranks.agree(given, "have different options or kinds of GPU; give all the same")
        fused, rope = cached_ir.fused(architecture, self.rows, target.shared_by(len(ranks.own)), self.passes)
        ranks.agree(str(fused), different_models)
        return fused, rope, None

    def _budget(self, options: EngineOptions) -> Budget:
        # A kernel that is not wide cannot leave a row out. Such a row gets a slot and a page that no request has.
        narrow = [size for size in self._batch_sizes if size not in self.segment_sizes]
        idle = max(narrow) if options.batching else 0
        widest = max(*self.segment_sizes or [options.chunk or CHUNK], self.draft_width)
        return Budget(self.whole, self.device, self.rows, options.gpu_memory, options.batching, idle, widest)

    def _announce_sizes(self, ranks: Ranks | None) -> None:
        plan, state = self.plan, self.budget.state_bytes(self.plan) / GB
        sizes = weight_bytes(self.whole) / GB, self.budget.cache_bytes(plan) / GB, len(self.pool) * BLOCK_POSITIONS
        notice(
            "context %d, batch %d: %.2f GB of weights, %.2f GB of KV cache for %d tokens%s%s",
            self.context,
            self.rows,
            *sizes,
            f" ({len(plan.window_pages) * BLOCK_POSITIONS} in layers with a window)" if plan.window else "",
            f", {state:.2f} GB of recurrent state with {len(plan.snapshots or ())} snapshots" if state else "",
        )
        if ranks:
            notice("those sizes are for each of %d ranks%s", ranks.count, _left_whole(self.function))

    def _load_weights(self, weights: Mapping[str, torch.Tensor], ranks: Ranks | None) -> tuple[State, float]:
        if weight_bytes(self.whole) > GB:
            notice("loading the weights")
        began = time.perf_counter()
        apart = experts_apart(weights) if ranks else {}
        tables = self.rope_rows.tables
        sources = ChainMap[str, torch.Tensor | Stacked](tables, self.cache_scales, apart, weights)  # type: ignore[arg-type]
        slots, windows = self.rows + self.budget.idle, self.plan.window_pages.stop if self.plan.window else None
        memory = devices.memory_of(self.device)
        state = State(sources, memory, slots, self.context, self.pool.stop, ranks, windows, self.plan.snapshots)
        state.load(self.whole)
        marks = [(name, mark) for name, mark in sorted(state.marks.items()) if name not in tables]
        state.ranks.agree(marks, "have different weights; give all the same --model")
        state.sources = {}
        return state, time.perf_counter() - began

    @property
    def tuning_record(self) -> Path:
        return tuning.record_path(self.function, torch.cuda.get_device_name())

    @cached_property
    def prefiller(self) -> Prefiller:
        return Prefiller(self.function, self.state, self._chunk)

    def size_for(self, rows: int) -> int:
        """The smallest kernel for prompts with so many rows. If it must be built, spare cores build smaller ones."""
        size = next(size for size in self.segment_sizes if size >= rows)
        if size != self.rows and size not in self._decoders:
            spare = kernels.cores() - 1 if self.device == "cuda" and self.state.ranks.count == 1 else 0
            self.load_kernels([each for each in self._missing() if each <= size][-1 - spare :])
        return size

    def load_kernels(self, sizes: Sequence[int] | None = None) -> None:
        """By default all that are missing."""
        self._decoders |= self._load(self._start_building(self._missing() if sizes is None else sizes))

    def compile(self, options: Sequence[ModulePass] = ()) -> Decoder:
        """Another decoder on the same weights and cache."""
        if self.device == "cpu":
            return InterpretedDecoder(self.function, self.state)
        return self._load(kernels.start_building(self.fused, [self.rows], options, self.device))[self.rows]

    def in_use(self) -> AbstractContextManager[object]:
        """Makes the engine's GPU the calling thread's, if it has one."""
        return torch.cuda.device(self.state.device if self.device == "cuda" else -1)

    def set_page_table(
        self, pages: Sequence[Sequence[int]], windows: Sequence[Run] | None = None, snapshots: Sequence[Run] = ()
    ) -> None:
        """By slot. Without `windows`, those slots get equal shares of that pool, as rings."""
        self._page_table.set([Run(0, own if isinstance(own, list) else list(own)) for own in pages])
        if self._window_table:
            self._window_table.set(rings(self.plan.window_pages, list(map(len, pages))) if windows is None else windows)
        if self._snapshot_table:
            self._snapshot_table.set(snapshots)

    def copy_held(self, source: Held, target: Held) -> None:
        copies.copy(self.state, source, target)

    def save_held(self, name: int, held: Held) -> None:
        self._saved[name] = copies.to_host(self.state, held)

    def restore_held(self, name: int, held: Held | None) -> None:
        """Drops the copy, once it has written it to any place that is given."""
        saved = self._saved.pop(name)
        if held:
            copies.from_host(self.state, saved, held)

    def prefill(self, piece: Segment, length: int) -> None:
        """A piece of a prompt of `length` on its own, so that RoPE's tables can be that prompt's meanwhile."""
        with self.rope_rows.in_one_pass(self.state, piece.position, piece.position + len(piece.tokens), length):
            if self.segment_sizes:
                self._decoder_of(self.size_for(len(piece.tokens))).generate([], (), None, [piece])
            else:
                self.prefiller.run_chunk(piece.tokens, piece.position, piece.slot)

    def scoring_rows(self, patience: float | None) -> int:
        """The most tokens that `score` takes, or 0 if its kernel is still being built after so many seconds."""
        if not self.segment_sizes:
            return self.prefiller.scored_chunk
        return kernels.scoring_rows(self.device) if self._scorer.is_ready(patience) else 0

    def score(self, piece: Segment, targets: Sequence[int], alternatives: int, length: int) -> list[Score]:
        """As `prefill`, with the score of the target that follows each token."""
        with self.rope_rows.in_one_pass(self.state, piece.position, piece.position + len(piece.tokens), length):
            if self.segment_sizes:
                return self._scorer.score(piece, targets, alternatives)
            return self.prefiller.score_chunk(piece.tokens, piece.position, piece.slot, targets, alternatives)

    def decode(
        self,
        rows: Sequence[Row],
        stop_tokens: Sequence[int],
        listener: Listener | None = None,
        segments: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """One launch of the smallest kernel that holds them. With `segments`, that is one step.

        Rows that bring their histories get drafts, for which `drafting_batch` must have room.
        """
        spans = ((segment.position, len(segment.tokens)) for segment in segments)
        self.rope_rows.prepare(self.state, chain(((row.position, row.wanted) for row in rows), spans))
        if segments:
            self._latest = self._decoder_of(self.size_for(len(rows) + sum(len(each.tokens) for each in segments)))
        elif any(row.history is not None for row in rows):
            self._latest = self._drafters[self.drafting_batch(len(rows))]
        else:
            size, spare = self._batch_for(len(rows)), self._first_idle
            idle = range(spare + len(rows), spare + (0 if size in self.segment_sizes else size))
            self._latest, rows = self._decoder_of(size), [*rows, *(Row(0, 0, slot, 0) for slot in idle)]
        return self._latest.generate(rows, stop_tokens, listener, segments)

    def drafting_batch(self, rows: int) -> int:
        """The smallest batch with drafts that holds so many requests, or 0."""
        return min((batch for batch in self._drafters if batch >= rows), default=0)

    def steps_so_far(self, made: list[list[int]]) -> list[int]:
        """How many the latest `decode` has taken to make each row's tokens."""
        return self._latest.steps_so_far(made)

    def scores(self, row: int, start: int, stop: int) -> list[Score]:
        """Of those of a row's tokens in the latest `decode`."""
        return self._latest.scores(row, start, stop)

    def start(
        self, prompts: Sequence[Sequence[int]], wanted: Sequence[int], goes_on: Callable[[], bool] = lambda: True
    ) -> list[Row]:
        """Prefills all but each prompt's last token, which the decode step takes. Spare and cancelled rows idle."""
        rows = [Row(0, 0, slot, 0) for slot in range(self.rows)]
        for slot, (prompt, count) in enumerate(zip(prompts, wanted, strict=True)):
            if count and self._prefill_all(prompt[:-1], slot, len(prompt), goes_on):
                rows[slot] = Row(prompt[-1], len(prompt) - 1, slot, count)
                seen = 0
                while self.follower and seen < len(prompt) - 1:
                    seen = self.follower.take(slot, range(seen, len(prompt) - 1), prompt.__getitem__)
        self.rope_rows.prepare(self.state, ((row.position, row.wanted) for row in rows))
        return rows

    def _prefill_all(
        self, tokens: Sequence[int], slot: int, length: int, goes_on: Callable[[], bool] = lambda: True
    ) -> bool:
        """False if it was told to stop."""
        start, sizes = 0, self.segment_sizes
        while start < len(tokens):
            if not goes_on():
                return False
            count = step_rows(sizes, 0, len(tokens) - start) if sizes else self.prefiller.chunk
            Engine.prefill(self, Segment(slot, start, tokens[start : start + count]), length)
            start += count
        return True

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

    def logits(self, sequences: Sequence[Sequence[int]], prefilled: int = 0, first_slot: int = 0) -> torch.Tensor:
        """[sequence, position, vocabulary] from position `prefilled` on, for sequences of one length."""
        size = self._batch_for(count := len(sequences))
        decoder, length = self._decoder_of(size), len(sequences[0])
        idle = [IDLE if size in self.segment_sizes else self._first_idle + row for row in range(count, size)]
        slots = torch.tensor([*range(first_slot, first_slot + count), *idle], dtype=torch.int32)
        # One block, filled in place: the allocator could not give back the gaps between many small results.
        logits = torch.empty(count, length - prefilled, self.vocabulary, device="cpu", dtype=torch.float32)
        for slot, sequence in enumerate(sequences, first_slot):
            self._prefill_all(sequence[:prefilled], slot, length)
        with self.rope_rows.in_one_pass(self.state, 0, length, length):
            for position in range(prefilled, length):
                spare = [0] * (size - count)
                columns = [*(sequence[position] for sequence in sequences), *spare], [*[position] * count, *spare]
                logits[:, position - prefilled] = decoder(*torch.tensor(columns, dtype=torch.int32), slots)[0][:count]
        return logits

    def release(self) -> None:
        """Drops the weights and the cache now, though a traceback may keep this object for long."""
        for name in ("decoder", "_decoders", "_drafters", "follower", "_latest", "_scorer", "prefiller", "_saved"):
            vars(self).pop(name, None)
        self.state.tensors.clear()
        self.state.workspaces.clear()

    @property
    def _first_idle(self) -> int:
        """The slot that an idle first row would have. Without a pool, each row has its own."""
        return self.rows if self.budget.idle else 0

    def _batch_for(self, rows: int) -> int:
        return next(size for size in self._batch_sizes if size >= rows)

    def _decoder_of(self, size: int) -> Decoder:
        return self.decoder if size == self.rows else self._decoders[size]

    def _missing(self) -> list[int]:
        return [size for size in self.segment_sizes if size != self.rows and size not in self._decoders]

    def _start_building(self, sizes: Sequence[int]) -> kernels.Pending:
        if self._program and sizes:
            return self._program.start_building(sizes, self.device)
        return kernels.start_building(self.fused, sizes, self.passes, self.device)

    def _start_drafting(
        self, modules: Mapping[int, ModuleOp], draft: DraftPass | None
    ) -> Callable[[], dict[int, Decoder]]:
        if self.device == "cpu" or not draft:
            return lambda: {size: InterpretedDecoder(self.whole, self.state) for size in modules}
        stored = self._program and self._program.drafting_kernels(list(modules), draft)
        pending: kernels.Pending = stored.copy if stored else kernels.start_drafting(modules, self.passes, self.device)
        return lambda: {
            size: (DecodeKernel if size == kernels.FOLLOWER else DraftKernel)(made.schedule, self.state, *made[1:])
            for size, made in pending().items()
        }

    def _load(self, pending: kernels.Pending) -> dict[int, Decoder]:
        return {rows: DecodeKernel(made.schedule, self.state, *made[1:]) for rows, made in pending().items()}


def _left_whole(function: func.FuncOp) -> str:
    weights = [op.weight.owner for op in function.walk() if isinstance(op, tensor.ProjectionOp)]
    whole = [name for op in weights if isinstance(op, tensor.WeightOp) and not op.shard for name in op.names]
    names = dict.fromkeys(path_of(name.removesuffix(".weight"))[-1] for name in whole)
    return f"; each has the whole of {', '.join(names)}" if names else ""
