"""What sampling adds to a step at batch 1. Weights are random.

python benchmarks/sampling.py benchmarks/models/qwen3-0.6b
"""

import argparse
from functools import partial

import torch

from mpk.bench.measure import measure
from mpk.bench.random_weights import random_weights
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.engine.engine import Engine, EngineOptions
from mpk.runtime.interpret.sampling import Sampling
from mpk.runtime.launch import devices

PROMPT, TOKENS = 512, 128
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 50},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.7, "top_p": 0.9},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a config.json")
    config = Checkpoint(parser.parse_args().model).config
    weights = random_weights(config, devices.memory_of(devices.choose("cuda")))
    engine = Engine(config, weights, "cuda", EngineOptions(context=PROMPT + TOKENS, tuned=False))
    (row,) = engine.start([list(range(PROMPT))], [TOKENS])
    print(f"Microseconds a step on the {torch.cuda.get_device_name()}")
    for settings in SETTINGS:
        generate = partial(engine.decoder.generate, [row._replace(sampling=Sampling(**settings))], ())
        print(f"{1e3 * measure(generate, TOKENS, 1, seconds=0.5).ms_per_token:6.0f} with {settings}")


if __name__ == "__main__":
    main()
