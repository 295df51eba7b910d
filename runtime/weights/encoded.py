"""An encoded weight in memory: every layer's rows, and then any spilled slices.

A row is a series of chunks, each 8 headers and then the planes of up to 8 slices. Rows are cut into
pieces of a few chunks, and each 8 rows are stored piece by piece, so that a stage of the ring is contiguous.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from mpk.dialects.encodings import ENCODINGS, INTERLEAVED_ROWS, PLANE_BYTES, SLICE, SLICES_PER_CHUNK
from mpk.dialects.types import Shape, ceil_div
from mpk.runtime.weights.codecs import CODECS, SPILLED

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
        self.chunk_bytes = self.headers_bytes + SLICES_PER_CHUNK * self.encoding.planes * PLANE_BYTES
        self.rows_end = self.spills_end = layers * self.encoding.matrix_bytes(*shape)
        self.memory = memory
        self._reserve(self.rows_end)

    def __len__(self) -> int:
        return self.layers

    def __getitem__(self, layer: Any) -> Any:
        pieces = self._pieces(layer)
        values = torch.empty(self.rows, self.terms, dtype=torch.bfloat16, device=self.memory.device)
        for rows, place in self._batches(0, self.rows):
            values[rows] = self._decode(torch.cat([piece[place] for piece in pieces], dim=1))
        return values

    def write(self, layer: int, first_row: int, values: torch.Tensor) -> None:
        for rows, place in self._batches(first_row, len(values)):
            encoded = self._encode(values[rows].to(self.memory.device, torch.bfloat16))
            parts = encoded.split(self.encoding.chunks_per_piece * self.chunk_bytes, dim=1)
            for piece, part in zip(self._pieces(layer), parts, strict=True):
                piece[place] = part

    def _batches(self, first: int, count: int) -> Iterator[tuple[slice, tuple[torch.Tensor, torch.Tensor]]]:
        """Rows counted from `first`, with their indices in the pieces."""
        size = ceil_div(TERMS_AT_ONCE, self.terms)
        for start in range(0, count, size):
            rows = first + torch.arange(start, min(start + size, count), device=self.memory.device)
            yield slice(start, start + size), (rows // INTERLEAVED_ROWS, rows % INTERLEAVED_ROWS)

    def _pieces(self, layer: int) -> list[torch.Tensor]:
        """Each piece of a layer's rows, as [row // 8, row % 8, byte]."""
        groups = self.memory[: self.rows_end].view(self.layers, -1, INTERLEAVED_ROWS * self.row_bytes)[layer]
        stages = groups.split(INTERLEAVED_ROWS * self.encoding.chunks_per_piece * self.chunk_bytes, dim=1)
        return [stage.unflatten(1, (INTERLEAVED_ROWS, -1)) for stage in stages]

    def _reserve(self, size: int) -> None:
        if size > len(self.memory):
            spare = (size - self.rows_end + size // SPARE_SHARE) // SPILL_BYTES * SPILL_BYTES * self.encoding.spills
            self.memory = F.pad(self.memory, (0, size + spare - len(self.memory)))

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        slices = _in_lane_order(F.pad(values, (0, -self.terms % (SLICE * SLICES_PER_CHUNK)))).view(-1, 4, SLICE // 4)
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
        chunks = F.pad(stored, (0, self.chunks * self.chunk_bytes - self.row_bytes)).view(-1, self.chunk_bytes)
        header_type = {2: torch.int16, 4: torch.int32}[self.encoding.header_bytes]
        headers = chunks[:, : self.headers_bytes].flatten().view(header_type)
        cells = chunks[:, self.headers_bytes :].flatten().view(torch.int16).view(len(headers), self.encoding.planes, -1)
        slices = self.codec.decode(cells, headers).flatten(1)
        if self.encoding.spills:
            (spilled,) = (headers < 0).nonzero(as_tuple=True)
            spills = self.memory[self.rows_end :].view(torch.bfloat16).view(-1, SLICE)
            slices[spilled] = spills[headers[spilled] ^ SPILLED]
        return _in_lane_order(slices).view(len(stored), -1)[:, : self.terms]


def _in_lane_order(values: torch.Tensor) -> torch.Tensor:
    """So that each lane's 16 bytes decode to the pairs that it gives an MMA. It is its own inverse."""
    return values.reshape(-1, 4, 4, 2).transpose(1, 2).contiguous()
