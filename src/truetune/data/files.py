"""The data files that a recipe names. Imports nothing heavy, so a wrong path fails at once."""

import hashlib
from pathlib import Path

from truetune.errors import BadInput
from truetune.recipe.schema import Data


def files(data: Data) -> list[Path]:
    found = []
    for key, sources in (("data.train", data.train), ("data.validation", data.validation)):
        for name in [sources] if isinstance(sources, str) else sources if isinstance(sources, list) else []:
            if not Path(name).is_file():
                raise BadInput(f"{key}: there is no file {name}.")
            found.append(Path(name))
    return found


def digest(data: Data) -> str:
    """Of the content of all files."""
    total = hashlib.sha256()
    for path in files(data):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
