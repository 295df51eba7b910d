"""One real shape of each family, with random weights. mistral-7b needs 60 GB, for its references."""

import pytest
import torch
from routing import assert_follows_but_for_near_ties, assert_follows_with_our_routing

from support import assert_follows, engine_for, generate_and_replay, published_config, random_model, random_tokens

pytestmark = pytest.mark.gpu

DENSE = [
    "mistral-7b",
    "gemma-2-2b",
    "gemma-3-1b",
    "phi-3-mini",
    "pythia-1.4b",
    "olmo-2-1b",
    "granite-3.3-2b",
    "smollm3-3b",
]


def replayed(model):
    engine = engine_for(model, "cuda", context=1024)
    sequences, logits = generate_and_replay(engine, model, prompt_length=600, steps=16)
    engine.release()
    torch.cuda.empty_cache()
    return sequences, logits


@pytest.mark.parametrize("name", DENSE)
def test_follows_transformers(name):
    model = random_model(published_config(name), device="cuda", eager=True)
    if name.startswith("gemma"):  # its norms add 1 to their weights, and gains of 2 would make any rounding chaotic
        for path, weight in model.named_parameters():
            if "norm" in path:
                weight.data.copy_((weight - 1).bfloat16())
    print(name, "errors, ours and transformers':", assert_follows(model, *replayed(model)))


@pytest.fixture
def mixture():
    config = published_config("qwen3-30b-a3b")
    config.num_hidden_layers = 3  # all 48 would take 120 GB in float32
    return random_model(config, device="cuda")


def test_experts_follow_transformers_after_a_prefill(mixture):
    print("errors, ours and transformers':", assert_follows_but_for_near_ties(mixture, *replayed(mixture)))


def test_a_batch_of_experts_follows_transformers_with_the_same_routing(mixture):
    assert_follows_with_our_routing(mixture, random_tokens(mixture, 8, 16), "cuda")
