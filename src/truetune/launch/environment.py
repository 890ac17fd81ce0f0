"""Applies the recipe's `env` to a process before torch and huggingface_hub read their variables."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetune.errors import BadInput
from truetune.recipe.variables import Variables, resolved

# Contains a hash of the applied variables, so that a process and its children extend `${PATH}` only once.
_APPLIED = "TRUETUNE_ENV_APPLIED"
_READ_AT_EXEC = ("LD_", "DYLD_", "MALLOC_", "GLIBC_", "PYTHON", "LC_", "LANG")


def enter(variables: Variables) -> None:
    """Apply the variables to one of truetune's own processes.

    The process is restarted with `exec` if a variable is one that the loader, the C library or Python reads only at
    start-up.
    """
    changes = _changes(variables)
    _update(changes)
    startup_names = [name for name in changes if name.startswith(_READ_AT_EXEC)]
    if not startup_names:
        return
    if pipes := list(filter(_is_pipe, sys.argv[1:])):
        raise BadInput(f"env.{startup_names[0]} needs a new process, which cannot read {pipes[0]} again. Give a file.")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


@contextmanager
def applied(variables: Variables) -> Iterator[list[str]]:
    """Apply the variables temporarily, in a process that belongs to the caller.

    Yields the names that may come too late for this process. Its children still see them.
    """
    changes = _changes(variables)
    before = {name: os.environ.get(name) for name in changes}
    libraries_are_loaded = bool({"torch", "numpy", "huggingface_hub"} & sys.modules.keys())
    _update(changes)
    try:
        yield [
            name for name in changes if name != _APPLIED and (libraries_are_loaded or name.startswith(_READ_AT_EXEC))
        ]
    finally:
        _update(before)


def resolvable(variables: Variables) -> Variables:
    """Return the variables whose references are set in this process. Outside a rank some are not, such as `${RANK}`."""
    usable = {}
    for name, value in variables.items():
        with suppress(BadInput):
            resolved({name: value}, os.environ)
            usable[name] = value
    return usable


def _is_pipe(word: str) -> bool:
    try:
        return Path(word).is_fifo()
    except OSError:  # a flag's value may be too long for a path
        return False


def _changes(variables: Variables) -> Variables:
    """Return the resolved variables that differ from the environment. None means that a variable is to be unset."""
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
