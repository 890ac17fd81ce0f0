"""From a file and command-line overrides to a checked recipe."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from truetune.errors import BadInput, brief
from truetune.recipe import keys, syntax, variables
from truetune.recipe.schema import Recipe, slurm_seconds

MAX_RECIPE_BYTES = 1 << 20


def from_arguments(arguments: Sequence[str]) -> Recipe:
    """Read `[RECIPE] [--section.key VALUE | --section.key=VALUE]...`."""
    files, overrides = [], {}
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            files.append(word)
            continue
        key, equals, text = word[2:].partition("=")
        key = key.replace("-", "_") if key.replace("-", "_") in keys.annotations() else key
        if not equals:
            if not rest or rest[0].startswith("--"):
                raise BadInput(_needs_value(key))
            text = rest.pop(0)
        overrides[key] = _override_value(key, text)
    if stray := [word for index, word in enumerate(files) if index or ("=" in word and not Path(word).exists())]:
        raise BadInput(
            f"Unexpected argument {stray[0]}. Give at most one recipe file, and keys as --section.key VALUE."
        )
    return from_file(Path(files[0]), overrides) if files else from_tree({}, overrides)


def from_file(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    return from_tree(yaml_file(path, "recipe", "`model: {name: ...}`"), overrides, origin=str(path))


def yaml_file(path: Path, kind: str, example: str) -> dict[str, Any]:
    """A recipe or a suite."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(text) > MAX_RECIPE_BYTES:
        hint = " Data files go in --data.train." if kind == "recipe" else ""
        raise BadInput(f"{path} is larger than 1 MiB, so it is no {kind}.{hint}")
    try:
        tree = syntax.load(text, has_inner_env=kind == "suite")
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(
            f"{path}{line} is not valid YAML: {', '.join(filter(None, (error.context, error.problem)))}."
        ) from None
    except Exception as error:  # a tag such as !!bool fails in its own way
        raise BadInput(f"{path} is not YAML in UTF-8: {brief(error)}") from None
    if not isinstance(tree, dict | None):
        raise BadInput(f"{path} must hold keys and values, such as {example}.")
    return tree or {}


def from_tree(tree: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, origin: str = "") -> Recipe:
    """Check nested dictionaries, after applying dotted `overrides`. `origin` names the file in errors."""
    overrides = overrides or {}
    merged = {key: copy.deepcopy(value) for key, value in tree.items()}
    for key, value in sorted(overrides.items(), key=lambda item: not isinstance(item[1], dict)):  # sections first
        _assign(merged, key, value)
    for name, field in Recipe.model_fields.items():
        # A section whose keys are all commented out reads as null. For `lora`, null has a meaning of its own.
        if merged.get(name) is None and (field.is_required() or field.default_factory or field.default == {}):
            merged[name] = {}
    try:
        recipe = Recipe.model_validate(merged)
    except ValidationError as error:
        lines = [
            f"{origin}: {message}" if origin and key not in overrides else message
            for key, message in keys.explain(error).items()
        ]
        raise BadInput("\n".join(lines)) from None
    return refuse_unusable(recipe)


def refuse_unusable(recipe: Recipe) -> Recipe:
    """Refuse valid keys that would have no effect."""
    faults, slurm = list(variables.faults(recipe.env)), recipe.slurm
    for key in ("setup", "directives", "srun_options"):
        faults += variables.secrets_in(f"slurm.{key}", getattr(slurm, key))
    if any(re.match(r"--time[= ]|-t", directive) for directive in slurm.directives):
        faults.append("slurm.directives sets the time limit. Use slurm.time, which also decides when the job saves.")
    if recipe.train.validate_every and recipe.data.validation is None:
        faults.append("train.validate_every is set, but there is no data.validation.")
    if recipe.parallel.sequence and recipe.parallel.tensor == 1:
        faults.append("parallel.sequence splits tokens over the ranks of parallel.tensor, which is 1.")
    if recipe.parallel.virtual_stages > 1 and recipe.parallel.pipeline == 1:
        faults.append("parallel.virtual_stages counts stages on each rank of parallel.pipeline, which is 1.")
    if recipe.parallel.context > 1 and recipe.data.packing is False:
        faults.append("parallel.context splits packed rows, but data.packing is false.")
    if recipe.lora and recipe.export.dtype not in ("source", "fp32"):
        faults.append(f"export.dtype is {recipe.export.dtype}, but adapters are always exported in fp32.")
    if slurm.save_seconds and slurm.time and 0 < slurm_seconds(slurm.time) <= slurm.save_seconds:
        faults.append(f"slurm.save_seconds is {slurm.save_seconds}, which leaves nothing of slurm.time to train in.")
    if slurm.gpus_per_node and (slurm.ranks_per_node or 0) > slurm.gpus_per_node:
        faults.append("slurm.ranks_per_node is above slurm.gpus_per_node, but each rank needs a GPU of its own.")
    if faults:
        raise BadInput("\n".join(faults))
    return recipe


def _needs_value(key: str) -> str:
    if key not in keys.annotations():
        return keys.unknown(key)
    return "--lora needs a value: --lora {} for the defaults." if key == "lora" else f"--{key} needs a value."


def _override_value(key: str, text: str) -> Any:
    kinds = set(keys.alternatives(keys.annotations().get(key)))
    try:
        value = syntax.load(text)
    except Exception:
        return text  # `*_proj` is a pattern here, though YAML would look for an anchor
    if isinstance(value, str) and text[0] in "'\"":
        return value  # quoted, as by a program, or for the sake of escapes such as \n
    if key.startswith("data.columns.") or (key.startswith("env.") and text != "null"):
        return text
    if key == "env":
        return syntax.as_variables(text)
    if not text or (str in kinds and isinstance(value, str)):
        return text  # a `#` in a file name starts no comment
    if value is not None and str in kinds and kinds <= {str, type(None)}:
        return text  # a folder may be called 2026
    return value


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if not sections and name not in Recipe.model_fields:
        raise BadInput(keys.unknown(key))
    for depth, section in enumerate(sections, 1):
        if tree.get(section) is None:
            tree[section] = {}
        if sections[:depth] in (["data", "train"], ["data", "validation"]) and isinstance(tree[section], str):
            tree[section] = {"path": tree[section]}  # --data.train NAME --data.train.split test
        tree = tree[section]
        if not isinstance(tree, dict):
            raise BadInput(f"Cannot set {key}: {'.'.join(sections[:depth])} is a value, not a section.")
    tree[name] = value
