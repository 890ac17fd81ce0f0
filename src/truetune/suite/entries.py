"""The suite file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from truetune.errors import BadInput, did_you_mean, join_names
from truetune.recipe import arguments, keys, read, secrets
from truetune.recipe.schema import Recipe, Section
from truetune.recipe.values import Count, Patterns, Place, Variables

_DEFAULT_SECONDS = 3600
_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}$"  # it names files and jobs


class _Settings(Section):
    overrides: dict[str, Any] = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    nproc: Count | None = None
    time_limit_seconds: Count | None = None


class Entry(_Settings):
    name: Annotated[str, Field(pattern=_NAME)]
    recipe: Place
    tags: Patterns = Field(default_factory=list)

    @property
    def seconds(self) -> int:
        return self.time_limit_seconds or _DEFAULT_SECONDS

    def load(self, note: read.Note = lambda _: None) -> Recipe:
        variables = {f"env.{name}": value for name, value in self.env.items()}
        return read.from_file(Path(self.recipe).expanduser(), self.overrides | variables, note, is_rehearsal=True)


class _Suite(Section):
    defaults: _Settings = Field(default_factory=_Settings)
    recipes: Annotated[list[Entry], Field(min_length=1)]


def read_suite(path: Path) -> list[Entry]:
    """With the defaults filled in. Their recipes are not read, since a fault in one must not stop the others."""
    tree = read.yaml_file(path, "suite", "`recipes: [{name: ..., recipe: ...}]`")
    try:
        suite = _Suite.model_validate(tree)
    except ValidationError as error:
        faults = dict.fromkeys(f"{path}: {_explain(failure)}" for failure in error.errors()[:20])
        raise BadInput("\n".join(faults)) from None
    if twice := [name for name, times in Counter(entry.name.lower() for entry in suite.recipes).items() if times > 1]:
        raise BadInput(f"{path}: each entry needs a name of its own, but {join_names(twice)} is given twice.")
    return [_with_defaults(entry, suite.defaults, path) for entry in suite.recipes]


def chosen(entries: Sequence[Entry], wanted: Sequence[str]) -> list[Entry]:
    """Those with any of these names or tags, or all if none is given."""
    words = [word.strip() for text in wanted for word in text.split(",")]
    known = list(dict.fromkeys(word for entry in entries for word in (entry.name, *entry.tags)))
    for word in (word for word in words if word not in known):
        hint = did_you_mean(word, known) or f" There are {join_names(known, 20)}."
        raise BadInput(f"--only: no entry has the name or tag {word!r}.{hint}")
    return [entry for entry in entries if not words or {entry.name, *entry.tags} & set(words)]


def _with_defaults(entry: Entry, defaults: _Settings, path: Path) -> Entry:
    common, own = _dotted(defaults, f"{path}: defaults"), _dotted(entry, f"{path}: {entry.name}")
    values = {
        "overrides": {key: value for key, value in common.items() if key not in own} | own,
        "env": {name: value for name, value in defaults.env.items() if f"env.{name}" not in own} | entry.env,
        "nproc": entry.nproc or defaults.nproc,
        "time_limit_seconds": entry.time_limit_seconds or defaults.time_limit_seconds,
    }
    return entry.model_copy(update=values)


def _dotted(settings: _Settings, place: str) -> dict[str, Any]:
    """`train: {steps: 5}` means `train.steps: 5`, and leaves the section's other keys alone."""
    found: list[tuple[str, Any]] = []
    for key, value in settings.overrides.items():
        is_section = "." not in key and isinstance(value, dict) and bool(value)
        found += [(f"{key}.{name}", inner) for name, inner in value.items()] if is_section else [(key, value)]
    variables = [(f"env.{name}", value) for name, value in settings.env.items()]
    if faults := arguments.repeats([*found, *variables]):
        raise BadInput(f"{place}: {faults[0]}")
    return arguments.overrides(found)


def _explain(failure: Mapping[str, Any]) -> str:
    """Return a sentence for one of pydantic's failures. An invalid value is described as it is in a recipe."""
    path = failure["loc"]
    section: type[Section]
    if len(path) > 1 and path[0] == "recipes":
        section = Entry
        prefix = f"entry {path[1] + 1}, "
        path = path[2:]
    elif len(path) > 1:
        section = _Settings
        prefix = "defaults."
        path = path[1:]
    else:
        section = _Suite
        prefix = ""
    if not path:
        return f"{prefix.removesuffix(', ')} must hold keys and values."

    name = secrets.only_the_key(str(path[0]))
    place = prefix + name
    fields = section.model_fields
    if name not in fields:
        hint = did_you_mean(name, fields) or f" The keys are {', '.join(fields)}."
        return f"{place} is not a key.{hint}"
    if failure["type"] == "missing":
        return f"{place} is required."
    if failure["type"] == "string_pattern_mismatch":
        return f"{place} may have up to 100 letters, digits and any of _.+-, and begins with a letter or digit."
    # These may contain secrets, so their values are never quoted.
    if name == "env":
        return f"{place} must map each name to one value, such as `env: {{NCCL_DEBUG: WARN}}`."
    if name in ("defaults", "overrides"):
        return f"{place} must hold keys and values."
    return keys.wrong_value(place, fields[name].annotation, [failure])
