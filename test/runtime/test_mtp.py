"""A checkpoint's own MTP layer as the drafter: its drafts are those of transformers, and change no token."""

import copy
import itertools
import json
import re
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import ordinary_tokens, published_class, tiny, tiny_model
from drafting_heads import NOISE, answer, drafting, last_round, with_drafts
from model_files import update
from safetensors.torch import load_file, save_file
from traffic import alone, requests_for, run
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.modeling_layers import MtpModel

import mpk
from mpk.bench.random_weights import random_drafter_weights
from mpk.checkpoint.checkpoint import Checkpoint
from mpk.engine.batching.backoff import Backoff
from mpk.engine.batching.scheduler import Scheduler
from mpk.engine.building import kernels
from mpk.engine.building.drafts import drafts_for
from mpk.runtime.interpret.sampling import GREEDY, Sampling
from support import ERROR_RATIO, FEW_SMS, engine_for, relative_error

LINEAR, FULL = "linear_attention", "full_attention"
ALL_EXPERTS = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
"""So that no near tie in a router can tip a draft."""
BESIDE = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
FURTHER = tuple(f"model.layers.2.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
SPREAD = (*(f"mtp.layers.0.{part}" for part in ("eh_proj", "enorm", "hnorm")), "mtp.layers.1.final_layernorm")
QWEN = {"layer_types": [LINEAR, FULL], "num_hidden_layers": 2, "num_experts_per_tok": 8}
DEEPSEEK = ALL_EXPERTS | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
NEMOTRON = ALL_EXPERTS | {"layers_block_type": [LINEAR, FULL, "moe"], "num_nextn_predict_layers": 1}
FAMILIES = {
    "qwen3_5": (QWEN | {"mtp_num_hidden_layers": 1}, {1: "mtp.layers.0"}, BESIDE),
    "qwen3_5_moe": (QWEN | {"mtp_num_hidden_layers": 1}, {1: "mtp.layers.0"}, BESIDE),
    "qwen3_next": (QWEN, {1: "mtp.layers.0"}, BESIDE),
    "glm4_moe": (DEEPSEEK, {1: "model.layers.2"}, FURTHER),
    "deepseek_v3": (DEEPSEEK, {1: "model.layers.2"}, FURTHER),
    "nemotron_h": (NEMOTRON, {1: "mtp.layers.0", 2: "mtp.layers.1"}, SPREAD),
}
"""Its settings, the stored names of the blocks that are like some of its layers, and those of the parts around them."""


def saved(folder, family):
    """A checkpoint in its published layout. Its MTP blocks are layers of another random model, which is returned."""
    settings, blocks, (projection, *norms) = FAMILIES[family]
    config, file = tiny(family, **settings), folder / "model.safetensors"
    (donor := tiny_model(config, seed=1)).save_pretrained(folder)
    own = {
        f"{blocks[int(match[1])]}.{match[2]}": weight.clone()
        for name, weight in load_file(file).items()
        if (match := re.fullmatch(r".*\.layers\.(\d+)\.(.*)", name)) and int(match[1]) in blocks
    }
    tiny_model(config).save_pretrained(folder)
    width = config.get_text_config().hidden_size
    own |= {f"{name}.weight": (1 + 0.3 * torch.randn(width)).bfloat16().float() for name in norms}
    own[f"{projection}.weight"] = (torch.randn(width, 2 * width) * width**-0.5).bfloat16().float()
    save_file({name: weight.clone() for name, weight in load_file(file).items()} | own, file, {"format": "pt"})
    return donor


def loaded(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    return published_class(config).from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def transformers_layer(model):
    """A function from tokens and the features before them to the next features, as transformers loads and runs it."""
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, [FULL]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp.*", r"model\.layers\.2.*"]
    head, made = MtpModel.from_pretrained(model), []
    head.layers[0].register_forward_hook(lambda *call: made.append(call[2]))

    def run_layer(tokens, features):
        head(tokens, features, torch.ones_like(tokens), 1 + torch.arange(tokens.shape[1])[None], None)
        return made[-1]

    return run_layer


def layer_by_hand(folder, donor, model):
    """transformers builds none of several blocks."""
    stored, (attention, experts) = load_file(folder / "model.safetensors"), copy.deepcopy(donor.model.layers[1:])
    for weight in (*attention.parameters(), *experts.parameters()):
        weight.data = weight.data.to(model.dtype)
    projection, *gains = (stored[f"{name}.weight"].to(model.dtype) for name in SPREAD)
    enorm, hnorm, final = (partial(F.rms_norm, normalized_shape=gain.shape, weight=gain, eps=1e-5) for gain in gains)

    def run_layer(tokens, features):
        joined = F.linear(torch.cat([enorm(model.get_input_embeddings()(tokens)), hnorm(features)], -1), projection)
        mask = torch.full([tokens.shape[1]] * 2, -torch.inf, dtype=model.dtype).triu(1)
        return final(experts(attention(joined, attention_mask=mask[None, None])))

    return run_layer


def assert_drafts_like(engine, folder, layer_of):
    for prompt in (ordinary_tokens(21), [7]):
        made = answer(engine, prompt)
        made = made[: made.index(made[-1]) + 1]
        ours = last_round(engine, prompt, made)[: engine.draft_width - 1]
        known, drafts = [*prompt, *made[:-1]], ours.argmax(1)[:-1].tolist()

        @torch.no_grad()
        def reference(dtype, known=known, drafts=drafts):
            layer = layer_of(model := loaded(folder, dtype))
            features = model.get_decoder()(torch.tensor([known[:-1]])).last_hidden_state
            for count in range(len(drafts) + 1):
                made = layer(torch.tensor([[*known[1:], *drafts[:count]]]), features)
                features = torch.cat([features, made[:, -1:]], 1)
            return model.lm_head(features[0, len(known) - 1 :])

        exact = reference(torch.float32)
        assert relative_error(ours, exact) <= ERROR_RATIO * relative_error(reference(torch.bfloat16), exact) < 0.2


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ("qwen3_next", "deepseek_v3", "nemotron_h")),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("qwen3_5", "deepseek_v3", "nemotron_h")),
    ],
)
def test_drafts_are_those_of_transformers(family, device, tmp_path):
    if FAMILIES[family][2] is BESIDE and "pre_fc_norm" not in str(get_checkpoint_conversion_mapping("MtpModel")):
        pytest.skip("an older transformers does not read this layout, so there is no reference")
    donor = saved(tmp_path, family)
    layer_of = partial(layer_by_hand, tmp_path, donor) if family == "nemotron_h" else transformers_layer
    assert_drafts_like(drafting(tmp_path, "mtp", device, 2), tmp_path, layer_of)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("qwen3_5", "emulator"),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("qwen3_5", "nemotron_h", "deepseek_v3")),
    ],
)
def test_right_wrong_and_mixed_drafts_change_no_token(family, device, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "SEGMENT_SIZES", (32,) if device == "cuda" else ())  # fewer kernels to build
    saved(tmp_path, family)
    engine, plain = (
        drafting(tmp_path, "mtp", device),
        engine_for(tmp_path, device, target=FEW_SMS if device != "cuda" else None),
    )
    prompt, steps = ordinary_tokens(9), []
    for sampling in (GREEDY, Sampling(1.0, seed=1), NOISE):
        (row,), (own,) = (each.start([prompt], [12]) for each in (engine, plain))
        made, (taken,) = with_drafts(engine, [row._replace(sampling=sampling)])
        assert made == plain.decode([own._replace(sampling=sampling)], ())
        steps.append(taken)
    wrong, mixed, right = steps
    assert wrong > mixed > right == 3 and wrong >= 11, "a greedy draft is right only by chance"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_requests_that_share_pages_and_are_set_aside_get_the_same_tokens(device, tmp_path, monkeypatch):
    """With drafts that rest in every other launch."""
    monkeypatch.setattr(kernels, "SEGMENT_SIZES", (32,))  # the others take minutes to build
    saved(tmp_path, "qwen3_5")
    common, turns = ordinary_tokens(20), itertools.count()
    requests = requests_for([common, [*common, 3], ordinary_tokens(14, seed=1)], [30, 30, 3])
    requests[1].sampling = Sampling(5.0, seed=1)
    expected = alone(engine_for(tmp_path, device, chunk=16), requests)
    engine = drafting(tmp_path, "mtp", device, rows=2, batching=True, cache_tokens=80, chunk=16)
    with (
        patch.object(Backoff, "draft_for", lambda *_: 12 * (next(turns) % 2)),
        patch.object(Backoff, "note"),
        closing(Scheduler(engine)) as scheduler,
    ):
        assert run(scheduler, requests) == expected
    assert scheduler.set_asides and requests[1].completion().tokens_per_step > 1


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe"])
def test_a_loaded_model_takes_them_from_its_files_and_they_may_be_random(family, tmp_path):
    experts = saved(tmp_path, family).get_decoder().layers[1].mlp.experts
    drafter = drafts_for(Checkpoint(loaded(tmp_path)), "mtp", None).drafter
    stored, drawn = drafter.weights(), random_drafter_weights(drafter, torch.device("cpu"))
    assert {name: stored[name].shape for name in stored} == {name: drawn[name].shape for name in drawn}
    assert torch.equal(stored["draft.decoder.layers.0.mlp.experts.gate_up_proj"], experts.gate_up_proj)
    with pytest.raises(mpk.Error, match="came from no files"):
        drafts_for(Checkpoint(tiny_model(tiny(family, **FAMILIES[family][0]))), "mtp", None).drafter.weights()


