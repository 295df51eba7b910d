"""Where a model's configuration, tokenizer and weights come from: the Hub, a folder, or a loaded module."""

from __future__ import annotations

import codecs
import copy
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from mpk.errors import Error, UnsupportedError, first_line, is_integer
from mpk.importer import adapters, replacements
from mpk.importer.causal_lm import build_on_meta
from mpk.notices import notice
from mpk.runtime.stacked import Stacked

Model = str | os.PathLike[str] | PreTrainedModel
Reader = Callable[[], torch.Tensor]

MAX_LAYERS = 1024
PLAIN_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class _ExpertsReader:
    apart: Callable[[], Stacked]

    def __call__(self) -> torch.Tensor:
        return self.apart().whole()


class LazyWeights(Mapping[str, torch.Tensor]):
    """Each tensor is read when it is asked for, and not kept."""

    def __init__(self, readers: dict[str, Reader]) -> None:
        self.readers = readers

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def experts_apart(weights: Mapping[str, torch.Tensor]) -> dict[str, Stacked]:
    """Those of the weights that reading would join from many matrices. Here they stay in the file."""
    readers = weights.readers if isinstance(weights, LazyWeights) else {}
    return {name: reader.apart() for name, reader in readers.items() if isinstance(reader, _ExpertsReader)}


def read_safetensors(path: str | os.PathLike[str]) -> LazyWeights:
    if not Path(path).is_file():
        raise Error(f"there is no file {path}")
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise Error(f"cannot read {path} as safetensors; is it whole? ({first_line(error)})") from None
    return LazyWeights({key: partial(file.get_tensor, key) for key in file.keys()})  # noqa: SIM118


class Checkpoint:
    def __init__(self, model: Model) -> None:
        if adapters.is_adapted(model):
            model = adapters.merged_copy(model)
        if not isinstance(model, str | os.PathLike | PreTrainedModel):
            raise Error(f"a model is a Hub id, a folder or a transformers model, not a {type(model).__name__}")
        self.module = model if isinstance(model, PreTrainedModel) else None
        self.name = str(model.name_or_path) if isinstance(model, PreTrainedModel) else os.path.expanduser(model)
        if self.module is None and _has(self.name, adapters.CONFIG):
            if not _has(self.name, adapters.WEIGHTS):
                raise Error(f"the adapter '{self.name}' has no {adapters.WEIGHTS}; mpk does not unpickle other formats")
            _refuse_unsafe_base(self.name)
            self.module = adapters.load_merged(self.name)
            # A fine-tune may bring a tokenizer of its own, with added tokens or a chat template.
            if not _has(self.name, "tokenizer_config.json"):
                self.name = str(self.module.name_or_path)
        self.title = f"the model '{self.name}'" if self.name else "this model"
        self.config: PreTrainedConfig = copy.deepcopy(self.module.config) if self.module else self._read_config()
        if getattr(self.config, "quantization_config", None):
            raise UnsupportedError(f"'{self.name}' is quantised, which mpk cannot read; use its unquantised weights")
        if (layers := getattr(self.config, "num_hidden_layers", None)) and layers > MAX_LAYERS:
            raise UnsupportedError(f"{self.title} has {layers} layers, but the limit is {MAX_LAYERS}")
        if self.module:
            replacements.record(self.config, self.module, build_on_meta(self.config))

    def _read_config(self) -> PreTrainedConfig:
        remedy = "give a Hub id, or a folder that holds config.json"
        if os.path.isdir(self.name):
            if not _file(self.name, "config.json"):
                raise Error(f"the folder {self.name} has no config.json; {remedy}")
        elif os.path.exists(self.name) or os.path.isabs(self.name) or self.name.startswith(".") or not self.name:
            raise Error(f"there is no folder {self.name or repr(self.name)}; {remedy}")
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise UnsupportedError(
                    f"{self.title} needs code of its own, which mpk never runs; use a model that transformers knows"
                ) from None
            if os.path.isdir(self.name):
                _read_json(Path(self.name, "config.json"))  # transformers does not say what is wrong with the text
                reason = " ".join(str(error).split())[:300]
                raise Error(f"transformers refuses {Path(self.name, 'config.json')}: {reason}") from None
            raise Error(f"cannot load the model '{self.name}'; {remedy} ({first_line(error)})") from None
        return config

    def has_tokenizer(self) -> bool:
        return not isinstance(self._tokenizer_or_why_not, str)

    def tokenizer(self) -> Any:
        if not self.has_tokenizer():
            raise Error(
                f"{self.title} has no tokenizer that loads ({self._tokenizer_or_why_not}); "
                "add its files, or give lists of token ids to mpk.LLM's generate"
            )
        return self._tokenizer_or_why_not

    @cached_property
    def _tokenizer_or_why_not(self) -> Any:
        if not self.name:
            return "it was not loaded from a folder or the Hub"
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:
            return self._tokenizer_files_fault() or first_line(error)
        if isinstance(tokenizer.chat_template, str):  # a byte-order mark would start every prompt
            tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
        # With no files to read, transformers makes a tokenizer that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else "there is no tokenizer.json"

    def _tokenizer_files_fault(self) -> str | None:
        try:
            for path in sorted(Path(self.name).glob("*token*.json")):
                _read_json(path)
        except Error as error:
            return str(error)
        return None

    def stop_tokens(self) -> list[int]:
        if self.module:
            generation = self.module.generation_config
        elif path := _file(self.name, "generation_config.json"):
            _read_json(path)
            try:
                generation = GenerationConfig.from_pretrained(self.name)
            except (OSError, TypeError, ValueError) as error:
                raise Error(f"cannot read generation_config.json of '{self.name}': {first_line(error)}") from None
        else:
            generation = GenerationConfig.from_model_config(self.config)
        ends = generation.eos_token_id
        listed = [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]
        if not all(is_integer(token) and abs(token) < 2**31 for token in listed):
            raise Error(f"eos_token_id of {self.title} must be a token id or a list of them, not {ends!r}")
        return listed

    def weights(self) -> Mapping[str, torch.Tensor]:
        """The parameters by their names in the module. Call it before importing: it may untie the config."""
        twin = build_on_meta(self.config)
        stored = self._module_readers() if self.module else _renamed(self._file_readers(), twin)
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, parameter in twin.named_parameters(remove_duplicate=False):
            aliases[id(parameter)].append(name)
        readers: dict[str, Reader] = {}
        for names in aliases.values():
            # A checkpoint of the bare model leaves out the prefix.
            keys = {n: key for n in names for key in (n.removeprefix(f"{twin.base_model_prefix}."), n) if key in stored}
            if not keys:
                raise Error(f"the weights of '{self.name}' lack '{names[0]}'; do they belong to its config.json?")
            first, *others = keys.values()
            if any(not torch.equal(stored[first](), stored[other]()) for other in others):
                self.config.tie_word_embeddings = False
            readers |= {name: stored[keys.get(name, first)] for name in names}
        for name, reader in readers.items():
            # Reading maps the file, and copies nothing.
            tensor = reader.apart().matrices[0][0] if isinstance(reader, _ExpertsReader) else reader()
            if tensor.dtype not in PLAIN_TYPES and twin.get_parameter(name).is_floating_point():
                raise UnsupportedError(
                    f"{self.title} is quantised, which mpk cannot read ('{name}' is {tensor.dtype}); "
                    "use its unquantised weights"
                )
        dtype = readers[min(readers, key=lambda name: twin.get_parameter(name).numel())]().dtype
        if dtype != torch.bfloat16:
            notice(f"the weights are {str(dtype).removeprefix('torch.')}; mpk rounds them to bfloat16")
        return LazyWeights(readers)

    def _module_readers(self) -> dict[str, Reader]:
        assert self.module is not None
        return {name: weight.detach for name, weight in self.module.named_parameters(remove_duplicate=False)}

    def _file_readers(self) -> dict[str, Reader]:
        readers: dict[str, Reader] = {}
        for shard in _shards(self.name):
            path = _file(self.name, shard)
            if path is None:
                raise Error(
                    f"the model '{self.name}' has no {shard}; mpk reads safetensors weights, with all their shards"
                )
            readers |= read_safetensors(path).readers
        return readers


