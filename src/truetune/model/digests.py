"""Digests of a model's files. Those of large files are remembered, so each is read for this only once."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from truetune.data import cache
from truetune.errors import BadInput

_REMEMBERED_BYTES = 16 << 20


def file_digests(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    """By their names within `folder`."""
    paths = sorted(paths)
    try:
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(_remembered, paths))
    except OSError as error:
        raise BadInput(f"Cannot use {error.filename}: {error.strerror}.") from None
    return {str(path.relative_to(folder)): digest for path, digest in zip(paths, found, strict=True)}


def _remembered(path: Path) -> str:
    status = path.stat()
    if status.st_size < _REMEMBERED_BYTES:
        return _digest(path)
    # No program can set the time of the last change back.
    key = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo = cache.home().with_name("digests") / hashlib.sha256(key.encode()).hexdigest()[:32]
    memo.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(memo.with_suffix(".lock")):
        if not memo.exists() or len(digest := memo.read_text()) != 64:
            memo.write_text(digest := _digest(path))
    return digest


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
