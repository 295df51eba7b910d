"""Runs a module on other tensors than its own, and leaves it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def standing_in(module: torch.nn.Module, tensors: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Meanwhile `tensors` replace the parameters and buffers with those ids.

    `torch.func.functional_call` would leave stand-ins in the attributes that the module's code assigns, and in a
    submodule that has two names.
    """
    homes: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (home, dict(home))
        for owner in module.modules()
        for home in (owner._parameters, owner._buffers, owner._modules, vars(owner))
    ]
    try:
        for home, own in homes:
            home.update({key: tensors[id(value)] for key, value in own.items() if id(value) in tensors})
        yield
    finally:
        for home, own in homes:
            if home.keys() != own.keys():
                home.clear()
            home.update(own)