def test_they_may_lie_beside_a_single_file_where_only_the_index_names_them(tmp_path):
    expected = saved(tmp_path, "qwen3_5").get_decoder().layers[1].mlp.up_proj.weight
    stored = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: each for name, each in stored.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    weights = drafts_for(Checkpoint(tmp_path), "mtp", None).drafter.weights()
    assert torch.equal(weights["draft.decoder.layers.0.mlp.up_proj.weight"], expected)


def test_a_quantised_layer_is_read_with_its_scales(tmp_path):
    saved(tmp_path, "qwen3_5")
    stored, name = load_file(file := tmp_path / "model.safetensors"), "layers.0.mlp.up_proj.weight"
    codes = (64 * stored[f"mtp.{name}"]).to(torch.float8_e4m3fn)
    parts = {f"mtp.{name}": codes, f"mtp.{name}_scale_inv": torch.tensor(1 / 64)}
    save_file({key: each.clone() for key, each in stored.items()} | parts, file)
    update(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    weights = drafts_for(Checkpoint(tmp_path), "mtp", None).drafter.weights()
    assert torch.equal(weights[f"draft.decoder.{name}"].dequantised(torch.float32), codes.float() / 64)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("mtp", {}, r"hold no multi-token-prediction \(MTP\) layers"),
        ("mtp.pre_fc_norm_hidden", {}, "lacks 'hnorm.weight'"),
        ("none", {"mtp.layers.0.gate.weight": torch.ones(1)}, "has the weight 'mtp.layers.0.gate.weight'"),
        ("none", {"mtp.norm.weight": torch.ones(128, dtype=torch.int8)}, "has quantised weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(dropped, added, message, tmp_path):
    saved(tmp_path, "qwen3_5")
    file = tmp_path / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if dropped not in name} | added, file)
    with pytest.raises(mpk.Error, match=message):
        mpk.LLM(tmp_path, "cpu", draft="mtp")


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_model_without_them_is_refused(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    with pytest.raises(mpk.Error, match=r"has no multi-token-prediction \(MTP\) layers"):
        mpk.LLM(tmp_path, "cpu", draft="mtp")
