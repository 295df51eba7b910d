"""The ATen ops that are rewritten into others while a module is traced. All else keeps its own kernel in PyTorch."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten

FROM_TORCH = (
    "addcdiv addcmul baddbmm celu dot elu glu hardsigmoid hardswish hardtanh leaky_relu "
    "log_sigmoid_forward mish mv native_batch_norm new_empty new_full new_ones new_zeros ones_like softplus stack "
    "threshold tril triu zeros_like _native_batch_norm_legit_no_training"
)
KEY_PADDING = 1
"""The `mask_type` of a mask with one entry for each sequence and key."""


@cache
def table() -> dict[Any, Callable[..., Any]]:
    return get_decompositions([getattr(aten, name) for name in FROM_TORCH.split()]) | {
        aten.full_like.default: _full_like,
        aten.empty_like.default: lambda x, **options: _full_like(x, 0, **options),
        aten.zero.default: lambda x: _full_like(x, 0),
        aten.fill.Scalar: _full_like,
        aten.fill.Tensor: aten.copy.default,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def _full_like(x: Tensor, value: float, dtype: torch.dtype | None = None, device: Any = None, **_: object) -> Tensor:
    """A constant, which no longer depends on `x`."""
    return torch.full(x.shape, value, dtype=dtype or x.dtype, device=device or x.device)


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *arguments: Any, **options: Any
) -> Tensor:
    """`scaled_dot_product_attention` as plain ops."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
    result: Tensor = aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *arguments, **options)[0]
    return result


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What nn.MultiheadAttention calls for self-attention in inference."""
    if query is key and key is value:
        parts = F.linear(query, in_weight, in_bias).chunk(3, dim=-1)
    else:
        parts = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    queries, keys, values = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = queries.float() @ keys.float().mT / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == KEY_PADDING else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    mixed = (weights @ values.float()).to(query.dtype).transpose(1, 2).flatten(2)
    reported = (weights.mean(1) if average_weights else weights).to(query.dtype) if need_weights else None
    return F.linear(mixed, out_weight, out_bias), reported


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    gain1: Tensor,
    bias1: Tensor,
    gain2: Tensor,
    bias2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """What nn.TransformerEncoderLayer calls in inference."""

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, gain, bias in ((attend, gain1, bias1), (feed_forward, gain2, bias2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x
