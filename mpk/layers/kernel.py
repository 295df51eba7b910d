"""`mpk.PersistentKernel`: its options, and its life from `compile` to `finalize`."""

from __future__ import annotations

import gc
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from xdsl.passes import ModulePass

from mpk.bench.timeline import Timeline
from mpk.common.errors import CAUSE, Error, UnsupportedError, expect_integer, is_integer
from mpk.common.files import write_file
from mpk.common.notices import notice
from mpk.dialects import program
from mpk.dialects.ranks import MAX_RANKS
from mpk.dialects.target import Target
from mpk.dialects.types import ceil_div
from mpk.engine.building import cached_ir, tuning
from mpk.layers.builder import Builder
from mpk.layers.graph import Graph
from mpk.layers.loaded import Loaded
from mpk.passes import pipeline
from mpk.passes.schedule.assign import Schedule
from mpk.runtime.distributed.ranks import Processes, Ranks
from mpk.runtime.launch import devices, gpu
from mpk.runtime.launch.kernel import Kernel

SCHEDULERS_PER_SM = 4
TRACE = "mpk_trace.json"
FIRST_RELEASE = "mpk has the layer API of Mirage MPK's first release, which docs/layers.md lists"
FINALIZED = "this kernel is finalized; make a new one"


class _NoSuchLayer(UnsupportedError, AttributeError):
    pass


