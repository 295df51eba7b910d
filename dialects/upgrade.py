"""Turns IR of an earlier release into today's. It is the only place that knows what that IR looked like."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from mpk.common.errors import Error
from mpk.dialects import loop

DECODE = "mpk.decode"
"""In release 0.1, on a function: its kernel runs the loop of plain decoding."""


def upgrade(module: ModuleOp) -> ModuleOp:
    """In place, at any level. Today's IR stays as it is."""
    for function in [op for op in module.ops if isinstance(op, func.FuncOp) and DECODE in op.attributes]:
        try:  # nothing has verified it yet
            function.get_irdl_definition().verify(function)
        except VerifyException as error:
            raise Error(f"invalid IR: {error}") from None
        if not loop.is_step(kind := function.function_type):
            name = function.sym_name.data
            raise Error(f"invalid IR: @{name} is marked {DECODE}, so it must {loop.STEP_TYPE}, but its type is {kind}")
        del function.attributes[DECODE]
        Rewriter.insert_op(loop.plain_decoding(function), InsertPoint.after(function))
    return module
