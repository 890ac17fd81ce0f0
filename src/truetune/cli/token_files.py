"""Knowing the files that `truetune data --jsonl` wrote. They have no room for a checksum, so the cache keeps it."""

import filecmp
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from truetune.files.cache_home import cache_home
from truetune.files.hashing import file_sha256

_BEGINNING = b'{"source": '


def looks_like_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_BEGINNING)) == _BEGINNING


def may_replace(path: Path, draft: Path) -> bool:
    """Tell whether nothing is lost: the file is absent, empty, as it was written, or the same as the draft."""
    if not path.exists() or path.stat().st_size == 0:
        return True
    with suppress(OSError):
        if _record(path).read_text() == file_sha256(path):
            return True
    return filecmp.cmp(path, draft, shallow=False)


def remember(path: Path) -> None:
    """Record the file's checksum. If the cache cannot take it, the file is later treated as the user's."""
    with suppress(OSError):
        record = _record(path)
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.touch(mode=0o600)
        record.write_text(file_sha256(path))


def _record(path: Path) -> Path:
    """Return the file in the cache that contains the checksum of `path`."""
    return cache_home() / "written" / hashlib.sha256(os.fsencode(path)).hexdigest()
