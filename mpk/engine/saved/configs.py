"""Whether a model is still the one that a program was compiled from, as far as its config tells."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import transformers
from transformers import PreTrainedConfig

from mpk.engine.building.cached_ir import settings_of

WITHOUT_EFFECT = re.compile(
    r"_name_or_path|architectures|dtype|use_cache|initializer_range|id2label|label2id|problem_type|task_specific_params"
    r"|(bos|eos|pad|sep|unk)_token_id|.*(dropout|pdrop|_version)|unsloth_.*|transformers_weights"
)
"""Settings that a fine-tune or a new download often changes, and that a decode step does not depend on."""


def first_difference(saved: Mapping[str, Any], config: PreTrainedConfig) -> str | None:
    """In words. `saved` is the parsed `settings_of` a config, perhaps by another release of transformers."""
    then, now = dict(_flat(saved)), _settings(config)
    renewed = then
    if saved["transformers_version"] != transformers.__version__ and then["model_type"] == now["model_type"]:
        # Releases add, drop and rename settings. One that cannot read the old ones has them compared as they stand.
        with suppress(Exception):
            renewed = _settings(type(config).from_dict(copy.deepcopy(dict(saved))))
        then = {name: value for name, value in then.items() if name in now}
    for name in ["model_type", *sorted(then.keys() | now.keys(), key=lambda name: ("." in name, name))]:
        if now.get(name) not in (then.get(name, renewed.get(name)), renewed.get(name)):
            return f"{name} is {now.get(name)!r:.60}, not {renewed.get(name)!r:.60}"
    return None


def _settings(config: PreTrainedConfig) -> dict[str, object]:
    return dict(_flat(json.loads(settings_of(config))))


def _flat(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        if WITHOUT_EFFECT.fullmatch(str(name)):
            continue
        if value and isinstance(value, dict | list):
            yield from _flat(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
