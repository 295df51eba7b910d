"""What `mpk bench`, `mpk profile` and `mpk tune` do with their parsed options."""

import gc
import json
import time
from argparse import Namespace
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
from xdsl.passes import ModulePass

from mpk.bench import floor, peers, trace
from mpk.bench.measure import Measurement, measure
from mpk.bench.random_weights import random_weights
from mpk.bench.timeline import CAUSES, Timeline
from mpk.bench.tune import search
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.common.errors import Error, expect_integer, first_line
from mpk.common.files import write_file
from mpk.common.notices import notice
from mpk.dialects import tensor
from mpk.dialects.target import Target
from mpk.engine.building import tuning
from mpk.engine.building.memory_budget import GB
from mpk.engine.engine import Engine, EngineOptions
from mpk.engine.saved import folder
from mpk.frontend.causal_lm.rope import context_limit
from mpk.passes.pipeline import parse_options, spell_options
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.runtime.launch import devices, gpu
from mpk.runtime.launch.kernel import Kernel
from mpk.runtime.launch.token_loop import Decoder
from mpk.runtime.state.storage import State, cache_bytes_per_position, weight_bytes

LOSSY = ("fp8", "int4")


class Workload:
    """A loaded model with a random prompt prefilled in each row, ready to be timed."""

    def __init__(self, options: Namespace, *, tuned: bool = True) -> None:
        self.prompt = expect_integer("--context", options.context, 1)
        self.tokens = expect_integer("--max-new-tokens", options.max_new_tokens, 2)
        self.passes = parse_options(options.passes)
        if any(isinstance(option, EncodeWeights) for option in self.passes):
            raise Error("choose the weights' format with --weights, not --passes")
        passes = [EncodeWeights(options.weights), *self.passes]
        folder.expect_model(options.model)
        self.checkpoint = Checkpoint(options.model, options.tokenizer, options.revision)
        if self.prompt + self.tokens > (limit := context_limit(self.checkpoint.config)):
            raise Error(f"--context and --max-new-tokens add up to more than this model's limit of {limit}")
        if obstacle := gpu.obstacle():
            raise Error(f"this command measures a GPU, but {obstacle}")
        device = devices.memory_of("cuda")
        self.card = torch.cuda.get_device_name(device)
        self.bandwidth = floor.read_bandwidth(device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

        config = self.checkpoint.config
        self.weights = random_weights(config, device) if options.random_weights else self.checkpoint.weights()
        sizes = self.prompt + self.tokens, options.batch, options.gpu_memory
        began = time.perf_counter()
        with devices.out_of_memory_as_error():
            chosen = EngineOptions(*sizes, passes=passes, tuned=tuned)
            self.engine = engine = Engine(self.checkpoint.architecture, self.weights, "cuda", chosen)
            self.start_seconds = time.perf_counter() - began - engine.loading_seconds
            shape, generator = (engine.rows, self.prompt), torch.Generator().manual_seed(0)
            prompts = torch.randint(engine.vocabulary, shape, generator=generator).tolist()
            self.rows = engine.start(prompts, [self.tokens] * engine.rows)
        self.function = engine.function

    def measure(self, decoder: Decoder, seconds: float = 2.0) -> Measurement:
        return measure(lambda: decoder.generate(self.rows, ()), self.tokens, self.engine.rows, seconds)

    def floor_ms(self, new_tokens: float) -> float:
        return 1e3 * floor.floor_bytes(self.function, self.prompt + new_tokens - 1) / self.bandwidth


def bench(options: Namespace) -> None:
    work = Workload(options)
    engine = work.engine
    results = {"mpk": work.measure(engine.decoder)}
    free, total = torch.cuda.mem_get_info()
    report = {
        "model": options.model,
        "card": work.card,
        "weights": options.weights,
        "passes": spell_options(engine.passes),
        "batch": engine.rows,
        "context": work.prompt,
        "new_tokens": work.tokens,
        "bandwidth_tb_per_s": work.bandwidth / 1e12,
        "floor_ms": work.floor_ms((work.tokens + 1) / 2),
        "start_seconds": work.start_seconds,
        "weights_gb": weight_bytes(work.function) / GB,
        "kv_cache_gb": cache_bytes_per_position(work.function) * engine.context * engine.rows / GB,
        # Torch's peak, and what the card holds outside torch: the CUDA context, libraries and any other program.
        "peak_memory_gb": (torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()) / GB,
    }
    if not options.no_peers:
        results |= _measure_peers(work)
    rows = {name: {**asdict(r), "times_floor": r.ms_per_token / report["floor_ms"]} for name, r in results.items()}
    if options.json:
        return print(json.dumps({**report, "results": rows}))
    print(
        "{model} on the {card}: {weights} weights, batch {batch}, {new_tokens} tokens after a prompt of {context}\n"
        "Floor: {floor_ms:.3f} ms a token, at the {bandwidth_tb_per_s:.2f} TB/s measured\n"
        "Peak memory: {peak_memory_gb:.2f} GB, with {weights_gb:.2f} of weights and {kv_cache_gb:.2f} of KV cache\n"
        "Start, apart from loading weights: {start_seconds:.1f} s\n".format(**report)
    )
    if options.weights in LOSSY:
        print(f"{options.weights} changes the model's answers; docs/speed.md gives its perplexity beside its speed\n")
    table = [["", "ms a token", "x floor", "J a token"]]
    for name, row in rows.items():
        joules = "-" if row["joules_per_token"] is None else f"{row['joules_per_token']:.2f}"
        table.append([name, f"{row['ms_per_token']:.3f}", f"{row['times_floor']:.2f}", joules])
    _print_table(table)


def _measure_peers(work: Workload) -> dict[str, Measurement]:
    """One at a time, each with the GPU to itself and with bfloat16 weights."""
    engine, function = work.engine, work.function.clone()
    for op in function.walk():
        if isinstance(op, tensor.WeightOp):
            op.encoding = None
    sources = ChainMap(engine.tables, work.weights)  # type: ignore[arg-type]

    def torch_peer(sdpa: bool) -> Measurement:
        state = State(sources, engine.state.device, engine.rows, engine.context)
        return peers.measure_torch(function, state, work.prompt, work.tokens, sdpa)

    runs: dict[str, Callable[[], Measurement]] = {
        "PyTorch, with tuned reductions": partial(torch_peer, sdpa=False),
        "PyTorch, with cuBLAS and SDPA": partial(torch_peer, sdpa=True),
        "transformers generate": lambda: peers.measure_transformers(
            work.checkpoint.config, engine.rows, work.prompt, work.tokens
        ),
    }
    engine.release()
    results = {}
    for name, run in runs.items():
        notice(f"timing {name}")
        gc.collect()
        torch.cuda.empty_cache()
        try:
            results[name] = run()
        except Exception as error:  # out of memory, or no compiler for Triton: our own result still stands
            notice(f"{name} could not be timed: {first_line(error)}")
    return results


def profile(options: Namespace) -> None:
    work = Workload(options)
    schedule = next((o for o in reversed(work.engine.passes) if isinstance(o, Schedule)), Schedule())
    kernel = work.engine.compile([*work.engine.passes, replace(schedule, profile=True)])
    assert isinstance(kernel, Kernel)
    timed = work.measure(kernel, seconds=0.2)
    timeline = Timeline(kernel.layout, kernel.timeline.cpu().numpy())
    cache_bytes = floor.cache_bytes(work.function, work.prompt + work.tokens - 1)
    losses = timeline.losses(cache_bytes, work.bandwidth)
    losses["all"] = {cause: sum(row[cause] for row in losses.values()) for cause in CAUSES}
    table = [["operator", *CAUSES, "total"]]
    table += [[name, *(f"{us:.1f}" for us in (*row.values(), sum(row.values())))] for name, row in losses.items()]
    title = (
        f"{options.model} on the {work.card}: {1e3 * timed.ms_per_token:.0f} us a token. "
        f"The last step's tasks took {timeline.length:.0f} us; its floor is {1e3 * work.floor_ms(work.tokens):.0f} us."
    )
    stem = str(options.output).removesuffix(".html").removesuffix(".json")
    write_file(f"{stem}.html", trace.page(timeline, title, table).encode())
    write_file(f"{stem}.json", trace.perfetto(timeline).encode())
    notice(f"wrote {stem}.html for a browser, and {stem}.json for Perfetto")
    print(f"{title}\n\nMicroseconds above the floor, for the average worker:")
    _print_table(table)


def tune(options: Namespace) -> None:
    work = Workload(options, tuned=False)

    def time_with(passes: Sequence[ModulePass]) -> float:
        return work.measure(work.engine.compile([*work.engine.passes, *passes]), seconds=0.3).ms_per_token

    best, fastest, default = search(Target.of(work.engine.fused), work.passes, time_with)
    facts = {"model": options.model, "card": work.card, "ms_per_token": fastest, "default_ms_per_token": default}
    tuning.save(work.engine.tuning_record, best, work.engine.context, **facts)
    print(f"Best: {fastest:.4f} ms a token, with {spell_options(best)}")
    print(f"Default: {default:.4f} ms a token, {default / fastest - 1:.1%} more")
    print(f"Recorded in {work.engine.tuning_record}")


def _print_table(table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *(cell.rjust(width + 1) for cell, width in zip(cells, widths[1:], strict=True)))
