"""What one GPU can show of several: python benchmarks/ranks.py [MODEL_FOLDER] [--trace FILE.json]

It runs 2 and 4 ranks on SMs of their own, and compares their logits with one rank's. Then it times one rank's
share of the model on the whole GPU, and estimates 2 to 8 GPUs from that. All kernels have a few layers, random
weights, and record their tasks' times.
"""

import argparse
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpk.dialects import task, tile
from mpk.dialects.target import Target
from mpk.passes.schedule.assign import Schedule

LAYERS = 4
TOLERANCE = 0.03
SPLIT = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size", "vocab_size")
LINKS = {"NVLink 4": (450e3, 2.0), "PCIe 5 x16": (64e3, 4.0)}
"""Bytes in a microsecond each way, and a latency in microseconds. docs/ranks.md gives their sources."""


class Case(NamedTuple):
    ranks: int = 0
    """0 is the program for one GPU."""
    rows: int = 1
    share_of: int = 1
    """The model is cut down to what one of so many ranks has."""


class Outcome(NamedTuple):
    logits: np.ndarray
    repeats: bool
    step: float
    """In microseconds, for all of the model's layers."""
    exchanges: list[int]
    """The bytes that a rank sends to each peer, for each collective of such a step."""
    overlap: tuple[float, float]
    trace: str


def run(case):
    try:
        engine = build(case)
        logits, rows = prefill(engine, case)
    finally:
        all_built.wait()
    with the_gpu:
        return observe(engine, logits, rows)


def build(case):
    # Only after the fork: a child cannot use CUDA once an import in its parent has looked for it.
    from transformers import AutoConfig

    from mpk.bench.random_weights import random_weights
    from mpk.engine.engine import Engine, EngineOptions
    from mpk.runtime.distributed.ranks import Ranks
    from mpk.runtime.launch import devices

    config = AutoConfig.from_pretrained(options.model)
    config.num_hidden_layers = LAYERS
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:LAYERS]
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for size in SPLIT:
        if hasattr(config, size):
            setattr(config, size, math.ceil(getattr(config, size) / case.share_of))
    device = devices.choose(options.device)
    chosen = EngineOptions(
        context=options.context + 8,
        rows=case.rows,
        target=Target(90, 4, 227 * 1024) if device == "emulator" else None,
        passes=[Schedule(profile=True)],
        tuned=False,
    )
    weights = random_weights(config, devices.memory_of(device))
    return Engine(config, weights, device, chosen, Ranks(case.ranks) if case.ranks else None)


def prefill(engine, case):
    engine.segment_sizes = engine.segment_sizes[:1]  # prompts are not timed, so one kernel for them is enough
    prompts = [[7 * n % engine.vocabulary for n in range(options.context + 2)]] * case.rows
    return engine.logits(prompts, options.context), engine.start(prompts, [4] * case.rows)


