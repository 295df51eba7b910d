"""Mends a fault in the machine code of ptxas 13.0, which can make a kernel read a register before it is written.

`CS2R R, SRZ` zeroes two registers, and takes longer than most instructions. If a predicated instruction then writes
one of them, ptxas makes a reader wait only for that. With the predicate false, the reader gets the value from before
the zeros. Hardware waits as many cycles after each instruction as its stall count says, and a longer wait is harmless.
"""

import struct
from collections.abc import Iterator

import numpy as np

CYCLES = 6
"""From the zeros to such a write. ptxas keeps other readers up to 8 away, and none follows a write by less than 2."""
CS2R, SRZ, ALWAYS, STALL_BIT = 0x805, 0xFF, 7, 41
EXECUTABLE = 4
LAST_ARCH = 90
"""The pattern was not seen in later machine code."""


def with_safe_stalls(cubin: bytes) -> bytes:
    mended = bytearray(cubin)
    for offset, size in _code_sections(cubin):
        low, high = np.frombuffer(mended, "<i8", size // 8, offset).reshape(-1, 2).T
        stalls, pairs, predicated = high >> STALL_BIT & 15, low >> 17 & 127, low >> 12 & 15 != ALWAYS
        for at in np.flatnonzero((low & 0xFFF == CS2R) & (high >> 8 & 0xFF == SRZ)).tolist():
            for later in range(at + 1, min(at + CYCLES, len(low))):
                if predicated[later] and pairs[later] == pairs[at]:
                    high[at] += max(CYCLES - stalls[at:later].sum(), 0) << STALL_BIT
                    break
    return bytes(mended)


def _code_sections(elf: bytes) -> Iterator[tuple[int, int]]:
    table, entry, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    for index in range(count):
        flags, offset, size = struct.unpack_from("<8xQ8xQQ", elf, table + index * entry)
        if flags & EXECUTABLE:
            yield offset, size
