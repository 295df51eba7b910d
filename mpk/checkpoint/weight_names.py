"""From the names that a checkpoint gives its weights to those that the module has."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mpk.common.errors import Error
from mpk.runtime.weights.stacked import Stacked

Reader = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class ExpertsReader:
    apart: Callable[[], Stacked]

    def __call__(self) -> torch.Tensor:
        return self.apart().whole()


def renamed(readers: dict[str, Reader], model: PreTrainedModel) -> dict[str, Reader]:
    """Also by the names that transformers gives as it loads, for modules that it has renamed since."""
    known = readers
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightRenaming):
            known = {rule.rename_source_key(key)[0]: reader for key, reader in known.items()}
        elif isinstance(rule, WeightConverter):
            known = known | _stacked_experts(known, rule)
    return readers | known


def unexpected(keys: Iterable[str], model: PreTrainedModel) -> list[str]:
    """The keys inside the model's modules that it has no place for, and that transformers does not list as harmless."""
    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    places = {name.removeprefix(f"{prefix}.") for name in [*model.state_dict(), *dict(model.named_buffers())]}
    stored_as = {rename_source_key(key, renamings, converters)[0]: key for key in keys}
    report: Any = SimpleNamespace(missing_keys=set(), unexpected_keys=set())
    for name, key in stored_as.items():
        bare = name.removeprefix(f"{prefix}.")
        # Others, such as a value head or a vision tower, play no part in decoding text.
        inside = any(hasattr(owner, bare.partition(".")[0]) for owner in (model, model.base_model))
        # Old releases of transformers saved the number that masks a score.
        if inside and not places & {bare, key.removeprefix(f"{prefix}.")} and not name.endswith(".masked_bias"):
            report.unexpected_keys.add(name)
    model._adjust_missing_and_unexpected_keys(report)
    return sorted(stored_as[name] for name in report.unexpected_keys)


def _stacked_experts(readers: dict[str, Reader], rule: WeightConverter) -> dict[str, Reader]:
    """A checkpoint has matrices for each expert, where the module has one tensor for all."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return {}
    found: dict[str, dict[tuple[int, int], Reader]] = defaultdict(dict)
    for key, reader in readers.items():
        name, pattern = rule.rename_source_key(key)
        if pattern is not None:
            expert = int([part for part in key.split(".") if part.isdigit()][-1])
            found[name][expert, rule.source_patterns.index(pattern)] = reader

    def stack(name: str) -> Stacked:
        places = sorted(found[name])
        count, parts = places[-1][0] + 1, len(rule.source_patterns)
        matrices = [found[name][place]() for place in places]
        if len(places) != count * parts or len({matrix.shape for matrix in matrices}) > 1:
            raise Error(f"some experts of '{name}' are missing or differ in shape; download the model again")
        return Stacked([matrices[first : first + parts] for first in range(0, len(matrices), parts)])

    return {name: ExpertsReader(partial(stack, name)) for name in found}
