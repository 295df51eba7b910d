"""`mpk.equivalent` and `mpk.superoptimize`: the checker and the search, for modules and for IR."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr

from mpk.common.errors import Error, UnsupportedError, expect_integer
from mpk.dialects import program, target, tensor
from mpk.lowering.cuda import emit_cuda
from mpk.modules.compile import ModuleState, Traced, changed, import_module, to_ir
from mpk.modules.executable import choose_device
from mpk.modules.load import DEFAULT_CONTEXT, Program, load
from mpk.passes.pipeline import Pipeline, run_passes
from mpk.runtime.launch import compile_cache, devices, gpu, nvcc, stopwatch
from mpk.runtime.launch.kernel import Kernel
from mpk.search.checker.compare import Verdict, compare
from mpk.search.superoptimizer import candidates
from mpk.search.superoptimizer.candidates import Candidate

Source = Callable[..., Any] | ModuleOp | str | os.PathLike[str]
Weights = dict[str, torch.Tensor]


def _imported(source: Source, example_inputs: object) -> tuple[ModuleOp, Weights | None]:
    """The IR, and the weights if `source` has any of its own."""
    if isinstance(source, str | os.PathLike):
        return program.read(source), None
    if isinstance(source, ModuleOp):
        program.verify(source)
        return source.clone(), None
    if not callable(source):
        raise Error(f"a program is an nn.Module, a function, IR or a .mlir file's path, not a {type(source).__name__}")
    weights: Weights = {}
    return import_module(source, example_inputs, weights=weights), weights


def equivalent(first: Source, second: Source, example_inputs: object = None, *, seed: int | None = None) -> Verdict:
    """Whether two programs compute the same function of their arguments and weights, and the second as stably.

    Only modules and functions need `example_inputs`, for their shapes. `seed` fixes the random points.
    """
    seed = secrets.randbits(64) if seed is None else expect_integer("seed", seed, 0)
    try:
        (one, its_weights), (other, others_weights) = (_imported(x, example_inputs) for x in (first, second))
    except UnsupportedError as error:
        return Verdict("cannot decide", str(error))
    if its_weights is not None and others_weights is not None:
        _name_by_value([(one, its_weights), (other, others_weights)])
    return compare(one, [other], seed)[0]


def _name_by_value(modules: Sequence[tuple[ModuleOp, Weights]]) -> None:
    """Two modules may hold one tensor under two names, or two under one."""
    known: list[torch.Tensor] = []
    for module, weights in modules:
        for op in (op for op in module.walk() if isinstance(op, tensor.WeightOp)):
            value = weights[op.names[0]].cpu()
            known.append(value)
            first = next(n for n, other in enumerate(known) if other is value or torch.equal(other, value))
            op.sources = ArrayAttr([StringAttr(f"weight{first}")])


class _Original:
    """The module whose weights a result has copied."""

    def __init__(self, state: ModuleState) -> None:
        self._state, weights = state, state.current() + state.captured
        self._tensors = [x.detach() for x in weights]  # so that no new one can get the same address
        self._versions = list(map(_version, weights))

    def check(self) -> None:
        weights = self._state.current() + self._state.captured
        for name, now, then in zip(self._state.names, weights, self._versions, strict=True):
            if now is None or _version(now) != then:
                raise changed(name)


def _version(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class Superoptimized:
    """Called like a loaded program, with tensors like the examples. Printing it shows what the search found."""

    def __init__(self, found: Sequence[Candidate], run: Program, original: _Original | None) -> None:
        self.candidates = list(found)
        """The best first."""
        self.steps = found[0].steps
        self.ir = program.parse(found[0].tiled)
        self._run, self._original = run, original

    def __call__(self, *arguments: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        if self._original:
            self._original.check()
        return self._run(*arguments)

    def __str__(self) -> str:
        lines = []
        for rank, found in enumerate(self.candidates, 1):
            measured = "" if found.measured is None else f", measured {found.measured:.1f}"
            lines += [f"// {rank}. estimated {found.estimate:.1f} microseconds{measured}; {found.verdict}"]
            lines += [f"//      {' '.join(step.split())}" for step in found.steps]
        return "\n".join([*lines, self.candidates[0].fused])


def superoptimize(
    module: Source,
    example_inputs: object,
    device: str | None = None,
    *,
    weights: Mapping[str, torch.Tensor] | str | os.PathLike[str] | None = None,
    budget: float = candidates.DEFAULT_BUDGET,
    max_context: int = DEFAULT_CONTEXT,
) -> Superoptimized:
    """Looks for `budget` seconds for the fastest kernel that computes what `module` does, and loads it.

    `weights` and `max_context` are for IR, as in `mpk.load`. A module's own weights are copied, and must not change.
    """
    examples: Any = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not isinstance(examples, tuple | list) or not all(isinstance(x, torch.Tensor) for x in examples):
        raise Error("example_inputs must be a tuple of tensors; fix any other argument with functools.partial")
    if callable(module):
        if weights is not None:
            raise Error("weights are for IR; a module or a function brings its own")
        traced, weights = Traced(module, examples), {}
        ir, original = to_ir(traced, weights), _Original(ModuleState(traced))
        device = choose_device(device, [*examples, *weights.values()])
    else:
        ir, original, device = _imported(module, examples)[0], None, devices.choose(device)
    if device == "cuda" and target.ATTRIBUTE not in ir.attributes:
        gpu.target_of(devices.memory_of(device)).attach(ir)
    loaded = partial(load, weights=weights, device=device, max_context=max_context)
    found = candidates.find(ir, budget, _context_of(program.entry_of(ir), examples), with_default=True)
    if device == "cuda":
        found = _timed(found, loaded, examples)
    run = loaded(program.parse(found[0].fused if device == "cpu" else found[0].tiled))
    run._signature.check(examples)
    return Superoptimized(found, run, original)


def _context_of(function: func.FuncOp, examples: Sequence[torch.Tensor]) -> int:
    positions = {op.positions for op in function.walk() if isinstance(op, tensor.AttentionOp)}
    given = [int(x.max()) for value, x in zip(function.args, examples, strict=False) if value in positions and len(x)]
    return 1 + max([0, *given])


def _timed(found: list[Candidate], loaded: Callable[..., Program], examples: Sequence[torch.Tensor]) -> list[Candidate]:
    """The candidates by their times on this GPU, which are remembered."""

    def measure() -> list[float]:
        modules = [run_passes(program.parse(candidate.tiled), [Pipeline()]) for candidate in found]
        with ThreadPoolExecutor() as pool:  # each load then finds its kernel in the cache
            list(pool.map(nvcc.compile_source, map(emit_cuda, modules), [target.Target.of(m).arch for m in modules]))
        return [_time(loaded(module), examples) for module in modules]

    key = [torch.cuda.get_device_name(), repr(found), *compile_cache.header_texts(compile_cache.INCLUDE)]
    times = compile_cache.cached_json(key, ".times", measure)
    return [replace(found[n], measured=times[n]) for n in sorted(range(len(found)), key=times.__getitem__)]


def _time(loaded: Program, examples: Sequence[torch.Tensor]) -> float:
    assert isinstance(loaded._run, Kernel)
    stopwatch.fill_caches(loaded._run)
    loaded(*examples)  # which checks them
    return stopwatch.call_microseconds(loaded._run, examples)
