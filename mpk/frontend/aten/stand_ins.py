"""Runs a module on other tensors than its own, and leaves it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from mpk.frontend.aten.snapshot import is_same


@contextmanager
def standing_in(module: torch.nn.Module, tensors: Mapping[int, torch.Tensor]) -> Iterator[list[str]]:
    """Meanwhile `tensors` replace the parameters and buffers with those ids.

    Afterwards the list names the attributes that the module's code assigned. `torch.func.functional_call` would
    leave stand-ins in those, and in a submodule that has two names.
    """
    homes = [
        (path, home, dict(home))
        for path, owner in module.named_modules()
        for home in (owner._parameters, owner._buffers, owner._modules, vars(owner))
    ]
    assigned: list[str] = []
    try:
        for _, home, own in homes:
            home.update({key: tensors[id(value)] for key, value in own.items() if id(value) in tensors})
        yield assigned
    finally:
        for path, home, own in homes:
            for key, value in home.items():
                if key not in own or not is_same(value, tensors.get(id(own[key]), own[key])):
                    assigned.append(f"{path}.{key}".lstrip("."))
            if home.keys() != own.keys():
                home.clear()
            home.update(own)
