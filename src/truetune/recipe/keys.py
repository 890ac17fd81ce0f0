"""The schema seen as a list of dotted keys, and the words for what is wrong with one."""

import datetime
import re
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from pydantic import ValidationError

from truetune.errors import did_you_mean
from truetune.recipe import secrets
from truetune.recipe.scalars import alternatives
from truetune.recipe.schema import DataSource, Recipe, Role, Section

# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "lr_scheduler": "optimizer.schedule",
    "lr_scheduler_type": "optimizer.schedule",
    "scheduler": "optimizer.schedule",
    "max_grad_norm": "optimizer.clip_norm",
    "max_steps": "train.steps",
    "num_epochs": "train.epochs",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "train.activation_checkpointing",
    "eval_steps": "train.validate_every",
    "max_seq_length": "data.max_length",
    "dataset": "data.train",
    "model_name_or_path": "model.name",
    "report_to": "trackers",
    "output_dir": "output",
    "router_aux_loss_coef": "train.balancing_loss",
    "warmup_ratio": "optimizer.warmup_fraction",
    "r": "lora.rank",
    "target_modules": "lora.targets",
}
# What pydantic puts into an error's path to say which member of a union, or which item, it tried.
_UNION_MEMBER = re.compile(r"DataSource|.*\[.*\]|\d+|constrained-.*")
KINDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    tuple: "a pair of numbers",
    dict: "a mapping",
    datetime.date: "a date such as 2026-01-31",
    types.NoneType: "null",
}
NEVER_SHOWN = ("env", "slurm.setup", "slurm.directives", "slurm.srun_options", "trackers.mlflow.uri")  # in an error
_MOST_FAILURES = 200
_BOUNDS = {
    "greater_than": "greater than",
    "greater_than_equal": "at least",
    "less_than": "less than",
    "less_than_equal": "at most",
}


def origin(kind: Any) -> Any:
    """Return `list` for `list[str]`, and a plain type as it is."""
    return typing.get_origin(kind) or kind


def _section(annotation: Any) -> type[Section] | None:
    return next(
        (kind for kind in alternatives(annotation) if isinstance(kind, type) and issubclass(kind, Section)), None
    )


