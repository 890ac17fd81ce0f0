"""Choosing a run folder and taking it over, without ever overwriting what is not this run's."""

import errno
import fcntl
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from truetune.checkpoint.run import FORMAT, MARKER, METRICS, RECIPE, Run, read_versioned, write_atomically, write_json
from truetune.errors import BadInput, some
from truetune.recipe import syntax
from truetune.recipe.maths import maths
from truetune.recipe.schema import Recipe

_LOCK = ".lock"
# What a file system or our own interrupted start leaves in a folder that is otherwise empty.
_NOT_CONTENT = {_LOCK, f".{MARKER}.partial", "lost+found", ".DS_Store"}


def default_output(recipe: Recipe, data_digest: str) -> str:
    digest = hashlib.sha256(json.dumps([maths(recipe), data_digest], sort_keys=True).encode()).hexdigest()
    model = re.sub(r"[^\w.-]+", "-", Path(recipe.model.name).resolve().name)
    return f"runs/{model}-{digest[:8]}"


def require_ours(path: Path) -> None:
    """The folder must be new, empty, or a run. Changes nothing."""
    try:
        if (path / MARKER).is_file():
            read_versioned(path / MARKER, FORMAT)
        elif path.exists() and (names := sorted({entry.name for entry in path.iterdir()} - _NOT_CONTENT)):
            raise BadInput(f"output: {path} holds other files ({some(names, 3)}). Name a new or empty folder.")
    except OSError as error:
        raise BadInput(f"output: cannot use {path} as a folder: {error.strerror}.") from None


@contextmanager
def locked(run: Run) -> Iterator[None]:
    """Create the folder and keep other jobs out of it. The lock ends with this process, however that ends."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        file = (run.path / _LOCK).open("a")
    except OSError as error:
        raise BadInput(f"output: cannot write to {run.path}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some cluster file systems
                raise BadInput(f"output: another job is writing to {run.path}.") from None
        require_ours(run.path)
        yield


def require_same(run: Run, recipe: Recipe, identity: Mapping[str, str | None]) -> None:
    """`recipe` is resolved. `identity` stands for the content behind its names: the data and the base model."""
    before, now = maths(run.recipe), maths(recipe)
    changes = [
        f"{key}: {json.dumps(before.get(key))} there, {json.dumps(now.get(key))} here"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    stored = read_versioned(run.path / MARKER, FORMAT)["identity"]
    changes += [f"the {key} has changed" for key, value in identity.items() if stored.get(key) != value]
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise BadInput(f"output: {run.path} holds the model of another run. Name a new folder.{listed}")


def begin(run: Run, recipe: Recipe, identity: Mapping[str, str | None]) -> None:
    write_json(run.path / MARKER, {"format": FORMAT, "identity": identity})
    write_atomically(run.path / RECIPE, syntax.dump(recipe.model_dump(mode="json")))
    write_atomically(run.path / METRICS, "")
