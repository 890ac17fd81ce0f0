"""Parsing a command line into a recipe file and the flags that override it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os.path import exists
from typing import Any

from truetune.errors import BadInput
from truetune.recipe import keys, scalars, secrets, syntax
from truetune.recipe.limits import TooLarge

Flags = list[tuple[str, str | None]]  # each key with its text, or with None if it has no value

_VARIABLE_SECTIONS = {"env", "env_vars", "hf_token"}


def split(arguments: Sequence[str]) -> tuple[str | None, Flags]:
    """Split `[RECIPE | --config RECIPE] [--section.key VALUE | --section.key=VALUE]...` into the file and the flags."""
    files: list[str] = []
    flags: Flags = []
    known_keys = keys.annotations()
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("--") and word != "-c":
            _require_recipe(word, flags, is_second=bool(files))
            files.append(word)
            continue
        key, equals, after_equals = word[2:].partition("=")
        text: str | None = None
        if equals:
            text = after_equals
        elif remaining and not remaining[0].startswith("--"):
            text = remaining.pop(0)

        if (key == "config" or word == "-c") and text:
            _require_recipe(text, [], is_second=bool(files))
            files.append(text)
        elif secrets.key_without_value(key) != key:
            raise BadInput(f"--{secrets.key_without_value(key)} is not a valid flag. Give keys as --section.key VALUE.")
        else:
            underscored = key.replace("-", "_")
            flags.append((underscored if underscored in known_keys else key, text))
    return next(iter(files), None), flags


def _require_recipe(word: str, earlier: Flags, is_second: bool) -> None:
    """Raise BadInput if a positional argument cannot be the recipe file.

    The argument may be the value of an environment variable, and such a value is never shown.
    """
    is_file = exists(word) or word.endswith((".yaml", ".yml"))  # noqa: PTH110 (unlike Path.exists, accepts any length)
    last_key = earlier[-1][0] if earlier else ""
    if not is_file and (_VARIABLE_SECTIONS & set(last_key.split(".")) or last_key in keys.NEVER_SHOWN):
        raise BadInput(
            f"Unexpected argument after the value of --{last_key}. It takes one value, in quotes if need be."
        )
    if is_second or ("=" in word and not is_file):
        name, equals, _ = word.partition("=")
        is_harmless = not equals or (name in keys.annotations() and name not in keys.NEVER_SHOWN)
        shown = word if is_harmless else f"{name}=(not shown)"
        raise BadInput(f"Unexpected argument {shown}. Give at most one recipe file, and keys as --section.key VALUE.")


def overrides(values: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Return the dotted keys with each section before its keys, so that the order of flags never matters."""
    return dict(_sections_first(values))


def repeats(values: Sequence[tuple[str, Any]]) -> list[str]:
    """Return an error message for each key that is given two different values, directly or through its section."""
    seen: dict[str, Any] = {}
    errors = []
    for key, value in _sections_first(values):
        parts = key.split(".")
        for depth in range(1, len(parts) + 1):
            outer = ".".join(parts[:depth])
            if outer in seen and _disagrees(seen[outer], parts[depth:], value):
                errors.append(_given_twice(key, outer))
        seen[key] = value
    return list(dict.fromkeys(errors))


def _sections_first(values: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Sort dotted keys with their values by depth, so that a section comes before its keys."""
    return sorted(values, key=lambda item: item[0].count("."))


def _disagrees(outer: Any, names: Sequence[str], value: Any) -> bool:
    """Return whether `outer` has a value other than `value` at the nested key `names`, or removes that key."""
    for name in names:
        if isinstance(outer, str) and name == "path":
            continue  # a source given as text stands for its path
        if not isinstance(outer, Mapping):
            return outer is None or outer is False
        if name not in outer:
            return False
        outer = outer[name]
    return bool(outer != value)


def _given_twice(key: str, outer: str) -> str:
    """Return the error message for a `key` that is also set through `outer`, its section or the key itself."""
    if outer != key:
        return f"{secrets.key_without_value(key)} is given twice: by itself, and through {outer}. Give it once."
    accepted_types = scalars.alternatives(keys.annotations().get(key))
    is_list = any(keys.origin(member) is list for member in accepted_types)
    fix = f" For several values, write a list: --{key} '[first, second]'." if is_list else ""
    return f"{secrets.key_without_value(key)} is given twice, with different values. Remove one of them.{fix}"


def automodel_value(key: str, text: str | None) -> Any:
    """Parse the text of an Automodel flag. A flag without text is true.

    Scalars stay text here. The translation converts them, since it knows their types.
    """
    if text is None:
        return True
    if text.startswith(("[", "{")):
        return _parsed(key, text, syntax.load_variables if key.endswith("env_vars") else syntax.load)
    return None if text == "null" else text


def truetune_value(key: str, text: str | None) -> Any:
    """Parse the text of a truetune flag as YAML, but keep it as written where the key accepts text."""
    if text is None:
        raise BadInput(_needs_value(key))
    if key == "env":
        return _parsed(key, text, syntax.load_variables)
    accepted_types = set(scalars.alternatives(keys.annotations().get(key)))
    is_variable = key.startswith("env.")
    is_always_text = key.startswith("data.columns.") or (is_variable and text != "null")
    if is_always_text or (str in accepted_types and accepted_types <= {str, type(None)}):
        with suppress(BadInput):  # a template's braces may look like a mapping with a repeated key
            value = _parsed(key, text, syntax.load)
            if _is_quoted(text, value) or (value is None and text and not is_always_text):
                return value
        return text  # a folder may be called 2026
    value = _parsed(key, text, syntax.load)
    if not text or (str in accepted_types and isinstance(value, str) and not _is_quoted(text, value)):
        return text  # a `#` in a file name does not start a comment
    return value


def _is_quoted(text: str, value: Any) -> bool:
    """Return whether `text` is a quoted YAML string. Programs quote values, and users do to write escapes."""
    return isinstance(value, str) and text.startswith(("'", '"'))


def _parsed(key: str, text: str, load: Callable[[str], Any]) -> Any:
    """Return `load(text)`, or the text itself if it is not valid YAML."""
    try:
        return load(text)
    except TooLarge as error:
        raise BadInput(f"The value of --{key} is too large. {error}") from None
    except syntax.RepeatedKey as error:
        raise BadInput(f"In the value of --{key}, {error.problem}.") from None
    except Exception:
        return text  # `*_proj` is a pattern here, though YAML would look for an anchor


def _needs_value(key: str) -> str:
    """Return the error message for a flag without a value."""
    if key not in keys.annotations() and not key.startswith("env."):
        return keys.unknown(key)
    return "--lora needs a value: --lora {} for the defaults." if key == "lora" else f"--{key} needs a value."
