"""Other processes take turns with the kernel on the GPU, and so pause it anywhere."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_graphs import assert_agrees

import mpk
from mpk.runtime.launch import kernel
from support import random_tokens, small_model

pytestmark = pytest.mark.gpu
SECONDS = 45
MATMULS = """
import torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
print(float((a @ a)[0, 0]), flush=True)
while True:
    [a @ a for _ in range(8)][-1][0, 0].item()
"""


@pytest.fixture
def start_neighbours():
    neighbours = []

    def start():
        neighbours.extend(subprocess.Popen([sys.executable, "-c", MATMULS], stdout=subprocess.PIPE) for _ in range(3))
        assert all(neighbour.stdout.readline() for neighbour in neighbours)
        return neighbours

    yield start
    for neighbour in neighbours:
        neighbour.kill()
        neighbour.communicate()


def test_another_thread_may_wait_for_the_gpu_while_kernels_load():
    layer, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(1, 64, device="cuda").bfloat16()
    layer.to(x)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: [mpk.compile(layer, x)(x) for _ in range(10)])
        while not loading.done():
            torch.cuda.synchronize()
    for y in loading.result():
        assert_agrees(layer, [x], y)


def test_kernels_that_each_need_all_sms_wait_for_them(monkeypatch):
    """Streams share the SMs as processes do under MPS. The sleep holds one of them for longer than any wait lasts."""
    monkeypatch.setattr(kernel, "PATIENCE_MS", 300)
    layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(3))).requires_grad_(False)
    x = torch.randn(1, 4096, device="cuda").bfloat16()
    modules = [mpk.compile(layers.to(x), x) for _ in range(2)]
    expected, results = modules[0](x), []
    torch.cuda.synchronize()
    sleeper, *streams = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(sleeper):
        torch.cuda._sleep(2 * 10**9)
    for _ in range(200):
        for fast, stream in zip(modules, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(fast(x))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in results)


def test_requests_that_others_keep_joining_get_the_same_tokens_as_alone(start_neighbours):
    model = small_model(num_hidden_layers=8)
    prompts, settings, done = random_tokens(model, 2, 40), [{}, {"temperature": 0.8, "seed": 1}], threading.Event()
    with mpk.LLM(model, "cuda", max_batch=4) as llm, ThreadPoolExecutor(4) as threads:

        def answer(prompt, own):
            return llm.generate([prompt], 1500, **own)[0].token_ids

        def keep_joining():
            joins = 0
            while not done.is_set():
                joins += len(llm.generate([[7]], 2, temperature=1.0))
            return joins

        alone = list(map(answer, prompts, settings))
        neighbours, runs = start_neighbours(), 0
        joiners, deadline = [threads.submit(keep_joining) for _ in range(2)], time.monotonic() + SECONDS
        try:
            while time.monotonic() < deadline:
                assert list(threads.map(answer, prompts, settings)) == alone, f"run {runs}"
                runs += 1
        finally:
            done.set()
        joins = sum(joiner.result() for joiner in joiners)
    print(f"{runs} runs, and {joins} requests that joined them")
    assert joins > runs and all(neighbour.poll() is None for neighbour in neighbours)
