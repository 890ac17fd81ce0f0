"""Knowing the files that `truetune data --jsonl` wrote. They have no room for a checksum, so the cache keeps it."""

import filecmp
import hashlib
import os
from contextlib import suppress
from pathlib import Path

_BEGINNING = b'{"source": '


def looks_like_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_BEGINNING)) == _BEGINNING


def may_replace(path: Path, draft: Path) -> bool:
    """Tell whether nothing is lost: the file is absent, empty, as it was written, or the same as the draft."""
    if not path.exists() or path.stat().st_size == 0:
        return True
    with suppress(OSError):
        if _record(path).read_text() == _digest(path):
            return True
    return filecmp.cmp(path, draft, shallow=False)


def remember(path: Path) -> None:
    """Record the file's checksum. If the cache cannot take it, the file is later treated as the user's."""
    with suppress(OSError):
        record = _record(path)
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.touch(mode=0o600)
        record.write_text(_digest(path))


def _record(path: Path) -> Path:
    from truetune.data import cache

    return cache.home().with_name("written") / hashlib.sha256(os.fsencode(path)).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
