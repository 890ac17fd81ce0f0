"""From a file and command-line overrides to a checked recipe."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from truetune.errors import BadInput
from truetune.recipe import arguments, keys, limits, scalars, secrets, syntax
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
    with secrets.kept_out_of_errors():
        file, flags = arguments.split(words)
        tree = _recipe_file(Path(file), note) if file else {}
        values = []
        for key, text in flags:
            is_theirs = automodel.is_automodel(tree) and not automodel.is_ours(key)
            values.append((key, arguments.their_value(key, text) if is_theirs else arguments.our_value(key, text)))
        repeats = arguments.repeats(values)
        try:
            recipe = from_tree(tree, arguments.overrides(values), file or "", note, is_rehearsal)
        except BadInput as error:
            raise BadInput("\n".join([*repeats, str(error)])) from None
        if repeats:
            raise BadInput("\n".join(repeats))
        return recipe


def stored(path: Path) -> Recipe:
    """Read the recipe of a run that exists. The rules for starting one do not apply to it."""
    return _validated(_recipe_file(path, _unheard), {}, lambda _: f"{path}: ")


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
        repeated: list[syntax.RepeatedKey] = []
        tree = syntax.load(text, kind == "suite", repeated)
        for twice in repeated:
            if not (isinstance(tree, dict) and automodel.is_automodel(tree)):
                raise twice
            note(f"{path}: {twice.problem}. The last counts, as in Automodel.")
    except limits.TooLarge as error:
        raise BadInput(f"{path} is too large for a YAML {kind}. {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line} is not valid YAML: {syntax.explain(error)}.") from None
    except yaml.reader.ReaderError as error:
        raise BadInput(f"{path} is not YAML in UTF-8: {error.reason}, at position {error.position}.") from None
    except Exception:  # its message would quote the value
        raise BadInput(f"{path} is not YAML: a value does not fit its tag, such as !!int or !!bool.") from None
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
    try:
        tree, overrides = limits.written_out(tree), limits.written_out(overrides or {})
    except limits.TooLarge as error:
        raise BadInput(f"{origin or 'The recipe'} is too large. {error}") from None
    prefix = f"{origin}: " * bool(origin)
    with secrets.kept_out_of_errors():
        if automodel.is_automodel(tree):
            return _translated(tree, overrides, prefix, note, is_rehearsal)
        return refuse_unusable(_validated(tree, overrides, lambda _: prefix))


def _translated(
    tree: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str, note: Note, is_rehearsal: bool
) -> Recipe:
    # The config and the tokenizer follow from the model's name, so the translation has to know it.
    name = f"model.{NAME}"
    if "model.name" in overrides and overrides.get(name, overrides["model.name"]) != overrides["model.name"]:
        raise BadInput(_in_two_spellings("model.name", name))
    overrides = {name if key == "model.name" else key: value for key, value in overrides.items()}
    ours = {key: value for key, value in overrides.items() if automodel.is_ours(key)}
    theirs = {key: value for key, value in overrides.items() if key not in ours}
    ledger = automodel.translate(tree, theirs, is_rehearsal)
    if ledger.faults:
        raise BadInput("\n".join(prefix + fault for fault in dict.fromkeys(ledger.faults)))
    for key, value in ours.items():
        if ledger.origins.get(key) in theirs and ledger.values[key] != value:
            raise BadInput(_in_two_spellings(key, ledger.origins[key]))
    for key in ours.keys() & {"data.train", "data.validation"}:
        ledger.differ(f"--{key} replaces the data set with its text format. To keep that, give the file as its path.")
    translated: dict[str, Any] = {}
    for key, value in ledger.values.items():
        _assign(translated, key, value)

    def place(key: str) -> str:
        source = ledger.origins.get(key) or ledger.origins.get(key.rpartition(".")[0])
        return prefix + (f"from {source}, " if source else "")

    recipe = refuse_unusable(_validated(translated, ours, place))
    for line in automodel.notes(ledger):
        note(secrets.hidden(line))
    return recipe


def _in_two_spellings(ours: str, theirs: str) -> str:
    return f"{ours} is given twice: by itself, and as Automodel's {theirs}. Give it once."


def _validated(merged: dict[str, Any], overrides: Mapping[str, Any], place: Callable[[str], str]) -> Recipe:
    """Apply the overrides to `merged`, which is changed, and check each key by itself."""
    for key, value in sorted(overrides.items(), key=lambda item: not isinstance(item[1], dict)):  # sections first
        _assign(merged, key, value)
    if isinstance(merged.get("data"), dict) and "validation" in merged["data"]:
        merged["data"]["validation"] = _quoted_fraction(merged["data"]["validation"])
    for name, field in Recipe.model_fields.items():
        # A section whose keys are all commented out reads as null. For `lora`, null has a meaning of its own.
        if merged.get(name) is None and (field.is_required() or field.default_factory or field.default == {}):
            merged[name] = {}
    try:
        return Recipe.model_validate(merged)
    except ValidationError as error:
        lines = [("" if key in overrides else place(key)) + message for key, message in keys.explain(error).items()]
        raise BadInput("\n".join(lines)) from None


def _quoted_fraction(value: Any) -> Any:
    """data.validation also takes a path, but `'0.1'` is a fraction unless a file or folder has that name."""
    number = scalars.as_scalar(value)
    return number if isinstance(value, str) and isinstance(number, float) and not Path(value).exists() else value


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
            raise BadInput(keys.cannot_set(key, ".".join(sections[:depth])))
    tree[name] = value