@cache
def annotations(section: type[Section] = Recipe, prefix: str = "") -> Mapping[str, Any]:
    """The type of every dotted key, sections included."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field.annotation
        if inner := _section(field.annotation):
            found |= annotations(inner, f"{prefix}{name}.")
    return found


def unknown(key: str) -> str:
    """The message for a key that the schema lacks."""
    known, key = annotations(), secrets.only_the_key(key)
    section, _, name = key.rpartition(".")
    if key in known:
        return f"{key} is how a flag is spelt. In a file, nest it: `{section}: {{{name}: ...}}`."
    misplaced = [other for other in known if other.rpartition(".")[2] == name or other.replace(".", "_") == name]
    misplaced = [other for other in misplaced if other.count(".") < 2] or misplaced
    if name in _SYNONYMS:
        misplaced = [_SYNONYMS[name]]
    if misplaced:
        return f"{key} is not a recipe key. Did you mean {' or '.join(misplaced)}?"
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == section}
    for names in (siblings, {other.rpartition(".")[2]: other for other in known}):
        for short, full in names.items():
            if did_you_mean(name, names) == f" Did you mean {short}?":
                return f"{key} is not a recipe key. Did you mean {full}?"
    hint = f" The keys there are: {', '.join(siblings)}." if siblings else did_you_mean(key, known)
    return f"{key} is not a recipe key.{hint}"


def cannot_set(key: str, outer: str) -> str:
    """Return the message for a key whose section `outer` holds a value."""
    key, outer = secrets.only_the_key(key), secrets.only_the_key(outer)
    if _section(annotations().get(outer)) not in (None, DataSource):
        return f"Cannot set {key}: {outer} is a section, but it was given a value. Set only its keys."
    return f"Cannot set {key}: {outer} is a value, not a section."


def explain(error: ValidationError) -> dict[str, str]:
    """One sentence for each key that failed validation."""
    known = annotations()
    failures: dict[str, list[Mapping[str, Any]]] = {}
    messages = {}
    for failure in error.errors()[:_MOST_FAILURES]:
        path = [str(part) for part in failure["loc"]]
        if path[-1] == "[key]" and "columns" in path:
            roles = typing.get_args(Role)
            hint = did_you_mean(path[-2], roles) or f" The roles are {', '.join(roles)}."
            messages["data.columns"] = f"data.columns maps roles to your columns, and {path[-2]} is no role.{hint}"
            continue
        path = [part for part in path if not _UNION_MEMBER.fullmatch(part)]
        if failure["type"] in ("extra_forbidden", "invalid_key"):
            value = failure["input"]
            misspelt_section = len(path) == 1 and isinstance(value, dict) and len(value) == 1
            key = ".".join([*path, str(next(iter(value)))] if misspelt_section else path)
            messages[key] = unknown(key)
            continue
        while path and ".".join(path) not in known:
            path.pop()
        failures.setdefault(".".join(path), []).append(failure)
    # A value is tried as each member of a union. What is wrong inside a mapping says more than that it is no text.
    inner = [*messages, *failures]
    failures = {key: found for key, found in failures.items() if not any(name.startswith(f"{key}.") for name in inner)}
    return messages | {key: _wrong_recipe_value(key, known[key], found) for key, found in failures.items()}


def _wrong_recipe_value(key: str, annotation: Any, failures: list[Mapping[str, Any]]) -> str:
    """Return the message for a recipe key that is missing or has an invalid value."""
    first = failures[0]
    if first["type"] == "missing" and isinstance(first["loc"][-1], str):
        return f"{key} is required. Give it in the recipe or as --{key} VALUE."
    if (section := _section(annotation)) and section is not DataSource:
        if first["type"] == "value_error":
            return str(first["ctx"]["error"])
        return f"{key} is a section, not a value. Set its keys, such as {key}.{next(iter(section.model_fields))}."
    if key == "env":
        return "env must map each name to one value, such as `env: {NCCL_DEBUG: WARN}` or --env.NCCL_DEBUG WARN."
    if first["type"] == "string_pattern_mismatch":
        return f"{key} may have up to 64 letters, digits and any of _.-, unlike {shown(first['input'])}."
    return wrong_value(key, annotation, failures)


def wrong_value(key: str, annotation: Any, failures: list[Mapping[str, Any]]) -> str:
    """Return a sentence that says what `key` accepts, given its type and pydantic's failures for it."""
    first = failures[0]
    for failure in failures:
        given = shown(failure["input"])
        if failure["type"] in _BOUNDS:
            return f"{key} must be {_BOUNDS[failure['type']]} {next(iter(failure['ctx'].values())):g}, not {given}."
        if failure["type"] == "unusable":
            return f"{key} {failure['msg']}."
        if failure["type"] == "finite_number":
            return f"{key} must be finite, not {given}."
        if failure["type"] in ("too_short", "string_too_short") and not failure["input"]:
            return f"{key} must not be empty."
    options: list[str] = []
    words: list[str] = []
    for kind in alternatives(annotation):
        if typing.get_origin(kind) is Literal:
            words += typing.get_args(kind)
        else:
            options.append("a mapping" if _section(kind) else KINDS[origin(kind)])
    if key in NEVER_SHOWN:
        wanted = "a list of texts" if "a list" in options else "text"
        return f"{key} must be {wanted}. A text with a colon or a bracket in it needs quotes."
    hint = did_you_mean(first["input"], words) if isinstance(first["input"], str) else ""
    return f"{key} must be {' or '.join([*words, *options])}, not {shown(first['input'])}.{hint}"


def shown(value: object) -> str:
    if isinstance(value, list | tuple | dict) and any(isinstance(item, list | dict) for item in value):
        return "a nested list"
    if isinstance(value, dict):
        return "a mapping"
    text = {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else repr(value)
    text = secrets.hidden(text)  # before it is cut
    return text if len(text) <= 60 else text[:57] + "..."
