"""Times what the search finds against PyTorch, mpk's default pipeline and the floor.

    python benchmarks/search.py [--batches 1 2 8 16] [--models qwen3-0.6b ...] [--workers 8] [--all]

mpk runs a chain of dependent layers, each with weights of its own, in one launch. PyTorch runs as many layers as one
CUDA graph. Times are microseconds a layer, or a token for a model. Processes compile side by side and time in turn.
"""

import argparse
import multiprocessing
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from mpk.bench import floor
from mpk.dialects import program, tensor
from mpk.dialects.shapes import DYNAMIC, shape_of
from mpk.passes import pipeline
from mpk.passes.fuse import Fuse
from mpk.passes.recognize import Recognize
from mpk.passes.roll import Roll
from mpk.runtime import gpu, stopwatch
from mpk.runtime.kernel import Kernel
from mpk.runtime.state import State
from mpk.runtime.token_loop import DecodeKernel
from mpk.superoptimizer.candidates import find

BYTES_IN_A_CHAIN = 8e8
WIDTH, HEADS, HEAD_SIZE, CONTEXT, PROMPT = 4096, 32, 128, 4096, 512
MODELS = Path(__file__).parent / "models"

# Each has its weights, the width of its result, its layer in IR, and the same in PyTorch.
LINEARS = {
    "RMSNorm + linear": (
        {"gain": (WIDTH,), "w": (6144, WIDTH)},
        6144,
        """%x = mpk.slice %in start(0) : tensor<?x4096xbf16>
        %unit = mpk.rms_norm %x eps(1.0e-06) : tensor<?x4096xbf16>
        %normed = mpk.map mul %unit, %gain : tensor<?x4096xbf16>
        %out = mpk.linear %normed, %w : tensor<?x6144xbf16>""",
        lambda x, gain, w: F.linear(F.rms_norm(x, [WIDTH], gain, 1e-6), w),
    ),
    "LoRA": (
        {"w": (WIDTH, WIDTH), "a": (16, WIDTH), "b": (WIDTH, 16)},
        WIDTH,
        """%base = mpk.linear %in, %w : tensor<?x4096xbf16>
        %low = mpk.linear %in, %a : tensor<?x16xbf16>
        %change = mpk.linear %low, %b : tensor<?x4096xbf16>
        %out = mpk.map add %base, %change : tensor<?x4096xbf16>""",
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b),
    ),
    "gated MLP": (
        {"gate": (14336, WIDTH), "up": (14336, WIDTH), "down": (WIDTH, 14336)},
        WIDTH,
        """%g = mpk.linear %in, %gate : tensor<?x14336xbf16>
        %u = mpk.linear %in, %up : tensor<?x14336xbf16>
        %open = mpk.map silu %g : tensor<?x14336xbf16>
        %hidden = mpk.map mul %open, %u : tensor<?x14336xbf16>
        %out = mpk.linear %hidden, %down : tensor<?x4096xbf16>""",
        lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    ),
}
KV_HEADS = {"grouped-query attention": 8, "multi-head attention": HEADS}


def attend(query, keys, values):
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=keys.shape[1] < HEADS)


