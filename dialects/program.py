"""What makes a module an mpk program: its functions, their attributes, and reading it from text."""

from __future__ import annotations

import re

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, Builtin, DictionaryAttr, IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from mpk.dialects.sched import MPK_SCHED
from mpk.dialects.task import MPK_TASK, ROWS
from mpk.dialects.tensor import MPK
from mpk.dialects.tile import MPK_TILE
from mpk.errors import Error

DIALECTS = (MPK, MPK_TILE, MPK_TASK, MPK_SCHED)

DECODE = "mpk.decode"
"""On a function from (tokens, positions, slots) to (logits, next tokens): its kernel loops over tokens."""
NAME = "mpk.name"
"""On an argument or result: its name in files."""


def new_context() -> Context:
    context = Context()
    for dialect in (Builtin, func.Func, *DIALECTS):
        context.load_dialect(dialect)
    return context


def parse(text: str, name: str = "<text>") -> ModuleOp:
    try:
        module = Parser(new_context(), text, name).parse_module()
    except ParseError as error:
        raise Error(str(error).rstrip()) from None
    except RecursionError:
        raise Error(f"{name} nests too deeply to be an mpk program") from None
    verify(module)
    return module


def verify(module: ModuleOp) -> None:
    try:
        module.verify()
    except DiagnosticException as error:
        raise Error(f"invalid IR: {error}") from None


def functions_in(module: ModuleOp) -> list[func.FuncOp]:
    """The functions that use mpk's dialects. Passes leave all others alone."""
    ours = {dialect.name for dialect in DIALECTS}
    return [
        op
        for op in module.ops
        if isinstance(op, func.FuncOp) and any(inner.dialect_name() in ours for inner in op.walk())
    ]


def entry_of(module: ModuleOp) -> func.FuncOp:
    functions = functions_in(module)
    if len(functions) != 1:
        raise Error(f"a program is one func.func of mpk ops, but this module has {len(functions)}")
    return functions[0]


def rows_of(function: func.FuncOp) -> int:
    rows = function.attributes.get(ROWS)
    if rows is None:
        return 1
    if not isinstance(rows, IntegerAttr) or rows.value.data < 1:
        raise Error(f"{ROWS} must be a positive integer, not {rows}")
    return rows.value.data


def returned_by(function: func.FuncOp) -> list[SSAValue]:
    last = function.get_return_op()
    assert last is not None
    return list(last.operands)


def input_names(function: func.FuncOp) -> list[str]:
    return _names(function.arg_attrs, [arg.name_hint or f"input{arg.index}" for arg in function.args])


def output_names(function: func.FuncOp) -> list[str]:
    count = len(function.function_type.outputs)
    return _names(function.res_attrs, ["output"] if count == 1 else [f"output{index}" for index in range(count)])


def _names(attributes: ArrayAttr[DictionaryAttr] | None, defaults: list[str]) -> list[str]:
    stated = [entry.data.get(NAME) for entry in attributes] if attributes else [None] * len(defaults)
    return [name.data if isinstance(name, StringAttr) else other for name, other in zip(stated, defaults, strict=True)]


def identifier(text: str) -> str:
    """`text` reduced to lower-case letters, digits and underscores, so that it can never be code or markup."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:40]
    return name if name[:1].isalpha() else f"n{name}"
