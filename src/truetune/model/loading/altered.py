"""A model with what the recipe changes in it: values of its config, or its tokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import RopeParameters

from truetune.errors import BadInput, did_you_mean
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.remote.staging import stage
from truetune.model.loading.source import Source, locate
from truetune.recipe.schema import Model

_NOT_VALUES = ("auto_map", "model_type", "quantization_config")  # they say what the files are


def altered(source: Source, options: Model) -> Source:
    if options.config:
        source = _with_config(source, options.config)
    if options.tokenizer:
        words = locate(options.tokenizer, key="model.tokenizer", first="tokenizer_config.json")
        if "auto_map" in words.read_json("tokenizer_config.json") and words.name != source.name:
            raise BadInput(f"model.tokenizer: {words.name} needs its own code. Copy its files into the model's folder.")
        source = source if words.name == source.name else replace(source, words=words)
    return source


def merged(own: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(own)
    for key, value in changes.items():
        found[key] = merged(own[key], value) if isinstance(value, dict) and isinstance(own.get(key), dict) else value
    return found


def _with_config(source: Source, changes: dict[str, Any]) -> Source:
    """A config takes any key, so one that is misspelt, or that transformers overrules, would change nothing."""
    if fixed := [key for key in _NOT_VALUES if key in changes]:
        raise BadInput(f"model.config cannot change {fixed[0]}. Edit a copy of the model.")
    raw = source.read_json("config.json")
    if code := code_files(source, elsewhere=False):
        words = {word for path in code.values() for word in re.findall(r"\w+", path.read_text(errors="replace"))}
        _require_known(changes, dict.fromkeys(words) | raw, "model.config")
        return _staged(source, merged(raw, changes))
    built = source.config().to_dict()
    if isinstance(rope := built.get("rope_parameters"), dict):  # files have it in one spelling or the other
        loose = {
            key: changes[key] for key in ("rope_theta", "partial_rotary_factor") if key in changes and key not in raw
        }
        changes = {key: value for key, value in changes.items() if key not in loose}
        changes = merged(changes, {"rope_parameters": loose}) if loose else changes
        if "rope_parameters" in changes:
            raw = {key: value for key, value in raw.items() if key not in ("rope_theta", "rope_scaling")}
            raw["rope_parameters"] = rope
        built["rope_parameters"] = dict.fromkeys(RopeParameters.__annotations__) | rope
    _require_known(changes, merged(raw, built), "model.config")
    changed = _staged(source, merged(raw, changes))
    now = json.loads(json.dumps(changed.config().to_dict()))
    for key in changes.keys() & now.keys():
        if merged(now, {key: changes[key]}) != now:
            raise BadInput(
                f"model.config: transformers makes {json.dumps(now[key])[:200]} of {key}, not the given value."
            )
    return changed


def _staged(source: Source, config: Mapping[str, Any]) -> Source:
    return replace(source, overlay=stage({"config.json": json.dumps(config).encode()}).files)


def _require_known(changes: Mapping[str, Any], known: Mapping[str, Any], place: str) -> None:
    for key, value in changes.items():
        if key not in known:
            raise BadInput(f"{place}: the model's config has no {key}.{did_you_mean(key, known)}")
        if key.endswith(("_config", "_parameters")) and isinstance(value, dict) and isinstance(known[key], dict):
            _require_known(value, known[key], f"{place}.{key}")
