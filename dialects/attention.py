"""What `mpk.attention` and its tile ops share: their properties and their arithmetic."""

import numpy as np
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, bf16
from xdsl.irdl import opt_prop_def, prop_def, traits_def

from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.meaning import Evaluator, Value
from mpk.dialects.syntax import Op
from mpk.dialects.traits import Stateful, Streams


class AttendingOp(Op):
    scale = prop_def(FloatAttr)
    window = opt_prop_def(IntegerAttr)
    softcap = opt_prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    traits = traits_def(Streams(), Stateful())

    def attend(self, run: Evaluator, queries: Value, cache: Value, slot: int, head: int, seen: Value) -> list[Value]:
        """The averages, and the logarithms of their weights. `seen` marks positions up to the row's own."""
        if (window := as_on_trip(self, run.trip).window) is not None:
            seen[: -window.value.data] = False
        algebra, (keys, values) = run.algebra, run.recall(cache, slot, head, seen, queries.shape[-1])
        products = algebra.dot(algebra.rounded(queries, bf16), keys) if len(keys) else queries[:, :0]
        scores = algebra.apply("mul", products, algebra.constant(self.scale.value.data))
        if self.softcap is not None:
            cap = algebra.constant(self.softcap.value.data)
            scores = algebra.apply("mul", algebra.apply("tanh", algebra.apply("div", scores, cap)), cap)
        shares, logarithm = algebra.softmax(scores)
        return [algebra.dot(shares, values.T), logarithm]

    def attend_to_all(self, run: Evaluator, queries: Value, cache: Value, head: int, slot: int, position: int) -> Value:
        """The averages over a row's whole context."""
        if slot < 0:
            return run.algebra.integers(np.zeros(queries.shape, int))
        return self.attend(run, queries, cache, slot, head, np.ones(position + 1, bool))[0]
