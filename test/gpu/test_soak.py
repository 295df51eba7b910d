"""Minutes of GPU time: `pytest -m soak`."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from support import ROOT, engine_for, published_config, random_model, random_tokens

pytestmark = pytest.mark.soak

MATMULS = """
import torch
x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
(x @ x).sum().item()
print("running", flush=True)
while True:
    (x @ x).sum().item()
"""

SMALL_RUN = """
import sys
sys.path[:0] = [".", "test"]
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.runtime.interpret.decoding import Row, Segment
from mpk.runtime.launch import kernel
from support import engine_for, random_model, random_tokens, tiny_config

kernel.PATIENCE_MS = 120_000  # the sanitizer slows the kernel many times over
family, weights = sys.argv[1:]
model = random_model(tiny_config(family, intermediate_size=128, max_position_embeddings=512))
engine = engine_for(model, "cuda", rows=2, context=512, passes=[EncodeWeights(weights)])
prompt = random_tokens(model, 250)
first, second = engine.generate([prompt, prompt], [4, 4])
assert first == second
if engine.segment_sizes:  # a prompt beside a decoding row
    assert engine.decode([Row(prompt[-1], 249, 0, 1)], (), None, [Segment(1, 0, prompt)]) == [first[:1]]
"""
DRAFTED_RUN = """
import pathlib, sys, tempfile
sys.path[:0] = [".", "test"]
import drafting_heads as heads
from mpk.runtime.interpret.sampling import Sampling
from mpk.runtime.launch import kernel
from support import random_model, random_tokens, tiny_config

kernel.PATIENCE_MS = 120_000
head = (heads.EAGLE3, heads.eagle3_weights()) if sys.argv[1] == "eagle3" else (heads.DFLASH, heads.dflash_weights())
model = random_model(tiny_config("qwen3", num_hidden_layers=6, intermediate_size=128))
engine = heads.drafting(model, heads.saved(pathlib.Path(tempfile.mkdtemp()), *head), "cuda", context=32)
(row,) = engine.start([random_tokens(model, 20)], [13])  # to the last position of the cache
row = row._replace(sampling=Sampling(2.0, seed=1))
assert engine.decode([row._replace(history=[])], ()) == engine.decode([row], ())
"""


@contextmanager
def another_process_on_the_card():
    with subprocess.Popen([sys.executable, "-c", MATMULS], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            yield
            assert process.poll() is None
        finally:
            process.kill()


def test_100_000_tokens_give_the_same_bits():
    model = random_model(published_config("qwen3-0.6b"), device="cuda")
    engine = engine_for(model, "cuda", context=1024)
    prompt, new = random_tokens(model, 100), 500

    def request():
        (made,) = engine.generate([prompt], [new])
        # One more step reads every key and value that the request wrote.
        last = (torch.tensor([value], dtype=torch.int32) for value in (made[-1], len(prompt) + new - 1, 0))
        return made, engine.decoder(*last)[0].cpu()

    def repeat(times):
        for number in range(times):
            made, logits = request()
            assert made == first_made and torch.equal(logits, first_logits), f"request {number} differs"

    first_made, first_logits = request()
    assert len(first_made) == new
    with another_process_on_the_card():
        repeat(20)
    repeat(100_000 // new - 20)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize(
    "case", [("qwen3", "bf16"), ("llama", "int4"), ("mixtral", "bf16"), ("eagle3",), ("dflash",)], ids="-".join
)
def test_memcheck_is_clean(case, monkeypatch):
    run = [sys.executable, "-c", SMALL_RUN if case[1:] else DRAFTED_RUN, *case]
    subprocess.run(run, cwd=ROOT, check=True)  # builds the kernels, so that the time limit below finds only a hang
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # in torch's pool, an overrun would land in a neighbour
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
    sanitizer += ["--launch-timeout", "300"]  # on a busy host, imports outlast the default
    result = subprocess.run([*sanitizer, *run], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
