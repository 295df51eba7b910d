"""Times examples/qwen3_layers.py against the imported model, on the same random weights and in turns.

    python benchmarks/layer_api.py benchmarks/models/qwen3-0.6b

The layer API's time is that of a whole call, with its copies of the KV cache. The imported model's is only its launch.
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import mpk
from mpk.bench.random_weights import random_weights
from mpk.engine.engine import Engine, EngineOptions
from mpk.runtime.launch import devices

EXAMPLE = Path(__file__).parent.parent / "examples" / "qwen3_layers.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with the config.json of a Qwen3")
    parser.add_argument("--context", type=int, default=128, help="tokens in the prompt")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda", choices=devices.DEVICES)
    options = parser.parse_args()
    memory, length = devices.memory_of(devices.choose(options.device)), options.context + options.max_new_tokens

    config = AutoConfig.from_pretrained(options.model)
    with memory:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        step, tokens = torch.zeros(1, dtype=torch.int32), torch.randint(config.vocab_size, (1, length))
        shape = config.num_hidden_layers, 2, 1, length, config.num_key_value_heads, config.head_dim
        caches = torch.randn(shape, dtype=torch.bfloat16)
    model.load_state_dict(dict(random_weights(config, memory)))

    engine = Engine(config, model.state_dict(), options.device, EngineOptions(context=length))
    rows = engine.start([tokens[0, : options.context].tolist()], [options.max_new_tokens])
    kernel = mpk.PersistentKernel(meta_tensors=[step, tokens], device=options.device)
    runpy.run_path(str(EXAMPLE))["build"](kernel, model, tokens, caches)
    kernel.compile()

    runs = {"imported": lambda: engine.decoder.generate(rows, ()), "layer API": kernel}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + options.rounds):
        for name, run in runs.items():
            step.fill_(options.context - 1)
            start = time.perf_counter()
            run()
            reached = int(step)  # waits for the GPU
            times[name].append(time.perf_counter() - start)
        assert reached == length - 1

    card = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{options.model} on the {card}: {options.max_new_tokens} tokens after a prompt of {options.context}")
    medians = {name: 1e3 * statistics.median(seconds[1:]) / options.max_new_tokens for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"{name:>9}: {median:.4f} ms a token, {median / medians['imported']:.3f} times the imported model's")


if __name__ == "__main__":
    main()
