"""Finds the Python state that a function can read or change, without running it.

The walk follows containers, closures and the globals that code loads. It follows an attribute only once some code
has named it, so what a module merely holds, such as a data set or a log, costs a call nothing.
"""

import dis
import functools
import gc
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch

LIBRARIES = {*sys.stdlib_module_names, "torch", "transformers", "numpy", "mpk"}
"""Their globals and their objects' insides are their own business."""
PLAIN_HOLDERS = {"types", "argparse", "collections", "functools", "transformers"}
"""The libraries whose objects do hold users' settings."""
WRAPPERS = (MethodType, functools.partial, property, staticmethod, classmethod, MappingProxyType)
REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"}
NOT_IN_A_CALL = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__setstate__", "__del__"}
TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
CACHED_FUNCTION = type(functools.cache(len))


class Place(NamedTuple):
    """An entry of a dictionary, or an attribute of anything else. It may be absent."""

    path: str
    home: Any
    key: Any


class Reachable:
    def __init__(self, roots: Mapping[str, object]) -> None:
        """Paths start with the keys of `roots`."""
        self.places: list[Place] = []
        self.containers: list[tuple[str, Any]] = []
        """Lists, sets and the keys of dictionaries."""
        self.namespaces: list[tuple[str, dict[str, Any]]] = []
        """A new key in one of them matters only if it is in `names`."""
        self.arrays: list[tuple[str, Any]] = []
        self.cached_functions: list[Any] = []
        self.names = {"forward", "func", "__wrapped__"}
        self._unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._unnamed_of_objects: list[Callable[[], None]] = []
        self._reflects = False
        self._seen: dict[int, object] = {}
        self._known: set[tuple[int, Any]] = set()
        self._waiting = deque(roots.items())
        while self._waiting:
            path, value = self._waiting.popleft()
            if not isinstance(value, str | int | float | torch.Tensor | None) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)
            while self._reflects and self._unnamed_of_objects:
                self._unnamed_of_objects.pop()()

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, dict | list | set | deque):
            self.containers.append((path, value))
        if isinstance(value, dict):
            for key, item in dict.items(value):
                self._follow(f"{path}[{key!r}]", value, key, item)
        elif isinstance(value, list | set | deque | tuple | frozenset):
            self._waiting += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, WRAPPERS):
            self._waiting += ((path, part) for part in gc.get_referents(value) if not isinstance(part, type))
        elif isinstance(value, ref):
            self._waiting.append((path, value()))
        elif isinstance(value, np.ndarray):
            self.arrays.append((path, value))
        elif isinstance(value, CACHED_FUNCTION):
            self.cached_functions.append(value)
        elif isinstance(value, FunctionType):
            return self._function(value)
        elif isinstance(value, ModuleType):
            return self._python_module(value)
        elif isinstance(value, type):
            return self._class(value, constructed=True)
        if isinstance(value, torch.nn.Module):
            self._module(path, value)
        elif _package(type(value).__module__) not in LIBRARIES - PLAIN_HOLDERS:
            self._object(path, value)

    def _follow(self, path: str, home: object, key: Any, value: object) -> None:
        self._watch(path, home, key)
        self._waiting.append((path, value))

    def _watch(self, path: str, home: object, key: Any) -> None:
        if (id(home), key) not in self._known:
            self._known.add((id(home), key))
            self.places.append(Place(path, home, key))

    def _once_named(self, name: str, action: Callable[[], None]) -> None:
        if name in self.names:
            action()
        else:
            self._unnamed[name].append(action)

    def _attribute(self, path: str, home: object, key: str, value: object) -> None:
        follow = functools.partial(self._follow, _join(path, key), home, key, value)
        self._once_named(key, follow)
        self._unnamed_of_objects.append(follow)

    def _object(self, path: str, value: object) -> None:
        self._class(type(value))
        if type(value).__dictoffset__:
            self.namespaces.append((path, home := vars(value)))
            # The functions that read a model's config are transformers' own, so no name will come from them.
            whole = "transformers" in (_package(kind.__module__) for kind in type(value).__mro__)
            for key, item in home.items():
                if whole:
                    self._follow(_join(path, key), home, key, item)
                else:
                    self._attribute(path, home, key, item)
        for kind in type(value).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    self._attribute(path, value, key, getattr(value, key, None))

    def _module(self, path: str, module: torch.nn.Module) -> None:
        self._class(type(module))
        for home in (module._parameters, module._buffers, vars(module)):
            self.namespaces.append((path, home))
            for key, value in home.items():
                if home is not vars(module) or key not in TORCHS_OWN:
                    self._watch(_join(path, key), home, key)
                    self._attribute(path, home, key, value)
        for key, child in module._modules.items():
            self._follow(_join(path, key), module._modules, key, child)
        self.containers.append((_join(path, "_modules"), module._modules))
        for hooks in ("_forward_hooks", "_forward_pre_hooks"):
            self._waiting.append((_join(path, hooks), vars(module)[hooks]))
            self._waiting.append((f"_global{hooks}", getattr(torch.nn.modules.module, f"_global{hooks}")))

    def _class(self, kind: type, constructed: bool = False) -> None:
        if constructed and _package(kind.__module__) not in LIBRARIES:
            self._waiting += ((kind.__name__, vars(base).get("__init__")) for base in kind.__mro__)
        if (id(kind), None) in self._known:
            return
        self._known.add((id(kind), None))
        bases = [base for base in kind.__mro__ if base is not torch.nn.Module and base.__module__ != "builtins"]
        for depth, base in enumerate(bases):
            for key, value in vars(base).items():
                follow = functools.partial(self._class_attribute, bases[: depth + 1], key, value)
                if not key.startswith("__"):
                    self._once_named(key, follow)
                    if not hasattr(type(value), "__get__") and _package(base.__module__) not in LIBRARIES:
                        self._unnamed_of_objects.append(follow)
                elif isinstance(value, FunctionType) and key not in NOT_IN_A_CALL:
                    follow()

    def _class_attribute(self, bases: list[type], key: str, value: object) -> None:
        """The last of `bases` defines it, and any other could come to hide it."""
        for base in bases:
            self._follow(f"{base.__name__}.{key}", base, key, value)

    def _python_module(self, module: ModuleType) -> None:
        home = vars(module)
        for key, value in home.items():
            path = f"{module.__name__}.{key}"
            if _package(module.__name__) not in LIBRARIES or isinstance(value, ModuleType):
                self._once_named(key, functools.partial(self._follow, path, home, key, value))
            elif callable(value):
                self._once_named(key, functools.partial(self._watch, path, home, key))

    def _function(self, function: FunctionType) -> None:
        library = _package(function.__globals__.get("__name__")) in LIBRARIES
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            for value in gc.get_referents(cell) if name != "__class__" else ():  # none if it is not yet assigned
                self._follow(name, cell, "cell_contents", value)
        for code in _codes(function.__code__):
            for name in {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))} - self.names:
                self.names.add(name)
                for action in self._unnamed.pop(name, ()):
                    action()
            if not library:
                self._reflects |= not REFLECTION.isdisjoint(code.co_names)
                self._globals(code, function.__globals__)
        if not library:
            self._object(function.__name__, function)
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                self._follow(f"{function.__name__}.{key}", function, key, getattr(function, key))

    def _globals(self, code: CodeType, home: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname.endswith("_GLOBAL"):
                self._follow(name, home, name, home.get(name))
            elif instruction.opname == "IMPORT_NAME":
                self._waiting.append((name, sys.modules.get(name)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With those of its lambdas and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
