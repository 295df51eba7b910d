"""Traces a function of tensors into ATen ops of known shapes, none of which works in place on its own results."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from mpk.errors import Error, UnsupportedError, first_line
from mpk.importer import decompositions
from mpk.importer.arithmetic import mutates

LIBRARIES = ("torch", "mpk")


@dataclass
class Trace:
    module: GraphModule
    constants: dict[Node, Any]
    """The values of the nodes that depend on no input, such as a causal mask."""


class _SourceLines(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.set_stack_trace([_source_line(sys._getframe(1))])
        return op(*args, **(kwargs or {}))


def _source_line(innermost: FrameType) -> str:
    """The caller's own line, or if it has none, that of the module of torch's which it passed."""
    frame: FrameType | None = innermost
    in_torch = ""
    while frame and frame.f_code is not trace.__code__:
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in LIBRARIES:
            return place
        in_torch = in_torch or place * (frame.f_code.co_name == "forward")
        frame = frame.f_back
    return in_torch


def trace(function: Callable[..., Sequence[Any]], examples: Sequence[torch.Tensor], name: str) -> Trace:
    """`function` returns a flat list. It is run on stand-ins, so it can change nothing."""

    def with_lines(*tensors: torch.Tensor) -> Any:
        with _SourceLines():  # type: ignore[no-untyped-call]
            return function(*tensors)

    def record(run: Callable[..., Any]) -> GraphModule:
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in examples]
        with fx_traceback.preserve_node_meta():
            return make_fx(run, decompositions.table(), "fake", _allow_non_fake_inputs=True)(*fakes)

    try:
        # The plain form of attention is the same on every device.
        with torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            module = record(with_lines)
            # Only now, since torch's own composite ops work in place too. The trace holds autocast's casts.
            if any(map(mutates, module.graph.nodes)):
                with torch._C._DisableAutocast():
                    module = record(torch.func.functionalize(Interpreter(module).run))
    except Error:
        raise
    except Exception as error:
        raise UnsupportedError(f"torch cannot trace {name}: {first_line(error)}") from error
    module.graph.eliminate_dead_code()
    return Trace(module, _fold(module))


def _fold(module: GraphModule) -> dict[Node, Any]:
    known: dict[Node, Any] = {}
    with torch.inference_mode(False), torch.no_grad():
        for node in module.graph.nodes:
            if node.target is torch.ops.aten.lift_fresh_copy.default:  # torch.tensor([...]) in the code
                known[node] = getattr(module, node.args[0].target).clone()
            elif _is_pure(node) and all(source in known for source in node.all_input_nodes):
                arguments, options = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = node.target(*arguments, **options)
    return known


def _is_pure(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    random = torch.Tag.nondeterministic_seeded in node.target.tags
    return node.target.namespace == "aten" and not random and not mutates(node)


def describe(node: Node) -> str:
    """Such as "aten.sort (model.py:12)"."""
    return op_name(node) + (f" ({node.stack_trace})" if node.stack_trace else "")


def op_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))
