"""Shapes and element types of the builtin shaped types."""

from collections.abc import Iterable

from xdsl.dialects.builtin import DYNAMIC_INDEX, ContainerType, ShapedType, TensorType, bf16, f16, f32, i1, i32, i64
from xdsl.ir import Attribute, SSAValue

DYNAMIC = DYNAMIC_INDEX
FLOATS = (bf16, f16, f32)
NUMBERS = (*FLOATS, i1)
"""What maps work on. A truth value counts as 1 or 0."""
INDICES = (i32, i64)

Shape = tuple[int, ...]


def shape_of(value: SSAValue) -> Shape:
    assert isinstance(value.type, ShapedType)
    return tuple(value.type.get_shape())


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


def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that all of `shapes` stretch to by NumPy's rules, if there is one."""
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(max(sizes, default=1) for sizes in axes)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
