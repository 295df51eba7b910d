"""Prints docs/reference.md from the docstrings of the ops and passes.

python docs/make_reference.py > docs/reference.md
"""

import dataclasses
import inspect
import sys

from mpk.universe import UNIVERSE


def described(kind):
    """A docstring's paragraphs, with those that are example IR fenced."""
    for paragraph in inspect.cleandoc(kind.__doc__).split("\n\n"):
        is_example = paragraph.startswith(("%", "mpk_", "mpk."))
        yield f"```mlir\n{paragraph}\n```" if is_example else paragraph


def dialect_sections():
    for name, load in UNIVERSE.all_dialects.items():
        operations = list(load().operations)
        yield f"## The {name} dialect"
        yield sys.modules[operations[0].__module__].__doc__.strip()
        for op in operations:
            definition = op.get_irdl_definition()
            yield f"### {op.name}"
            yield from described(op)
            parts = {"Operands": [name for name, _ in definition.operands], "Properties": list(definition.properties)}
            listed = [
                f"{title}: {', '.join(f'`{name}`' for name in names)}." for title, names in parts.items() if names
            ]
            yield " ".join(listed)


def pass_sections():
    yield "## Passes"
    for name, load in UNIVERSE.all_passes.items():
        yield f"### {name}"
        yield from described(load())
        options = [
            f"`{field.name}`" + ("" if field.default is None else f" ({str(field.default).lower()})")
            for field in dataclasses.fields(load())
        ]
        yield f"Options, with any fixed default: {', '.join(options)}." if options else ""


def reference():
    head = "# Reference\n\nEvery op and pass. `python docs/make_reference.py` writes this page from the code."
    return "\n\n".join(filter(None, [head, *dialect_sections(), *pass_sections()])) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
