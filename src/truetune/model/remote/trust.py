"""Which code this user has agreed to run. A run folder may come from anyone, so its recipe is no consent."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from truetune.data import cache
from truetune.errors import BadInput, some


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


def remember(files: Mapping[str, Path]) -> None:
    _folder().mkdir(parents=True, exist_ok=True)
    for digest in digests(files).values():
        (_folder() / digest).touch()


def unknown(files: Mapping[str, Path]) -> list[str]:
    return [name for name, digest in digests(files).items() if not (_folder() / digest).exists()]


def require(files: Mapping[str, Path], origin: str, consent: bool) -> None:
    if consent:
        remember(files)
    elif names := unknown(files):
        raise BadInput(
            f"This would run {some(names)} from {origin}, and you have not trained with that code on this machine. "
            "Read it, and if you trust it, add --trust-remote-code."
        )


def _folder() -> Path:
    return cache.home().with_name("trusted")
