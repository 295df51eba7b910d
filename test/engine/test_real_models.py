import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpk
from mpk.cli.main import main
from support import assert_follows, engine_for

pytestmark = pytest.mark.hub
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = "The days of the week are Monday, Tuesday,"


@pytest.mark.parametrize("device", DEVICES)
def test_the_readme_command(device, capsys, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["generate", "--model", SMOLLM2, "What is the capital of France?"]) == 0
    answer, notices = capsys.readouterr()
    assert answer == "The capital of France is Paris.\n" and ("on the CPU" in notices) == (device == "cpu")


@pytest.mark.parametrize(
    ("name", "device"), [(SMOLLM2, "cpu"), (GPT2, "cpu"), pytest.param(SMOLLM2, "cuda", marks=pytest.mark.gpu)]
)
def test_logits_and_greedy_text_follow_transformers(name, device):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer(PROMPT, return_tensors="pt")
    (tokens,) = model.generate(**prompt, max_new_tokens=6, do_sample=False).tolist()
    with mpk.LLM(name, device, max_context=64) as llm:
        assert PROMPT + llm.generate([PROMPT], 6)[0].text == tokenizer.decode(tokens)
        assert_follows(model, [tokens], llm.logits(tokens)[None])
    assert_follows(model, [tokens], engine_for(name, device, context=64).logits([tokens], prefilled=len(tokens) - 6))
