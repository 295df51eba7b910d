"""C++ expressions for a task's regions: pointers, pitches, widths and tags."""

import math
from collections.abc import Sequence

import numpy as np

from mpk.dialects import task
from mpk.dialects.shapes import DYNAMIC, Shape, shape_of, shape_text
from mpk.dialects.tile import QUAD, as_matrix
from mpk.errors import UnsupportedError
from mpk.lowering.layout import DECODE_ARGUMENTS, KernelLayout


def linear(terms: Sequence[tuple[int, str]], constant: int = 0, suffix: str = "") -> str:
    parts = [name if factor == 1 else f"{name} * {factor}{suffix}" for factor, name in terms if factor]
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


class Address:
    def __init__(self, view: task.ViewOp, layout: KernelLayout) -> None:
        self.view = view
        self.layout = layout
        self.shape = shape_of(view.buffer)
        self.buffer = layout.buffers.get(view.buffer)
        dimensions = len(view.grid.sizes)
        self.variables = [*(f"d{axis}" for axis in range(dimensions)), "layer"]
        self.origin = np.array(view.at.data.eval([0] * dimensions, [0]))
        self.steps = np.array(
            [view.at.data.eval(unit[:-1], unit[-1:]) for unit in np.eye(dimensions + 1, dtype=int).tolist()]
        )
        self.steps -= self.origin
        """[variable, axis]"""

    @property
    def tagged(self) -> bool:
        return self.buffer is not None and self.buffer.tagged

    @property
    def encoding(self) -> str | None:
        return self.buffer.encoding if self.buffer else None

    @property
    def strides(self) -> Shape:
        return self.buffer.strides if self.buffer else (1,)

    @property
    def base(self) -> str:
        if self.buffer:
            return f"buffers.{self.buffer.name}"
        argument = self.view.buffer.owner
        assert isinstance(argument, task.ArgumentOp)
        return f"control().{DECODE_ARGUMENTS[self.layout.function.args.index(argument.tensor)]}"

    @property
    def pointer(self) -> str:
        return self._pointer(self.strides)

    @property
    def matrix(self) -> str:
        """The pointer as if the region began at row 0."""
        return self._pointer((*self.strides[:-2], 0, 1))

    def _pointer(self, strides: Shape) -> str:
        suffix = "LL" if self.shape[0] * self.strides[0] >= 2**31 else ""
        terms = list(zip((self.steps @ strides).tolist(), self.variables, strict=True))
        offset = linear(terms, int(self.origin @ strides), suffix)
        return self.base if offset == "0" else f"{self.base} + ({offset})"

    def start(self, axis: int) -> str:
        return linear(list(zip(self.steps[:, axis].tolist(), self.variables, strict=True)), int(self.origin[axis]))

    def is_cut(self, axis: int) -> bool:
        last = np.array([*self.view.grid.sizes, self.view.grid.trips]) - 1
        furthest = self.origin[axis] + np.maximum(self.steps[:, axis], 0) @ last
        return self.shape[axis] != DYNAMIC and bool(furthest + self.view.sizes[axis] > self.shape[axis])

    def extent(self, axis: int) -> str:
        """The region's size along `axis`, the only one on which it may be cut short."""
        axis %= len(self.shape)
        if any(self.is_cut(other) for other in range(len(self.shape)) if other != axis):
            raise UnsupportedError(f"a region of @{self.view.grid.label} is cut short on an axis where it may not be")
        size = self.view.sizes[axis]
        return f"least({size}, {self.shape[axis]} - ({self.start(axis)}))" if self.is_cut(axis) else str(size)

    def rows(self, tile: Shape) -> tuple[int, str]:
        """The pitch and the width of a tile's rows in this region."""
        region, width = as_matrix(self.view.sizes), self.extent(-1)
        assert region is not None
        if region[0] > 1:
            return self.strides[self.view.sizes.index(region[0])], width
        if tile[0] == 1 or region[1] != math.prod(tile):
            return 0, width
        if self.is_cut(-1) or tile[1] % QUAD:
            raise UnsupportedError(f"a row of {region[1]} elements cannot be cut into a tile of {shape_text(tile)}")
        return tile[1], str(tile[1])

    @property
    def tag(self) -> str:
        """A write's own number among its buffer's writes; for a read, that of the latest write."""
        grids, here = list(self.layout.grids.values()), self.view.grid
        writers = [grid for grid in grids if any(v.writes and v.buffer is self.view.buffer for v in grid.views)]
        in_loop = [grid for grid in writers if here.loop and grid.loop is here.loop]
        before = sum(1 if grid in in_loop else grid.trips for grid in writers if grids.index(grid) < grids.index(here))
        number = linear([(len(in_loop), "layer")], before + self.view.writes)
        return f"tag(worker, {sum(grid.trips for grid in writers)}, {number})"
