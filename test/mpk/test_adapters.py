"""A LoRA adapter is merged, never ignored."""

import copy
import sys

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import mpk
from support import assert_follows

TOKENS = [5, 80, 13, 200, 7, 7, 42, 99]


@pytest.fixture
def adapted(tiny_folder):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32), config)


def assert_is_merged(llm, adapted):
    assert_follows(copy.deepcopy(adapted).merge_and_unload(), [TOKENS], llm.logits(TOKENS)[None])


def test_a_folder_is_merged_and_takes_its_base_models_tokenizer(adapted, tmp_path):
    adapted.save_pretrained(tmp_path)
    llm = mpk.LLM(tmp_path, "cpu")
    assert_is_merged(llm, adapted)
    assert llm.generate(["Hello"], 2)[0].text is not None


def test_a_peft_model_is_merged_and_left_as_it_was(adapted):
    before = copy.deepcopy(adapted.state_dict())
    assert_is_merged(mpk.LLM(adapted, "cpu"), adapted)
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


def test_without_peft_the_message_says_what_to_install(adapted, tmp_path, monkeypatch):
    adapted.save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(mpk.Error, match=r'pip install "\.\[lora\]"'):
        mpk.LLM(tmp_path, "cpu")
