"""One real shape of each family, with random weights. mistral-7b needs 45 GB, for its references."""

import pytest
import torch
from routing import assert_follows_but_for_near_ties

from support import assert_follows, engine_for, generate_and_replay, published_config, random_model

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


def replayed(model, rows=1):
    engine = engine_for(model, "cuda", context=1024, rows=rows)
    sequences, logits = generate_and_replay(engine, model, prompt_length=600, steps=16)
    engine.release()
    torch.cuda.empty_cache()
    return sequences, logits


@pytest.mark.parametrize("name", DENSE)
def test_follows_transformers(name):
    model = random_model(published_config(name), device="cuda", eager=True)
    print(name, "errors, ours and transformers':", assert_follows(model, *replayed(model)))


@pytest.mark.parametrize("rows", [1, 8])
def test_experts_follow_transformers(rows):
    config = published_config("qwen3-30b-a3b")
    config.num_hidden_layers = 3  # all 48 would take 120 GB in float32
    model = random_model(config, device="cuda")
    print("errors, ours and transformers':", assert_follows_but_for_near_ties(model, *replayed(model, rows)))
