"""Prefill in chunks, through pages in any order."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import mpk
from mpk.runtime.interpret import torch_attention
from mpk.runtime.prefill import attention
from mpk.runtime.state import paged_cache
from support import assert_follows, engine_for, random_model, random_tokens, tiny_config

CHUNK = 32
FAMILIES = {
    "qwen3": {},
    "qwen2": {"num_attention_heads": 6, "num_key_value_heads": 3},
    "gpt2": {},
    "mistral": {"sliding_window": 21},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def loaded(family, device):
    model = random_model(tiny_config(family, **FAMILIES[family]), eager=True)
    engine = engine_for(model, device, chunk=CHUNK)
    engine.segment_sizes = []  # as on a GPU other than Hopper
    return model, engine


def deal_afresh(engine, seed):
    table = engine.state.page_table
    table[0] = torch.randperm(table.shape[1], generator=torch.Generator().manual_seed(seed))
    for cache in engine.state.cache_layers():
        cache.fill_(torch.nan)


def cached(engine, length):
    pages = engine.state.page_table[0].long()
    layers = engine.state.cache_layers()
    return torch.stack([torch.stack(paged_cache.read(layer, pages, length)) for layer in layers])


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_follow_the_model_however_little_of_the_past_fits(family, device, monkeypatch):
    model, engine = loaded(family, device)
    sequences = random_tokens(model, 1, 107)
    monkeypatch.setattr(torch_attention, "SCORES_AT_ONCE", 1000)
    for seed, past_bytes in enumerate([2**26, 20000]):
        monkeypatch.setattr(attention, "PAST_BYTES", past_bytes)
        engine.prefiller.past = attention.Past(engine.state)
        deal_afresh(engine, seed)
        assert_follows(model, sequences, engine.logits(sequences, prefilled=101))
        assert 0 < engine.prefiller.past.cells.nbytes <= past_bytes


def test_a_full_chunks_bits_depend_only_on_the_tokens_up_to_its_end(device):
    model, engine = loaded("qwen3", device)
    tokens, others = random_tokens(model, 2, 100)
    runs = []
    for seed, prompt in enumerate([tokens, tokens[:64], tokens[:64] + others[:7]]):
        deal_afresh(engine, seed)
        engine.prefiller.run(prompt, 0)
        runs.append(cached(engine, 64))
        written = sum(int(cache.isfinite().sum()) for cache in engine.state.cache_layers())
        assert written == runs[0].numel() // 64 * len(prompt)
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


def test_torchs_attention_flags_are_neither_set_nor_read(device, monkeypatch):
    model, engine = loaded("mistral", device)
    sequences, x = random_tokens(model, 1, 50), torch.ones(1, 2, 4, 8, device=device)
    expected = engine.logits(sequences, prefilled=48)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), monkeypatch.context() as patch:
        for backend in ("cudnn", "flash", "mem_efficient", "math"):
            patch.setattr(torch._C, f"_set_sdp_use_{backend}", lambda _: pytest.fail("a flag was set"))
        assert torch.equal(engine.logits(sequences, prefilled=48), expected)
        assert "mpk.matmul" in str(mpk.import_module(torch.nn.functional.scaled_dot_product_attention, (x, x, x)))


def test_only_what_the_cache_depends_on_is_computed():
    _, engine = loaded("qwen3", "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.prefiller.run_chunk([1], 0, 0)
    counts = {event.key: event.count for event in profile.key_averages()}
    # Five matmuls in the first layer, and one in the last. One look-up each of tokens, cos and sin.
    assert (counts["aten::linear"], counts["aten::index_select"]) == (6, 3)
