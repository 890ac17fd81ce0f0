"""Recognises the files that `truetune data --jsonl` wrote.

Their format has no place for a checksum, so the cache stores it.
"""

import filecmp
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from truetune.files.cache_home import cache_home
from truetune.files.hashing import file_sha256

_BEGINNING = b'{"source": '


def is_token_file(path: Path) -> bool:
    """Return whether the file begins as an output of `truetune data --jsonl` does."""
    with path.open("rb") as file:
        return file.read(len(_BEGINNING)) == _BEGINNING


def may_replace(path: Path, draft: Path) -> bool:
    """Return whether replacing the file loses nothing: it is absent, empty, unedited, or equal to the draft."""
    if not path.exists() or path.stat().st_size == 0:
        return True
    with suppress(OSError):
        if _checksum_path(path).read_text() == file_sha256(path):
            return True
    return filecmp.cmp(path, draft, shallow=False)


def remember(path: Path) -> None:
    """Record the file's checksum. If the cache cannot be written, the file is later treated as the user's."""
    with suppress(OSError):
        record = _checksum_path(path)
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.touch(mode=0o600)
        record.write_text(file_sha256(path))


def _checksum_path(path: Path) -> Path:
    """Return the file in the cache that contains the checksum of `path`."""
    return cache_home() / "written" / hashlib.sha256(os.fsencode(path)).hexdigest()
