"""Modules that a caller put into a loaded model. They travel with its config, from which the model is built again."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from mpk.errors import UnsupportedError, first_line
from mpk.language.op import CustomOp

ATTRIBUTE = "_mpk_replacements"


@dataclass(frozen=True, eq=False)
class _Replacements:
    modules: dict[str, torch.nn.Module]
    """By path, on the meta device."""
    config: PreTrainedConfig
    """The caller's, which those modules may refer to."""

    def __deepcopy__(self, _: object) -> _Replacements:
        return self


def record(config: PreTrainedConfig, model: PreTrainedModel, built: PreTrainedModel) -> None:
    """Notes in `config` where `model` differs from what that config has `built`."""
    modules = {path: _on_meta(path, model) for path in _differences("", model, built)}
    if modules:
        setattr(config, ATTRIBUTE, _Replacements(modules, model.config))


def any_in(config: PreTrainedConfig) -> bool:
    return hasattr(config, ATTRIBUTE)


def graft(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    """Puts the modules noted in `config` into a model that was built from it."""
    if noted := getattr(config, ATTRIBUTE, None):
        for path, module in copy.deepcopy(noted.modules, {id(noted.config): model.config}).items():
            model.set_submodule(path, module.eval())


def _differences(path: str, given: torch.nn.Module, built: torch.nn.Module) -> Iterator[str]:
    inherits = not path and isinstance(given, type(built)) and type(given).forward is type(built).forward
    other_class = type(given) is not type(built) and not inherits
    if other_class or _outline(given) != _outline(built) or _has_other_settings(given, built):
        yield path
        return
    # Unlike named_children, this lists a module under each of its names.
    for name, child in built._modules.items():
        if child is not None:
            yield from _differences(f"{path}.{name}".lstrip("."), given.get_submodule(name), child)


def _outline(module: torch.nn.Module) -> object:
    children = {name for name, child in module._modules.items() if child is not None}
    shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)}
    return children, shapes, module.source if isinstance(module, CustomOp) else None


def _has_other_settings(given: torch.nn.Module, built: torch.nn.Module) -> bool:
    """Such as a norm's epsilon. Only an innermost module with no buffers can be taken over for that."""
    settings = {name: value for name, value in vars(built).items() if isinstance(value, float | str)}
    plain = not given._modules and not given._buffers
    return plain and any(getattr(given, name, value) != value for name, value in settings.items())


def _on_meta(path: str, model: PreTrainedModel) -> torch.nn.Module:
    module = model.get_submodule(path)
    refusal = f"the module '{path or type(model).__name__}' is not what the model's config builds"
    if module is model:
        raise UnsupportedError(f"{refusal}; mpk compiles causal language models, with at most inner modules replaced")
    for name, held in [*module.named_buffers(), *module.named_parameters()]:
        if not (isinstance(held, torch.nn.Parameter) and held.is_floating_point()):
            raise UnsupportedError(f"{refusal}, so it may hold only parameters of floats; '{name}' is not one")
    copies: dict[int, object] = {
        id(weight): torch.nn.Parameter(torch.empty(weight.shape, dtype=torch.bfloat16, device="meta"))
        for weight in module.parameters()
    }
    try:
        return copy.deepcopy(module, copies | {id(model.config): model.config})
    except Exception as error:
        raise UnsupportedError(f"{refusal}, and copy.deepcopy fails on it: {first_line(error)}") from None
