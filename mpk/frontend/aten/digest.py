"""A name for all that a trace of a function would see, so that what is compiled from it can be cached."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from mpk.frontend.aten.tracing import tracing_mode


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.hash = hashlib.sha256()
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}
        """By id, each with its number. They are kept, so that no id comes twice."""
        self.record(inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if op.namespace != "prim":  # questions such as a tensor's device
            self.record((op, args, kwargs, tree_leaves(results)))
        return results

    def record(self, values: object) -> None:
        self.hash.update(repr(tree_map_only(torch.Tensor, self._name, values)).encode())

    def _name(self, tensor: torch.Tensor) -> object:
        number, _ = self.tensors.setdefault(id(tensor), (len(self.tensors), tensor))
        if isinstance(tensor, FakeTensor) or tensor.is_meta:
            return number, tensor.shape, tensor.dtype
        with _disable_current_modes():  # a buffer, or a tensor that the code holds or writes out
            self.hash.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return tensor.shape, tensor.dtype


def digest(function: Callable[..., Sequence[Any]], fakes: Sequence[Any], name: str) -> str:
    """Of every op that `function` runs on `fakes`, with its operands and constants."""
    with tracing_mode(name), fakes[0].fake_mode, _Recorder(fakes) as recorder:
        recorder.record(function(*fakes))
    return str(recorder.hash.hexdigest())
