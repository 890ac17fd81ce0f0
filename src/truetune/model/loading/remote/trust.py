"""A record of the remote code that this user has agreed to run.

A run folder may come from anyone, so model.trust_remote_code in its recipe does not count as permission.
"""

from collections.abc import Mapping
from pathlib import Path

from truetune.errors import BadInput, join_names
from truetune.files.cache_home import cache_home
from truetune.files.hashing import file_sha256


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the SHA-256 of each file, by its name."""
    return {name: file_sha256(path) for name, path in files.items()}


def remember(files: Mapping[str, Path]) -> None:
    """Record these files as trusted on this machine, by their content."""
    _trusted_folder().mkdir(parents=True, exist_ok=True)
    for digest in digests(files).values():
        (_trusted_folder() / digest).touch()


def unknown(files: Mapping[str, Path]) -> list[str]:
    """Return the names of the files that are not recorded as trusted."""
    return [name for name, digest in digests(files).items() if not (_trusted_folder() / digest).exists()]


def require(files: Mapping[str, Path], origin: str, is_permitted: bool) -> None:
    """Refuse code that is not trusted yet. With `consent`, which is --trust-remote-code, trust it from now on."""
    if is_permitted:
        remember(files)
    elif names := unknown(files):
        raise BadInput(
            f"This would run {join_names(names)} from {origin}, and you have not trained with that code on this "
            "machine. Read it, and if you trust it, add --trust-remote-code."
        )


def _trusted_folder() -> Path:
    return cache_home() / "trusted"
