"""The files of a model, in a folder or on the Hub, chosen as transformers chooses them."""

import codecs
import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from mpk.common.errors import CAUSE, Error, first_line


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder or a Hub id."""
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)

    def has(self, file: str) -> bool:
        """False also if there is no such model, which reading its config then explains."""
        try:
            return self.find(file, optional=True) is not None
        except (Error, ValueError):
            return False

    def find(self, file: str, *, optional: bool = False) -> str | None:
        """Without access, a gated model does not tell what it lacks, so an `optional` file must be in the cache."""
        try:
            return cached_file(
                self.name,
                file,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_gated_repo=not optional,
            )
        except OSError as error:
            self.explain_gate(error)
            raise Error(f"cannot fetch {file} of '{self.name}': {first_line(error)}") from None

    def explain_gate(self, error: Exception) -> None:
        if "gated repo" in str(error):
            raise Error(
                f"'{self.name}' is gated; ask for access on its page on the Hugging Face Hub, "
                "and then run `hf auth login` or set HF_TOKEN"
            ) from None

    def weight_files(self, named: object = None) -> list[str]:
        """The file `named` by the config wins, and then a single file: an index may be left from an earlier save."""
        usual = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
        first = str(named or next((file for file in usual if self.find(file, optional=True)), SAFE_WEIGHTS_NAME))
        if not _is_safetensors(first.removesuffix(".index.json")):
            raise Error(f"'{self.name}' keeps its weights in {first}; mpk reads only safetensors among a model's files")
        path = self._weight_file(first)
        if _is_safetensors(first):
            return [path]
        shards = read_json(path, any_unicode=True).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_safetensors, shards.values())):
            raise Error(
                f"the weight_map of {path} must name a .safetensors file of the model's for each weight; "
                "download it again"
            )
        return [self._weight_file(shard) for shard in sorted(set(shards.values()))]

    def _weight_file(self, file: str) -> str:
        if path := self.find(file):
            return path
        raise Error(f"the model '{self.name}' has no {file}; mpk reads safetensors weights, with all their shards")


def _is_safetensors(file: object) -> bool:
    """And does not lead out of the model's folder."""
    path = PurePath(str(file))
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


def read_json(path: str | Path, *, any_unicode: bool = False) -> dict[str, Any]:
    """Without `any_unicode`, only what transformers can read too."""
    data = Path(path).read_bytes()
    if not any_unicode and data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Error(f"{path} starts with a byte-order mark, which transformers refuses; save it as UTF-8 without one")
    damaged = f"{path} is not JSON in UTF-8: {CAUSE}; mend it, or download it again"
    with Error.replacing((ValueError, RecursionError), damaged):
        contents = json.loads(data)
    if not isinstance(contents, dict):
        raise Error(f"{path} must hold a JSON object; mend it, or download it again")
    return contents
