"""Kinds of fault that users of megakernel compilers have met, on both executors that need no GPU."""

import pytest
import torch

import mpk
from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.passes.schedule.assign import Schedule
from mpk.passes.tiling.tile import Tile
from mpk.runtime.prefill import prefiller
from support import (
    FEW_SMS,
    assert_correct,
    assert_follows,
    engine_for,
    random_model,
    random_tokens,
    tiny_config,
)


@pytest.fixture(scope="module", params=["cpu", "emulator"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def model():
    return random_model(tiny_config("qwen3", max_position_embeddings=2048))


@pytest.fixture(scope="module")
def engine(model, device):
    return engine_for(model, device, target=FEW_SMS)


def heads(query, kv, size, width=64, **more):
    sizes = {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size, "hidden_size": width}
    return sizes | {"num_hidden_layers": 1} | more


SHAPES = {
    "14 heads on 2, width 896, biases": ("qwen2", heads(14, 2, 64, 896, rms_norm_eps=1e-5)),
    "20 heads on 20 of size 80": ("qwen3", heads(20, 20, 80, tie_word_embeddings=True)),
    "40 heads on 8 of size 96, width 576": ("qwen3", heads(40, 8, 96, 576)),
    "one KV head of size 256, MLP of 4,864": ("llama", heads(2, 1, 256, intermediate_size=4864, attention_bias=True)),
    "heads of 128, MLP of 17,408, a large epsilon": (
        "llama",
        heads(2, 2, 128, intermediate_size=17408, rms_norm_eps=0.1),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_shapes(shape, device):
    family, changes = SHAPES[shape]
    model = random_model(tiny_config(family, **changes))
    assert_correct(engine_for(model, device, target=FEW_SMS), model, steps=4)


@pytest.mark.parametrize(("vocabulary", "tied"), [(50257, [20000, 20001, 50256]), (151936, [151935])])
def test_argmax_of_negative_logits_is_never_padding_and_the_first_of_equals(device, vocabulary, tied):
    model = random_model(tiny_config("gpt2", n_layer=1, n_embd=16, n_head=1, vocab_size=vocabulary))
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight.fill_(-1)[tied] = -0.5
    engine = engine_for(model, device, target=Target(90, 7, FEW_SMS.shared_bytes))
    assert engine.generate([[1]], [1]) == [tied[:1]]


def test_exactly_as_many_tokens_as_asked_for_or_as_fit(tiny_folder, device):
    with mpk.LLM(tiny_folder, device, max_context=5) as llm:
        (full,) = llm.generate([[9]], 100)
        assert (len(full.token_ids), full.finish_reason) == (4, "context")
        for count in (0, 1, 2, 4):
            (made,) = llm.generate([[9]], count)
            assert (made.token_ids, made.finish_reason) == (full.token_ids[:count], "length")
        (made,) = llm.generate([[9] * 5], 1)
        assert (made.text, made.token_ids, made.finish_reason) == ("", [], "context")


def test_rows_end_at_their_own_stop_token_or_count_and_do_not_affect_each_other(model, engine, device):
    pair = engine_for(model, device, rows=2, target=FEW_SMS)
    prompts = [[3, 1, 4, 1, 5], [9]]
    alone = [engine.generate([prompt], [6])[0] for prompt in prompts]
    assert pair.generate(prompts, [2, 6]) == [alone[0][:2], alone[1]]
    assert pair.generate(prompts, [0, 3]) == [[], alone[1][:3]]
    stops = [alone[0][3], alone[1][1]]
    ends = [min(made.index(stop) for stop in stops if stop in made) + 1 for made in alone]
    assert pair.generate(prompts, [6, 6], stops) == [made[:end] for made, end in zip(alone, ends, strict=True)]
    sequences = random_tokens(model, 2, 20)
    assert torch.equal(pair.logits(sequences, 17), torch.cat([engine.logits([each], 17) for each in sequences]))


def test_nothing_is_left_over_from_the_last_request(model, engine):
    short, long = random_tokens(model, 1, 6), random_tokens(model, 1, 40, seed=1)
    first = engine.logits(short, 3)
    engine.generate(long, [3])
    assert torch.equal(engine.logits(short, 3), first)


@pytest.mark.parametrize("prefilled", [15, 16, 17, *(prefiller.CHUNK + more for more in (-1, 0, 1, 2))])
def test_prompts_that_end_near_a_page_or_a_chunk(model, engine, prefilled):
    if engine.segment_sizes and prefilled > 17:
        prefilled += engine.segment_sizes[-1] - prefiller.CHUNK
    sequences = random_tokens(model, 1, prefilled + 4)
    assert_follows(model, sequences, engine.logits(sequences, prefilled))


def test_a_long_prompt_takes_no_decode_steps_and_can_be_cancelled(model, monkeypatch):
    chunks, engine = [], engine_for(model, "cpu")
    monkeypatch.setattr(engine.prefiller, "run_chunk", lambda tokens, *_: chunks.append(len(tokens)))
    assert engine.start(random_tokens(model, 1, 1000), [1])[0].position == 999 and chunks == [999]
    assert engine.generate(random_tokens(model, 1, 2000), [1], listener=lambda _: len(chunks) < 2) == [[]]
    assert chunks == [999, prefiller.CHUNK]
    monkeypatch.setattr(prefiller, "WIDEST_FOR_FULL_CHUNK", 1)
    assert prefiller.Prefiller(program.entry_of(engine.fused), engine.state).chunk == 512


ORIGINAL = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
ROPES = {
    "llama3": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **ORIGINAL}},
    "linear": {"rope_theta": 1e3, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, **ORIGINAL}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}},
    "longrope": {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, **ORIGINAL, **LONGROPE}
    },
}
ROPES["llama3"]["rope_scaling"] |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("scaling", ROPES)
def test_rope_scaling_at_far_positions(scaling):
    model = random_model(tiny_config("llama", max_position_embeddings=512, **ROPES[scaling]))
    sequences = random_tokens(model, 1, 512)
    assert_follows(model, sequences, engine_for(model, "cpu").logits(sequences, 508))


def test_more_workers_than_the_gpu_holds(model):
    with pytest.raises(mpk.Error, match="5 workers cannot all be resident on 4 SMs"):
        engine_for(model, "emulator", target=FEW_SMS, passes=[Schedule(workers=5)])
    assert_correct(engine_for(model, "emulator", target=FEW_SMS, passes=[Tile(workers=11)]), model, steps=4)


def test_too_little_shared_memory_is_an_error():
    model = random_model(tiny_config("llama", intermediate_size=17408))
    with pytest.raises(mpk.Error, match="bytes of shared memory"):
        engine_for(model, "emulator", rows=8, target=Target(86, 82, 48 * 1024))


def test_profiling_a_long_run_changes_no_token(model):
    engine = engine_for(model, "emulator", target=FEW_SMS)
    profiled = engine.compile([Schedule(profile=True)])
    assert profiled.generate(engine.start([[1, 2]], [40]), ()) == engine.generate([[1, 2]], [40])
    assert len(profiled.timeline) and profiled.timeline.all()
