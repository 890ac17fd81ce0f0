"""SHA-256 digests of a model's files. The digest of a large file is cached, so the file is hashed only once."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from truetune.errors import BadInput
from truetune.files.cache_home import cache_home
from truetune.files.hashing import file_sha256

_MIN_CACHED_BYTES = 16 << 20
_DIGEST_LENGTH = 64


def file_digests(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file, by its path relative to `folder`."""
    paths = sorted(paths)
    try:
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_cached_sha256, paths))
    except OSError as error:
        raise BadInput(f"Cannot use {error.filename}: {error.strerror}.") from None
    return {str(path.relative_to(folder)): digest for path, digest in zip(paths, digests, strict=True)}


def _cached_sha256(path: Path) -> str:
    """Return the file's SHA-256. For a large file, use the cached value unless the file has changed."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES:
        return file_sha256(path)
    # Unlike the mtime, the ctime cannot be set back.
    key = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cache_file = cache_home() / "digests" / hashlib.sha256(key.encode()).hexdigest()[:32]
    cache_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_file.with_suffix(".lock")):
        digest = cache_file.read_text() if cache_file.exists() else ""
        if len(digest) != _DIGEST_LENGTH:  # missing, or cut short by a kill
            digest = file_sha256(path)
            cache_file.write_text(digest)
    return digest
