"""A command line as a recipe file and its overrides."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os.path import exists
from typing import Any

from truetune.errors import BadInput
from truetune.recipe import keys, scalars, secrets, syntax
from truetune.recipe.limits import TooLarge

Flags = list[tuple[str, str | None]]  # each key with its text, or with None if it has no value

_OF_VARIABLES = {"env", "env_vars", "hf_token"}


def split(arguments: Sequence[str]) -> tuple[str | None, Flags]:
    """Split `[RECIPE | --config RECIPE] [--section.key VALUE | --section.key=VALUE]...` into the file and the flags."""
    files: list[str] = []
    flags: Flags = []
    known, rest = keys.annotations(), list(arguments)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--") and word != "-c":
            _require_recipe(word, flags, is_second=bool(files))
            files.append(word)
            continue
        key, equals, given = word[2:].partition("=")
        text = given if equals else rest.pop(0) if rest and not rest[0].startswith("--") else None
        if (key == "config" or word == "-c") and text:
            _require_recipe(text, [], is_second=bool(files))
            files.append(text)
        elif secrets.only_the_key(key) != key:
            raise BadInput(f"--{secrets.only_the_key(key)} is no flag. Give keys as --section.key VALUE.")
        else:
            flags.append((key.replace("-", "_") if key.replace("-", "_") in known else key, text))
    return next(iter(files), None), flags


def _require_recipe(word: str, earlier: Flags, is_second: bool) -> None:
    """Refuse a word that is no flag and cannot be the recipe. It may be a variable's value, which is never shown."""
    is_file = exists(word) or word.endswith((".yaml", ".yml"))  # noqa: PTH110 (it takes a word of any length)
    last = earlier[-1][0] if earlier else ""
    if not is_file and (_OF_VARIABLES & set(last.split(".")) or last in keys.NEVER_SHOWN):
        raise BadInput(f"Unexpected argument after the value of --{last}. It takes one value, in quotes if need be.")
    if is_second or ("=" in word and not is_file):
        name, equals, _ = word.partition("=")
        is_harmless = not equals or (name in keys.annotations() and name not in keys.NEVER_SHOWN)
        shown = word if is_harmless else f"{name}=(not shown)"
        raise BadInput(f"Unexpected argument {shown}. Give at most one recipe file, and keys as --section.key VALUE.")


def overrides(values: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Return the dotted keys with each section before its keys, so that the order of flags never matters."""
    return dict(_outer_first(values))


def repeats(values: Sequence[tuple[str, Any]]) -> list[str]:
    """Return a fault for each key that is given two values, by itself or through its section."""
    found: dict[str, Any] = {}
    faults = []
    for key, value in _outer_first(values):
        parts = key.split(".")
        for depth in range(1, len(parts) + 1):
            outer = ".".join(parts[:depth])
            if outer in found and _disagrees(found[outer], parts[depth:], value):
                faults.append(_given_twice(key, outer))
        found[key] = value
    return list(dict.fromkeys(faults))


def _outer_first(values: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return sorted(values, key=lambda item: item[0].count("."))


def _disagrees(outer: Any, names: Sequence[str], value: Any) -> bool:
    """Tell whether `outer` has another value at the place that `names` lead to, or removes that place."""
    for name in names:
        if isinstance(outer, str) and name == "path":
            continue  # a source's text is its path
        if not isinstance(outer, Mapping):
            return outer is None or outer is False
        if name not in outer:
            return False
        outer = outer[name]
    return bool(outer != value)


def _given_twice(key: str, outer: str) -> str:
    if outer != key:
        return f"{secrets.only_the_key(key)} is given twice: by itself, and through {outer}. Give it once."
    is_list = any(keys.origin(kind) is list for kind in scalars.alternatives(keys.annotations().get(key)))
    cure = f" For several values, write a list: --{key} '[first, second]'." if is_list else ""
    return f"{secrets.only_the_key(key)} is given twice, with different values. Remove one of them.{cure}"


def their_value(key: str, text: str | None) -> Any:
    """Read a flag of Automodel's. A flag alone is true, and text is read further where its type is known."""
    if text is None:
        return True
    if text.startswith(("[", "{")):
        return _parsed(key, text, syntax.load_variables if key.endswith("env_vars") else syntax.load)
    return None if text == "null" else text


def our_value(key: str, text: str | None) -> Any:
    if text is None:
        raise BadInput(_needs_value(key))
    if key == "env":
        return _parsed(key, text, syntax.load_variables)
    kinds = set(scalars.alternatives(keys.annotations().get(key)))
    is_variable = key.startswith("env.")
    is_always_text = key.startswith("data.columns.") or (is_variable and text != "null")
    if is_always_text or (str in kinds and kinds <= {str, type(None)}):
        with suppress(BadInput):  # a template's braces are no mapping, whatever they repeat
            value = _parsed(key, text, syntax.load)
            if _is_quoted(text, value) or (value is None and text and not is_always_text):
                return value
        return text  # a folder may be called 2026
    value = _parsed(key, text, syntax.load)
    if not text or (str in kinds and isinstance(value, str) and not _is_quoted(text, value)):
        return text  # a `#` in a file name starts no comment
    return value


def _is_quoted(text: str, value: Any) -> bool:
    """A program may have quoted it, or a user for the sake of escapes."""
    return isinstance(value, str) and text.startswith(("'", '"'))


def _parsed(key: str, text: str, load: Callable[[str], Any]) -> Any:
    try:
        return load(text)
    except TooLarge as error:
        raise BadInput(f"The value of --{key} is too large. {error}") from None
    except syntax.RepeatedKey as error:
        raise BadInput(f"In the value of --{key}, {error.problem}.") from None
    except Exception:
        return text  # `*_proj` is a pattern here, though YAML would look for an anchor


def _needs_value(key: str) -> str:
    if key not in keys.annotations() and not key.startswith("env."):
        return keys.unknown(key)
    return "--lora needs a value: --lora {} for the defaults." if key == "lora" else f"--{key} needs a value."
