"""The test of correctness for mixtures of experts, where rounding can tip a near tie and so choose another expert."""

import torch

from support import ERROR_RATIO, in_bfloat16, reference_logits

NEAR_TIE = 0.05
"""The gap between the last chosen and the first unchosen logit of a router, as a share of their spread."""
TIPPED = 3
"""A position with this many times the median error has taken another expert."""


def assert_follows_but_for_near_ties(model, sequences, logits):
    """Errors are compared at the median position, and only a position with a near tie may lie far above it."""
    start = len(sequences[0]) - logits.shape[1]
    exact = reference_logits(model, sequences, start)
    ours, theirs = (
        (values - exact).norm(dim=-1) / exact.norm(dim=-1)
        for values in (logits, reference_logits(in_bfloat16(model), sequences, start))
    )
    assert ours.median() <= ERROR_RATIO * theirs.median(), f"our errors are {ours}; transformers' are {theirs}"
    clear = _smallest_gaps(model, sequences)[:, start:] > NEAR_TIE
    assert (ours[clear] <= TIPPED * theirs.median()).all(), f"our errors are {ours[clear]} with no near tie"
    return float(ours.median()), float(theirs.median())


def _smallest_gaps(model, sequences):
    with torch.no_grad():
        tokens = torch.tensor(sequences, device=model.device)
        routers = torch.stack(model.model(tokens, output_router_logits=True).router_logits).float()
    ranked, chosen = routers.sort(descending=True).values, model.config.num_experts_per_tok
    return ((ranked[..., chosen - 1] - ranked[..., chosen]) / routers.std(-1)).amin(0).view(tokens.shape).cpu()
