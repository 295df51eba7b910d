"""Times static and dynamic dispatch of attention, on a batch of equal lengths and on a ragged one.

python benchmarks/dispatch.py benchmarks/models/qwen3-8b
"""

import argparse
import random
from functools import partial

import torch

from mpk.bench.measure import measure
from mpk.bench.random_weights import random_weights
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.engine.engine import Engine, EngineOptions
from mpk.passes.schedule.assign import Schedule
from mpk.runtime.launch import devices

TOKENS = 32
RAGGED = [4096, 2048, *[512] * 2, *[256] * 4, *[128] * 4, *[32] * 4]
"""With more rows, Hopper's attention is always claimed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a config.json")
    config = Checkpoint(parser.parse_args().model).config
    weights = random_weights(config, devices.memory_of(devices.choose("cuda")))
    engine = Engine(config, weights, "cuda", EngineOptions(context=max(RAGGED) + TOKENS, rows=len(RAGGED), tuned=False))
    kernels = {"static": engine.compile([Schedule(dynamic=False)]), "dynamic": engine.compile([Schedule(dynamic=True)])}
    chance = random.Random(0)
    batches = {"equal": [sum(RAGGED) // len(RAGGED)] * len(RAGGED), "ragged": chance.sample(RAGGED, len(RAGGED))}
    print(f"Milliseconds a step on the {torch.cuda.get_device_name()}")
    for batch, lengths in batches.items():
        prompts = [chance.choices(range(engine.vocabulary), k=length) for length in lengths]
        rows = engine.start(prompts, [TOKENS] * len(prompts))
        for name, kernel in kernels.items():
            timed = measure(partial(kernel.generate, rows, ()), TOKENS, len(rows), seconds=0.5)
            print(f"{batch} lengths, {name}: {timed.ms_per_token:.3f}")


if __name__ == "__main__":
    main()
