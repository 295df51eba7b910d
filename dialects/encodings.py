"""The sizes of the formats that a weight can be stored in. runtime/weights/codecs.py defines their bits."""

from typing import NamedTuple

from mpk.dialects.types import ceil_div, round_up

SLICE = 128
"""The elements of a row that share a header."""
SLICES_PER_CHUNK = 8
PLANE_BYTES = 64
INTERLEAVED_ROWS = 8


class Encoding(NamedTuple):
    planes: int
    """Each plane is 4 bits for each element."""
    header_bytes: int
    chunks_per_piece: int
    """A piece is the part of 8 rows that one copy fetches. A chunk is a slice for each chain of a sum."""
    spills: bool = False
    """Whether slices that do not fit are kept whole, after the rows."""

    def row_bytes(self, k: int) -> int:
        return ceil_div(k, SLICE) * (self.header_bytes + self.planes * PLANE_BYTES)

    def matrix_bytes(self, rows: int, k: int) -> int:
        return round_up(rows, INTERLEAVED_ROWS) * self.row_bytes(k)


ENCODINGS = {"packed": Encoding(3, 4, 1, spills=True), "fp8": Encoding(2, 2, 2), "int4": Encoding(1, 2, 2)}
FORMATS = ("bf16", *ENCODINGS)
