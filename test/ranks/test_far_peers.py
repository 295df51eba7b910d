"""Peers that no store reaches, and that get tiles and signals from NVSHMEM."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from ranks.far_ranks import Machines
from ranks.starting import child_environment, torchrun

from mpk.common.errors import Error
from mpk.dialects.target import Target
from mpk.runtime.distributed import nvshmem
from mpk.runtime.distributed.ranks import FAR, Processes
from support import ROOT, assert_follows, engine_for, generate_and_replay, random_model, tiny_config


@pytest.mark.parametrize(("ranks", "on_each", "rows"), [(4, 2, 1), (2, 1, 5)], ids=["tags", "counters"])
def test_puts_that_land_late_and_out_of_order_give_the_right_logits(ranks, on_each, rows):
    model = random_model(tiny_config("qwen3", intermediate_size=128))
    target = Target(90, 2 * ranks, 227 * 1024)
    engine = engine_for(model, "emulator", target=target, rows=rows, ranks=Machines(ranks, on_each))
    assert engine.decoder.peers.needs_nvshmem and bool(engine.decoder.layout.remote_schedulers) == (rows > 1)
    sequences, logits = generate_and_replay(engine, model, steps=3)
    assert_follows(model, sequences, logits)
    for memory in engine.decoder.memories:
        assert torch.equal(memory[engine.decoder.layout.result_buffers()[0]], logits[:, -1])


def test_a_peer_that_torch_gives_no_address_is_far(monkeypatch):
    from torch.distributed import _symmetric_memory as symmetric_memory

    ranks, backends = Processes.__new__(Processes), []
    vars(ranks).update(count=4, rank=1, _gpus=None)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(symmetric_memory, "get_backend", lambda device: "CUDA")
    monkeypatch.setattr(symmetric_memory, "set_backend", backends.append)
    monkeypatch.setattr(symmetric_memory, "empty", lambda words, **options: None)
    monkeypatch.setattr(symmetric_memory, "rendezvous", lambda *_: SimpleNamespace(buffer_ptrs=[512, 4096, 0, 0]))
    assert ranks.symmetric(8, torch.device("cuda"))[1] == [[-3584, 0, FAR, FAR]] and backends == ["NVSHMEM"]


def test_a_missing_nvshmem_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia", None)
    with pytest.raises(Error, match="NVSHMEM, whose package is missing"):
        nvshmem.compile_and_link("", 90)


@pytest.mark.gpu
def test_nvshmem_allocates_links_and_carries_the_tiles(tmp_path):
    """One process each. A single rank puts to itself; of two side by side, each gets the other's tiles by puts only."""
    alone = {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_DISABLE_NVLS": "1", "NVSHMEM_DISABLE_NCCL": "1"}
    alone |= {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "NVSHMEM_DEBUG": "INFO"}
    runs = {}
    for case in ["1 1", "2 1", "2 5"]:
        with (tmp_path / case).open("w") as log:
            command = [*torchrun(1), ROOT / "test" / "ranks" / "far_ranks.py", *case.split()]
            runs[case] = subprocess.Popen(command, env=child_environment() | alone, stdout=log, stderr=log)
    statuses = {case: run.wait() for case, run in runs.items()}
    for case, status in statuses.items():
        lines = (tmp_path / case).read_text().partition("torch.distributed.elastic")[0].splitlines()
        print(
            f"ranks and rows {case}: status {status}",
            *(line[:160] for line in lines[-25 if status else -3 :]),
            sep="\n",
        )
    assert not any(statuses.values())
