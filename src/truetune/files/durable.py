"""Writing so that a kill or a power cut at any moment leaves the old state or the new, never a mixture."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from truetune.errors import RunFailed


def write_atomically(path: Path, text: str, is_shared: bool = False) -> None:
    """Several processes may write a shared file at once, and the last one wins."""
    draft = aside(path).with_suffix(f".{uuid.uuid4().hex[:8]}.partial") if is_shared else aside(path)
    with writing(path):
        try:
            draft.write_text(text, "utf-8")
            sync(draft)
            draft.replace(path)
        finally:
            if is_shared:  # no later write takes its place
                draft.unlink(missing_ok=True)
        sync(path.parent)


def write_json(path: Path, content: Any, is_shared: bool = False) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", is_shared)


def aside(path: Path) -> Path:
    """Where `path` is written before it gets its name."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def published(folder: Path, is_leader: bool = True, replace: bool = True) -> Iterator[Path | None]:
    """A folder to fill, for the leader alone. It gets its name only once it is complete and on disk."""
    if not is_leader:
        yield None
        return
    with writing(folder):
        try:
            yield begin_folder(folder)
            publish(folder, replace)
        finally:
            shutil.rmtree(aside(folder), ignore_errors=True)


def begin_folder(folder: Path) -> Path:
    shutil.rmtree(aside(folder), ignore_errors=True)
    aside(folder).mkdir(parents=True)
    return aside(folder)


def publish(folder: Path, replace: bool = True) -> None:
    """Give the folder that was written aside its name. Without `replace`, only an empty folder gives way."""
    for path in (*aside(folder).rglob("*"), aside(folder)):
        sync(path)
    with _discarding(folder) if replace else nullcontext():
        aside(folder).rename(folder)
        sync(folder.parent)


def discard(folder: Path) -> None:
    with _discarding(folder):
        pass


@contextmanager
def _discarding(folder: Path) -> Iterator[None]:
    """It loses its name first, so that half of it is never taken for the whole. Of a link, only the link goes."""
    removed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(removed, ignore_errors=True)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        folder.rename(removed)
    yield
    shutil.rmtree(removed, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(f"Cannot write {path}: {error.strerror or error}.") from None
