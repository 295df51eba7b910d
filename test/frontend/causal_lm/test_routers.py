"""Routers with biases, groups and scales, experts of other kinds, and the work that overlaps a router."""

import pytest
import torch
from architectures import clear_tokens, tiny, tiny_model
from routing import assert_follows_with_our_routing

import mpk
from mpk.common.errors import UnsupportedError
from mpk.dialects import program, sched, task, tensor
from mpk.passes import pipeline
from mpk.runtime.distributed.ranks import Ranks
from support import assert_follows, engine_for, import_decode_step, random_model, random_tokens, tiny_config

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
NARROW = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
GROUPED = NARROW | {"n_routed_experts": 24, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
FAMILIES = {
    "glm4_moe": GROUPED | {"first_k_dense_replace": 0},
    "qwen2_moe": NARROW | {"num_experts": 512, "num_experts_per_tok": 10, "shared_expert_intermediate_size": 40},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 40, "swiglu_limit": 1.5},
    "minimax_m2": {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 24},
    "aria_text": {"moe_num_experts": 8, "moe_topk": 3, "intermediate_size": 64},
}


def model_of(family, **changes):
    model = random_model(tiny_config(family, pad_token_id=0, **FAMILIES[family] | changes), eager=True)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias.copy_(torch.randn(bias.shape).mul(0.2).bfloat16())
    return model


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in FAMILIES),
        *((family, "emulator") for family in ("glm4_moe", "qwen2_moe", "gpt_oss")),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in FAMILIES),
    ],
)
def test_every_position_follows_transformers_with_the_same_routing(family, device):
    model = model_of(family)
    if not hasattr(model.model.layers[0].mlp.experts, "_apply_gate"):
        pytest.skip("an older transformers loops over these experts in Python, which mpk refuses")
    assert_follows_with_our_routing(model, random_tokens(model, 4, 6), device)


@pytest.mark.parametrize(("family", "loaded"), [("lfm2_moe", False), ("afmoe", True)])
def test_a_routers_bias_is_not_rounded(family, loaded, tmp_path):
    """Only its differences count, and trained ones lie far from 0."""
    model = tiny_model(tiny(family, num_hidden_layers=1, layer_types=["full_attention"], num_dense_layers=0))
    biases = [each for name, each in model.state_dict().items() if name.endswith(("correction_bias", "expert_bias"))]
    for bias in biases:
        bias.copy_(256.5 + 0.4 * (torch.arange(len(bias)) >= len(bias) - 2) - 0.8 * (torch.arange(len(bias)) < 4))
    model.save_pretrained(tmp_path)
    ours = engine_for(model if loaded else tmp_path, "cpu")
    for bias in biases:
        bias -= 256
    tokens = [clear_tokens(model, 4)]
    assert_follows(model, tokens, ours.logits(tokens))


def test_experts_with_biases_load_from_a_checkpoint_and_split_between_ranks(tmp_path):
    model = model_of("gpt_oss", intermediate_size=48)
    model.save_pretrained(tmp_path)
    tokens = [clear_tokens(model, 6)]
    engine = engine_for(tmp_path, "cpu", Ranks(2))
    assert all(op.weight.owner.shard for op in engine.fused.walk() if isinstance(op, tensor.ExpertsOp))
    assert_follows(model, tokens, engine.logits(tokens))


def grids_of(family, **changes):
    """The function of one layer, and for each grid after attention's output those that it waits for."""
    module, _ = import_decode_step(tiny_config(family, **FAMILIES[family] | changes, num_hidden_layers=1))
    function = program.entry_of(pipeline.run_passes(module, pipeline.passes_up_to("sched")))
    labels, events = [grid.label for grid in task.grids_in(function)], list(task.events_in(function))
    own = labels[labels.index("o_proj") + 1 : labels.index("lm_head")]
    return function, {label: {each.ends[0] for each in events if each.ends[1] == label} for label in own}


@pytest.mark.parametrize("family", ["glm4_moe", "qwen2_moe"])
def test_a_router_takes_two_hand_offs_and_a_shared_expert_adds_none(family):
    function, waits = grids_of(family)
    assert sched.schedule_of(function).untagged is None
    depths = {}
    for label, producers in waits.items():
        depths[label] = 1 + max(depths.get(producer, 0) for producer in producers)
    assert [depths[label] for label in ("gate", "gate_up_proj", "down_proj", "experts", "experts2")] == [1, 1, 2, 3, 4]
    assert list(waits)[-2:] == ["experts", "experts2"]


def test_one_group_costs_nothing():
    function, _ = grids_of("glm4_moe", n_group=1, topk_group=1)
    text = str(function)
    assert "top_groups" not in text and "map where" not in text and text.count("mpk_tile.top_k") == 1


@pytest.mark.parametrize(
    "gate",
    [lambda x: x[..., :40] * x[..., 40:80], lambda x: x[..., ::2] * x.chunk(2, -1)[1]],
    ids=["by its own width", "interleaved and in halves"],
)
def test_a_gate_that_would_see_other_experts_is_refused(gate):
    model = model_of("minimax_m2", intermediate_size=40, num_hidden_layers=1)
    model.model.layers[0].mlp.experts._apply_gate = gate
    with pytest.raises(UnsupportedError, match="must work on each element alone"):
        engine_for(model, "cpu")


GROUPS = """
func.func @f(%x: tensor<9x{0}xf32>) -> (tensor<9x{0}xf32>, tensor<9x5xf32>) {{
  %mask = mpk.top_groups %x groups(6) kept(2) terms(3) : tensor<9x{0}xf32>
  %columns = mpk.top_k %mask columns : tensor<9x5xf16>
  %taken = mpk.take %x, %columns : tensor<9x5xf32>
  func.return %mask, %taken : tensor<9x{0}xf32>, tensor<9x5xf32>
}}
"""


@pytest.mark.parametrize("device", ["cpu", "emulator", GPU])
@pytest.mark.parametrize("size", [4, 64])
def test_of_equal_groups_the_first_are_kept(size, device):
    x = torch.randint(-size, 0, (9, 6, size), generator=torch.Generator().manual_seed(0)).float()
    x[0], x[1, 4, 2] = -torch.inf, torch.inf
    best = x.topk(3).values.sum(-1).sort(descending=True, stable=True).indices[:, :2]
    expected = torch.zeros(9, 6).scatter(1, best, 1).repeat_interleave(size, 1)
    mask, taken = mpk.load(program.parse(GROUPS.format(6 * size)), device=device)(x.flatten(1))
    assert torch.equal(mask.cpu(), expected)
    assert torch.equal(taken.cpu(), x.flatten(1)[expected.bool()].view(9, -1)[:, :5])
