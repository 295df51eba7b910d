"""The base of mpk's passes."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from mpk.common.errors import Error, UnsupportedError
from mpk.dialects import program, sched, task
from mpk.dialects.target import Target
from mpk.dialects.upgrade import upgrade


def level_of(function: func.FuncOp) -> str:
    """How far a function has come: "tensor", "task" or "sched"."""
    if sched.schedule_of(function):
        return "sched"
    return "task" if any(task.grids_in(function)) else "tensor"


@dataclass(frozen=True)
class FunctionPass(ModulePass):
    """Rewrites each of mpk's functions that is at `level`, so a pipeline can take up IR at any stage."""

    level: ClassVar[str]
    refusal: ClassVar[str] = ""
    """If given, a function at another level is an error, with this message about `{function}`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in program.functions_in(upgrade(op)):  # another tool may have read or built it
            if level_of(function) == self.level:
                with refusing_long_chains():
                    self.run(function, Target.of(op))
                if level_of(function) != self.level:  # a new level has new limits, and analysis past them is slow
                    program.verify(op)
            elif self.refusal:
                raise Error(self.refusal.format(function=function.sym_name.data))

    @abstractmethod
    def run(self, function: func.FuncOp, target: Target) -> None: ...


def refusing_long_chains() -> AbstractContextManager[None]:
    """Tiling and printing follow a task's values back by recursion."""
    refusal = "one task would compute a chain of hundreds of ops; split the program, or run it with device='cpu'"
    return UnsupportedError.replacing(RecursionError, refusal)


def users_of(op: Operation) -> Iterator[Operation]:
    return (use.operation for result in op.results for use in result.uses)
