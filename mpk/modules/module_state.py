"""What a compiled module takes from the module or function that it was made from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mpk.common.errors import Error
from mpk.frontend.aten.snapshot import Snapshot


class ModuleState:
    """Parameters and buffers are looked up at each call. All else that a trace has built in must stay as it was."""

    def __init__(
        self, roots: Mapping[str, object], module: torch.nn.Module, names: Sequence[str], captured: list[torch.Tensor]
    ) -> None:
        """`names` are the parameters and buffers of `module` that the trace takes as inputs. It holds `captured`."""
        self.captured = captured
        self.names = [*names, *["a captured tensor"] * len(captured)]
        places: dict[str, tuple[dict[str, Any], str]] = {
            f"{path}.{key}".lstrip("."): (home, key)
            for path, owner in module.named_modules()
            for home in (owner._parameters, owner._buffers, vars(owner))
            for key in home
        }
        holders = Counter(id(home[key]) for home, key in places.values())
        inputs = [places[name] for name in names]
        self._homes, self._keys = [home for home, _ in inputs], [key for _, key in inputs]
        # A tied one is one input of the trace, so it must stay tied.
        self._snapshot = Snapshot(roots, {(id(home), key) for home, key in inputs if holders[id(home[key])] == 1})

    def current(self) -> list[Any]:
        if (path := self._snapshot.change()) is not None:
            raise changed(path)
        return list(map(dict.get, self._homes, self._keys))


def changed(path: str) -> Error:
    return Error(f"'{path}' has changed since it was compiled; compile the module again")
