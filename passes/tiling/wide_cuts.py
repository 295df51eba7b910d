"""Chooses the tasks of a wide linear that has several groups of rows.

Such a linear is bound by L2 or by the tensor cores, and not by the memory. Times are in the bytes that a worker gets
from L2 meanwhile, about 57 KB a microsecond on an H100.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import bf16, f32

from mpk.dialects.types import ceil_div, round_up
from mpk.dialects.worker import STAGE_ROWS

TASK_TIME = 200_000
"""To start a task, and to end it."""
PRODUCT_TIME = 2.3
"""For one weight on the tensor cores."""
LONE_SPEED = 1.5
"""How much more than its share of L2 one SM can take."""


class Cut(NamedTuple):
    columns: int
    parts: int
    """The tasks that share K between them."""


@dataclass(frozen=True)
class WideLinear:
    groups: int
    height: int
    k: int
    width: int
    windows: int
    """A task takes its columns of each, as it does of the gate and the up projection."""
    workers: int
    multicast: bool
    mma_outputs: int
    """The tensor cores take a multiple of so many outputs, however few a task has."""

    def best_cut(self, most_outputs: int, splits: int) -> Cut:
        sizes = range(STAGE_ROWS, most_outputs // self.windows + 1, STAGE_ROWS)
        return min((Cut(columns, parts) for parts in sorted({1, splits}) for columns in sizes), key=self.time)

    def time(self, cut: Cut) -> float:
        shares, outputs = ceil_div(self.width, cut.columns), self.windows * cut.columns
        tasks = shares * self.groups * cut.parts
        waves, readers = ceil_div(tasks, self.workers), 2 if self.multicast and shares % 2 == 0 else 1
        for_each_of_k = max(
            tasks / self.workers * bf16.size * (outputs + self.height / readers),
            waves * bf16.size * (outputs + self.height) / LONE_SPEED,
            waves * PRODUCT_TIME * round_up(outputs, self.mma_outputs),
        )
        sums = f32.size * cut.parts * self.groups * self.height * self.width / self.workers if cut.parts > 1 else 0
        return for_each_of_k * self.k / cut.parts + waves * TASK_TIME + 2 * sums