def observe(engine, logits, rows):
    from mpk.bench.timeline import Timeline

    kernel, layout = engine.decoder, engine.decoder.layout
    timelines, made, repeats = [], [], True
    for _ in range(options.runs):
        new = kernel.generate(rows, ())
        last = [memory[layout.result_buffers()[0]].clone() for memory in kernel.memories]
        made = made or [new, last[0]]
        repeats &= new == made[0] and all(each.equal(made[1]) for each in last)
        timelines.append(Timeline(layout, kernel.timeline[: layout.times].cpu().numpy()))
    typical = sorted(timelines, key=step_time)[len(timelines) // 2]
    return Outcome(logits.numpy(), repeats, step_time(typical), exchanges(layout), overlap(typical), typical.perfetto())


def step_time(timeline):
    """The layers that are missing take as long as the measured ones after the first."""
    label = [run.grid.label for run in timeline.spans if run.grid.loop][-1]
    ends = [timeline.spans[run].end.max() for run in timeline.graph.runs_of[label]]
    return timeline.length + (depth - LAYERS) * float(np.diff(ends).mean())


def exchanges(layout):
    from mpk.runtime.state.storage import words_in

    sizes = []
    for grid in layout.grids.values():
        for buffer in (view.buffer for view in grid.views if view.puts):
            size = 4 * words_in(layout.buffers[buffer])
            sizes += [size // layout.ranks] * (grid.trips + depth - LAYERS if grid.loop else 1)
    return sizes


def overlap(timeline):
    """In rank 0: the share of all-reduce tasks that end before the matmul that feeds them has ended, and the share
    of their time in which a matmul task is at work."""
    ticks = np.arange(0, timeline.length, timeline.length / 20000)
    multiplying, early, covered, last_put = np.zeros(len(ticks), bool), [], [], 0
    for run, span in timeline.spans.items():
        if tile.streamed_weights(run.grid):
            multiplying |= ((span.inputs[:, None] <= ticks) & (ticks < span.end[:, None])).any(0)
    for run, span in timeline.spans.items():
        if any(view.puts for view in run.grid.views):
            last_put = span.end.max()
        elif run.grid.loop and any(task.is_symmetric(view.buffer) for view in run.grid.views):
            early += list(span.end < last_put)
            covered += [
                multiplying[(start <= ticks) & (ticks < end)] for start, end in zip(span.start, span.end, strict=True)
            ]
    return (float(np.mean(early)), float(np.concatenate(covered).mean())) if early else (0, 0)


def estimate(share, gpus, bandwidth, latency):
    """Nothing is taken to be hidden behind compute. The meeting between steps costs one more latency."""
    return share.step + latency + sum(latency + (gpus - 1) * size / bandwidth for size in share.exchanges)


def report(outcomes):
    one, right = outcomes[Case()], True
    print(f"{Path(options.model).name}, context {options.context}, {LAYERS} layers, ranks sharing one GPU (measured)\n")
    print("| Ranks | Rows | Logits against one rank | Same bits in all ranks and runs ", end="")
    print("| All-reduce tasks done before their matmul | All-reduce time beside a matmul |\n" + "|---" * 6 + "|")
    for case in SHARING:
        logits, repeats, _, _, (early, covered), _ = outcomes[case]
        error = max(np.linalg.norm(row - one.logits[0]) / np.linalg.norm(one.logits[0]) for row in logits)
        right &= bool(error < TOLERANCE and repeats)
        print(
            f"| {case.ranks} | {case.rows} | {error:.4f} | {'yes' if repeats else 'NO'} | {early:.0%} | {covered:.0%} |"
        )

    print(f"\nMilliseconds a token at batch 1, for {depth} layers (AN ESTIMATE)\n")
    print(f"| GPUs | One rank's tasks | {' | '.join(f'With {link}' for link in LINKS)} |\n" + "|---" * 4 + "|")
    print(f"| 1 | {one.step / 1e3:.2f} | | |")
    for case in SHARES:
        times = [estimate(outcomes[case], case.share_of, *link) for link in LINKS.values()]
        cells = " | ".join(f"{time / 1e3:.2f} ({one.step / time:.1f}x)" for time in times)
        print(f"| {case.share_of} | {outcomes[case].step / 1e3:.2f} | {cells} |")
    return right


SHARING = [Case(2), Case(4), Case(2, rows=8), Case(4, rows=8)]
SHARES = [Case(1, share_of=gpus) for gpus in (2, 4, 8)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).parent / "models" / "qwen3-8b")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--trace", type=Path, help="gets the timeline of the first of 2 ranks, for Perfetto")
    parser.add_argument(
        "--device", choices=("cuda", "emulator"), default="cuda", help="the emulator's times mean nothing"
    )
    options = parser.parse_args()
    depth = json.loads(Path(options.model, "config.json").read_bytes())["num_hidden_layers"]

    # A process for each kernel, so that they compile at once. They then take turns on the GPU.
    cases, forks = [Case(), *SHARING, *SHARES], multiprocessing.get_context("fork")
    all_built, the_gpu = forks.Barrier(len(cases)), forks.Lock()
    with ProcessPoolExecutor(len(cases), forks) as pool:
        outcomes = dict(zip(cases, pool.map(run, cases), strict=True))
    if options.trace:
        options.trace.write_text(outcomes[Case(2)].trace)
    raise SystemExit(0 if report(outcomes) else "some logits are wrong, or do not repeat")
