"""Prints docs/reference.md from the docstrings of the ops, types and passes.

python docs/make_reference.py > docs/reference.md
"""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from importlib import import_module

from xdsl.ir import TypeAttribute

from mpk.dialects.functions import FUNCTIONS
from mpk.dialects.syntax import Op
from mpk.dialects.tensor import CompositeOp, ValueOp
from mpk.interop.universe import DIALECTS, UNIVERSE


def described(*kinds: type) -> Iterator[str]:
    """The prose of their docstrings, and then the paragraphs that are example IR, fenced."""
    paragraphs = [text for kind in kinds if kind.__doc__ for text in inspect.cleandoc(kind.__doc__).split("\n\n")]
    examples = [text for text in paragraphs if text.startswith(("%", "mpk_", "mpk."))]
    yield from (text for text in paragraphs if text not in examples)
    yield from (f"```mlir\n{text}\n```" for text in examples)


def listed(title: str, names: Iterable[str]) -> str:
    quoted = ", ".join(f"`{name}`" for name in names)
    return quoted and f"{title}: {quoted}."


def op_section(op: type[Op]) -> Iterator[str]:
    definition = op.get_irdl_definition()
    yield f"### {op.name}"
    # A base says what its ops have in common.
    yield from described(*(kind for kind in op.__mro__ if issubclass(kind, Op) and kind not in (ValueOp, CompositeOp)))
    operands = [name for name, _ in definition.operands]
    yield f"{listed('Operands', operands)} {listed('Properties', definition.properties)}".strip()


def dialect_sections() -> Iterator[str]:
    for name, load in UNIVERSE.all_dialects.items():
        yield f"## The {name} dialect"
        yield inspect.getdoc(import_module(f"mpk.dialects.{DIALECTS[name].partition(':')[0]}"))
        for op in load().operations:
            yield from op_section(op)
        for kind in load().attributes:
            yield f"### The {'type' if issubclass(kind, TypeAttribute) else 'attribute'} {kind.name}"
            yield from described(kind)


def function_section() -> Iterator[str]:
    yield "## Scalar functions"
    yield "What `mpk.map` and `mpk_tile.map` apply. A comparison gives 1 or 0. `where` takes all but 0 for true."
    for arity, title in enumerate(["Of one operand", "Of two", "Of three"], 1):
        yield listed(title, (name for name, function in FUNCTIONS.items() if function.arity == arity))


def pass_sections() -> Iterator[str]:
    yield "## Passes"
    for name, load in UNIVERSE.all_passes.items():
        yield f"### {name}"
        yield from described(load())
        options = [
            f"`{field.name}`" + ("" if field.default is None else f" ({str(field.default).lower()})")
            for field in dataclasses.fields(load())
        ]
        yield f"Options, with any fixed default: {', '.join(options)}." if options else ""


def reference() -> str:
    head = "# Reference\n\nEvery op, type and pass. `python docs/make_reference.py` writes this page from the code."
    return "\n\n".join(filter(None, [head, *dialect_sections(), *function_section(), *pass_sections()])) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
