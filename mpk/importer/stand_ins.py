"""Runs a module on other tensors than its own, and leaves it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch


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


def is_same(now: object, then: object) -> bool:
    """Whether an attribute is as it was. A number or a string may be an equal one, but -0.0 is not 0.0."""
    return now is then or (isinstance(then, int | float | str) and type(now) is type(then) and repr(now) == repr(then))
