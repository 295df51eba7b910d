"""Ops on single elements."""

from typing import Self

from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, StringAttr, TensorType, f32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import opt_prop_def, prop_def, var_operand_def

from mpk.dialects.by_trip import as_on_trip
from mpk.dialects.meaning import Evaluator, RowAlgebra, Value
from mpk.dialects.syntax import define
from mpk.dialects.tensor.base import CompositeOp, ValueOp
from mpk.dialects.traits import Elementwise, Free
from mpk.dialects.types import broadcast, element_of, shape_of, shapes_text, tensor_type


@define("mpk.constant", Free(), head="value")
class ConstantOp(ValueOp):
    """A scalar. It is 0 on the trips of a loop that `except_on` lists.

    %half = mpk.constant 0.5 : tensor<f32>
    """

    value = prop_def(FloatAttr)
    except_on = opt_prop_def(DenseArrayBase)

    @classmethod
    def scalar(cls, value: float) -> Self:
        return cls.of((), [tensor_type((), f32)], value=value)

    def verify_(self) -> None:
        self.expect_shape(())
        self.expect_floats()

    def evaluate(self, run: Evaluator) -> list[Value]:
        return [run.algebra.constant(as_on_trip(self, run.trip).value.value.data)]


@define("mpk.map", Elementwise(), head="function")
class MapOp(CompositeOp):
    """A scalar function of each element, with NumPy's broadcasting.

    %y = mpk.map mul %x, %gain : tensor<?x64xbf16>
    """

    function = prop_def(StringAttr)
    inputs = var_operand_def(TensorType)

    def __init__(self, function: str, *inputs: SSAValue, element: Attribute | None = None) -> None:
        """By default the result has the element type of the first operand that is no scalar."""
        element = element or element_of(next(filter(shape_of, inputs), inputs[0]))
        super().__init__(inputs, broadcast(*map(shape_of, inputs)) or (), element, function=function)

    def verify_(self) -> None:
        self.require_function(self.function.data)
        self.expect_floats(*self.inputs)
        common = broadcast(*map(shape_of, self.inputs))
        self.require(common is not None, f"shapes {shapes_text(self.inputs)} do not broadcast")
        self.expect_shape(common or ())

    def compute(self, algebra: RowAlgebra, *inputs: Value) -> Value:
        return algebra.apply(self.function.data, *inputs)