def _has(model: str, name: str) -> bool:
    """False also if there is no such model, which reading its config then explains."""
    try:
        return _file(model, name) is not None
    except (Error, ValueError):
        return False


def _file(model: str, name: str) -> str | None:
    try:
        return cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise Error(f"cannot fetch {name} of '{model}': {first_line(error)}") from None


def _read_json(path: str | Path, *, any_unicode: bool = False) -> dict[str, Any]:
    """Without `any_unicode`, only what transformers can read too."""
    data = Path(path).read_bytes()
    if not any_unicode and data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Error(f"{path} starts with a byte-order mark, which transformers refuses; save it as UTF-8 without one")
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON in UTF-8: {first_line(error)}; mend it, or download it again") from None
    if not isinstance(contents, dict):
        raise Error(f"{path} must hold a JSON object; mend it, or download it again")
    return contents


def _shards(model: str) -> list[str]:
    """As in transformers, a single file wins over an index, which may be left from an earlier save."""
    if _file(model, SAFE_WEIGHTS_NAME) or not (index := _file(model, SAFE_WEIGHTS_INDEX_NAME)):
        return [SAFE_WEIGHTS_NAME]
    files = _read_json(index, any_unicode=True).get("weight_map")
    if not isinstance(files, dict) or not all(str(file).endswith(".safetensors") for file in files.values()):
        raise Error(f"the weight_map of {index} must name a .safetensors file for each weight; download it again")
    return sorted(set(files.values()))


def _refuse_unsafe_base(adapter: str) -> None:
    """transformers loads an adapter's base, and would unpickle files or fetch kernels that the base names."""
    base = _read_json(_file(adapter, adapters.CONFIG) or adapters.CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not _has(base, "config.json"):
        return  # loading it says what is wrong
    config = _read_json(_file(base, "config.json") or "config.json")
    for key, value in config.items():
        if key.endswith("_implementation") and "/" in str(value):
            raise Error(f"the base model '{base}' asks for code from the Hub, which mpk never runs; remove its {key}")
    named = config.get("transformers_weights", SAFE_WEIGHTS_NAME)
    if not str(named).endswith(".safetensors"):
        raise Error(f"the base model '{base}' keeps its weights in {named}; mpk reads only safetensors")
    _shards(base)


def _renamed(readers: dict[str, Reader], model: PreTrainedModel) -> dict[str, Reader]:
    """Also by the names that transformers gives as it loads, for modules that it has renamed since."""
    renamed = readers
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightRenaming):
            renamed = {rule.rename_source_key(key)[0]: reader for key, reader in renamed.items()}
        elif isinstance(rule, WeightConverter):
            renamed = renamed | _stacked_experts(renamed, rule)
    return readers | renamed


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

    return {name: _ExpertsReader(partial(stack, name)) for name in found}
