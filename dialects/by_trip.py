"""How an op in a loop may differ from trip to trip, so that layers of two kinds can share one body.

On the trips in its `except_on`, a constant is 0, and an attention has no window.
"""

from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, f64
from xdsl.ir import Operation

from mpk.dialects.syntax import AnyOp


def excepted_trips(op: Operation) -> list[int]:
    trips = op.properties.get("except_on")
    return list(map(int, trips.get_values())) if isinstance(trips, DenseArrayBase) else []


def as_on_trip(op: AnyOp, trip: int) -> AnyOp:
    """`op`, or a stand-in that has that trip's properties, and no operands."""
    if trip not in excepted_trips(op):
        return op
    properties = {name: value for name, value in op.properties.items() if name not in ("except_on", "window")}
    if "value" in properties:
        properties["value"] = FloatAttr(0.0, f64)
    return type(op).create(result_types=op.result_types, properties=properties)
