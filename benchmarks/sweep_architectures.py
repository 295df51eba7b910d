"""Tries every causal language model in transformers at a tiny size: python benchmarks/sweep_architectures.py [DEVICE]

Each is right, is refused with a reason, or could not be built at this size. Any other outcome fails the run.
"""

import logging
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import mpk
from mpk.dialects.tensor import ExpertsOp

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))
import routing

import support

MOST_PARAMETERS = 20_000_000
WISHES = {
    # The contexts reach past any window, and both kinds of layer appear.
    "sliding_window": 12,
    "sliding_window_pattern": 2,
    "hidden_size": 128,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 24),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), 2),
}
"""For the configs that have these settings."""


def tiny_model(family: str) -> torch.nn.Module:
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    changes = {name: value for name, value in WISHES.items() if defaults.get(name) is not None}
    config = support.tiny_config(family, pad_token_id=0, **changes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("its config has sizes under other names")
    model = support.random_model(config, eager=True)
    support.reference_logits(support.in_bfloat16(model), [[1, 2]])
    return model


def outcome(family: str, device: str) -> tuple[str, str]:
    try:
        model = tiny_model(family)
    except Exception as error:
        return "not built", str(error)
    try:
        engine = support.engine_for(model, device, target=support.FEW_SMS)
        # One tipped tie in transformers' own run would excuse any error of ours.
        routed = any(isinstance(op, ExpertsOp) for op in engine.fused.walk())
        check = routing.assert_follows_but_for_near_ties if routed else support.assert_follows
        ours, theirs = check(model, *support.generate_and_replay(engine, model))
    except mpk.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", repr(error)
    return "right", f"{ours / theirs:.2f} times the error of transformers in bfloat16"


def main(device: str = "emulator", *families: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("mpk").setLevel("WARNING")
    verdicts = []
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(family, device)
        verdicts.append(verdict)
        print(f"{family}: {verdict}: {' '.join(detail.split())[:200]}", flush=True)
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))))
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main(*sys.argv[1:])
