"""Importing a model's remote code, with compatibility modules wherever stock transformers would load it wrongly."""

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
class RemoteCode:
    """A model's imported remote code. A class is None where transformers' own is used."""

    source: Source  # the model as it will be exported: with all its code, and with any repair
    config: Any
    model_class: Any
    tokenizer_class: Any
    problems: list[str]  # what stock transformers gets wrong with the unmodified code
    added: list[str]  # the compatibility modules that fix those problems


def import_code(source: Source) -> RemoteCode | None:
    """Import the model's remote code, or return None if it has none. This runs the code, and records it as trusted."""
    files = code_files(source)
    if not files and "auto_map" not in source.read_json("config.json"):
        return None
    original = staging.stage_original(source, files)
    auto_classes = [auto_class for auto_class in (CONFIG, MODEL, TOKENIZER) if original.reference(auto_class)]
    for auto_class in auto_classes:
        if not original.needs(auto_class):
            module = str(original.reference(auto_class)).partition(".")[0]
            raise BadInput(f"{source.name} lacks {module}.py, which its auto_map names.")

    import_problems = {auto_class: _import_problems(original, auto_class) for auto_class in auto_classes}
    problems = import_problems.pop(TOKENIZER, [])
    to_repair = [TOKENIZER] if problems else []
    config_and_model = list(import_problems)  # these are repaired together or not at all
    staged = original  # the copy that is running, in which an error is located
    try:
        with warnings.catch_warnings(action="ignore"):
            if config_and_model:
                # The repaired code shows what loading should produce. The original is compared with that.
                staged = staging.with_compat(original, config_and_model)
                expected_config = _config(source, staged)
                model_class = staged.load(MODEL)
                expected_model = meta_model(expected_config, model_class) if model_class else None
                model_problems = max(import_problems.values())  # one of the non-empty lists, if there is any
                if not model_problems:
                    model_problems = _problems_without_compat(source, original, expected_config, expected_model)
                if model_problems:
                    problems += model_problems
                    to_repair += config_and_model
            staged = staging.with_compat(original, to_repair) if to_repair else original
            config = _config(source, staged)
            model_class = staged.load(MODEL)
            tokenizer_class = staged.load(TOKENIZER)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, BadInput) else error
        if cause is None:
            raise
        raise BadInput(f"The code of {source.name} fails: {staging.describe_error(cause, staged)}") from None

    trust.remember({name: path for name, path in staged.files.items() if name.endswith(".py")})
    added = sorted(staged.files.keys() - original.files.keys())
    return RemoteCode(replace(source, overlay=staged.files), config, model_class, tokenizer_class, problems, added)


def _config(source: Source, staged: Staged) -> Any:
    """Build the config from the staged files, in the remote config class if there is one."""
    config_class = staged.load(CONFIG)
    if config_class is None:
        return replace(source, overlay=staged.files).config()
    config = config_class.from_dict(without_quantisation(staged.json("config.json")), name_or_path=source.name)
    layer_types = getattr(config, "layer_types", None)
    num_layers = getattr(config, "num_hidden_layers", None)
    if isinstance(layer_types, list | tuple) and isinstance(num_layers, int) and len(layer_types) != num_layers:
        raise BadInput(f"{source.name} has {len(layer_types)} layer_types for num_hidden_layers of {num_layers}.")
    return_outputs_by_name(config)
    return config


def _problems_without_compat(
    source: Source, original: Staged, expected_config: Any, expected_model: structure.Model
) -> list[str]:
    """Return what `from_pretrained` would get wrong with the original code. No weights are loaded."""
    try:
        config = _config(source, original)
        problems = _config_problems(original, config, expected_config)
        if expected_model is None:
            return problems
        model_class = original.load(MODEL)
        with torch.device("meta"):
            model = private_transformers.from_config(model_class, config)
        tied = private_transformers.ties_after_loading(model)
        untied = []
        for group in structure.ties(expected_model):
            if set(group) not in tied:
                untied += group
        if untied:
            problems.append(f"it does not tie {join_names(untied)}")
        return problems + audit.loading_problems(model, expected_model)
    except Exception as error:
        return [f"it fails with {staging.describe_error(error, original)}"]


def _config_problems(original: Staged, config: Any, expected: Any) -> list[str]:
    """Return a problem if `config` differs from `expected` in a key that matters to the model's code."""
    keys = ["model_type", "layer_types", "rope_scaling"]
    keys += [key for key in DEFAULTS if _mentions(original, rf"config\.{key}\b")]
    changed = [key for key in keys if getattr(config, key, ...) != getattr(expected, key, ...)]
    if config.to_dict()["model_type"] != expected.model_type and "model_type" not in changed:
        changed.append("model_type")
    if "rope_scaling" in changed and not _mentions(original, r"config\.rope_scaling\b"):
        changed.remove("rope_scaling")
    return [f"it loses or rewrites the config's {join_names(changed)}"] if changed else []


def _mentions(staged: Staged, pattern: str) -> bool:
    """Return whether a regular expression occurs in any file that the model class imports."""
    return any(re.search(pattern, staged.files[name].read_text(errors="replace")) for name in staged.needs(MODEL))


def _import_problems(staged: Staged, auto_class: str) -> list[str]:
    """Return a problem if an auto class needs files that transformers' scan of its imports does not find."""
    module = str(staged.reference(auto_class)).partition(".")[0]
    path = staged.files[f"{module}.py"]
    try:
        seen = {path.name, *(Path(file).name for file in get_relative_import_files(path))}
    except FileNotFoundError as error:
        raise BadInput(
            f"{path.name} needs {Path(error.filename).name}, which the model lacks. transformers imports only modules "
            "that lie beside config.json, and no folders."
        ) from None
    unseen = [name for name in staged.needs(auto_class) if name not in seen]
    return [f"it does not find {join_names(unseen)}"] if unseen else []
