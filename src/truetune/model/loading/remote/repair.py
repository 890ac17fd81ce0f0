"""Finds out whether plain transformers loads a model's own code correctly, and puts it right where it does not."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import get_relative_import_files

from truetune.errors import BadInput, join_names
from truetune.model import structure
from truetune.model.loading import audit
from truetune.model.loading.meta_model import meta_model
from truetune.model.loading.quantised import without_quantisation
from truetune.model.loading.remote import staging, trust
from truetune.model.loading.remote.files import code_files
from truetune.model.loading.remote.shipped.configuration_compat import DEFAULTS
from truetune.model.loading.remote.staging import CONFIG, MODEL, TOKENIZER, Staged
from truetune.model.loading.source import Source, return_outputs_by_name
from truetune.private import transformers as private_transformers


@dataclass(frozen=True)
class Code:
    """A model's own code, imported. A class is None where transformers' own is used."""

    source: Source  # the model as it will be exported: with all its code, and with any repair
    config: Any
    model_class: Any
    tokenizer_class: Any
    faults: list[str]  # of plain transformers with the code as it came
    added: list[str]  # the files that mend them


def import_code(source: Source) -> Code | None:
    """Runs the model's code, if it has any."""
    if not (files := code_files(source)) and "auto_map" not in source.read_json("config.json"):
        return None
    staged = old = staging.as_it_is(source, files)
    kinds = [kind for kind in (CONFIG, MODEL, TOKENIZER) if old.reference(kind)]
    if lost := [str(old.reference(kind)) for kind in kinds if not old.needs(kind)]:
        raise BadInput(f"{source.name} lacks {lost[0].partition('.')[0]}.py, which its auto_map names.")
    unseen = {kind: _unseen_imports(old, kind) for kind in kinds}
    faults = unseen.pop(TOKENIZER, [])
    mended = [TOKENIZER] * bool(faults)
    try:
        with warnings.catch_warnings(action="ignore"):
            if own := list(unseen):
                staged = staging.with_compat(old, own)
                config, model = _config(source, staged), staged.load(MODEL)
                right = model and meta_model(config, model)
                found = max(unseen.values()) or _faults(source, old, config, right)
                faults, mended = faults + found, mended + own * bool(found)
            staged = staging.with_compat(old, mended) if mended else old
            parts = _config(source, staged), staged.load(MODEL), staged.load(TOKENIZER)
    except Exception as error:
        if isinstance(error, BadInput) and error.__cause__ is None:
            raise
        cause = staging.where(error.__cause__ if isinstance(error, BadInput) else error, staged)  # type: ignore[arg-type]
        raise BadInput(f"The code of {source.name} fails: {cause}") from None
    trust.remember({name: path for name, path in staged.files.items() if name.endswith(".py")})
    return Code(replace(source, overlay=staged.files), *parts, faults, sorted(staged.files.keys() - old.files.keys()))


def _config(source: Source, staged: Staged) -> Any:
    if (cls := staged.load(CONFIG)) is None:
        return replace(source, overlay=staged.files).config()
    config = cls.from_dict(without_quantisation(staged.json("config.json")), name_or_path=source.name)
    kinds, layers = getattr(config, "layer_types", None), getattr(config, "num_hidden_layers", None)
    if isinstance(kinds, list | tuple) and isinstance(layers, int) and len(kinds) != layers:
        raise BadInput(f"{source.name} has {len(kinds)} layer_types for num_hidden_layers of {layers}.")
    return_outputs_by_name(config)
    return config


def _faults(source: Source, old: Staged, right_config: Any, right: structure.Model) -> list[str]:
    """Goes through what `from_pretrained` would do with the old code, without weights, and compares the result."""
    try:
        config = _config(source, old)
        faults = _config_faults(old, config, right_config)
        if right is None:
            return faults
        cls = old.load(MODEL)
        with torch.device("meta"):
            model = private_transformers.from_config(cls, config)
        tied = private_transformers.ties_after_loading(model)
        if apart := [name for group in structure.ties(right) if set(group) not in tied for name in group]:
            faults.append(f"it does not tie {join_names(apart)}")
        return faults + audit.loading_faults(model, right)
    except Exception as error:
        return [f"it fails with {staging.where(error, old)}"]


def _config_faults(old: Staged, config: Any, right: Any) -> list[str]:
    keys = ["model_type", "layer_types", "rope_scaling"]
    keys += [key for key in DEFAULTS if _mentions(old, rf"config\.{key}\b")]
    changed = [key for key in keys if getattr(config, key, ...) != getattr(right, key, ...)]
    changed += ["model_type"] * (config.to_dict()["model_type"] != right.model_type and "model_type" not in changed)
    changed = [key for key in changed if key != "rope_scaling" or _mentions(old, r"config\.rope_scaling\b")]
    return [f"it loses or rewrites the config's {join_names(changed)}"] * bool(changed)


def _mentions(staged: Staged, pattern: str) -> bool:
    return any(re.search(pattern, staged.files[name].read_text(errors="replace")) for name in staged.needs(MODEL))


def _unseen_imports(staged: Staged, kind: str) -> list[str]:
    first = staged.files[f"{str(staged.reference(kind)).partition('.')[0]}.py"]
    try:
        seen = {first.name, *(Path(file).name for file in get_relative_import_files(first))}
    except FileNotFoundError as error:
        raise BadInput(
            f"{first.name} needs {Path(error.filename).name}, which the model lacks. transformers imports only modules "
            "that lie beside config.json, and no folders."
        ) from None
    unseen = [name for name in staged.needs(kind) if name not in seen]
    return [f"it does not find {join_names(unseen)}"] * bool(unseen)
