"""What a compiled module takes from the nn.Module that it was made from."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from mpk.errors import Error


class _Places:
    """Entries of modules' own dictionaries, which are read much faster than their attributes."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.homes: list[dict[str, Any]] = []
        self.keys: list[str] = []

    def add(self, name: str, home: dict[str, Any], key: str) -> None:
        self.names.append(name)
        self.homes.append(home)
        self.keys.append(key)

    def read(self) -> list[Any]:
        return list(map(dict.get, self.homes, self.keys))


class ModuleState:
    """Parameters and buffers are looked up at each call. All else that a trace has built in must stay as it was."""

    def __init__(self, module: object, names: Sequence[str], captured: Sequence[torch.Tensor]) -> None:
        """`names` are the trace's parameters and buffers, and `captured` its other tensors."""
        self.tensors, self.fixed = _Places(), _Places()
        places = {}
        for path, owner in module.named_modules() if isinstance(module, torch.nn.Module) else ():
            for home in (owner._parameters, owner._buffers, owner._modules, vars(owner)):
                for key, value in home.items():
                    setting = isinstance(value, int | float | str) or any(value is tensor for tensor in captured)
                    if home is not vars(owner) or (setting and not key.startswith("_")):
                        places[f"{path}.{key}".lstrip(".")] = home, key
        for name in names:
            self.tensors.add(name, *places.pop(name))
        for name, place in places.items():
            self.fixed.add(name, *place)
        self.expected = self.fixed.read()

    def current(self) -> list[Any]:
        found = self.fixed.read()
        if not all(map(operator.is_, found, self.expected)):
            for name, now, then in zip(self.fixed.names, found, self.expected, strict=True):
                if now is not then and not (
                    isinstance(then, int | float | str) and type(now) is type(then) and now == then
                ):
                    raise Error(f"the module's '{name}' has changed since it was compiled; compile it again")
        return self.tensors.read()
