"""Which tokenizer a model gets, and where a reply ends."""

import json
import logging
import shutil

import pytest
import torch
from model_files import save_program, update
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpk
from mpk.cli.main import main
from support import byte_tokenizer, random_model, tiny_config

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def greedy(model, prompt, count, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def test_added_tokens_need_their_tokenizer(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    prompt = tokenizer.encode("Hi")
    model.lm_head.weight.data[-1] = 2 * model.lm_head.weight.data[greedy(model, prompt, 1)[0]]
    assert tokenizer.decode(greedy(model, prompt, 1)) == "<new>"
    without = mpk.LLM(model, "cpu")
    assert without.generate([prompt], 1)[0].text is None
    with pytest.raises(mpk.Error, match=r"has 257 tokens, but the model has 258, .* tokenizer="):
        without.generate(["Hi"], 1)
    assert mpk.LLM(model, "cpu", tokenizer=tokenizer).generate(["Hi"], 1)[0].text == "<new>"


@pytest.mark.parametrize("subfolder", ["", "other"])
def test_a_padded_vocabulary_fits_only_its_own_folder(folder, subfolder):
    random_model(tiny_config("qwen3", vocab_size=264)).save_pretrained(folder / subfolder)
    llm = mpk.LLM(AutoModelForCausalLM.from_pretrained(folder, subfolder=subfolder), "cpu")
    assert (llm.generate([[1]], 1)[0].text is None) == bool(subfolder)


@pytest.mark.parametrize(
    ("changes", "tokenizer", "message"),
    [
        ({"vocab_size": 203}, byte_tokenizer(), "it has 257 tokens, and the model has 203"),
        ({"vocab_size": 400}, byte_tokenizer(), "it has 257 tokens, and the model has 400"),
        ({"vocab_size": 264, "eos_token_id": 260}, byte_tokenizer(), "lacks the model's end token, 260"),
        ({}, "/no/such/folder", "cannot load the tokenizer '/no/such/folder'"),
        ({}, 5, "a tokenizer is a Hub id"),
    ],
)
def test_refused(changes, tokenizer, message):
    with pytest.raises(mpk.Error, match=message):
        mpk.LLM(random_model(tiny_config("qwen3", **changes)), "cpu", tokenizer=tokenizer)


def test_commands_and_saved_programs_take_one(folder, tmp_path, capsys):
    def reply(model, *options):
        arguments = ["generate", "--model", model, "--device=cpu", "--max-new-tokens=9", "Hi", *options]
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    tokenizer, own, moved = byte_tokenizer(), tmp_path / "tokenizer", tmp_path / "moved"
    tokenizer.chat_template = "{{ messages[0].content }}?"
    tokenizer.save_pretrained(own)
    expected = mpk.LLM(folder, "cpu").generate(["Hi?"], 9)[0].text + "\n"
    assert save_program(tmp_path / "program", folder, "--tokenizer", str(own), "--max-batch=1") == 0
    assert reply(folder, "--tokenizer", own) == reply(tmp_path / "program") == expected != reply(folder)
    own.rename(moved)
    with pytest.raises(mpk.Error, match=r"takes its tokenizer from .* --tokenizer"):
        mpk.LLM(tmp_path / "program", "cpu")
    assert reply(tmp_path / "program", "--tokenizer", moved) == expected


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json", "generation_config.json"])
def test_an_end_token_in_any_file_ends_the_reply(folder, file):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    end = greedy(model, [1, 2, 3], 2)[-1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 256}))
    named = {"eos_token": tokenizer.convert_ids_to_tokens(end)} if "token" in file else {"eos_token_id": end}
    update(folder / file, **named)
    (made,) = mpk.LLM(folder, "cpu").generate([[1, 2, 3]], 8)
    assert (made.token_ids, made.finish_reason) == (greedy(model, [1, 2, 3], 8, eos_token_id=end), "stop")


@pytest.fixture
def warnings(caplog):
    """Gives those that were logged since it was last called."""

    def logged():
        records, caplog.records[:] = caplog.records[:], []
        return [each.getMessage() for each in records if (each.name, each.levelname) == ("mpk", "WARNING")]

    logging.getLogger("mpk").addHandler(caplog.handler)
    yield logged
    logging.getLogger("mpk").removeHandler(caplog.handler)


@pytest.mark.parametrize("method", ["chat", "stream"])
def test_a_cut_chat_warns(tiny_folder, warnings, method):
    def warned(**limit):
        reply = getattr(llm, method)(CHAT, **limit)
        assert "".join(reply) if method == "stream" else reply.text
        return " ".join(warnings())

    llm = mpk.LLM(tiny_folder, "cpu", 20)
    assert warned(max_new_tokens=4) == ""
    assert "raise max_context" in warned()
    assert "raise max_context" in warned(max_new_tokens=50)


def test_cut_prompts_of_a_file_warn(tiny_folder, tmp_path, warnings):
    (tmp_path / "prompts").write_text("Hi\nHello there\n")
    options = ["--prompts", str(tmp_path / "prompts"), "--max-new-tokens=4", "--max-context=24", "--device=cpu"]
    assert main(["generate", "--model", str(tiny_folder), *options]) == 0
    by_limit, by_context = warnings()
    assert by_limit.startswith("1 of 2 prompts") and "--max-new-tokens" in by_limit and "--max-context" in by_context
