"""A command line as a recipe file and its overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truetune.errors import BadInput
from truetune.recipe import keys, syntax

Flags = dict[str, str | None]  # None for one without a value


def split(arguments: Sequence[str]) -> tuple[str | None, Flags]:
    """Of `[RECIPE | --config RECIPE] [--section.key VALUE | --section.key=VALUE]...`."""
    files: list[str] = []
    flags: Flags = {}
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
    return next(iter(files), None), flags


def _needs_value(key: str) -> str:
    if key not in keys.annotations():
        return keys.unknown(key)
    return "--lora needs a value: --lora {} for the defaults." if key == "lora" else f"--{key} needs a value."


def their_value(text: str | None) -> Any:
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


def our_value(key: str, text: str | None) -> Any:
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
