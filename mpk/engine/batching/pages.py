"""Deals out the pages of the KV cache, and shares those of common prefixes."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from mpk.dialects.types import ceil_div
from mpk.dialects.worker import BLOCK_POSITIONS


@dataclass(eq=False)
class Lease:
    """One request's part of the cache."""

    page_count: int
    keys: list[bytes]
    """One for each full chunk of its prefill. A key stands for the scope and all tokens up to the chunk's end."""
    pages: list[int] = field(default_factory=list)
    """In the order of positions; empty until they are reserved."""
    shared: int = 0
    """How many of its first chunks are written, and shared."""


@dataclass
class _Chunk:
    pages: list[int]
    users: int = 1


class PagePool:
    """Only full chunks of prefill are shared: their bits do not depend on what follows, and nothing writes there."""

    def __init__(self, pages: range, chunk: int) -> None:
        self.size = len(pages)
        self.chunk = chunk
        self._chunk_pages = chunk // BLOCK_POSITIONS
        self._free = list(reversed(pages))
        self._chunks: dict[bytes, _Chunk] = {}
        self._unused: OrderedDict[bytes, None] = OrderedDict()
        """The chunks that no lease holds, in the order of eviction."""

    @property
    def cached(self) -> int:
        """The pages that are kept only in case their prefix comes again."""
        return len(self._unused) * self._chunk_pages

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    def lease(self, prefilled: Sequence[int], positions: int, scope: str = "") -> Lease:
        """Not reserved yet, so any thread may make one."""
        keys, digest = [], hashlib.sha256(hashlib.sha256(scope.encode()).digest())
        for end in range(self.chunk, len(prefilled) + 1, self.chunk):
            digest.update(array("i", prefilled[end - self.chunk : end]))
            keys.append(digest.digest())
        return Lease(ceil_div(positions, BLOCK_POSITIONS), keys)

    def fits(self, lease: Lease) -> bool:
        held_by_others = sum(key not in self._unused for key in self._known(lease))
        return lease.page_count - held_by_others * self._chunk_pages <= self.available

    def reserve(self, lease: Lease) -> None:
        """All the pages that a lease will ever need. It must fit."""
        self.reuse(lease)
        while len(lease.pages) < lease.page_count:
            if not self._free:
                self._free += self._chunks.pop(self._unused.popitem(last=False)[0]).pages
            lease.pages.append(self._free.pop())

    def reuse(self, lease: Lease) -> None:
        """Takes the next chunks that others have written, in place of pages of its own."""
        for key in self._known(lease):
            chunk, span = self._chunks[key], self._next_span(lease)
            chunk.users += 1
            self._unused.pop(key, None)
            self._free += lease.pages[span]
            lease.pages[span] = chunk.pages
            lease.shared += 1

    def share(self, lease: Lease) -> None:
        """Prefill has written the lease's next chunk, which `reuse` did not find."""
        self._chunks[lease.keys[lease.shared]] = _Chunk(lease.pages[self._next_span(lease)])
        lease.shared += 1

    def release(self, lease: Lease) -> None:
        self._free += lease.pages[lease.shared * self._chunk_pages :]
        # Last chunk first, so that none outlasts the one before it.
        for key in reversed(lease.keys[: lease.shared]):
            self._chunks[key].users -= 1
            if not self._chunks[key].users:
                self._unused[key] = None
        lease.pages, lease.shared = [], 0

    def _known(self, lease: Lease) -> list[bytes]:
        return list(takewhile(self._chunks.__contains__, lease.keys[lease.shared :]))

    def _next_span(self, lease: Lease) -> slice:
        return slice(lease.shared * self._chunk_pages, (lease.shared + 1) * self._chunk_pages)
