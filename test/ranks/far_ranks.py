"""Ranks that treat peers as far ones. As a script, for one GPU: torchrun ... far_ranks.py RANKS ROWS."""

import faulthandler
import sys

import torch

from mpk.runtime.distributed.nvshmem import NvshmemLauncher
from mpk.runtime.distributed.ranks import FAR, Processes, Ranks
from support import assert_follows, engine_for, generate_and_replay, random_model, tiny_config


class Machines(Ranks):
    """Side by side, but stores reach only the ranks of one machine."""

    def __init__(self, count, on_each):
        super().__init__(count)
        self.on_each = on_each

    def symmetric(self, words, device):
        if device.type == "cuda":  # NVSHMEM's puts must stay in its heap
            (whole,), _ = Processes().symmetric(self.count * words, device)
            memory = whole.chunk(self.count)
        else:
            memory, _ = super().symmetric(words, device)
        return memory, [[self.distance(memory, own, peer) for peer in self.own] for own in self.own]

    def distance(self, memory, own, peer):
        return memory[peer].data_ptr() - memory[own].data_ptr() | FAR * (own // self.on_each != peer // self.on_each)


class FarFromItself(Processes):
    def symmetric(self, words, device):
        memory, distances = super().symmetric(words, device)
        assert distances == [[0]]
        return memory, [[FAR]]


if __name__ == "__main__":
    from torch.distributed import _symmetric_memory

    faulthandler.dump_traceback_later(300, exit=True)  # says where it hangs; nvcc alone can take a minute
    count, rows = map(int, sys.argv[1:])
    torch.cuda.set_device(0)
    _symmetric_memory.set_backend("NVSHMEM")
    model = random_model(tiny_config("qwen3", intermediate_size=128))
    engine = engine_for(model, "cuda", rows=rows, ranks=Machines(count, 1) if count > 1 else FarFromItself())
    assert isinstance(engine.decoder.launcher, NvshmemLauncher)
    print("loaded with", engine.decoder.peers.distances, flush=True)
    sequences, logits = generate_and_replay(engine, model, steps=6)
    print("our error and transformers':", assert_follows(model, sequences, logits), flush=True)
    assert torch.equal(logits, engine.logits(sequences, prefilled=20))
