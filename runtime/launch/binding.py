"""Gives a kernel the caller's tensors by address, and fresh ones for its results."""

import math
import operator
import struct
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import torch
from xdsl.ir import SSAValue

from mpk.dialects import program, task, tile
from mpk.dialects.types import Shape, element_of, shape_of, with_rows
from mpk.lowering.layout import KernelLayout, padded
from mpk.runtime.state.storage import allocate, dtype_of

ALIGNMENT = 16
"""The most bytes that a kernel moves at once."""


class Binding:
    """Works out all that it can beforehand: a small module's call takes less time on the GPU than on the host."""

    def __init__(self, layout: KernelLayout, memory: Mapping[SSAValue, torch.Tensor], device: torch.device) -> None:
        """`memory` holds every buffer that is neither an argument nor a result."""
        function, returned = layout.function, layout.result_buffers()
        results = list(dict.fromkeys(returned))
        arguments: dict[SSAValue, int] = {
            op.buffer: function.args.index(op.tensor) for op in function.body.ops if isinstance(op, task.ArgumentOp)
        }
        streamed = {task.view_of(v).buffer for grid in layout.grids.values() for v in tile.streamed_weights(grid)}
        # A kernel may load a last quad past the end, but uses what it finds there only in a streamed weight.
        self.ragged = {
            buffer: index
            for buffer, index in arguments.items()
            if _is_padded(shape_of(buffer)) and (math.prod(shape_of(buffer)[:-1]) > 1 or buffer in streamed)
        }
        self.fixed = [tensor.data_ptr() for tensor in memory.values()]
        following = [*self.ragged, *results, *memory]
        places = arguments | {buffer: len(function.args) + place for place, buffer in enumerate(following)}
        self.order = [places[buffer] for buffer in layout.buffers]
        self.pack = struct.Struct(f"{len(self.order)}Q").pack

        shapes = [with_rows(shape_of(v), layout.rows) for v in program.returned_by(function)]
        self.returned = [(results.index(b), shape_of(b)[-1], shape) for b, shape in zip(returned, shapes, strict=True)]
        self.trims = len(results) < len(returned) or any(_is_padded(shape_of(buffer)) for buffer in results)
        sizes = [padded(shape_of(buffer)) for buffer in results] if self.trims else shapes
        self.makers = [
            partial(torch.empty, size, dtype=dtype_of(element_of(buffer)), device=device)
            for buffer, size in zip(results, sizes, strict=True)
        ]

    def bind(self, arguments: Sequence[torch.Tensor]) -> tuple[bytes, list[torch.Tensor], object]:
        """The kernel's second parameter, the memory of its results, and what must stay alive until it is launched."""
        addresses = list(map(torch.Tensor.data_ptr, arguments))
        # The memory of a lazily negated view, such as `z.conj().imag`, has the other sign.
        plain = all(map(torch.Tensor.is_contiguous, arguments)) and not any(map(torch.Tensor.is_neg, arguments))
        if not plain or reduce(operator.or_, addresses, 0) % ALIGNMENT:
            arguments = list(map(_in_order, arguments))
            addresses = list(map(torch.Tensor.data_ptr, arguments))
        copies = [_with_padding(arguments[index], shape_of(buffer)) for buffer, index in self.ragged.items()]
        results = [make() for make in self.makers]
        addresses += map(torch.Tensor.data_ptr, copies + results)
        addresses += self.fixed
        return self.pack(*map(addresses.__getitem__, self.order)), results, (arguments, copies)

    def shaped(self, memory: list[torch.Tensor]) -> list[torch.Tensor]:
        """The function's results, once the launch is on its way. One row needs no copy to lose its padding."""
        if not self.trims:
            return memory
        results, taken = [], set()
        for place, width, shape in self.returned:
            result = memory[place][..., :width].reshape(shape).contiguous()
            results.append(result.clone() if place in taken else result)
            taken.add(place)
        return results


def _is_padded(shape: Shape) -> bool:
    return padded(shape) != shape


def _in_order(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _with_padding(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return allocate(shape, tensor.dtype, tensor.device).copy_(tensor.detach().reshape(shape))
