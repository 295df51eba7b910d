"""mpk's dialects, passes and target for xDSL's `xdsl.universe` entry point.

Every xDSL tool loads this file, so it imports the rest of mpk only when that is used.
"""

from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import Universe
from xdsl.utils.target import Target

DIALECTS = {
    "mpk": "tensor:MPK",
    "mpk_tile": "tile:MPK_TILE",
    "mpk_task": "task:MPK_TASK",
    "mpk_sched": "sched:MPK_SCHED",
}
PASSES = {
    "mpk-recognize": "recognize:Recognize",
    "mpk-merge-linears": "merge_linears:MergeLinears",
    "mpk-encode-weights": "encode_weights:EncodeWeights",
    "mpk-fuse": "fuse:Fuse",
    "mpk-roll": "roll:Roll",
    "mpk-tile": "tile:Tile",
    "mpk-plan-buffers": "plan_buffers:PlanBuffers",
    "mpk-events": "events:Events",
    "mpk-schedule": "schedule:Schedule",
    "mpk-use-tags": "use_tags:UseTags",
    "mpk-verify-schedule": "verify_schedule:VerifySchedule",
    "mpk-pipeline": "pipeline:Pipeline",
    "mpk-expand": "expand:Expand",
}


@dataclass(frozen=True)
class CudaTarget(Target):
    name = "cuda"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from mpk.lowering.cuda import emit_cuda

        output.write(emit_cuda(module))


UNIVERSE = Universe(
    all_dialects={name: partial(resolve_name, f"mpk.dialects.{place}") for name, place in DIALECTS.items()},
    all_passes={name: partial(resolve_name, f"mpk.passes.{place}") for name, place in PASSES.items()},
    all_targets={CudaTarget.name: lambda: CudaTarget},
)
