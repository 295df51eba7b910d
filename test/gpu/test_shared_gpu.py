"""Other processes take turns with the kernel on the GPU, and so pause it anywhere."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import mpk
from support import random_model, random_tokens, tiny_config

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


def test_requests_that_others_keep_joining_get_the_same_tokens_as_alone(start_neighbours):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "max_position_embeddings": 4096}
    model = random_model(tiny_config("qwen3", vocab_size=5003, num_hidden_layers=8, **sizes), device="cuda")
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
