"""`mpk.run_pipeline` and `mpk.emit_cuda`: mpk as a part of another xDSL compiler. Neither loads torch."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.universe import Universe
from xdsl.utils.exceptions import ArgSpecParseError

from mpk.common.errors import Error, first_line
from mpk.dialects import program
from mpk.interop.universe import UNIVERSE
from mpk.lowering import cuda
from mpk.passes.pipeline import Pipeline, run_passes


def run_pipeline(ir: ModuleOp, passes: str | Iterable[str | ModulePass] = "mpk-pipeline") -> None:
    """Runs passes on `ir` in place. Each is a `ModulePass`, or text as `mpk-opt -p` takes it.

    mpk's passes leave functions with no mpk ops alone. If a pass fails, `ir` is as it was.
    """
    _expect_module(ir)
    steps: list[ModulePass] = []
    for entry in passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]:
        if not isinstance(entry, str | ModulePass):
            raise Error(f"a pass is its name or an instance of xDSL's ModulePass, not {entry!r}")
        steps += _parse(entry) if isinstance(entry, str) else [entry]
    before = ir.clone()
    try:
        for step in steps:  # each may rely on valid IR, whoever wrote the one before
            run_passes(ir, [step])
    except BaseException:
        ir.attributes = before.attributes
        ir.detach_region(0)
        ir.add_region(before.detach_region(0))
        raise


def emit_cuda(ir: ModuleOp) -> str:
    """The CUDA source of the one mpk function in `ir`, which may be at any level and is not changed.

    The source begins with the kernel's launch signature.
    """
    _expect_module(ir)
    program.entry_of(ir)
    return cuda.emit_cuda(run_passes(ir.clone(), [Pipeline()]))


def _expect_module(ir: object) -> None:
    if not isinstance(ir, ModuleOp):
        raise Error(f"the IR must be an xDSL ModuleOp, not a {type(ir).__name__}")
    program.verify(ir)


def _parse(text: str) -> list[ModulePass]:
    try:
        return list(PassPipeline.parse_spec(Universe.get_multiverse().all_passes | UNIVERSE.all_passes, text).passes)
    except (ValueError, ArgSpecParseError) as error:
        ours = ", ".join(UNIVERSE.all_passes)
        raise Error(f"cannot read the passes '{text}': {first_line(error)}; mpk's are {ours}") from None
