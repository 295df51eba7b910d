"""Models and programs as editors, downloads and other tools leave them."""

import codecs
import json
import os
import shutil

import pytest
import torch
from model_files import update
from safetensors.torch import load_file, save_file

import mpk
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.engine.building import cached_ir
from mpk.generation import text
from mpk.runtime.launch import compile_cache
from support import FEW_SMS, random_model, tiny_config

INDEX = "model.safetensors.index.json"
NOBODY = 65534


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "mön modèle")


def read_all(folder):
    checkpoint = Checkpoint(folder)
    prompt = text.encode_chat(checkpoint, [{"role": "user", "content": "é"}])
    sums = {name: weight.sum().item() for name, weight in checkpoint.weights().items()}
    return checkpoint.config.to_dict() | {"_name_or_path": None}, prompt, checkpoint.stop_tokens(), sums


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def index_of(folder, files):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def test_line_ends_a_marked_template_and_a_stale_index_change_nothing(folder, tiny_folder):
    for path in folder.glob("*.json"):
        rewrite(path, lambda data: data.replace(b"\n", b"\r\n\r\n").rstrip())
    rewrite(folder / "chat_template.jinja", lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"))
    (folder / INDEX).write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    assert read_all(folder) == read_all(tiny_folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: codecs.BOM_UTF8 + data, "starts with a byte-order mark"),
        (lambda data: data.decode().encode("utf-16"), "starts with a byte-order mark"),
        (lambda data: b'{\n"a": 1 "b": 2}', "is not JSON .* line 2 column 8"),
        (lambda data: b"[" * 100_000, "is not JSON"),
        (lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_bad_json_is_named_with_its_cause(folder, name, change, message):
    rewrite(folder / name, change)
    with pytest.raises(mpk.Error, match=f"/{name} {message}"):
        read_all(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "first.safetensors", "b": "second.safetensors"}, "has no second.safetensors"),
        ({"a": 1}, "must name a .safetensors file"),
        ([], "must name a .safetensors file"),
    ],
)
def test_a_bad_index(folder, files, message):
    index_of(folder, files)
    with pytest.raises(mpk.Error, match=message):
        read_all(folder)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_refused_though_the_config_is_silent(folder, tiny_folder, dtype):
    weights, name = load_file(tiny_folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(dtype)}, folder / "model.safetensors")
    with pytest.raises(mpk.Error, match=f"is quantised.*{name}' is {dtype}"):
        read_all(folder)


def test_too_many_layers_are_refused_before_a_config_is_made(folder, monkeypatch):
    monkeypatch.setattr("mpk.checkpoint.checkpoint.AutoConfig", None)
    update(folder / "config.json", num_hidden_layers=1025, layer_types=None)
    with pytest.raises(mpk.Error, match="1025 layers, but the limit is 1024"):
        Checkpoint(folder)


def test_a_models_own_code_is_not_run(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    update(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(mpk.Error, match="code of its own, which mpk never runs"):
        Checkpoint(folder)


@pytest.mark.parametrize("named_by", ["index", "config"])
def test_an_adapters_base_is_not_unpickled(folder, tmp_path, monkeypatch, named_by):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(random_model(tiny_config("qwen3")), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    update(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(folder))
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "adapter_model.bin")
    if named_by == "index":
        index_of(folder, dict.fromkeys(weights, "adapter_model.bin"))
    else:
        update(folder / "config.json", transformers_weights="adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    with pytest.raises(mpk.Error, match="safetensors"):
        Checkpoint(tmp_path / "adapter")


def test_an_adapters_base_fetches_no_kernel(folder, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(random_model(tiny_config("qwen3")), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    update(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(folder))
    update(folder / "config.json", attn_implementation="someone/attention")
    assert Checkpoint(tmp_path / "adapter").module.config._attn_implementation == "eager"


def test_a_read_only_cache_is_refused_before_the_build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPK_CACHE_DIR", ".")
    tmp_path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # root may write anywhere
    try:
        with pytest.raises(mpk.Error, match="Permission denied; set MPK_CACHE_DIR"):
            compile_cache.cached(["key"], ".bin", lambda: pytest.fail("it was built"))
    finally:
        os.seteuid(user)


def test_slow_steps_are_announced_unless_they_are_cached(tmp_path, monkeypatch, capsys):
    def notices():
        cached_ir.scheduled(cached_ir.fused(tiny_config("llama", num_hidden_layers=5), 1, FEW_SMS, ())[0], ())
        compile_cache.cached(["source"], ".cubin", bytes)
        return capsys.readouterr().err.splitlines()

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    assert [line.split()[1] for line in notices()] == ["tracing", "scheduling", "compiling"]
    assert notices() == []


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_comment_in_a_custom_op_ends_with_its_line(ending):
    op = mpk.custom_op(f"\ufeffdef f(x):\n  y = 2 * x  # é{ending}  y = y + 1\n  return y")
    assert op(torch.ones(4)).tolist() == [3.0] * 4


@pytest.mark.parametrize(
    ("contents", "message"),
    [("\N{NO-BREAK SPACE}module {}".encode(), r"U\+00A0"), ("module {}".encode("utf-16-le"), "save it as UTF-8")],
)
def test_what_cannot_be_seen_in_an_mlir_file_is_named(tmp_path, contents, message):
    (tmp_path / "a.mlir").write_bytes(contents)
    with pytest.raises(mpk.Error, match=message):
        mpk.load(tmp_path / "a.mlir")
