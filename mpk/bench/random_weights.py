"""Weights for timing a shape that has no checkpoint."""

import zlib
from collections.abc import Mapping
from functools import partial

import torch
from transformers import PreTrainedConfig

from mpk.checkpoint.checkpoint import LazyWeights
from mpk.frontend.causal_lm.skeleton import skeleton_of

ROW_STEP = 37
"""Each row of a matrix is a window on one run of random numbers, so that making it takes no memory."""


def random_weights(config: PreTrainedConfig, device: torch.device) -> Mapping[str, torch.Tensor]:
    """Values of a natural size: zeros, or an overflow, could run at another speed than real weights do."""

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        rows = shape.numel() // shape[-1] if len(shape) > 1 else shape[0]
        noise: torch.Tensor = torch.randn(rows * ROW_STEP + shape[-1], generator=generator, device=device)
        if len(shape) == 1:
            return (0.1 * noise[: shape[0]] + ("bias" not in name)).bfloat16()
        return noise.mul(shape[-1] ** -0.5).bfloat16().as_strided((rows, shape[-1]), (ROW_STEP, 1)).view(shape)

    parameters = skeleton_of(config).named_parameters(remove_duplicate=False)
    return LazyWeights({name: partial(draw, name, parameter.shape) for name, parameter in parameters})
