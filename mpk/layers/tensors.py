"""The handles that layers take, and the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from mpk.common.errors import Error

Order = NDArray[np.int64]
"""Which rows or columns to take, in turn."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dims: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_dims(self) -> int:
        return len(self.dims)

    def dim(self, axis: int) -> int:
        return self.dims[axis]


@dataclass(frozen=True, eq=False)
class Attached(Tensor):
    memory: torch.Tensor

    def read(self) -> torch.Tensor:
        if self.memory.shape != self.dims:
            shapes = f"with shape {list(self.dims)}, but now has {list(self.memory.shape)}"
            raise Error(f"'{self.name}' was attached {shapes}")
        return self.memory.detach()


@dataclass(frozen=True, eq=False)
class Weight(Tensor):
    """Rows of attached tensors, as `fuse_tensors` gives them."""

    parts: tuple[Attached, ...]
    order: Order
    """For each row, its place among the parts' rows laid end to end."""

    @property
    def is_plain(self) -> bool:
        """Whether it is just its parts, end to end."""
        return np.array_equal(self.order, np.arange(sum(part.dim(0) for part in self.parts)))

    def rows(self, order: Order) -> Weight:
        return replace(self, dims=(len(order), *self.dims[1:]), order=self.order[order])

    def read(self) -> torch.Tensor:
        first, *others = (part.read() for part in self.parts)
        joined = torch.cat([first, *(other.to(first.device) for other in others)]) if others else first
        return joined if self.is_plain else joined[torch.from_numpy(self.order)]


def as_weight(tensor: Tensor) -> Weight:
    if isinstance(tensor, Attached):
        return Weight(tensor.name, tensor.dims, tensor.dtype, (tensor,), np.arange(tensor.dim(0)))
    if not isinstance(tensor, Weight):
        raise Error(f"'{tensor.name}' is scratch, but weights come from attach_input or fuse_tensors")
    return tensor


def interleave(inputs: Sequence[Tensor], groups: int, name: str) -> Weight:
    """The first of `groups` shares of each input's rows, then the second of each, and so on."""
    parts: list[Attached] = []
    shares = []
    for tensor in inputs:
        if tensor.dims[1:] != inputs[0].dims[1:] or tensor.dtype != inputs[0].dtype:
            raise Error(f"'{inputs[0].name}' and '{tensor.name}' must be alike but for the size of their first axis")
        if tensor.dim(0) % groups:
            raise Error(f"the {tensor.dim(0)} rows of '{tensor.name}' do not split into {groups} groups")
        weight = as_weight(tensor)
        shares.append(weight.order.reshape(groups, -1) + sum(part.dim(0) for part in parts))
        parts += weight.parts
    order = np.concatenate(shares, axis=1).ravel()
    return Weight(name, (len(order), *inputs[0].dims[1:]), inputs[0].dtype, tuple(parts), order)


def expect_floats(role: str, tensor: object, *dims: int | None) -> tuple[int, ...]:
    """The sizes of a layer's argument, if it holds floats and has these. None stands for any size."""
    tensor = expect_handle(role, tensor)
    if not tensor.dtype.is_floating_point:
        raise Error(f"{role} '{tensor.name}' must hold floats, not {tensor.dtype}")
    if len(dims) != tensor.num_dims or any(
        size not in (None, own) for size, own in zip(dims, tensor.dims, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in dims)
        raise Error(f"{role} '{tensor.name}' must have shape [{wanted}], not {list(tensor.dims)}")
    return tensor.dims


def expect_integers(role: str, tensor: object) -> Tensor:
    tensor = expect_handle(role, tensor)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise Error(f"{role} '{tensor.name}' must hold mpk.int64, not {tensor.dtype}")
    return tensor


def expect_handle(role: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"{role} must come from attach_input, new_tensor or fuse_tensors, but is a {type(tensor).__name__}")
    return tensor
