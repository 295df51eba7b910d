"""A kernel's symmetric memory: the lines by which ranks signal each other, and then the buffers that they put into."""

import torch
from xdsl.ir import SSAValue

from mpk.dialects import task
from mpk.dialects.types import element_of, round_up
from mpk.lowering.layout import COUNTER_PITCH, KernelLayout
from mpk.runtime.distributed.ranks import FAR, Ranks
from mpk.runtime.state.storage import dtype_of, words_in


class PeerMemory:
    def __init__(self, layout: KernelLayout, ranks: Ranks, device: torch.device) -> None:
        self.layout = layout
        self.places: dict[SSAValue, slice] = {}
        self.arrivals = slice(0, words := layout.lines * COUNTER_PITCH)
        for value, buffer in layout.buffers.items():
            if task.is_symmetric(value):
                self.places[value] = slice(words, words + words_in(buffer))
                words = round_up(self.places[value].stop, COUNTER_PITCH)
        blocks, distances = ranks.symmetric(words, device)
        self.blocks = dict(zip(ranks.own, blocks, strict=True))
        self.distances = dict(zip(ranks.own, distances, strict=True))
        self.needs_nvshmem = any(ranks.numbers(any(distance & FAR for own in distances for distance in own)))
        """Alike in all ranks, since that build lays its signals out in another way."""

    def buffer(self, rank: int, value: SSAValue) -> torch.Tensor:
        words = self.blocks[rank][self.places[value]]
        return words if self.layout.buffers[value].tagged else words.view(dtype_of(element_of(value)))

    def reset(self) -> None:
        for block in self.blocks.values():
            block[self.arrivals].zero_()
