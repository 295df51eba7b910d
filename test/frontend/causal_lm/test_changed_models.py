"""What is compiled is what the user's model computes in this process: with its hooks, patches and attributes."""

import copy
import functools
import threading

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import mpk
from support import ERROR_RATIO, in_bfloat16, random_model, reference_logits, relative_error, tiny_config

TOKENS = [5, 9, 100, 7, 33, 2, 150, 8]


def assert_follows_when_changed(change, family="llama", **settings):
    exact = random_model(tiny_config(family, **settings))
    given, unchanged = in_bfloat16(exact), reference_logits(exact, [TOKENS])
    change(exact), change(given)
    expected = reference_logits(exact, [TOKENS])
    allowed = ERROR_RATIO * relative_error(reference_logits(given, [TOKENS]), expected)
    assert relative_error(unchanged, expected) > 2 * allowed
    assert relative_error(mpk.LLM(given, "cpu").logits(TOKENS), expected[0]) <= allowed
    assert given.config._attn_implementation == "sdpa"


def mlp(model):
    return model.model.layers[1].mlp


def negating_forward(model):
    mlp(model).forward = functools.partial(lambda self, x: -type(self).forward(self, x), mlp(model))


CHANGES = {
    "hook": lambda model: mlp(model).register_forward_hook(lambda module, inputs, y: -y),
    "pre-hook": lambda model: mlp(model).register_forward_pre_hook(lambda module, inputs: inputs[0] * 2),
    "hook on RoPE": lambda model: model.model.rotary_emb.register_forward_hook(lambda m, i, y: (y[0], -y[1])),
    "forward": negating_forward,
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.1),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_loaded_model_is_compiled(change):
    assert_follows_when_changed(CHANGES[change])


def test_a_changed_number_in_a_buffer_is_compiled():
    assert_follows_when_changed(lambda model: model.model.embed_tokens.embed_scale.fill_(0.5), "gemma")


def test_a_compiled_forward_changes_nothing():
    model = random_model(tiny_config("llama"))
    expected = mpk.LLM(model, "cpu").logits(TOKENS)
    model.forward = torch.compile(model.forward)
    assert torch.equal(mpk.LLM(model, "cpu").logits(TOKENS), expected)


def closing_over_itself(model):
    original = mlp(model).forward
    mlp(model).forward = lambda x: -original(x)


def with_another_attention(model):
    AttentionInterface.register(
        "halved", lambda *given, **options: (sdpa_attention_forward(*given, **options)[0] / 2, None)
    )
    model.config._attn_implementation = "halved"


STEERING = torch.ones(64)
REFUSALS = {
    r"model\.layers\.1\.mlp, which has a hook": lambda model: mlp(model).register_forward_hook(
        lambda module, inputs, y: y + STEERING
    ),
    r"layers\.1\.mlp, which has a hook": lambda model: mlp(model).register_forward_hook(
        lambda m, i, y: print(y.numpy())
    ),
    r"model\.layers\.1\.mlp, whose forward was replaced": closing_over_itself,
    r"mixes the values of different tokens": lambda model: mlp(model).register_forward_hook(
        lambda m, i, y: y - y[:, :1]
    ),
    "attention function 'halved'": with_another_attention,
    "deepcopy fails": lambda model: setattr(model, "lock", threading.Lock()),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_change_that_cannot_be_compiled_is_refused_by_name(reason):
    model = random_model(tiny_config("llama"))
    REFUSALS[reason](model)
    with pytest.raises(mpk.Error, match=reason):
        mpk.LLM(model, "cpu")


def patch_silu(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: torch.tanh(x))


def add_global_hook(monkeypatch):
    hook = lambda module, inputs, y: -y if type(module).__name__ == "LlamaMLP" else None  # noqa: E731
    monkeypatch.setitem(torch.nn.modules.module._global_forward_hooks, -1, hook)


@pytest.mark.parametrize("patch", [patch_silu, add_global_hook])
@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=["poisoning", "warm"])
def test_a_patch_to_the_process_neither_takes_nor_leaves_ir_in_the_cache(patch, order, tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path / "cache"))
    model = random_model(tiny_config("llama"))
    rounded = in_bfloat16(model)
    copy.deepcopy(rounded).save_pretrained(tmp_path)
    for patched in order:
        with monkeypatch.context() as meanwhile:
            if patched:
                patch(meanwhile)
            expected = reference_logits(model, [TOKENS])
            allowed = ERROR_RATIO * relative_error(reference_logits(rounded, [TOKENS]), expected)
            assert relative_error(mpk.LLM(tmp_path, "cpu").logits(TOKENS), expected[0]) <= allowed
