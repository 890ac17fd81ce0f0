"""Digests of a model's files. Those of large files are remembered, so each is read for this only once."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from truetune.errors import BadInput
from truetune.files.cache_home import cache_home
from truetune.files.hashing import file_sha256

_REMEMBERED_BYTES = 16 << 20
_DIGEST_LENGTH = 64


def file_digests(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file, by its path relative to `folder`."""
    paths = sorted(paths)
    try:
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(_remembered, paths))
    except OSError as error:
        raise BadInput(f"Cannot use {error.filename}: {error.strerror}.") from None
    return {str(path.relative_to(folder)): digest for path, digest in zip(paths, found, strict=True)}


def _remembered(path: Path) -> str:
    """Return the file's SHA-256. For a large file, use the cached value unless the file has changed."""
    status = path.stat()
    if status.st_size < _REMEMBERED_BYTES:
        return file_sha256(path)
    # Unlike the mtime, the ctime cannot be set back.
    key = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo = cache_home() / "digests" / hashlib.sha256(key.encode()).hexdigest()[:32]
    memo.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(memo.with_suffix(".lock")):
        digest = memo.read_text() if memo.exists() else ""
        if len(digest) != _DIGEST_LENGTH:  # missing, or cut short by a kill
            digest = file_sha256(path)
            memo.write_text(digest)
    return digest
