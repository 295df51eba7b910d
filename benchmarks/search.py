"""Times what the search finds against PyTorch, mpk's default pipeline and the floor.

    python benchmarks/search.py [--batches 1 2 8 16] [--models qwen3-0.6b ...] [--workers 8] [--all]

mpk runs a chain of dependent layers, each with weights of its own, in one launch. PyTorch runs as many layers as one
CUDA graph. Times are microseconds a layer, or a token for a model. Processes compile side by side and time in turn.
"""

import argparse
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from typing import NamedTuple

import torch
from search_cases import KV_HEADS, LINEARS, Case, random_weight

from mpk.bench import floor
from mpk.dialects import program, tensor
from mpk.dialects.types import shape_of, with_rows
from mpk.runtime.launch import gpu, stopwatch
from mpk.runtime.launch.kernel import Kernel
from mpk.runtime.launch.token_loop import DecodeKernel
from mpk.runtime.state.storage import State


class Timings(NamedTuple):
    floor_bytes: float
    columns: dict[str, float]
    chosen: str
    each: dict[str, float]
    errors: dict[str, float]
    """Each rival's relative distance from the default pipeline's result."""


def prepare(case: Case) -> Callable[[], Timings]:
    """Loads every rival, and returns a function that times them."""
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    module, rivals = case.programs(gpu.target_of(device))
    function, room = program.entry_of(module), case.context + stopwatch.STEPS
    weights = {
        name: random_weight(*with_rows(shape_of(op.result), room))
        for op in function.walk()
        if isinstance(op, tensor.WeightOp)
        for (name,) in op.recipe.sources_by_layer()
    }
    state, arguments = State(weights, device, case.batch, room), case.arguments(function)
    kernels = {name: (DecodeKernel if case.is_model else Kernel)(ir, state) for name, ir in rivals.items()}
    weights.clear()
    stopwatch.fill_caches(kernels["default"])
    peers = case.peers()
    torch.cuda.synchronize()

    def measure() -> Timings:
        results = {name: kernel(*arguments)[0].float() for name, kernel in kernels.items()}
        errors = {name: float((y - results["default"]).norm() / y.norm()) for name, y in results.items()}
        each = {name: stopwatch.call_microseconds(kernel, arguments) / case.layers for name, kernel in kernels.items()}
        found = [name for name in kernels if name not in ("default", "unfused")]
        # The pass takes the cost model's choice, and mpk.superoptimize the fastest. Timing it again removes its luck.
        chosen = found[0] if case.is_model else min(found, key=each.get)
        times = {"search": stopwatch.call_microseconds(kernels[chosen], arguments) / case.layers}
        times |= {name: each[name] for name in kernels if name not in found}
        times |= {name: stopwatch.microseconds(graph.replay) / case.layers for name, (graph, *_) in peers.items()}
        return Timings(floor.floor_bytes(function, case.context) / case.layers, times, chosen, each, errors)

    return measure


def start_worker(of_rounds: list[Barrier], of_gpu: Lock) -> None:
    global barriers, turn
    barriers, turn = of_rounds, of_gpu


def run(job: tuple[Case, int]) -> Timings | None:
    case, round_number = job
    measure = result = None
    try:
        measure = prepare(case)
    except Exception:
        traceback.print_exc()
    barriers[round_number].wait()
    try:
        with turn:
            result = measure and measure()
    except Exception:
        traceback.print_exc()
    barriers[round_number].wait()
    return result


def cases_for(options: argparse.Namespace) -> list[Case]:
    cases = [Case(name, batch) for name in LINEARS | KV_HEADS for batch in options.batches]
    return [Case(model, fused_first=fused) for model in options.models for fused in (False, True)] + cases


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 2, 8, 16])
    parser.add_argument("--models", nargs="*", default=["qwen3-0.6b", "llama-3.2-1b"])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--all", action="store_true", help="print every candidate")
    return parser.parse_args()


def main() -> None:
    options, context = parse_options(), multiprocessing.get_context("spawn")
    cases = cases_for(options)
    count = -(-len(cases) // options.workers)
    rounds = [cases[number::count] for number in range(count)]  # so that the large cases are not all in one
    shared = [context.Barrier(len(own)) for own in rounds], context.Lock()
    with context.Pool(len(rounds[0]), start_worker, shared) as pool:
        bandwidth = floor.read_bandwidth(torch.device("cuda", 0))
        torch.cuda.empty_cache()
        print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e12:.2f} TB/s, torch {torch.__version__}")
        for number, own in enumerate(rounds):
            for case, result in zip(own, pool.imap(run, [(case, number) for case in own], 1), strict=True):
                label = f"{case.name}{', fused first' * case.fused_first}, batch {case.batch}"
                if result is None:
                    print(f"{label}: failed")
                    continue
                size, times, chosen, each, errors = result
                columns = ", ".join(f"{name} {time:.2f}" for name, time in times.items())
                print(f"{label}: floor {1e6 * size / bandwidth:.2f}, {columns}", flush=True)
                for name in each if options.all else [chosen]:
                    print(f"  {'*' if name == chosen else ' '} {each[name]:.2f}, off by {errors[name]:.1g}: {name}")


if __name__ == "__main__":
    main()
