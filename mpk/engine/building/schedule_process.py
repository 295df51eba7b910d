"""Schedules one kernel. Run as a process, which needs no torch, it lets several be scheduled side by side."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mpk.common.errors import Error
from mpk.dialects import program
from mpk.lowering.cuda import emit_cuda
from mpk.passes import pipeline
from mpk.passes.schedule.verify import VerifySchedule


def schedule_here(fused: ModuleOp, passes: Sequence[ModulePass]) -> list[str]:
    """The schedule's text and its CUDA. The verifier is the slowest pass, and the printer runs it anyway."""
    result = pipeline.run_passes(fused.clone(), [step for step in passes if not isinstance(step, VerifySchedule)])
    return [str(result), emit_cuda(result)]


def schedule_apart(fused: ModuleOp, passes: Sequence[ModulePass]) -> list[str]:
    """What fails there is repeated here, which gives the error itself, and knows the ops that this process defines."""
    given = json.dumps([str(fused), pipeline.spell_options(passes)])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__]
    result = subprocess.run(command, input=given, env=variables, capture_output=True, text=True)
    if result.returncode < 0:
        raise Error(f"a process that schedules a kernel was ended by signal {-result.returncode}; is memory short?")
    return schedule_here(fused, passes) if result.returncode else list(json.loads(result.stdout.splitlines()[-1]))


if __name__ == "__main__":
    text, options = json.load(sys.stdin)
    print(json.dumps(schedule_here(program.parse(text), pipeline.parse_options(options))))
