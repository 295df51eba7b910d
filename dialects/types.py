"""Shapes and element types of the builtin shaped types, and the base of mpk's own types."""

from collections.abc import Iterable
from typing import cast

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, ContainerType, ShapedType, TensorType, bf16, f16, f32, i1, i32, i64
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer

DYNAMIC = DYNAMIC_INDEX
FLOATS = (bf16, f16, f32)
NUMBERS = (*FLOATS, i1)
"""What maps work on. A truth value counts as 1 or 0."""
INDICES = (i32, i64)

Shape = tuple[int, ...]


class SizedType(ParametrizedAttribute, TypeAttribute):
    """A type whose parameters are sizes, printed as plain numbers."""

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[builtin.IntAttr]:
        sizes = parser.parse_comma_separated_list(
            parser.Delimiter.ANGLE, lambda: parser.parse_integer(allow_negative=False)
        )
        if len(sizes) != (count := len(cls.get_irdl_definition().parameters)):
            parser.raise_error(f"!{cls.name} takes {count} sizes, not {len(sizes)}")
        return list(map(builtin.IntAttr, sizes))

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(str(cast(builtin.IntAttr, size).data) for size in self.parameters)}>")


def shape_of(value: SSAValue) -> Shape:
    return cast(ShapedType, value.type).get_shape()


def element_of(value: SSAValue) -> Attribute:
    assert isinstance(value.type, ContainerType)
    element: Attribute = value.type.get_element_type()
    return element


def with_rows(shape: Shape, rows: int) -> Shape:
    """`shape` with `rows` in place of `?`."""
    return tuple(rows if size == DYNAMIC else size for size in shape)


def tensor_type(shape: Iterable[int], element: Attribute) -> TensorType[Attribute]:
    return TensorType(element, list(shape))


def shape_text(shape: Iterable[int]) -> str:
    return "[" + ", ".join("?" if size == DYNAMIC else str(size) for size in shape) + "]"


def shapes_text(values: Iterable[SSAValue]) -> str:
    return " and ".join(shape_text(shape_of(value)) for value in values) or "none"


def types_text(types: Iterable[Attribute]) -> str:
    return f"({', '.join(map(str, types))})"


def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that all of `shapes` stretch to by NumPy's rules, if there is one."""
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(max(sizes, default=1) for sizes in axes)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
