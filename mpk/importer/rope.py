"""RoPE as tables of cos and sin, computed by the model's own rotary module."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from mpk.errors import UnsupportedError, first_line

PARTS = ("cos", "sin")
LENGTH_DEPENDENT = ("dynamic", "longrope")


@torch.library.custom_op("mpk::table_rows", mutates_args=())
def _table_rows(indices: torch.Tensor, name: str, width: int) -> torch.Tensor:
    raise NotImplementedError("mpk::table_rows exists only to be traced")


@_table_rows.register_fake
def _(indices: torch.Tensor, name: str, width: int) -> torch.Tensor:
    return indices.new_empty(*indices.shape, width, dtype=torch.float32)


class RopeTables:
    """Turns the rotary modules of a model on the meta device into look-ups in named tables."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.tables: dict[str, tuple[torch.nn.Module, tuple[str, ...]]] = {}
        """By name, with the arguments that choose one of a module's several tables."""
        for path, module in model.named_modules():
            buffers = [name for name, _ in module.named_buffers(recurse=False) if "original" not in name]
            # A module for several kinds of layer has a buffer `KIND_inv_freq` for each.
            kinds = [name.removesuffix("inv_freq").rstrip("_") for name in buffers if name.endswith("inv_freq")]
            own = {".".join(filter(None, (path, kind))): (module, (kind,) if kind else ()) for kind in kinds}
            if own:
                self.tables |= own
                module.forward = partial(_look_up, path, {name: _tables(*own[name], 1)[0].shape[1] for name in own})

    def compute(self, context: int) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{part}": table
            for name, (module, kind) in self.tables.items()
            for part, table in zip(PARTS, _tables(module, kind, context), strict=True)
        }


def _look_up(
    path: str, widths: dict[str, int], x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> tuple[torch.Tensor, ...]:
    name = f"{path}.{layer_type}" if layer_type else path
    return tuple(_table_rows(position_ids, f"{name}.{part}", widths[name]).to(x.dtype) for part in PARTS)


def _tables(module: Any, kind: tuple[str, ...], context: int) -> list[torch.Tensor]:
    """Cos and sin as [context, width], from a fresh copy of `module` on the CPU."""
    positions = torch.arange(context)[None]
    # Such scalings depend on the length, which for a decode step is its own position.
    stepwise = any(name in str(getattr(module, "rope_type", "")) for name in LENGTH_DEPENDENT)
    try:
        rotary = type(module)(config=module.config)
        pieces = [rotary(torch.zeros(1), piece, *kind) for piece in positions.split(1 if stepwise else context, dim=1)]
        return [torch.cat([piece[part][0] for piece in pieces]).view(context, -1) for part in range(len(PARTS))]
    except Exception as error:
        raise UnsupportedError(
            f"{type(module).__name__} does not give one cos and sin for each position: {first_line(error)}"
        ) from None
