"""One door to all readers."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from truetune.data.read.columnar import load_dataset, read_columnar
from truetune.data.read.json_rows import read_json
from truetune.data.read.record import Record
from truetune.data.read.sources import Origin
from truetune.data.read.tables import read_table
from truetune.data.read.text import read_passages
from truetune.errors import BadInput


def records(
    origin: Origin, is_header: Callable[[Sequence[str]], bool], note: Callable[[str], None]
) -> Iterator[Record]:
    if origin.note:
        note(origin.note)
    try:
        if origin.format in ("json", "jsonl"):
            yield from read_json(origin, is_header, note)
        elif origin.format == "csv":
            yield from read_table(origin, is_header, note)
        elif origin.format == "text":
            yield from read_passages(origin)
        else:
            yield from read_columnar(origin, note)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadInput(f"Cannot read {origin.name}; is it complete? {error}") from None


def content_digest(origin: Origin) -> str:
    """Changes whenever the records could."""
    paths, total = [origin.path], hashlib.sha256()
    if origin.format == "dataset":
        dataset = load_dataset(origin)
        paths = [entry["filename"] for entry in dataset.cache_files]
        total.update(f"{origin.split} {len(dataset)}".encode())
    try:
        for path in paths:
            with Path(path).open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise BadInput(f"Cannot read {origin.name}: {error.strerror}.") from None
    return total.hexdigest()
