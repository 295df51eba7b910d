"""Traces transformers' modules of experts as two `mpk.experts` ops around their own activation."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from mpk.common.errors import UnsupportedError
from mpk.dialects.tile import INTERLEAVE, MAX_EXPERTS
from mpk.frontend.aten.tracing import op_name, shape_at, traced_op
from mpk.frontend.causal_lm.skeleton import is_stock
from mpk.frontend.language.parser import parse

UNSUPPORTED = {"has_bias": True, "is_transposed": True, "is_concatenated": False, "has_post_expert_norm": True}
"""What transformers' experts interface can say of a module, and mpk cannot compile."""
OF_WHOLE_ROWS = {"sum", "mean", "max", "rotate_half", "width", "slice"}
"""In a custom op."""
ALSO_POINTWISE = {"getitem", "_to_copy", "clone", "detach", "alias", "rsub"}
"""Though torch does not tag them so."""


@traced_op
def _experts(x: torch.Tensor, weight: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(len(x), weight.shape[1] * (choices.shape[1] if shares is None else 1))


def trace_experts(model: torch.nn.Module) -> None:
    """Takes over the modules of a model on the meta device that offer transformers' experts interface."""
    for module in model.modules():
        if hasattr(module, "has_gate") and hasattr(module, "_apply_gate"):
            module.forward = partial(_forward, module, not is_stock(module.forward))


def _forward(
    module: Any, own_forward: bool, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    reasons = [f"{name}={value}" for name, value in UNSUPPORTED.items() if getattr(module, name, None) == value]
    # A gate of the model's own might mix columns, and here those of several experts lie side by side.
    if module._apply_gate.__name__ != "_default_apply_gate":
        reasons.append("a gate of their own")
    if own_forward:
        reasons.append("a forward of their own")
    count, _, width = module.down_proj.shape
    if count > MAX_EXPERTS:
        reasons.append(f"more than {MAX_EXPERTS} in a layer")
    if width % INTERLEAVE:
        reasons.append(f"a width that is no multiple of {INTERLEAVE}")
    if reasons:
        raise UnsupportedError(f"this model's experts have {' and '.join(reasons)}, which mpk does not support yet")
    wide = _experts(hidden_states, module.gate_up_proj if module.has_gate else module.up_proj, top_k_index, None)
    wide = module._apply_gate(wide) if module.has_gate else module.act_fn(wide)
    return _experts(wide, module.down_proj, top_k_index, top_k_weights)


def keeps_experts_apart(node: Node) -> bool:
    """Whether `node` comes from the first `mpk::experts` by ops that cannot tell that experts lie side by side."""
    source = next(iter(node.all_input_nodes), node)
    if node.target is torch.ops.mpk.experts.default or not node.all_input_nodes:
        return True
    if node.target is torch.ops.aten.split.Tensor:  # the gate and the up projection
        return source.target is torch.ops.mpk.experts.default and bool(node.args[1] == shape_at(source)[-1] / 2)
    if op_name(node) == "mpk.custom":
        apart = OF_WHOLE_ROWS.isdisjoint(step.kind for step in parse(str(node.args[1])).steps)
    else:
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        apart = pointwise or op_name(node).removeprefix("aten.") in ALSO_POINTWISE
    return apart and all(map(keeps_experts_apart, node.all_input_nodes))
