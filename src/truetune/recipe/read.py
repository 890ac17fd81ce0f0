"""From a file and command-line overrides to a checked recipe."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from truetune.errors import BadInput, brief
from truetune.recipe import arguments, keys, syntax
from truetune.recipe.automodel import translate as automodel
from truetune.recipe.automodel.model import NAME
from truetune.recipe.rules import refuse_unusable
from truetune.recipe.schema import Recipe

MAX_RECIPE_BYTES = 1 << 20


Note = Callable[[str], None]


def _unheard(_: str) -> None:
    pass


def from_arguments(words: Sequence[str], note: Note = _unheard, is_rehearsal: bool = False) -> Recipe:
    """Read `[RECIPE] [--section.key VALUE | --section.key=VALUE]...`. `note` hears what a translation has to say."""
    file, flags = arguments.split(words)
    tree = _recipe_file(Path(file), note) if file else {}
    is_theirs = automodel.is_automodel(tree)
    overrides = {
        key: arguments.their_value(text) if is_theirs and not automodel.is_ours(key) else arguments.our_value(key, text)
        for key, text in flags.items()
    }
    return from_tree(tree, overrides, file or "", note, is_rehearsal)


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


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if not sections and name not in Recipe.model_fields:
        raise BadInput(keys.unknown(key))
    for depth, section in enumerate(sections, 1):
        if tree.get(section) is None or (sections[0] == "trackers" and tree[section] is True):
            tree[section] = {}
        if sections[:depth] in (["data", "train"], ["data", "validation"]) and isinstance(tree[section], str):
            tree[section] = {"path": tree[section]}  # --data.train NAME --data.train.split test
        tree = tree[section]
        if not isinstance(tree, dict):
            raise BadInput(f"Cannot set {key}: {'.'.join(sections[:depth])} is a value, not a section.")
    tree[name] = value
