"""transformers' time to first token."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from mpk.bench.measure import measure

SECONDS = 0.5


def measure_forward(config: PreTrainedConfig, lengths: Sequence[int]) -> dict[str, float]:
    """The ms of a bare forward pass, which `generate` only adds to, by the prompt's length. Weights are random."""
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()
        prompts = {str(n): torch.randint(model.get_input_embeddings().num_embeddings, (1, n)) for n in lengths}
    with torch.no_grad():
        runs = {name: partial(model, ids, logits_to_keep=1) for name, ids in prompts.items()}
        return {name: measure(run, 1, 1, SECONDS).ms_per_token for name, run in runs.items()}