def random(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


def random_weight(*shape):
    return random(*shape, scale=shape[-1] ** -0.5 if len(shape) > 1 else 1.0)


def decode_step(model):
    from transformers import AutoConfig

    from mpk.importer.causal_lm import import_decode_step

    return import_decode_step(AutoConfig.from_pretrained(MODELS / model), 1)[0]


@dataclass
class Case:
    name: str
    batch: int = 1
    fused_first: bool = False
    """For a model: whether the hand-written passes run before the search."""

    @property
    def is_model(self):
        return self.name not in LINEARS | KV_HEADS

    @property
    def context(self):
        return PROMPT if self.is_model else CONTEXT

    def layer_shapes(self):
        if self.name in LINEARS:
            return list(LINEARS[self.name][0].values())
        return [(self.batch, KV_HEADS[self.name], CONTEXT, HEAD_SIZE)] * 2

    @property
    def layers(self):
        if self.is_model:
            return 1
        return 2 * max(2, round(BYTES_IN_A_CHAIN / sum(4 * torch.Size(shape).numel() for shape in self.layer_shapes())))

    def module(self, target):
        module = decode_step(self.name) if self.is_model else program.parse(self.chain())
        target.attach(module)
        return module

    def chain(self):
        """Layers roll in pairs, so that none overwrites its own input. As in a model, an op follows the last."""
        if self.name in LINEARS:
            weights, width, layer, _ = LINEARS[self.name]
            kind, others = f"tensor<?x{width}xbf16>", ""
            for name, shape in weights.items():
                layer = f'%{name} = mpk.weight ["LAYER.{name}"] : tensor<{"x".join(map(str, shape))}xbf16>\n{layer}'
        else:
            kind, new = (f"tensor<?x{heads}x{HEAD_SIZE}xbf16>" for heads in (HEADS, KV_HEADS[self.name]))
            others = f", %k: {new}, %v: {new}, %positions: tensor<?xi32>, %slots: tensor<?xi32>"
            layer = f"""%cache = mpk.cache ["LAYER.cache"] : !mpk.cache<{KV_HEADS[self.name]}, {HEAD_SIZE}>
            %out = mpk.attention %in, %k, %v, %cache, %positions, %slots scale({HEAD_SIZE**-0.5}) : {kind}"""
        own = "|".join(re.findall(r"%(\w+) =", layer))
        layers = "\n".join(
            re.sub(rf"%({own})\b", rf"%\g<1>{n + 1}", layer)
            .replace("%in", f"%out{n}")
            .replace("LAYER", f"{('even', 'odd')[n % 2]}.{n}")
            for n in range(self.layers)
        )
        return f"""func.func @main(%out0: {kind}{others}) -> {kind} attributes {{mpk.rows = {self.batch}}} {{
          {layers}
          %result = mpk.map neg %out{self.layers} : {kind}
          func.return %result : {kind}
        }}"""

    def programs(self, target):
        """The IR, and then each rival by name: the search's candidates come first, in the cost model's order."""
        module = self.module(target)
        start = pipeline.run_passes(module.clone(), pipeline.STAGES["fused" if self.fused_first else "tensor"])
        found = find(start, context=self.context, with_default=not self.is_model)
        rivals = {
            "; ".join(c.steps) + f" (estimate {c.estimate / self.layers:.1f})": program.parse(c.tiled) for c in found
        }
        rivals["default"] = pipeline.run_passes(module.clone(), pipeline.STAGES["fused"])
        if self.is_model:
            rivals["unfused"] = pipeline.run_passes(module.clone(), [Recognize(), Fuse(neighbours=False), Roll()])
        lowering = [*pipeline.STAGES["task"], *pipeline.STAGES["sched"]]
        return module, {name: pipeline.run_passes(ir, lowering) for name, ir in rivals.items()}

    def arguments(self, function):
        rows = torch.arange(self.batch, dtype=torch.int32, device="cuda")
        indices = {"tokens": rows + 5, "positions": torch.full_like(rows, self.context - 1), "slots": rows}
        names = zip(program.input_names(function), function.args, strict=True)
        return [indices[name] if name in indices else random(self.batch, *shape_of(x)[1:]) for name, x in names]

    def peers(self):
        """Each layer has a contiguous input of its own, and attention writes no cache. Both favour PyTorch."""
        if self.is_model:
            return {}
        layer, make = (LINEARS[self.name][3], random_weight) if self.name in LINEARS else (attend, random)
        x = random(self.batch, WIDTH) if self.name in LINEARS else random(self.batch, HEADS, 1, HEAD_SIZE)
        layers = [[make(*shape) for shape in self.layer_shapes()] for _ in range(self.layers)]
        graphs = {}
        for name, function in (("eager", layer), ("compiled", torch.compile(layer, dynamic=False))):
            function(x, *layers[0])
            graphs[name] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[name]):
                for weights in layers:
                    function(x, *weights)
        return {name: (graph, x, layers) for name, graph in graphs.items()}


def prepare(case):
    """Loads every rival, and returns a function that times them."""
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    module, rivals = case.programs(gpu.target_of(device))
    function, room = program.entry_of(module), case.context + stopwatch.STEPS
    weights = {
        name: random_weight(*(room if size == DYNAMIC else size for size in shape_of(op.result)))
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

    def measure():
        results = {name: kernel(*arguments)[0].float() for name, kernel in kernels.items()}
        errors = {name: float((y - results["default"]).norm() / y.norm()) for name, y in results.items()}
        each = {name: stopwatch.call_microseconds(kernel, arguments) / case.layers for name, kernel in kernels.items()}
        found = [name for name in kernels if name not in ("default", "unfused")]
        # The pass takes the cost model's choice, and mpk.superoptimize the fastest. Timing it again removes its luck.
        chosen = found[0] if case.is_model else min(found, key=each.get)
        times = {"search": stopwatch.call_microseconds(kernels[chosen], arguments) / case.layers}
        times |= {name: each[name] for name in kernels if name not in found}
        times |= {name: stopwatch.microseconds(graph.replay) / case.layers for name, (graph, *_) in peers.items()}
        return floor.floor_bytes(function, case.context) / case.layers, times, chosen, each, errors

    return measure


def start_worker(*shared):
    global barriers, turn
    barriers, turn = shared


def run(job):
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


def cases_for(options):
    cases = [Case(name, batch) for name in LINEARS | KV_HEADS for batch in options.batches]
    return [Case(model, fused_first=fused) for model in options.models for fused in (False, True)] + cases


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 2, 8, 16])
    parser.add_argument("--models", nargs="*", default=["qwen3-0.6b", "llama-3.2-1b"])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--all", action="store_true", help="print every candidate")
    return parser.parse_args()


def main():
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
