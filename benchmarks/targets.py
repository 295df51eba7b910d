"""Builds models' kernels for every named target, and reports spills and calls into the driver. It needs no GPU.

python benchmarks/targets.py [--models qwen3-8b] [--targets rtx5090 sm_121:48] [--rows 1 8]
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from mpk.checkpoint.checkpoint import Checkpoint
from mpk.common.errors import Error, first_line
from mpk.dialects import program
from mpk.dialects.target import TARGETS, Target
from mpk.dialects.worker import MAX_BATCH
from mpk.engine.building import cached_ir, kernels
from mpk.engine.building.schedule_process import schedule_here
from mpk.frontend.causal_lm.trace import DecodeStep
from mpk.passes import pipeline
from mpk.runtime.launch import compile_cache, nvcc

MODELS = Path(__file__).parent / "models"


def traced(model: str) -> str:
    return str(cached_ir.traced(DecodeStep(Checkpoint(MODELS / model).architecture), 1, TARGETS["h100"]))


def source_of(text: str, target: Target, rows: int) -> str:
    """The kernel that an engine with such a batch would build."""
    module = kernels.with_rows(program.parse(text), rows)
    target.attach(module)
    fused = pipeline.run_passes(module, pipeline.STAGES["fused"])
    step = kernels.with_rows(fused, rows, min(rows, MAX_BATCH) if kernels.takes_segments(target, rows) else None)
    return schedule_here(step, [*pipeline.STAGES["task"], *pipeline.STAGES["sched"]])[1]


def report(text: str, name: str, rows: int) -> tuple[bool, str]:
    """Whether the kernel is clean, and what was found."""
    target = Target.named(name)
    try:
        source = source_of(text, target, rows)
    except Error as error:
        return False, first_line(error)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        options = [f"-arch={nvcc.arch_name(target.arch)}", *nvcc.OPTIONS, f"-I{compile_cache.INCLUDE}", "-Xptxas=-v"]
        result = subprocess.run(["nvcc", "--cubin", *options, "kernel.cu"], cwd=folder, capture_output=True, text=True)
        if result.returncode:
            return False, result.stderr.strip()
        syscalls = set(re.findall(rb"__cuda_syscall\w*", Path(folder, "kernel.cubin").read_bytes()))
    registers = max(map(int, re.findall(r"Used (\d+) registers", result.stderr)))
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", result.stderr)))
    calls = b" ".join(sorted(syscalls)).decode() or "no syscall"
    return not (spilled or syscalls), f"{registers} registers, {spilled} bytes spilled, {calls}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["qwen3-8b", "llama-3.2-1b", "qwen3-0.6b"])
    parser.add_argument("--targets", nargs="+", default=list(TARGETS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 8, 16, 32, 128, 256, 512, 1024])
    options = parser.parse_args()
    cases = [
        (rows, model, name)
        for rows, model, name in product(sorted(options.rows, reverse=True), options.models, options.targets)
        if rows <= MAX_BATCH or kernels.takes_segments(Target.named(name), rows)
    ]
    clean = 0
    with ProcessPoolExecutor(kernels.cores(), multiprocessing.get_context("fork")) as pool:
        texts = dict(zip(options.models, pool.map(traced, options.models), strict=True))
        reports = [pool.submit(report, texts[model], name, rows) for rows, model, name in cases]
        for (rows, model, name), pending in zip(cases, reports, strict=True):
            good, found = pending.result()
            clean += good
            print(f"{'ok' if good else 'FAULT':6}{model:18}{name:11}{rows:4} rows  {found}", flush=True)
    print(f"{clean} of {len(cases)} kernels are clean")
    sys.exit(clean < len(cases))


if __name__ == "__main__":
    main()
