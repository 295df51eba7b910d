import queue
import random
from contextlib import closing
from itertools import pairwise

import pytest
import torch
from traffic import alone, requests_for, run

from mpk.bench.random_weights import random_weights
from mpk.engine.batching.request import Request
from mpk.engine.batching.scheduler import Scheduler
from mpk.engine.building.kernels import BATCH_SIZES, batch_sizes
from mpk.engine.engine import Engine, EngineOptions
from mpk.passes.tensor.encode_cache import EncodeCache
from mpk.passes.tensor.encode_weights import EncodeWeights
from mpk.runtime.interpret.decoding import Row, Segment
from mpk.runtime.state.paged_cache import NAN_CODE
from support import engine_for, published_config, random_tokens, small_model

pytestmark = pytest.mark.gpu
CONTEXT = 4096


@pytest.fixture(scope="module")
def model():
    return small_model(max_position_embeddings=32768)


def test_requests_that_join_and_leave_a_batch_of_32_get_the_same_tokens_as_alone(model):
    chance = random.Random(0)
    lengths = [chance.choice([1, 2, 16, 17, chance.randint(3, 300), chance.randint(300, 2500)]) for _ in range(64)]
    prompts = [random_tokens(model, length, seed=seed) for seed, length in enumerate(lengths)]
    # Long enough for the batch to fill, since a launch makes a few steps before the host has ended it.
    requests = requests_for(
        prompts, [chance.randint(1000, 1500) if n < 40 else chance.randint(1, 50) for n in range(64)]
    )
    expected, batches = alone(engine_for(model, "cuda", context=CONTEXT), requests), []
    with closing(Scheduler(engine_for(model, "cuda", context=CONTEXT, rows=32, batching=True))) as scheduler:
        assert run(scheduler, requests, lambda rows: batches.append(len(rows))) == expected
        assert scheduler.pool.available == scheduler.pool.size
    assert {min(size for size in BATCH_SIZES if size >= batch) for batch in batches} == set(batch_sizes(32))


def test_a_reused_prefix_gives_the_same_tokens(model):
    single = engine_for(model, "cuda", context=CONTEXT)
    common = random_tokens(model, 2048)
    prompts = [common + random_tokens(model, more, seed=more) for more in (100, 100, 1, 2, 700)]
    requests = requests_for(prompts, [64] * len(prompts))
    with closing(Scheduler(engine_for(model, "cuda", context=CONTEXT, rows=2, batching=True))) as scheduler:
        assert run(scheduler, requests) == alone(single, requests)
    assert [request.reused for request in requests] == [0, *[len(common)] * 4]


def test_requests_that_are_set_aside_get_the_same_tokens_as_alone(model):
    prompts = [random_tokens(model, length, seed=length) for length in (5, 1500, 17, 300, 1100, 64, 700, 2)]
    requests = requests_for(prompts, [2000] * len(prompts))
    expected = alone(engine_for(model, "cuda", context=CONTEXT), requests)
    engine = engine_for(model, "cuda", context=CONTEXT, rows=8, batching=True, cache_tokens=6000)
    with closing(Scheduler(engine)) as scheduler:
        assert run(scheduler, requests) == expected
        assert scheduler.set_asides and scheduler.pool.available == scheduler.pool.size


def test_other_work_gets_the_gpu_during_an_answer_and_changes_no_token():
    config = published_config("qwen3-0.6b")
    weights = random_weights(config, torch.device("cuda"))
    engine = Engine(config, weights, "cuda", EngineOptions(context=CONTEXT, batching=True, tuned=False))
    request, ends, turns = Request([1, 2, 3], 4000), queue.SimpleQueue(), []
    engine.set_page_table([engine.pool])
    (in_one_launch,) = alone(engine, [request])
    with closing(Scheduler(engine)) as scheduler:
        scheduler.submit(request, ends.put)
        while ends.empty():
            torch.ones(1, device="cuda").item()
            turns.append(len(request.tokens))
        assert ends.get().token_ids == in_one_launch
    assert max(later - earlier for earlier, later in pairwise(turns)) < 1000


def test_a_context_of_32768_fills_to_its_last_position(model):
    request = Request(random_tokens(model, 32760), 8)
    with closing(Scheduler(engine_for(model, "cuda", context=32768, batching=True))) as scheduler:
        (made,) = run(scheduler, [request])
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):  # in float32, all scores would be in memory
        logits = model(torch.tensor([request.prompt + made[:-1]], device="cuda"), logits_to_keep=8).logits[0].float()
    # Two roundings can order a near tie differently. The logits' spread is 1.
    assert len(made) == 8 and (logits.max(-1).values - logits[range(8), made]).max() < 0.2


def test_a_real_shape_has_the_same_bits_in_every_size_of_batch():
    """Races between a worker's warps and its copies show only under the load of a real model."""
    config, chance = published_config("llama-3.2-1b"), random.Random(0)
    weights = random_weights(config, torch.device("cuda"))
    engine = Engine(config, weights, "cuda", EngineOptions(context=2560, rows=128, batching=True, tuned=False))
    pages = len(engine.pool) // engine.rows
    engine.set_page_table([engine.pool[slot * pages : (slot + 1) * pages] for slot in range(engine.rows)])
    prompts = [
        chance.choices(range(config.vocab_size), k=length) for length in [2500, *chance.sample(range(1, 700), 127)]
    ]
    rows = engine.start(prompts, [32] * engine.rows)
    results = []
    for size in BATCH_SIZES:
        tokens = engine.decode(rows[:size], (), None)
        results.append((tokens[:size], engine._decoder_of(size)._results()[0]))
    all_tokens, all_logits = results[-1]
    for size, (tokens, logits) in zip(BATCH_SIZES, results, strict=True):
        assert tokens == all_tokens[:size] and torch.equal(logits, all_logits[:size])


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("qwen3-0.6b", EncodeWeights()),
        ("gemma-3-1b", EncodeWeights()),
        ("llama-3.2-1b", EncodeWeights("int4")),
        ("qwen3-0.6b", EncodeCache("fp8")),
    ],
    ids=["qwen3", "gemma 3", "int4 weights", "fp8 cache"],
)
def test_a_real_shape_has_the_same_bits_token_by_token_and_as_a_prompt_in_pieces_of_any_size(name, stored):
    config, chance = published_config(name), random.Random(0)
    options = EngineOptions(context=2560, passes=[stored], tuned=False)
    engine = Engine(config, random_weights(config, torch.device("cuda")), "cuda", options)
    if not engine.segment_sizes:
        pytest.skip("torch prefills on this GPU")
    engine.load_kernels()
    *prompt, last = chance.choices(range(config.vocab_size), k=2500)

    def last_logits():
        engine.decode([Row(last, len(prompt), 0, 1)], ())
        return engine.decoder._results()[0].clone()

    for position, token in enumerate(prompt):
        engine.decode([Row(token, position, 0, 1)], ())
    expected = last_logits()
    for size in engine.segment_sizes:
        for layer in engine.state.cache_layers():
            layer.fill_(torch.nan if layer.is_floating_point() else NAN_CODE)
        start = 0
        while piece := prompt[start : start + chance.randint(size // 2 + 1, size)]:
            engine.decode([], (), None, [Segment(0, start, piece)])
            start += len(piece)
        assert torch.equal(last_logits(), expected), size
