"""Every architecture is either right or refused with its reason."""

import pytest

import mpk
from mpk.errors import UnsupportedError
from support import FEW_SMS, assert_correct, engine_for, in_bfloat16, random_model, tiny_config

RIGHT = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gpt2": {},
    "mistral": {},
    "phi3": {},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 4.0, "attention_multiplier": 0.1},
    "smollm3": {"no_rope_layer_interval": 2},
    "starcoder2": {},
}
CPU_ONLY = {"phi": {}, "stablelm": {"hidden_size": 128}, "gpt_neox": {"hidden_size": 128}}

REFUSED = [
    ("mistral", {"sliding_window": 16}, "sliding window"),
    ("gemma", {}, "embed_scale: mpk takes no buffers"),
    ("gemma2", {}, "softcap"),
    ("mixtral", {}, r"aten\.softmax\.int in model\.layers\.0\.mlp"),
    ("glm", {}, "repeat_interleave"),
    ("bloom", {}, "0 calls of transformers' attention interface"),
    ("lfm2", {"full_attn_idxs": [1]}, "2 layers but 1 calls"),
    ("bert", {}, "not plainly causal"),
]


@pytest.mark.parametrize("family", RIGHT | CPU_ONLY)
def test_follows_transformers_from_a_saved_folder(family, tmp_path):
    model = random_model(tiny_config(family, pad_token_id=0, **(RIGHT | CPU_ONLY)[family]))
    in_bfloat16(model).save_pretrained(tmp_path)
    assert_correct(engine_for(tmp_path, "cpu"), model)


@pytest.mark.parametrize("family", ["phi3", "olmo2", "granite", "smollm3", "starcoder2"])
def test_layers_unlike_llamas_are_right_in_the_kernel(family):
    model = random_model(tiny_config(family, pad_token_id=0, **RIGHT[family]))
    assert_correct(engine_for(model, "emulator", target=FEW_SMS), model, steps=4)


def test_partial_rope_is_refused_for_the_kernel():
    with pytest.raises(UnsupportedError, match="device='cpu' only"):
        mpk.LLM(random_model(tiny_config("phi")), "emulator")


@pytest.mark.parametrize(("family", "changes", "reason"), REFUSED, ids=[case[0] for case in REFUSED])
def test_is_refused(family, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        mpk.LLM(random_model(tiny_config(family, pad_token_id=0, **changes)), "cpu")