class PersistentKernel(Builder):
    """Add tensors and layers, `compile`, and call it to decode from `step` on. See docs/layers.md.

    `meta_tensors` is [step, tokens]. `device` is "cuda", "cpu" or "emulator"; by default the GPU if it can be used.
    """

    def __init__(
        self,
        world_size: int = 1,
        mpi_rank: int = 0,
        num_workers: int | None = None,
        num_local_schedulers: int = 0,
        num_remote_schedulers: int = 0,
        meta_tensors: Sequence[torch.Tensor] = (),
        profiler_tensor: torch.Tensor | None = None,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        max_seq_length: int | None = None,
        device: str | None = None,
        **later: object,
    ) -> None:
        if later or isinstance(world_size, str):
            raise UnsupportedError(f"PersistentKernel takes no {', '.join(later) or 'mode'}; {FIRST_RELEASE}")
        self._remote_schedulers = expect_integer("num_remote_schedulers", num_remote_schedulers, 0)
        world_size = expect_integer("world_size", world_size, 1, MAX_RANKS)
        self._rank = expect_integer(f"with a world_size of {world_size}, mpi_rank", mpi_rank, 0, world_size - 1)
        self._step, self._tokens = _step_and_tokens(meta_tensors)
        super().__init__(len(self._tokens), world_size)
        self._length = self._tokens.shape[1]
        if max_seq_length is not None:
            self._length = min(self._length, expect_integer("max_seq_length", max_seq_length, 1))
        ends: Sequence[Any] = eos_token_id if isinstance(eos_token_id, list | tuple) else [eos_token_id]
        self._stop_tokens = [expect_integer("eos_token_id", end, -1, 2**31 - 1) for end in ends if end is not None]
        self._device = devices.choose(device)
        self._gpu = gpu.target_of(devices.memory_of("cuda")) if self._device == "cuda" else Target.named("h100")
        self._target = replace(self._gpu, sms=_workers(num_workers, num_local_schedulers, self._gpu.sms))
        self._times = _as_times(profiler_tensor)
        if self._times is not None and self._device == "cpu":
            notice("profiler_tensor has no effect on the cpu")
            self._times = None
        self._built: Graph | None = None
        self._loaded: Loaded | None = None
        self._folder = Path()
        self._lock = threading.Lock()

    def compile(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Builds the kernel and loads its weights. `output_dir` gets kernel.mlir, kernel.cu and any trace."""
        with self._lock:
            graph = self._finish()
            if output_dir is not None:
                self._folder = _make_folder(output_dir)
                for name, text in zip(("kernel.mlir", "kernel.cu"), self._texts(), strict=True):
                    write_file(self._folder / name, text.encode())
            if self._loaded is not None:
                return
            if graph.rounds:
                notice("some weights are not bfloat16; mpk rounds them to it")
            with devices.out_of_memory_as_error(), torch.inference_mode(False):
                loaded = Loaded(graph, self._device, self._length, self._options(), self._connect())
            if self._times is not None and isinstance(loaded.executor, Kernel):
                needed = loaded.executor.layout.times
                if len(self._times) < needed:
                    raise Error(f"profiler_tensor has {len(self._times)} elements, but this kernel records {needed}")
            self._loaded = loaded

    def __call__(self) -> None:
        """Decodes until `eos_token_id` or the end of the room for tokens, in one launch."""
        with self._lock, torch.inference_mode(), devices.out_of_memory_as_error():
            if self._loaded is None:
                raise Error("call compile() before running the kernel" if self._open or self._built else FINALIZED)
            self._loaded(self._step, self._tokens, self._stop_tokens)
            if self._times is not None and isinstance(kernel := self._loaded.executor, Kernel):
                self._times[: len(kernel.timeline)] = kernel.timeline
                timeline = Timeline(kernel.layout, kernel.timeline.cpu().numpy())
                path = self._folder / (f"rank{self._rank}_" * (self._ranks > 1) + TRACE)
                write_file(path, timeline.perfetto().encode())
                notice(f"wrote the last step's timeline to {path}, for Perfetto")

    def finalize(self) -> None:
        """Frees the kernel and lets go of the attached tensors, which keep their values."""
        with self._lock:
            self._open = self._built = self._loaded = None
            self._attached.clear()
        gc.collect()
        torch.cuda.empty_cache()

    @property
    def kn_graph(self) -> Self:
        """Where Mirage's programs look for `generate_task_graph`."""
        return self

    def generate_task_graph(self, num_gpus: int = 1, my_gpu_id: int = 0) -> dict[str, str]:
        """The kernel's "cuda_code", and as "json_file" a JSON object whose "mlir" is the scheduled task IR."""
        if not is_integer(num_gpus) or num_gpus not in (1, self._ranks) or my_gpu_id not in range(num_gpus):
            raise Error(f"num_gpus must be this kernel's world_size, {self._ranks}, and my_gpu_id below it")
        ir, source = self._texts()
        return {"json_file": json.dumps({"mlir": ir}), "cuda_code": source}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise _NoSuchLayer(f"PersistentKernel has no {name}; {FIRST_RELEASE}")

    def _connect(self) -> Ranks:
        if self._ranks == 1:
            return Ranks()
        ranks = Processes()
        if not all(ranks.numbers((ranks.count, ranks.rank) == (self._ranks, self._rank))):
            raise Error(
                f"every rank's world_size and mpi_rank must be those of torch.distributed, here {ranks.count} and "
                f"{ranks.rank}; this one has {self._ranks} and {self._rank}"
            )
        return ranks

    def _finish(self) -> Graph:
        if self._open is not None:
            self._open.finish(self._rows or 1)
            graph, self._open = self._open, None
            self._target.attach(graph.module)
            pipeline.run_passes(graph.module, pipeline.STAGES["fused"])
            self._built = graph
        if self._built is None:
            raise Error(FINALIZED)
        return self._built

    def _texts(self) -> tuple[str, str]:
        module, source = cached_ir.scheduled(self._finish().module, self._options())
        return f"{module!s}\n", source

    def _options(self) -> list[ModulePass]:
        """As for an imported model of the same shape, those of a tuning record."""
        graph = self._finish()
        options = []
        if self._device == "cuda" and self._target == self._gpu and self._ranks == 1:
            record = tuning.record_path(program.entry_of(graph.module), torch.cuda.get_device_name())
            options = tuning.load(record, min([self._length, *graph.lengths]))
        schedule = next((option for option in options if isinstance(option, Schedule)), Schedule())
        remote = max(1, self._remote_schedulers)
        return [*options, replace(schedule, profile=self._times is not None, remote_schedulers=remote)]


def _step_and_tokens(meta_tensors: object) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(meta_tensors, list | tuple) or len(meta_tensors) != 2:
        given = (
            f"{len(meta_tensors)} tensors" if isinstance(meta_tensors, list | tuple) else type(meta_tensors).__name__
        )
        raise Error(f"meta_tensors must be the list [step, tokens], but got {given}; {FIRST_RELEASE}")
    step, tokens = meta_tensors
    if not all(isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64) for x in meta_tensors):
        raise Error("step and tokens must be torch tensors of int32 or int64")
    if tokens.ndim != 2 or not tokens.numel() or step.numel() not in (1, len(tokens)):
        raise Error(
            "tokens must be [requests, length], and step one number or one for each request, "
            f"but their shapes are {list(tokens.shape)} and {list(step.shape)}"
        )
    return step, tokens


def _workers(workers: int | None, schedulers: int, sms: int) -> int:
    reserved = ceil_div(expect_integer("num_local_schedulers", schedulers, 0), SCHEDULERS_PER_SM)
    if workers is None:
        return sms
    if expect_integer("num_workers", workers, 1) + reserved > sms:
        raise Error(
            f"{workers} workers and {schedulers} schedulers need {workers + reserved} SMs, but there are {sms}; "
            f"num_workers={sms} and num_local_schedulers=0 fit, and are the default"
        )
    if workers < sms:
        notice(f"{sms - workers} of {sms} SMs are idle, as schedulers need none here; leave out num_workers to use all")
    return int(workers)


def _as_times(given: object) -> torch.Tensor | None:
    if given is None:
        return None
    if not isinstance(given, torch.Tensor) or given.dtype not in (torch.int64, torch.uint64) or given.ndim != 1:
        raise Error("profiler_tensor must be None, or a tensor of int64 or uint64 with one axis")
    return given.view(torch.int64)


def _make_folder(path: str | os.PathLike[str]) -> Path:
    with Error.replacing((OSError, TypeError, ValueError), f"cannot make the output_dir {path}: {CAUSE}"):
        os.makedirs(path, exist_ok=True)
    return Path(path)
