"""Turns an op's source into `mpk.custom`, for operands of known shapes."""

from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from mpk.common.errors import Error
from mpk.dialects import tensor, tile
from mpk.dialects.syntax import Op
from mpk.dialects.types import FLOATS, broadcast, element_of, shape_of, shape_text
from mpk.frontend.language.parser import Definition, Step, parse

MAX_EXPONENT = 8
FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "**": np.power}


def build(source: str, operands: list[SSAValue]) -> list[Op]:
    """The slices that the op reads, then the op. Its result has the element type of the first operand."""
    return _Builder(parse(source), operands).finish()


class _Builder:
    def __init__(self, definition: Definition, operands: list[SSAValue]) -> None:
        self.definition = definition
        if len(operands) != len(definition.operands):
            names = ", ".join(step.token for step in definition.operands)
            raise definition.error(definition.name, f"takes ({names}), but got {len(operands)} operands")
        self.operands = dict(zip(definition.operands, operands, strict=True))
        for step, operand in self.operands.items():
            if element_of(operand) not in FLOATS:
                raise definition.error(step.token, f"'{step.token}' must hold floats, not {element_of(operand)}")
        self.slices: dict[tuple[Step, int, int], Op] = {}
        self.inputs: dict[SSAValue, SSAValue] = {}
        self.body = Block()
        """Its values get their type once the result's width is known."""
        self.widths: dict[SSAValue, int] = {}
        """1 if all columns are equal, as after a reduction."""
        self.values: dict[Step, SSAValue | float] = {}
        self.step = definition.result
        for self.step in definition.steps:
            self.values[self.step] = self.evaluate(self.step)

    def error(self, problem: str) -> Error:
        return self.definition.error(self.step.token, problem)

    def finish(self) -> list[Op]:
        result = self.row(self.definition.result)
        shape = broadcast(*map(shape_of, self.inputs)) or ()
        if len(shape) < 2:
            raise self.definition.error(self.definition.name, "needs an operand with rows and columns")
        self.body.add_op(tensor.YieldOp([result]))
        for row in self.widths:
            Rewriter.replace_value_with_new_type(row, tile.tile_type(1, shape[-1]))
        element = element_of(self.operands[self.definition.operands[0]])
        return [
            *self.slices.values(),
            tensor.CustomOp(str(self.definition.name), list(self.inputs), self.body, element),
        ]

    def evaluate(self, step: Step) -> SSAValue | float:
        known = [self.values.get(argument) for argument in step.arguments]
        match step.kind, step.arguments:
            case "number", _:
                return self.checked(step.number)
            case "width", [x]:
                return float(_width(self.operands[x]) if x in self.operands else self.widths[self.row(x)])
            case "slice", [operand, start, stop]:
                return self.slice(operand, self.whole(start), self.whole(stop))
            case kind, _ if kind in FOLDED and all(isinstance(value, float) for value in known):
                with np.errstate(all="ignore"):
                    return self.checked(float(FOLDED[kind](*np.array(known))))
            case "**", [x, exponent]:
                return self.power(self.row(x), self.whole(exponent))
            case "sum" | "mean" | "max", [x]:
                return self.reduce(step.kind, self.row(x))
            case "rotate_half", [x]:
                if (width := self.widths[row := self.row(x)]) % 2:
                    raise self.error(f"rotate_half needs an even width, not {width}")
                return self.emit(width, tile.RotateHalfOp, row)
        return self.map(step.kind, *map(self.row, step.arguments))

    def slice(self, operand: Step, start: int, stop: int) -> SSAValue:
        value = self.operands[operand]
        width = _width(value)
        first, last = (bound + width * (bound < 0) for bound in (start, stop))
        if not 0 <= first < last <= width:
            raise self.error(f"[{start}:{stop}] is empty or outside its {width} columns")
        if last - first == width:
            return self.read(operand, value)
        if len(shape_of(value)) < 2:
            raise self.error(f"'{operand.token}' has no rows, so pass its parts as operands")
        if (operand, first, last) not in self.slices:
            self.slices[operand, first, last] = tensor.SliceOp(value, first, last - first)
        return self.read(operand, self.slices[operand, first, last].results[0])

    def power(self, base: SSAValue, exponent: int) -> SSAValue:
        if not 1 <= exponent <= MAX_EXPONENT:
            problem = f"the exponent must be from 1 to {MAX_EXPONENT}, not {exponent}; use pow for others"
            raise self.error(problem)
        return base if exponent == 1 else self.map("mul", self.power(base, exponent - 1), base)

    def reduce(self, kind: str, row: SSAValue) -> SSAValue:
        if (width := self.widths[row]) == 0 and kind != "sum":
            raise self.error(f"{kind} needs a column, but these rows have none")
        if width == 1:
            return row
        reduced = self.emit(1, tile.MaxOp if kind == "max" else tile.SumOp, row)
        return self.map("mul", reduced, self.constant(1 / width)) if kind == "mean" else reduced

    def read(self, step: Step, value: SSAValue) -> SSAValue:
        shapes = [shape_of(other) for other in self.inputs]
        if broadcast(shape_of(value), *shapes) is None:
            problem = f"'{step.token}' has shape {shape_text(shape_of(value))} here, which does not broadcast with"
            raise self.error(f"{problem} {shape_text(broadcast(*shapes) or ())}")
        if value not in self.inputs:
            self.inputs[value] = self.body.insert_arg(tile.tile_type(1, 1), len(self.inputs))
            self.widths[self.inputs[value]] = _width(value)
        return self.inputs[value]

    def row(self, step: Step) -> SSAValue:
        if step in self.operands:
            return self.read(step, self.operands[step])
        value = self.values[step]
        return value if isinstance(value, SSAValue) else self.constant(value)

    def whole(self, step: Step) -> int:
        value = self.values.get(step)
        if not isinstance(value, float) or not value.is_integer():
            found = value if isinstance(value, float) else "a tensor"
            raise self.error(f"a slice's bound or an exponent must be a whole number, not {found}")
        return int(value)

    def checked(self, number: float) -> float:
        limits = np.finfo(np.float32)
        if number != 0 and not float(limits.tiny) <= abs(number) <= float(limits.max):
            raise self.error(f"this gives {number}, which is outside float32's range")
        return number

    def constant(self, number: float) -> SSAValue:
        return self.emit(1, tile.ConstantOp, value=number)

    def map(self, function: str, *inputs: SSAValue) -> SSAValue:
        return self.emit(max(self.widths[row] for row in inputs), tile.MapOp, *inputs, function=function)

    def emit(self, width: int, kind: type[tile.TileOp], *inputs: SSAValue, **properties: Any) -> SSAValue:
        self.body.add_op(op := kind.of(inputs, [tile.tile_type(1, 1)], **properties))
        self.widths[op.results[0]] = width
        return op.results[0]


def _width(value: SSAValue) -> int:
    return shape_of(value)[-1] if shape_of(value) else 1
