"""A model with what the recipe changes in it: values of its config, or its tokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truetune.errors import BadInput, did_you_mean
from truetune.model.remote.files import code_files
from truetune.model.remote.staging import stage
from truetune.model.source import Source, locate
from truetune.recipe.schema import Model

_NOT_VALUES = ("auto_map", "model_type", "quantization_config")  # they say what the files are


def altered(source: Source, options: Model) -> Source:
    if options.config:
        changed = merged(source.read_json("config.json"), options.config)
        _require_known(options.config, source)
        source = replace(source, overlay=stage({"config.json": json.dumps(changed).encode()}).files)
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


def _require_known(changes: Mapping[str, Any], source: Source) -> None:
    """A config takes any key, and a misspelt one would change nothing."""
    if fixed := [key for key in _NOT_VALUES if key in changes]:
        raise BadInput(f"model.config cannot change {fixed[0]}. Edit a copy of the model.")
    known = source.read_json("config.json")
    if code := code_files(source, elsewhere=False):
        words = {word for path in code.values() for word in re.findall(r"\w+", path.read_text(errors="replace"))}
        known = dict.fromkeys(words) | known
    else:
        known = merged(source.config().to_dict(), known)

    def check(changes: Mapping[str, Any], known: Mapping[str, Any], prefix: str) -> None:
        for key, value in changes.items():
            if key not in known:
                raise BadInput(f"{prefix}: the config of {source.name} has no {key}.{did_you_mean(key, known)}")
            if key.endswith("_config") and isinstance(value, dict) and isinstance(known[key], dict):
                check(value, known[key], f"{prefix}.{key}")

    check(changes, known, "model.config")
