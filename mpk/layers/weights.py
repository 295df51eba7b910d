"""Names attached weights so that layers roll into a loop, and keeps the kernel's memory up with their values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from xdsl.dialects import func

from mpk.common.errors import Error
from mpk.dialects import program
from mpk.layers.tensors import Attached, Order
from mpk.runtime.state.storage import State, is_cache, symbols_in


@dataclass(frozen=True)
class _Source:
    parts: tuple[Attached, ...]
    order: Order

    @property
    def is_plain(self) -> bool:
        """Whether it is just its parts, end to end."""
        return np.array_equal(self.order, np.arange(sum(part.dim(0) for part in self.parts)))


class Weights(Mapping[str, torch.Tensor]):
    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}
        self.names: dict[Hashable, str] = {}
        self.labels: dict[Hashable, str] = {}
        self.counts: Counter[Hashable] = Counter()
        self.places: list[tuple[Attached, torch.Tensor]] = []
        """Where in the kernel's memory each attached tensor goes."""
        self.reordered: list[tuple[str, torch.Tensor]] = []

    def name(self, role: Hashable, label: str, parts: tuple[Attached, ...], order: Order) -> str:
        """Weights of one role differ in their first number only, whatever the user calls them: the first's label."""
        key = parts, order.tobytes()
        if key not in self.names:
            self.labels.setdefault(role, f"{len(self.labels)}.{program.identifier(label)}")
            self.names[key] = f"{self.counts[role]}.{self.labels[role]}.weight"
            self.sources[self.names[key]] = _Source(parts, order)
            self.counts[role] += 1
        return self.names[key]

    def __getitem__(self, name: str) -> torch.Tensor:
        source = self.sources[name]
        first, *others = map(_memory_of, source.parts)
        joined = torch.cat([first, *(other.to(first.device) for other in others)]) if others else first
        return joined if source.is_plain else joined[torch.from_numpy(source.order)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def load(self, function: func.FuncOp, state: State) -> None:
        """A kernel wants all layers of a weight in one block, so the attached tensors move in there, block by block."""
        self.places, self.reordered = [], []
        for op in symbols_in(function):
            if not is_cache(op):
                for layer, names in zip(state[op], op.recipe.sources_by_layer(), strict=True):
                    sizes = [len(self.sources[name].order) for name in names]
                    for name, place in zip(names, layer.split(sizes), strict=True):
                        self._place(name, place)
        state.load(function)

    def refresh(self) -> None:
        """Copies the weights that lie elsewhere. No cheaper test sees a change that was made through `.data`."""
        for part, place in self.places:
            if part.memory.device != place.device or not part.memory.is_set_to(place):
                place.copy_(_memory_of(part))
        for name, place in self.reordered:
            place.copy_(self[name])

    def _place(self, name: str, place: torch.Tensor) -> None:
        source = self.sources[name]
        if not source.is_plain:
            return self.reordered.append((name, place))
        for part, rows in zip(source.parts, place.split([part.dim(0) for part in source.parts]), strict=True):
            self.places.append((part, rows))
            given = part.memory
            if _can_move(given) and rows.is_contiguous() and (given.device, given.dtype) == (rows.device, rows.dtype):
                given.data = rows


def _memory_of(part: Attached) -> torch.Tensor:
    if part.memory.shape != part.dims:
        raise Error(f"'{part.name}' was attached with shape {list(part.dims)}, but now has {list(part.memory.shape)}")
    return part.memory.detach()


def _can_move(given: torch.Tensor) -> bool:
    """Not if anything else has its memory: a view, an alias from `detach()`, NumPy, or another kernel."""
    storage = given.untyped_storage()
    alone = torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage` itself
    return alone and storage.resizable() and given.is_contiguous() and given.nbytes == storage.nbytes()
