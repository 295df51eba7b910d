"""Names attached weights so that layers roll into a loop, supplies their values, and keeps one copy of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from xdsl.dialects import func

from mpk.dialects import program
from mpk.layers.tensors import Attached, Order
from mpk.runtime.state import State, is_cache, symbols_in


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
        first, *others = (part.memory.detach() for part in source.parts)
        joined = torch.cat([first, *(other.to(first.device) for other in others)]) if others else first
        return joined if source.is_plain else joined[torch.from_numpy(source.order)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def load(self, function: func.FuncOp, state: State) -> None:
        """A kernel wants all layers of a weight in one block, so the attached tensors move in there, block by block."""
        for op in symbols_in(function):
            if not is_cache(op):
                for layer, names in zip(state[op], op.recipe.sources_by_layer(), strict=True):
                    sources = [self.sources[name] for name in names]
                    for source, place in zip(sources, layer.split([len(s.order) for s in sources]), strict=True):
                        if source.is_plain:
                            _move_in(source.parts, place)
        state.load(function)


def _move_in(parts: tuple[Attached, ...], place: torch.Tensor) -> None:
    for part, rows in zip(parts, place.split([part.dim(0) for part in parts]), strict=True):
        given = part.memory
        # A view stays with the tensor that it is part of.
        owns = given._base is None and given.is_contiguous() and given.nbytes == given.untyped_storage().nbytes()
        if owns and rows.is_contiguous() and (given.device, given.dtype) == (rows.device, rows.dtype):
            given.data = rows
