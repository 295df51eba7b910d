"""The programs that search.py times: chains of one kind of layer, in IR and in PyTorch, and whole models."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from mpk.dialects import program
from mpk.dialects.target import Target
from mpk.dialects.types import shape_of
from mpk.passes import pipeline
from mpk.passes.tensor.fuse import Fuse
from mpk.passes.tensor.recognize import Recognize
from mpk.passes.tensor.roll import Roll
from mpk.search.superoptimizer.candidates import find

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


def attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, keys, values, enable_gqa=keys.shape[1] < HEADS)


def random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, scale)


def random_weight(*shape: int) -> torch.Tensor:
    return random(*shape, scale=shape[-1] ** -0.5 if len(shape) > 1 else 1.0)


def decode_step(model: str) -> ModuleOp:
    from transformers import AutoConfig

    from mpk.frontend.causal_lm.decode_step import import_trace
    from mpk.frontend.causal_lm.trace import DecodeStep

    return import_trace(DecodeStep(AutoConfig.from_pretrained(MODELS / model)).trace(), 1)


@dataclass
class Case:
    name: str
    batch: int = 1
    fused_first: bool = False
    """For a model: whether the hand-written passes run before the search."""

    @property
    def is_model(self) -> bool:
        return self.name not in LINEARS | KV_HEADS

    @property
    def context(self) -> int:
        return PROMPT if self.is_model else CONTEXT

    def layer_shapes(self) -> list[tuple[int, ...]]:
        if self.name in LINEARS:
            return list(LINEARS[self.name][0].values())
        return [(self.batch, KV_HEADS[self.name], CONTEXT, HEAD_SIZE)] * 2

    @property
    def layers(self) -> int:
        if self.is_model:
            return 1
        return 2 * max(2, round(BYTES_IN_A_CHAIN / sum(4 * torch.Size(shape).numel() for shape in self.layer_shapes())))

    def module(self, target: Target) -> ModuleOp:
        module = decode_step(self.name) if self.is_model else program.parse(self.chain())
        target.attach(module)
        return module

    def chain(self) -> str:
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

    def programs(self, target: Target) -> tuple[ModuleOp, dict[str, ModuleOp]]:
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

    def arguments(self, function: func.FuncOp) -> list[torch.Tensor]:
        rows = torch.arange(self.batch, dtype=torch.int32, device="cuda")
        indices = {"tokens": rows + 5, "positions": torch.full_like(rows, self.context - 1), "slots": rows}
        names = zip(program.input_names(function), function.args, strict=True)
        return [indices[name] if name in indices else random(self.batch, *shape_of(x)[1:]) for name, x in names]

    def peers(self) -> dict[str, tuple[Any, ...]]:
        """Graphs, and what they read. Inputs are contiguous and no cache is written, which favours PyTorch."""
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
