"""The search as a pass. It lives above passes/ because it prints its candidates as CUDA, and uses the cache."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.passes.base import FunctionPass
from mpk.search.superoptimizer.candidates import DEFAULT_BUDGET, DEFAULT_CONTEXT, find


@dataclass(frozen=True)
class Superoptimize(FunctionPass):
    """Takes tensor IR to the tasks that the cost model likes best, and lists the steps in `mpk.steps`.

    `budget` is the seconds for which it looks for forms. `context` is how many positions it expects in a KV cache.
    """

    name = "mpk-superoptimize"
    level = "tensor"

    budget: float | int = DEFAULT_BUDGET
    context: int = DEFAULT_CONTEXT

    def run(self, function: func.FuncOp, target: Target) -> None:
        alone = ModuleOp([function.clone()])
        target.attach(alone)
        found = program.parse(find(alone, self.budget, self.context)[0].tiled)
        Rewriter.replace_op(function, program.entry_of(found).clone())
