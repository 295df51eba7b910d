"""An encoded weight in memory: every layer's rows, and then any spilled slices.

A row is a series of chunks, each 8 headers and then the planes of up to 8 slices.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mpk.dialects.encodings import ENCODINGS, PLANE_BYTES, SLICE, SLICES_PER_CHUNK
from mpk.dialects.shapes import Shape, ceil_div
from mpk.runtime.codecs import CODECS, SPILLED

TERMS_AT_ONCE = 2**24
"""Bounds the working memory of encoding and decoding."""
SPILL_BYTES = SLICE * torch.bfloat16.itemsize
SPARE_SHARE = 256
"""One part in so many is set aside for spills. Trained weights need far less."""


class EncodedWeight(Sequence[torch.Tensor]):
    """The layers of a weight, each decoded when it is asked for."""

    def __init__(self, name: str, layers: int, shape: Shape, memory: torch.Tensor) -> None:
        """An empty `memory` grows to fit what is written."""
        self.encoding, self.codec = ENCODINGS[name], CODECS[name]
        self.layers, (self.rows, self.terms) = layers, shape
        self.row_bytes = self.encoding.row_bytes(self.terms)
        self.chunks = ceil_div(self.terms, SLICE * SLICES_PER_CHUNK)
        self.headers_bytes = SLICES_PER_CHUNK * self.encoding.header_bytes
        self.rows_end = self.spills_end = layers * self.rows * self.row_bytes
        self.memory = memory

    def __len__(self) -> int:
        return self.layers

    def __getitem__(self, layer: Any) -> Any:
        stored = self._rows()[layer]
        values = torch.empty(self.rows, self.terms, dtype=torch.bfloat16, device=stored.device)
        for rows in self._batches(self.rows):
            values[rows] = self._decode(stored[rows])
        return values

    def write(self, layer: int, first_row: int, values: torch.Tensor) -> None:
        self._reserve(self.rows_end)
        for rows in self._batches(len(values)):
            encoded = self._encode(values[rows].to(self.memory.device, torch.bfloat16))
            self._rows()[layer, first_row:][rows] = encoded

    def _batches(self, rows: int) -> Iterator[slice]:
        size = ceil_div(TERMS_AT_ONCE, self.terms)
        return (slice(start, min(start + size, rows)) for start in range(0, rows, size))

    def _rows(self) -> torch.Tensor:
        return self.memory[: self.rows_end].view(self.layers, self.rows, self.row_bytes)

    def _reserve(self, size: int) -> None:
        if size > len(self.memory):
            spare = (size - self.rows_end + size // SPARE_SHARE) // SPILL_BYTES * SPILL_BYTES * self.encoding.spills
            self.memory = F.pad(self.memory, (0, size + spare - len(self.memory)))

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        slices = F.pad(values, (0, -self.terms % (SLICE * SLICES_PER_CHUNK))).reshape(-1, 4, SLICE // 4)
        cells, headers = self.codec.encode(slices)
        if self.encoding.spills:
            self._spill(slices, headers)
        parts = [part.contiguous().view(torch.uint8).view(len(values), self.chunks, -1) for part in (headers, cells)]
        return torch.cat(parts, dim=2).flatten(1)[:, : self.row_bytes]

    def _spill(self, slices: torch.Tensor, headers: torch.Tensor) -> None:
        (spilled,) = (headers == SPILLED).nonzero(as_tuple=True)
        start, self.spills_end = self.spills_end, self.spills_end + len(spilled) * SPILL_BYTES
        self._reserve(self.spills_end)
        self.memory[start : self.spills_end] = slices[spilled].view(torch.uint8).flatten()
        numbers = torch.arange(len(spilled), dtype=torch.int32, device=headers.device)
        headers[spilled] = SPILLED | numbers + (start - self.rows_end) // SPILL_BYTES

    def _decode(self, stored: torch.Tensor) -> torch.Tensor:
        chunk_bytes = self.headers_bytes + SLICES_PER_CHUNK * self.encoding.planes * PLANE_BYTES
        chunks = F.pad(stored, (0, self.chunks * chunk_bytes - self.row_bytes)).view(-1, chunk_bytes)
        header_type = {2: torch.int16, 4: torch.int32}[self.encoding.header_bytes]
        headers = chunks[:, : self.headers_bytes].flatten().view(header_type)
        cells = chunks[:, self.headers_bytes :].flatten().view(torch.int16).view(len(headers), self.encoding.planes, -1)
        slices = self.codec.decode(cells, headers).flatten(1)
        if self.encoding.spills:
            (spilled,) = (headers < 0).nonzero(as_tuple=True)
            spills = self.memory[self.rows_end :].view(torch.bfloat16).view(-1, SLICE)
            slices[spilled] = spills[headers[spilled] ^ SPILLED]
        return slices.reshape(len(stored), -1)[:, : self.terms]
