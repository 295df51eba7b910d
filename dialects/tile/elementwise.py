"""Ops on single elements."""

from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, StringAttr, VectorType
from xdsl.ir import SSAValue
from xdsl.irdl import opt_prop_def, prop_def, result_def, var_operand_def

from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.meaning import Algebra, Evaluator, Value
from mpk.dialects.syntax import define
from mpk.dialects.tile.base import TileOp, same_width
from mpk.dialects.traits import Elementwise
from mpk.dialects.types import shape_of


@define("mpk_tile.constant", Elementwise(), head="value")
class ConstantOp(TileOp):
    """A tile of one value, or of 0 on the trips in `except_on`.

    %half = mpk_tile.constant 0.5 : vector<1x64xf32>
    """

    value = prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)
    result = result_def(VectorType)

    def verify_(self) -> None:
        self.expect_tile(self.result)

    def evaluate(self, run: Evaluator) -> list[Value]:
        value = run.algebra.constant(as_on_trip(self, run.trip).value.value.data)
        return [run.algebra.arrays.broadcast_to(value, self.shape)]


@define("mpk_tile.map", Elementwise(), head="function")
class MapOp(TileOp):
    """A scalar function of each element of equally shaped tiles.

    %y = mpk_tile.map silu %x : vector<1x64xf32>
    """

    function = prop_def(StringAttr)
    inputs = var_operand_def(VectorType)
    result = result_def(VectorType)

    def __init__(self, function: str, *inputs: SSAValue) -> None:
        super().__init__(inputs, shape_of(inputs[0]), function=function)

    def verify_(self) -> None:
        self.require_function(self.function.data)
        for value in self.inputs:
            self.expect_tile(value, self.expect_tile(self.result))

    def compute(self, algebra: Algebra, *inputs: Value) -> Value:
        return algebra.apply(self.function.data, *same_width(inputs))
