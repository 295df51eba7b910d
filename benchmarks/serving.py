"""One stream through the server, beside the bare kernel on the same weights and prompt.

python benchmarks/serving.py [--model benchmarks/models/qwen3-0.6b]

It downloads nothing: the weights are random, and each token is one word.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from mpk.bench.random_weights import random_weights
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.engine.engine import Engine, EngineOptions
from mpk.engine.service import Service
from mpk.runtime.interpret.sampling import Sampling
from mpk.runtime.launch import devices
from mpk.server.app import create_app
from mpk.server.process import bind, server_for

RUNS = 5


def write_checkpoint(model: str, folder: str) -> None:
    config = AutoConfig.from_pretrained(model)
    config.eos_token_id = None
    config.save_pretrained(folder)
    core = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(config.vocab_size)}, []))
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def bare(engine: Engine, prompt: list[int], count: int, sampling: Sampling) -> tuple[float, float, str]:
    """Tokens a second while decoding, the same with prefill, and the text."""
    engine.set_page_table([engine.pool[: engine.state.page_table.shape[1]]])
    began = time.perf_counter()
    row = engine.start([prompt], [count])[0]._replace(sampling=sampling)
    if engine.device == "cuda":
        torch.cuda.synchronize()
    prefilled = time.perf_counter()
    made = engine.decode([row], (), lambda _: True)[0]
    ended = time.perf_counter()
    return count / (ended - prefilled), count / (ended - began), "".join(f" w{token}" for token in made)


def served(port: int, prompt: list[int], count: int, sampling: Sampling) -> tuple[float, float, str]:
    """The same three as a client sees them. Decoding counts from the first piece of text."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": sampling.temperature, "seed": sampling.seed}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(response.read().decode())
        arrivals = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    pieces = [event["choices"][0]["text"] for _, event in arrivals]
    first, last = arrivals[0][0], arrivals[-1][0]
    return (count - len(pieces[0].split())) / (last - first), count / (last - began), "".join(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(Path(__file__).parent / "models" / "qwen3-0.6b"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--context", type=int, default=512, help="the prompt's tokens")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--max-batch", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    device, count = devices.choose(options.device), options.max_new_tokens

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(options.model, folder)
        checkpoint = Checkpoint(folder)
        weights = random_weights(checkpoint.config, devices.memory_of(device))
        sizes = {"context": options.context + count, "rows": options.max_batch}
        engine = Engine(checkpoint.architecture, weights, device, EngineOptions(batching=True, **sizes))
        # A prompt for each run, so that the server reuses no prefix. The first run warms up.
        generator = torch.Generator().manual_seed(0)
        prompts = torch.randint(engine.vocabulary, (1 + RUNS, options.context), generator=generator).tolist()
        sampling = Sampling(options.temperature)
        runs = {"kernel": [bare(engine, prompt, count, sampling) for prompt in prompts][1:]}
        with closing(Service(checkpoint, engine)) as service, bind("127.0.0.1", 0) as bound:
            server = server_for(create_app(service, "model", None, max_queue=1))
            bound.listen()
            thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
            thread.start()
            runs["server"] = [served(bound.getsockname()[1], prompt, count, sampling) for prompt in prompts][1:]
            server.should_exit = True
            thread.join()

    if [text for *_, text in runs["kernel"]] != [text for *_, text in runs["server"]]:
        raise SystemExit("the server's text differs from the kernel's")
    card = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{Path(options.model).name} on the {card}: {count} tokens after {options.context}, median of {RUNS} runs")
    print(f"{'tokens a second':16}{'kernel':>9}{'server':>9}{'share':>8}")
    for column, name in enumerate(["decoding", "with prefill"]):
        kernel, server_rate = (statistics.median(run[column] for run in each) for each in runs.values())
        print(f"{name:16}{kernel:9.1f}{server_rate:9.1f}{server_rate / kernel:8.1%}")


if __name__ == "__main__":
    main()
