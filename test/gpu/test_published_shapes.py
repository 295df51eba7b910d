"""Random weights at the shapes of real models. qwen3-8b needs 52 GB, for its references; the others under 10."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from mpk.lowering.layout import KERNEL_NAME
from support import assert_follows, engine_for, generate_and_replay, published_config, random_model, random_tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["qwen3-8b", "llama-3.2-1b", "qwen3-0.6b", "smollm2-135m", "gpt2"])
def test_is_correct_and_repeatable_in_one_launch(name):
    model = random_model(published_config(name), device="cuda")
    engine = engine_for(model, "cuda", context=1024)
    sequences, logits = generate_and_replay(engine, model, prompt_length=512, steps=16)
    sequences_again, logits_again = generate_and_replay(engine, model, prompt_length=512, steps=16)

    prompts = random_tokens(model, 1, 512)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        made = engine.generate(prompts, [128])
    made_again = engine.generate(prompts, [128])

    engine.release()
    torch.cuda.empty_cache()
    ours, theirs = assert_follows(model, sequences, logits)
    print(f"{name}: our error is {ours:.3g}; transformers' in bfloat16 is {theirs:.3g}")
    assert sequences == sequences_again and torch.equal(logits, logits_again)
    assert made == made_again and len(made[0]) == 128
    assert sum(KERNEL_NAME in event.name for event in profiler.events()) == 1 + bool(engine.segment_sizes), (
        "and one for the prompt"
    )
