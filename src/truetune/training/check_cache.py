"""Keeps the results of start-up checks between runs, with their notes. `check_key.py` says when one is valid.

An entry is a checksum and a pickle of every rank's result. So a new field of a result needs no change here. Only
truetune's own descriptions of a model can be unpickled, and a result that holds anything else is not kept.
"""

import hashlib
import io
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from truetune.errors import RunFailed
from truetune.files.cache_home import CHECKS, own_folder
from truetune.files.durable import OWNER_ONLY, write_atomically
from truetune.model.checks.logit_comparer import MODEL_FAILS, NO_ROOM
from truetune.model.spec import ModelSpec
from truetune.parallel.mesh import Mesh
from truetune.training.check_key import check_key
from truetune.training.job import Job

T = TypeVar("T")
CHECK_ANEW = "TRUETUNE_CHECK_ANEW"  # If this variable is set and not 0, the cache is neither read nor written.
_RESULT_PACKAGES = ("truetune.model.", "truetune.parallel.")
_BUILT_IN_CLASSES = ("range", "slice", "set", "frozenset")


class Checking:
    """What a check reports to while it runs."""

    def __init__(self, mesh: Mesh, note: Callable[[str], None]) -> None:
        self.notes: list[str] = []
        # A lack of memory or an error, such as a kernel that cannot compile on a full disk, may not happen again.
        self.is_repeatable = True
        self._mesh = mesh
        self._note = note

    def note(self, text: str) -> None:
        """Show a note, which a run that reuses the result shows again."""
        self.notes.append(text)
        self._note(text)

    def first_error(self, problem: str | None) -> str | None:
        """Return the problem of the lowest rank that has one. Every rank must call this."""
        if problem and (NO_ROOM in problem or MODEL_FAILS in problem):
            self.is_repeatable = False
        return self._mesh.first_error(problem)


def remembered(
    check: Callable[[Checking], T], inputs: object, job: Job, spec: ModelSpec, mesh: Mesh, note: Callable[[str], None]
) -> T:
    """Return the result of `check`, from an earlier run if possible. Every rank must call this.

    `inputs` are all that the check depends on besides the model, the settings and the machine. Only rank 0 reads and
    writes the cache, so either all ranks run the check or none does.
    """
    return remembered_by(lambda: check_key(job, spec, mesh, inputs) if job.reuses_checks else "", check, mesh, note)


def remembered_by(
    rank_key: Callable[[], str], check: Callable[[Checking], T], mesh: Mesh, note: Callable[[str], None]
) -> T:
    """Do as `remembered` does, with a function that gives this rank's digest. An empty one turns the cache off."""
    keys = mesh.all_gather_object(rank_key() if os.environ.get(CHECK_ANEW, "0") in ("", "0") else "")
    if not all(keys):
        return check(Checking(mesh, note))
    key = hashlib.sha256("".join(keys).encode()).hexdigest()
    path = own_folder(CHECKS) / f"{key[:32]}.checks"

    if stored := mesh.on_rank_zero(lambda: _read(path, key)):
        result: T
        result, notes = _unpickled(stored[mesh.rank])
        for text in notes:
            note(text)
        return result
    checking = Checking(mesh, note)
    result = check(checking)
    by_rank = mesh.all_gather_object(_pickled((result, checking.notes)) if checking.is_repeatable else None)
    if mesh.is_rank_zero and all(by_rank):
        content = pickle.dumps(by_rank)
        with suppress(OSError, RunFailed):  # the cache is read-only, or full
            path.parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            write_atomically(path, _checksum(key, content) + content, is_shared=True)
    return result


def _read(path: Path, key: str) -> list[bytes] | None:
    """Return each rank's pickle, or None if the entry is missing, damaged, another key's or another user's."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
        if checksum != _checksum(key, content):
            return None
        by_rank: list[bytes] = _unpickled(content)
        for each in set(by_rank):
            _unpickled(each)
    except (OSError, pickle.UnpicklingError):
        return None
    with suppress(OSError):
        os.utime(path)  # `truetune cache` shows this as its last use
    return by_rank


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _pickled(value: object) -> bytes | None:
    """Return a pickle that `_unpickled` accepts, or None if the value holds something such as a process group."""
    try:
        content = pickle.dumps(value)
        _unpickled(content)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return None
    return content


def _unpickled(content: bytes) -> Any:
    return _ResultUnpickler(io.BytesIO(content)).load()


class _ResultUnpickler(pickle.Unpickler):
    """Builds only plain values, dtypes and classes that truetune defines."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith(_RESULT_PACKAGES) or (module == "builtins" and name in _BUILT_IN_CLASSES):
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a check's result")
