"""The upgrade of stored IR, as a pass."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mpk.dialects import program
from mpk.dialects.upgrade import upgrade


class Upgrade(ModulePass):
    """Turns IR of an earlier release into today's: the attribute `mpk.decode` becomes an `mpk_loop.serve`.

    mpk does this whenever it reads text, and before each of its passes.
    """

    name = "mpk-upgrade"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program.verify(upgrade(op))
