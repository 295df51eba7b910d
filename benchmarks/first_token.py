"""The time to a prompt's first token on the GPU, beside transformers', and mpk's peak memory. Weights are random.

python benchmarks/first_token.py benchmarks/models/qwen3-8b 32 2048 32767
"""

import argparse
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mpk.bench.measure import measure
from mpk.bench.random_weights import random_weights
from mpk.dialects import program
from mpk.engine.building.memory_budget import GB
from mpk.engine.engine import Engine, EngineOptions
from mpk.runtime.state.storage import cache_bytes_per_position, weight_bytes

SECONDS = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("lengths", type=int, nargs="+", help="tokens in each prompt")
    options = parser.parse_args()
    config = AutoConfig.from_pretrained(options.model)
    engine = Engine(
        config, random_weights(config, torch.device("cuda")), "cuda", EngineOptions(context=max(options.lengths) + 1)
    )
    prompts = [torch.randint(engine.vocabulary, (1, length)) for length in options.lengths]
    ours = [measure(partial(engine.generate, prompt.tolist(), [1]), 1, 1, SECONDS) for prompt in prompts]

    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    function = program.entry_of(engine.fused)
    needed = weight_bytes(function) + cache_bytes_per_position(function) * engine.context
    print(f"{options.model} on the {torch.cuda.get_device_name()}")
    print(
        f"Peak memory: {(torch.cuda.max_memory_reserved() + outside) / GB:.2f} GB, with {needed / GB:.2f} of "
        f"weights and KV cache, and {outside / GB:.2f} outside torch's pool"
    )
    engine.release()

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    model.requires_grad_(False)
    print("  tokens    mpk, ms  generate, ms  forward, ms")
    for prompt, own in zip(prompts, ours, strict=True):
        ids = prompt.cuda()
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
        runs = partial(model.generate, ids, **settings), partial(model, ids, logits_to_keep=1)
        generate, forward = (measure(run, 1, 1, SECONDS).ms_per_token for run in runs)
        print(f"{ids.numel():8} {own.ms_per_token:10.1f} {generate:13.1f} {forward:12.1f}")


if __name__ == "__main__":
    main()
