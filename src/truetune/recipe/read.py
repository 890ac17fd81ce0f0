"""From a file and command-line overrides to a checked recipe."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from truetune.errors import BadInput, brief
from truetune.recipe import keys, syntax, variables
from truetune.recipe.automodel import translate as automodel
from truetune.recipe.automodel.model import NAME
from truetune.recipe.schema import DataSource, Recipe, exports_an_adapter, slurm_seconds

MAX_RECIPE_BYTES = 1 << 20


Note = Callable[[str], None]


def _unheard(_: str) -> None:
    pass


def from_arguments(arguments: Sequence[str], note: Note = _unheard, is_rehearsal: bool = False) -> Recipe:
    """Read `[RECIPE] [--section.key VALUE | --section.key=VALUE]...`. `note` hears what a translation has to say."""
    files: list[str] = []
    flags: dict[str, str | None] = {}
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if not (word := "--config" if word == "-c" else word).startswith("--"):
            files.append(word)
            continue
        key, equals, given = word[2:].partition("=")
        text = given if equals else rest.pop(0) if rest and not rest[0].startswith("--") else None
        if key == "config" and text:
            files.append(text)
        else:
            flags[key.replace("-", "_") if key.replace("-", "_") in keys.annotations() else key] = text
    if stray := [word for index, word in enumerate(files) if index or ("=" in word and not Path(word).exists())]:
        raise BadInput(
            f"Unexpected argument {stray[0]}. Give at most one recipe file, and keys as --section.key VALUE."
        )
    tree = _recipe_file(Path(files[0]), note) if files else {}
    is_theirs = automodel.is_automodel(tree)
    overrides = {
        key: _their_value(text) if is_theirs and not automodel.is_ours(key) else _override_value(key, text)
        for key, text in flags.items()
    }
    return from_tree(tree, overrides, files[0] if files else "", note, is_rehearsal)


def from_file(
    path: Path, overrides: Mapping[str, Any] | None = None, note: Note = _unheard, is_rehearsal: bool = False
) -> Recipe:
    return from_tree(_recipe_file(path, note), overrides, str(path), note, is_rehearsal)


def _recipe_file(path: Path, note: Note) -> dict[str, Any]:
    return yaml_file(path, "recipe", "`model: {name: ...}`", note)


def yaml_file(path: Path, kind: str, example: str, note: Note = _unheard) -> dict[str, Any]:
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
        repeated: list[yaml.MarkedYAMLError] = []
        tree = syntax.load(text, kind == "suite", repeated)
        for twice in repeated:
            if not (isinstance(tree, dict) and automodel.is_automodel(tree)):
                raise twice
            note(f"{path}: {twice.problem}. The last counts, as in Automodel.")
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


def from_tree(
    tree: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    origin: str = "",
    note: Note = _unheard,
    is_rehearsal: bool = False,
) -> Recipe:
    """Check nested dictionaries, after applying dotted `overrides`. `origin` names the file in errors."""
    overrides, prefix = overrides or {}, f"{origin}: " * bool(origin)
    if not automodel.is_automodel(tree):
        return _checked(tree, overrides, lambda _: prefix)
    # What is trusted follows from the model's name, so the translation has to know it.
    overrides = {f"model.{NAME}" if key == "model.name" else key: value for key, value in overrides.items()}
    ours = {key: value for key, value in overrides.items() if automodel.is_ours(key)}
    ledger = automodel.translate(tree, {key: overrides[key] for key in overrides if key not in ours}, is_rehearsal)
    if ledger.faults:
        raise BadInput("\n".join(prefix + fault for fault in dict.fromkeys(ledger.faults)))
    for key in ours.keys() & {"data.train", "data.validation"}:
        ledger.differ(f"--{key} replaces the data set with its text format. To keep that, give the file as its path.")
    translated: dict[str, Any] = {}
    for key, value in ledger.values.items():
        _assign(translated, key, value)

    def place(key: str) -> str:
        theirs = ledger.origins.get(key) or ledger.origins.get(key.rpartition(".")[0])
        return prefix + (f"from {theirs}, " if theirs else "")

    recipe = _checked(translated, ours, place)
    for line in automodel.notes(ledger):
        note(line)
    return recipe


def _checked(tree: Mapping[str, Any], overrides: Mapping[str, Any], place: Callable[[str], str]) -> Recipe:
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
        lines = [("" if key in overrides else place(key)) + message for key, message in keys.explain(error).items()]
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
    train, optimizer = recipe.train, recipe.optimizer
    if train.pack_tokens and (not train.batch_tokens or train.batch_tokens % train.pack_tokens):
        faults.append("train.pack_tokens divides a step into packs, so train.batch_tokens must be a multiple of it.")
    if optimizer.cooldown_steps and optimizer.schedule != "wsd":
        faults.append(f"optimizer.cooldown_steps is for the wsd schedule, and this one is {optimizer.schedule}.")
    if optimizer.schedule == "constant" and (optimizer.min_lr or optimizer.decay_steps):
        faults.append("optimizer.min_lr and optimizer.decay_steps shape a decay, but the schedule is constant.")
    sources = recipe.data.train if isinstance(recipe.data.train, list) else [recipe.data.train]
    if any(isinstance(source, DataSource) and source.name for source in sources):
        faults.append("data.train.name is set, but only a source of data.validation has a loss of its own.")
    if recipe.parallel.sequence and recipe.parallel.tensor == 1:
        faults.append("parallel.sequence splits tokens over the ranks of parallel.tensor, which is 1.")
    if recipe.parallel.virtual_stages > 1 and recipe.parallel.pipeline == 1:
        faults.append("parallel.virtual_stages counts stages on each rank of parallel.pipeline, which is 1.")
    if recipe.parallel.context > 1 and recipe.data.packing is False:
        faults.append("parallel.context splits packed rows, but data.packing is false.")
    if "adapted" in recipe.vision.treatments and not recipe.lora:
        faults.append("vision has a part that is adapted, but there is no lora section. Add --lora {}.")
    if exports_an_adapter(recipe) and recipe.export.dtype not in ("source", "fp32"):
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


def _their_value(text: str | None) -> Any:
    """A flag alone is true. Text is read further where its type is known."""
    try:
        return (
            True
            if text is None
            else syntax.load(text)
            if text.startswith(("[", "{"))
            else None
            if text == "null"
            else text
        )
    except Exception:
        return text


def _override_value(key: str, text: str | None) -> Any:
    if text is None:
        raise BadInput(_needs_value(key))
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
