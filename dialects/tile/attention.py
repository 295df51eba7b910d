"""Attention over stripes of a KV cache, and the merging of their results."""

import numpy as np
from xdsl.dialects.builtin import (
    MemRefType,
    VectorType,
    bf16,
    f32,
    i32,
)
from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, result_def
from xdsl.traits import MemoryReadEffect, Pure

from mpk.dialects import worker
from mpk.dialects.attention import AttendingOp
from mpk.dialects.meaning import Algebra, Evaluator, Value
from mpk.dialects.syntax import define
from mpk.dialects.task import StripeType, view_of
from mpk.dialects.tile.base import QUAD, NarrowOp, TileOp
from mpk.dialects.traits import Picks
from mpk.dialects.types import element_of, round_up, shape_of, shape_text
from mpk.dialects.worker import NARROW_COLUMNS, WARPS


@define("mpk_tile.attention")
class AttentionOp(TileOp, AttendingOp):
    """Attention of query heads over one stripe of their KV head's cache, which is streamed.

    The key and value are first stored in the cache if their position lies in the stripe. The results
    are each head's average, and the base-2 logarithm of its total weight. The properties are those
    of `mpk.attention`. Several stripes give the same bits as each would alone, side by side.

    %mean, %log = mpk_tile.attention %q, %k, %v, %stripe, %position, %slot scale(0.25)
        : vector<2x16xf32>, vector<2x1xf32>
    """

    queries = operand_def(VectorType)
    key = operand_def(VectorType)
    value = operand_def(VectorType)
    stripe = operand_def(MemRefType)
    position = operand_def(MemRefType)
    slot = operand_def(MemRefType)
    average = result_def(VectorType)
    log_weight = result_def(VectorType)

    @property
    def stripes(self) -> int:
        return shape_of(self.stripe)[-1]

    def verify_(self) -> None:
        self.require_positive("window", "softcap")
        heads, size = self.expect_tile(self.queries)
        self.expect_tile(self.key, (1, size))
        self.expect_tile(self.value, (1, size))
        stripe = element_of(self.stripe)
        self.require(
            isinstance(stripe, StripeType) and stripe.size.data == size, f"needs a stripe of size {size}, not {stripe}"
        )
        self.require(
            self.expect_view(self.stripe, "update", stripe)[0] == 1, f"needs one head's stripes, not {self.stripe.type}"
        )
        self.expect_tile(self.average, (heads, self.stripes * size))
        self.expect_tile(self.log_weight, (heads, self.stripes))
        for view in (self.position, self.slot):
            self.require(self.expect_view(view, "read", i32) == (1, 1), f"needs one element, not {view.type}")

    @property
    def has_gpu_form(self) -> bool:
        return shape_of(self.key)[1] in range(16, NARROW_COLUMNS + 1, 16) and self.stripes <= WARPS

    @property
    def scratch_bytes(self) -> int:
        heads, size = shape_of(self.queries)
        return _softmax_bytes(WARPS * heads, size) + 2 * heads * (size + 8) + 4 * size

    def alignment(self, region: SSAValue) -> int:
        return 1

    def evaluate(self, run: Evaluator, queries: Value, key: Value, value: Value, *regions: Value) -> list[Value]:
        view, cache, position, slot = view_of(self.stripe), regions[0], regions[1].item(), regions[2].item()
        (_, _, head, first), count = view.start(run), shape_of(view.buffer)[3]
        owners, own = np.arange(position + 1) // worker.BLOCK_POSITIONS % count, range(first, count)[: self.stripes]
        if owners[-1] in own:
            run.append(cache, slot, head, position, key[0], value[0])
        parts = [self.attend(run, queries, cache, slot, head, owners == stripe) for stripe in own]
        return [run.algebra.join(results) for results in zip(*parts, strict=True)]


@define("mpk_tile.merge", Pure())
class MergeOp(NarrowOp):
    """One head's attention from its stripes' results, one in each row.

    %head = mpk_tile.merge %means, %logs : vector<1x16xf32>
    """

    averages = operand_def(VectorType)
    log_weights = operand_def(VectorType)

    def verify_(self) -> None:
        stripes, size = self.expect_tile(self.averages)
        self.expect_tile(self.log_weights, (stripes, 1))
        self.expect_tile(self.result, (1, size))

    @property
    def scratch_bytes(self) -> int:
        return _softmax_bytes(*shape_of(self.averages))

    def compute(self, algebra: Algebra, averages: Value, log_weights: Value) -> Value:
        return algebra.dot(algebra.shares(log_weights.T), averages.T)


@define("mpk_tile.merge_heads", MemoryReadEffect(), Picks())
class MergeHeadsOp(NarrowOp):
    """`mpk_tile.merge` for several heads, from regions in which a row holds one head's stripes side by side.

    %heads = mpk_tile.merge_heads %means, %logs : vector<8x16xf32>
    """

    averages = operand_def(MemRefType)
    log_weights = operand_def(MemRefType)

    def verify_(self) -> None:
        (heads, size), stripes = self.expect_tile(self.result), shape_of(self.log_weights)[-1]
        for view, element, width in ((self.averages, bf16, stripes * size), (self.log_weights, f32, stripes)):
            self.require(
                self.expect_view(view, "read", element) == (heads, width),
                f"needs a region of {shape_text((heads, width))}, not {view.type}",
            )

    @property
    def has_gpu_form(self) -> bool:
        return super().has_gpu_form and self.shape[1] % QUAD == 0

    def compute(self, algebra: Algebra, averages: Value, log_weights: Value) -> Value:
        heads, size = self.shape
        shares = algebra.shares(log_weights.reshape(heads, 1, -1))
        return algebra.dot(shares, averages.reshape(heads, -1, size).mT)[:, 0]


def _softmax_bytes(rows: int, size: int) -> int:
    return round_up(4 * rows * (size + 6), 16)
