"""A program's weights and KV caches on one device. Prefill and the kernel share one copy of each."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import bf16, f16, f32, i1, i32, i64
from xdsl.ir import Attribute

from mpk.dialects import task, tensor
from mpk.dialects.encodings import ENCODINGS
from mpk.dialects.shapes import DYNAMIC, Shape, ceil_div, element_of, shape_of, shape_text
from mpk.dialects.symbols import Recipe, SymbolOp
from mpk.errors import Error, UnsupportedError
from mpk.lowering.layout import padded
from mpk.passes.resources import BLOCK_POSITIONS
from mpk.runtime.encoded import EncodedWeight
from mpk.runtime.ranks import Ranks
from mpk.runtime.stacked import Stacked

MARKED = 64
"""The values of each source that its mark covers."""
DTYPES: dict[Attribute, torch.dtype] = {
    bf16: torch.bfloat16,
    f16: torch.float16,
    f32: torch.float32,
    i1: torch.bool,
    i32: torch.int32,
    i64: torch.int64,
}


def dtype_of(element: Attribute) -> torch.dtype:
    if element not in DTYPES:
        raise UnsupportedError(f"tensors hold bf16, f16, f32, i1, i32 or i64, not {element}")
    return DTYPES[element]


def allocate(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros, in memory whose rows are padded as kernels expect."""
    return torch.zeros(padded(shape), dtype=dtype, device=device)[..., : shape[-1]]


def symbols_in(function: func.FuncOp) -> Iterator[SymbolOp]:
    return (op for op in function.walk() if isinstance(op, SymbolOp))


def is_cache(op: SymbolOp) -> bool:
    return isinstance(op, tensor.CacheOp | task.CacheOp)


def layer_shape(op: SymbolOp) -> Shape:
    """The shape of one layer of a weight, or of one page of one layer of a cache."""
    kind = op.results[0].type
    if isinstance(kind, tensor.CacheType):
        return kind.heads.data, 2, kind.size.data // 8, BLOCK_POSITIONS, 8
    shape, element = shape_of(op.results[0]), element_of(op.results[0])
    if isinstance(element, task.StripeType):
        return shape[2], 2, element.size.data // 8, BLOCK_POSITIONS, 8
    return shape[1:] if op.layered and isinstance(op, task.WeightOp) else shape


def weight_bytes(function: func.FuncOp) -> int:
    weights = {op.recipe: op for op in symbols_in(function) if not is_cache(op) and DYNAMIC not in layer_shape(op)}
    return sum(len(recipe.sources_by_layer()) * _layer_bytes(op) for recipe, op in weights.items())


def _layer_bytes(op: SymbolOp) -> int:
    shape = layer_shape(op)
    if encoding := op.recipe.encoding:
        return ENCODINGS[encoding].matrix_bytes(*shape)
    return math.prod(shape) * dtype_of(element_of(op.results[0])).itemsize


def cache_bytes_per_position(function: func.FuncOp) -> int:
    caches = {op.recipe: op for op in symbols_in(function) if is_cache(op)}
    elements = sum(len(recipe.sources_by_layer()) * math.prod(layer_shape(op)) for recipe, op in caches.items())
    return elements * torch.bfloat16.itemsize // BLOCK_POSITIONS


def _joined(piece: torch.Tensor | Stacked) -> torch.Tensor:
    return piece.whole() if isinstance(piece, Stacked) else piece


