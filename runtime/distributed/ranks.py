"""Where a program's ranks run: all in this process, or one in each process of torch.distributed."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, reduce
from typing import Any

import torch
import torch.distributed as dist
from xdsl.ir import Operation

from mpk.common.errors import CAUSE, Error, UnsupportedError, first_line
from mpk.dialects import tensor
from mpk.dialects.types import shape_of

FOREVER = timedelta(days=3650)
"""A server's ranks wait for the next request. A process that ends closes its connections, which ends the wait."""
FAR = 1
"""The bit that marks the distance to a peer that no store reaches, and that NVSHMEM's puts go to instead."""

Symmetric = tuple[list[torch.Tensor], list[list[int]]]


class RankError(Error):
    """The ranks cannot go on together."""


class Ranks:
    """`count` ranks side by side: on one GPU, each has SMs of its own."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self.own = range(count)
        """Those that this process runs."""

    def numbers(self, own: int) -> list[int]:
        """Every process's number, once all have given theirs."""
        return [own]

    def agree(self, value: object, message: str) -> None:
        """Waits for all processes, and raises in each unless `value` prints alike in all."""
        digests = self.numbers(zlib.crc32(repr(value).encode()))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise RankError(f"ranks 0 and {others[0]} {message}")

    def join(self, op: Operation, *own: torch.Tensor) -> torch.Tensor:
        """The result of a collective op, from this process's ranks' inputs."""
        shares = self._shares(own)
        if isinstance(op, tensor.AllGatherOp):
            return torch.cat(list(shares), dim=1)[:, : shape_of(op.result)[1]]
        return reduce(torch.add, [share.float() for share in shares])

    def symmetric(self, words: int, device: torch.device) -> Symmetric:
        """For each of this process's ranks: its memory, and how many bytes beyond that every rank's lies."""
        memory = [torch.empty(words, dtype=torch.int32, device=device) for _ in self.own]
        return memory, [[peer.data_ptr() - own.data_ptr() for peer in memory] for own in memory]

    def _shares(self, own: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return own


class Processes(Ranks):
    """The ranks that torchrun started. All must make the same calls in the same order."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # unused, and some machines fail at it
            refusal = f"cannot connect the ranks; start them with torchrun ({CAUSE})"
            with Error.replacing((ValueError, RuntimeError), refusal):
                dist.init_process_group("gloo")
        self.count, self.rank = dist.get_world_size(), dist.get_rank()
        self.own = range(self.rank, self.rank + 1)
        with lost_contact_as_error():
            self.hosts: Any = dist.new_group(backend="gloo", timeout=FOREVER)

    def numbers(self, own: int) -> list[int]:
        return [int(number) for number in self._shares([torch.tensor([int(own)], device="cpu")])]

    def join(self, op: Operation, *own: torch.Tensor) -> torch.Tensor:
        if not (own[0].is_cuda and isinstance(op, tensor.AllReduceOp)):
            return super().join(op, *own)
        total = own[0].clone(memory_format=torch.contiguous_format)
        with lost_contact_as_error():
            dist.all_reduce(total, group=self._gpus)
        return total

    def symmetric(self, words: int, device: torch.device) -> Symmetric:
        if device.type != "cuda":
            raise UnsupportedError("the emulator cannot reach another process's memory; use the device cpu or cuda")
        from torch.distributed import _symmetric_memory as symmetric_memory

        with RankError.replacing(RuntimeError, f"torch cannot share memory between these GPUs: {CAUSE}"):
            spans_machines = self.count > int(os.environ.get("LOCAL_WORLD_SIZE", self.count))
            if spans_machines and symmetric_memory.get_backend(device) != "NVSHMEM":
                symmetric_memory.set_backend("NVSHMEM")
            memory = symmetric_memory.empty(words, dtype=torch.int32, device=device)
            if self.count == 1 and symmetric_memory.get_backend(device) == "NVSHMEM":
                return [memory], [[0]]  # that backend refuses a rendezvous of one
            addresses = list(symmetric_memory.rendezvous(memory, self._gpus).buffer_ptrs)
        # NVSHMEM names a far peer's memory by the same place in one's own.
        return [memory], [[address - addresses[self.rank] if address else FAR for address in addresses]]

    @cached_property
    def _gpus(self) -> Any:
        return dist.new_group(backend="nccl")

    def _shares(self, own: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        share = own[0].contiguous()
        shares = [torch.empty_like(share) for _ in range(self.count)]
        with lost_contact_as_error():
            dist.all_gather(shares, share, group=self._gpus if share.is_cuda else self.hosts)
        return shares


@contextmanager
def lost_contact_as_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = first_line(error).rpartition("] ")[0].partition("] ")[2] or first_line(error)
        sentence = reason.partition(". ")[0]
        raise RankError(f"another rank has ended or does not answer; see its output ({sentence})") from None
