"""The torch.compile backend "mpk"."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from mpk.common.errors import Error, UnsupportedError
from mpk.frontend.aten.partition import Partition
from mpk.frontend.aten.tracing import mutates, op_name, trace
from mpk.frontend.aten.views import aliases
from mpk.modules.executable import Runner, assemble, choose_device
from mpk.runtime.launch.devices import DEVICES

MAX_VARIANTS = 64
"""Of one dynamic graph. Each takes seconds to compile, and keeps its buffers."""


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """`options={"device": ...}` chooses the executor; by default it is where the tensors are."""
    options = options or {}
    device = options.get("device")
    if mode != "default" or set(options) - {"device"} or device not in (None, *DEVICES):
        given = dict(options) or f"mode={mode!r}"
        raise Error(f"the mpk backend has one option, 'device', which is one of {', '.join(DEVICES)}; got {given}")
    if reason := _obstacle(graph, example_inputs):
        warnings.warn(f"mpk leaves this graph to PyTorch: {reason}", stacklevel=1)
        return graph.forward
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for guard in [guard for guard in guards if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")]:
            guards.add(guard.originating_source.make_guard(_same_zeros))
    specialiser = _Specialiser(graph, example_inputs, device)
    return specialiser.dispatch if specialiser.numbers else specialiser.compile(example_inputs, {})


def _same_zeros(builder: GuardBuilder, guard: Guard) -> None:
    """Dynamo guards a constant with ==, so it would use the graph of 0.0 for -0.0."""
    value = builder.get(guard)
    if any(isinstance(leaf, float) and leaf == 0 for leaf in pytree.tree_leaves(value)):
        text = repr(value)
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: repr(x) == text, [f"{guard.name} is {text}"], None)


def _obstacle(graph: GraphModule, example_inputs: Sequence[Any]) -> str | None:
    modes = [node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled]
    if modes and modes[-1] != torch.is_grad_enabled():
        return "it leaves autograd switched on or off"
    values = pytree.tree_leaves(
        [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
    )
    if (torch.is_grad_enabled() or any(modes)) and any(getattr(value, "grad_fn", None) for value in values):
        return "it needs gradients, and mpk is for inference; call it under torch.no_grad()"
    for example in example_inputs:
        plain = type(example) in (torch.Tensor, torch.nn.Parameter) and example.layout == torch.strided
        if isinstance(example, torch.Tensor) and (not plain or example.is_nested or example.is_meta):
            return "it takes a tensor that is not a plain array in memory"
    return None


def _is_number(node: Node, example: object) -> bool:
    """Dynamo passes each size, stride, int and float that can vary as an argument of its own."""
    if not isinstance(example, torch.Tensor):
        return True
    wrapped = example.dtype == torch.float64 and example.ndim == 0 and example.is_cpu
    return wrapped and all(user.target == "item" for user in node.users)


def _changed_inputs(partition: Partition) -> list[int]:
    """The places of the inputs that the graph changes. In the trace, that is one copy into each."""
    graph = partition.trace.module.graph
    inputs, outputs = graph.find_nodes(op="placeholder"), {_base(node) for node in graph.output_node().all_input_nodes}
    changes = list(filter(mutates, partition.refused))
    for node in changes:
        if node.target is not torch.ops.aten.copy_.default or node.args[0] not in inputs:
            raise UnsupportedError(f"{op_name(node)} changes a tensor in place")
        if not outputs.isdisjoint(map(_base, node.all_input_nodes)):
            raise UnsupportedError("it changes an input in place, and returns a view of it")
    return [inputs.index(node.args[0]) for node in changes]


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if aliases(node) else node


def _without_autocast(run: Runner, *tensors: torch.Tensor) -> Sequence[Any]:
    """The trace holds autocast's casts already."""
    with torch._C._DisableAutocast():
        return run(*tensors)


class _Specialiser:
    """A kernel's shapes are constants, so a graph with dynamic shapes is compiled for each that it meets."""

    def __init__(self, graph: GraphModule, example_inputs: Sequence[Any], device: str | None) -> None:
        self.eager: Runner = graph.forward
        self.device = device
        self.compiled: dict[tuple[object, ...], Runner] = {}
        self.warned: set[str] = set()
        self.lock = threading.Lock()
        inputs = zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
        self.numbers = [place for place, given in enumerate(inputs) if _is_number(*given)]

    def dispatch(self, *arguments: Any) -> Sequence[Any]:
        # A float comes in a tensor, from which the graph takes it with `item`.
        given = [arguments[place] for place in self.numbers]
        numbers = [np.float64(x.item()) if isinstance(x, torch.Tensor) else x for x in given]
        key = tuple(x.hex() if isinstance(x, float) else x for x in numbers)  # -0.0 equals 0.0, and NaN nothing
        if key not in self.compiled:
            with self.lock:
                if len(self.compiled) >= MAX_VARIANTS:
                    self.warn(f"mpk leaves new shapes of this graph to PyTorch: it has compiled {MAX_VARIANTS}")
                    return self.eager(*arguments)
                if key not in self.compiled:
                    self.compiled[key] = self.compile(arguments, dict(zip(self.numbers, numbers, strict=True)))
        return self.compiled[key](*arguments)

    def compile(self, arguments: Sequence[Any], numbers: dict[int, object]) -> Runner:
        count = len(arguments)
        tensors = [x for place, x in enumerate(arguments) if place not in numbers]

        def with_numbers(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            return self.eager(*(numbers[place] if place in numbers else next(given) for place in range(count)))

        try:
            partition = Partition(trace(with_numbers, tensors, "it"))
            changed = _changed_inputs(partition)
            run = assemble(partition, choose_device(self.device, tensors))
        except UnsupportedError as error:
            self.warn(f"mpk leaves this graph to PyTorch: {error}")
            return self.eager
        if partition.refused:
            self.warn(f"mpk leaves these ops to PyTorch: {', '.join(sorted(set(map(op_name, partition.refused))))}")
        if partition.refused and torch._C._is_any_autocast_enabled():
            run = partial(_without_autocast, run)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            run = torch.no_grad()(run)  # the graph itself turns autograd off for them
        if changed:
            run = partial(self.unless_aliased, changed, run, with_numbers)
        if not numbers:
            return run
        return lambda *arguments: run(*(x for place, x in enumerate(arguments) if place not in numbers))

    def unless_aliased(self, changed: list[int], run: Runner, eager: Runner, *tensors: torch.Tensor) -> Sequence[Any]:
        """A trace writes its inputs last, which is wrong if another input should see the change."""
        memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        if all(memories.count(memories[place]) == 1 for place in changed):
            return run(*tensors)
        self.warn("mpk leaves this call to PyTorch: it changes an input that shares its memory with another")
        return eager(*tensors)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=1)
