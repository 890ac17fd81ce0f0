"""Getting the recipe's `env` into a process before torch and the hub's client read theirs."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetune.errors import BadInput
from truetune.recipe.variables import Variables, resolved

_APPLIED = "TRUETUNE_ENV_APPLIED"  # so that a process and its children extend `${PATH}` once
_READ_AT_EXEC = ("LD_", "DYLD_", "MALLOC_", "GLIBC_", "PYTHON", "LC_", "LANG")


def enter(variables: Variables) -> None:
    """For a process of our own, which starts anew if the loader, the C library or Python has to see the change."""
    changes = _changes(variables)
    _update(changes)
    if early := [name for name in changes if name.startswith(_READ_AT_EXEC)]:
        if pipes := list(filter(_is_pipe, sys.argv[1:])):
            raise BadInput(f"env.{early[0]} needs a new process, which cannot read {pipes[0]} again. Give a file.")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


@contextmanager
def applied(variables: Variables) -> Iterator[list[str]]:
    """For a caller's process. Yields the names that may come too late for it, though not for its children."""
    changes = _changes(variables)
    before = {name: os.environ.get(name) for name in changes}
    has_read = bool({"torch", "numpy", "huggingface_hub"} & sys.modules.keys())
    _update(changes)
    try:
        yield [name for name in changes if name != _APPLIED and (has_read or name.startswith(_READ_AT_EXEC))]
    finally:
        _update(before)


def resolvable(variables: Variables) -> Variables:
    """Return those whose references are set here. A process that is no rank lacks some, such as ${RANK}."""
    found = {}
    for name, value in variables.items():
        with suppress(BadInput):
            resolved({name: value}, os.environ)
            found[name] = value
    return found


def _is_pipe(word: str) -> bool:
    try:
        return Path(word).is_fifo()
    except OSError:  # a flag's value may be too long for a path
        return False


def _changes(variables: Variables) -> Variables:
    digest = hashlib.sha256(json.dumps(variables, sort_keys=True).encode()).hexdigest()[:16]
    if not variables or os.environ.get(_APPLIED) == digest:
        return {}
    values = resolved(variables, os.environ) | {_APPLIED: digest}
    return {name: value for name, value in values.items() if os.environ.get(name) != value}


def _update(values: Variables) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