class State:
    """Loads each symbol when it is first asked for, one source at a time. The sources are never changed."""

    def __init__(
        self,
        sources: Mapping[str, torch.Tensor | Stacked],
        device: torch.device,
        slots: int,
        context: int,
        pages: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """By default each slot has pages of its own. With `pages`, the caller deals them out in `page_table`."""
        self.sources = sources
        self.ranks = ranks or Ranks()
        self.rank = self.ranks.own[0]
        self.marks: dict[str, int] = {}
        """A checksum of the start of each source that was read, if other processes should have read the same."""
        self.device = device
        self.slots = slots
        self.context = context
        entries = slots * ceil_div(context, BLOCK_POSITIONS)
        self.pages = pages or entries
        self.page_table = torch.arange(entries, dtype=torch.int32, device=device).view(slots, -1) % self.pages
        """[slot, position // 16]: the page that holds a position."""
        self.tensors: dict[tuple[Recipe, Shape, object, int | None], torch.Tensor] = {}

    def of_each_rank(self) -> list[State]:
        """For this process's ranks. They share the page table, and the weights that are whole."""
        states = [self, *(copy.copy(self) for _ in self.ranks.own[1:])]
        for state, rank in zip(states[1:], self.ranks.own[1:], strict=True):
            state.rank = rank
        return states

    def load(self, function: func.FuncOp) -> None:
        for op in symbols_in(function):
            for state in self.of_each_rank():
                state[op]
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def __getitem__(self, op: SymbolOp) -> torch.Tensor:
        """The memory that kernels use.

        A weight is [layer, ...], an encoded one is bytes, and a cache is
        [layer, page, head, key or value, size / 8, position % 16, 8].
        """
        recipe, shape = op.recipe, layer_shape(op)
        dtype = None if is_cache(op) else dtype_of(element_of(op.results[0]))
        key = recipe, shape, dtype, self.rank if recipe.shard or is_cache(op) else None
        if key not in self.tensors:
            if dtype is None:
                whole = (len(recipe.sources_by_layer()), self.pages, *shape)
                # NaN, so that a read of a position that was never written cannot go unnoticed.
                made = torch.full(whole, math.nan, dtype=torch.bfloat16, device=self.device)
            elif recipe.encoding:
                made = self._encode(recipe, shape)
            else:
                made = self._assemble(recipe, shape, dtype)
            self.tensors[key] = made
        return self.tensors[key]

    def decoded(self, op: SymbolOp) -> torch.Tensor:
        """The values of all layers. Those of an encoded weight are decoded once, and kept."""
        if op.recipe.encoding is None:
            return self[op]
        key = op.recipe, layer_shape(op), "decoded", self.rank if op.shard else None
        if key not in self.tensors:
            self.tensors[key] = torch.stack(list(self._encoded(op.recipe, layer_shape(op), self[op])))
        return self.tensors[key]

    def layers(self, op: SymbolOp) -> Sequence[torch.Tensor]:
        """The values layer by layer. A GPU keeps only the encoded copy, and decodes a layer when asked."""
        if op.recipe.encoding and self.device.type == "cuda":
            return self._encoded(op.recipe, layer_shape(op), self[op])
        return self.decoded(op).unbind()

    def _encoded(self, recipe: Recipe, shape: Shape, memory: torch.Tensor) -> EncodedWeight:
        return EncodedWeight(str(recipe.encoding), len(recipe.sources_by_layer()), shape, memory)

    def _encode(self, recipe: Recipe, shape: Shape) -> torch.Tensor:
        weight = self._encoded(recipe, shape, torch.empty(0, dtype=torch.uint8, device=self.device))
        for layer, names in enumerate(recipe.sources_by_layer()):
            weight.write(layer, 0, torch.empty(0, shape[1]))  # a shard may be all padding
            for first, piece in self._pieces(names, recipe, shape):
                weight.write(layer, first, piece)
        return weight.memory

    def _assemble(self, recipe: Recipe, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        layers = recipe.sources_by_layer()
        if shape[:1] == (DYNAMIC,):
            shape = (sum(len(self._source(name, recipe)) for name in layers[0]), *shape[1:])
        stack = allocate((len(layers), *(shape or (1,))), dtype, self.device)
        for layer, names in zip(stack, layers, strict=True):
            for first, piece in self._pieces(names, recipe, shape or (1,)):
                layer[first : first + len(piece)].copy_(piece)
        return stack

    def _pieces(self, names: list[str], recipe: Recipe, shape: Shape) -> Iterator[tuple[int, torch.Tensor]]:
        """This rank's part of each source, with the row at which it starts. Only those parts of a file are read."""
        if recipe.shard is None:
            yield from ((first, _joined(piece)) for first, piece in self._whole_pieces(names, recipe, shape))
            return
        (axis, whole, _), places = recipe.shard, list(recipe.shard.places(self.rank))
        if axis and max(place.stop for place in places) > whole:
            raise Error(f"rank {self.rank}'s shard of '{names[0]}' leaves axis {axis}; only rows can be padded")
        for first, piece in self._whole_pieces(names, recipe, (*shape[:axis], whole, *shape[axis + 1 :])):
            if axis:
                yield first, torch.cat([piece.narrow(axis, place.start, len(place)) for place in places], axis)
                continue
            for row, place in zip(accumulate(map(len, places), initial=0), places, strict=False):
                start, stop = max(place.start, first), min(place.stop, first + len(piece))
                if start < stop:
                    yield row + start - place.start, _joined(piece)[start - first : stop - first]

    def _whole_pieces(
        self, names: list[str], recipe: Recipe, shape: Shape
    ) -> Iterator[tuple[int, torch.Tensor | Stacked]]:
        filled = 0
        for count, name in enumerate(names, 1):
            piece = self._source(name, recipe)
            filled += len(piece)
            if piece.shape[1:] != shape[1:] or filled > shape[0] or (count == len(names) and filled < shape[0]):
                raise Error(
                    f"the weight '{name}' has shape {list(piece.shape)}, but the program needs "
                    f"{' + '.join(names)} to make {shape_text(shape)}; do the weights belong to this model?"
                )
            yield filled - len(piece), piece

    def _source(self, name: str, recipe: Recipe) -> torch.Tensor | Stacked:
        try:
            source = self.sources[name]
        except KeyError:
            raise Error(f"the program needs a weight named '{name}', but none was given") from None
        piece: torch.Tensor = torch.atleast_1d(
            source.matrices[0][0] if isinstance(source, Stacked) else source.detach()
        )
        if len(self.ranks.own) < self.ranks.count and piece.numel():
            self.marks[name] = zlib.crc32(repr(piece[(0,) * (piece.ndim - 1)][:MARKED].tolist()).encode())
        if isinstance(source, Stacked):
            return source
        return piece.t() if recipe.transposed and piece.ndim <= 2 else piece
