"""Drawn models, workers and prompts: both executors must follow transformers."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mpk.dialects.target import Target
from mpk.passes.schedule.use_tags import UseTags
from mpk.passes.tiling.tile import Tile
from support import assert_correct, engine_for, random_model, tiny_config


@st.composite
def configs(draw, widths):
    family = draw(st.sampled_from(["llama", "qwen2", "qwen3", "gpt2"]))
    width, head_size = draw(widths), draw(st.sampled_from([16, 32, 48, 64, 128]))
    common = {"vocab_size": draw(st.integers(50, 700)), "tie_word_embeddings": draw(st.booleans())}
    layers, inner = draw(st.integers(1, 3)), 8 * draw(st.integers(3, 40))
    if family == "gpt2":
        heads = -(-width // head_size)
        sizes = {"n_embd": heads * head_size, "n_head": heads, "n_inner": inner}
        return tiny_config(family, n_layer=layers, n_positions=512, **sizes, **common)
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    return tiny_config(
        family,
        num_hidden_layers=layers,
        hidden_size=width + -width % (kv_heads * group),
        num_attention_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        intermediate_size=inner,
        max_position_embeddings=512,
        **common,
    )


@pytest.mark.parametrize(
    ("widths", "lengths"),
    [(st.integers(40, 300), st.integers(270, 500)), (st.integers(1025, 1200), st.integers(1, 40))],
    ids=["narrow and long", "wide and short"],
)
# Each example is a compile, so there are few, and no shrinking.
@settings(
    max_examples=4,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_executors_follow_transformers(widths, lengths, data):
    model = random_model(data.draw(configs(widths)), seed=data.draw(st.integers(0, 99)))
    target = replace(Target.named(data.draw(st.sampled_from(["h100", "rtx4090"]))), sms=data.draw(st.integers(1, 9)))
    options = [Tile(workers=data.draw(st.integers(1, 12)), stripes=data.draw(st.integers(1, 3)))]
    options.append(UseTags(enabled=not data.draw(st.booleans())))
    rows, length = data.draw(st.integers(1, 3)), data.draw(lengths)
    for device in ("cpu", "emulator"):
        assert_correct(engine_for(model, device, rows=rows, target=target, passes=options), model, length, steps=6)
