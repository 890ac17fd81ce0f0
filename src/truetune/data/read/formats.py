"""Reading a source of any format, and the digest of its content."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from truetune.data.read.columnar import load_dataset, read_columnar
from truetune.data.read.json_rows import read_json
from truetune.data.read.record import IsHeader, Record, RowError
from truetune.data.read.slices import selected
from truetune.data.read.sources import DataFile, Part
from truetune.data.read.tables import read_table
from truetune.data.read.text import read_passages
from truetune.errors import BadInput
from truetune.files.hashing import file_sha256


def records(origin: DataFile, is_header: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    for text in origin.notes:
        note(text)
    try:
        if origin.parts:
            yield from _of_parts(origin, is_header, note)
        elif origin.format in ("json", "jsonl"):
            yield from read_json(origin, is_header, note)
        elif origin.format == "csv":
            yield from read_table(origin, is_header, note)
        elif origin.format == "xlsx":
            from truetune.data.read.sheets import read_workbook  # openpyxl is slow to import

            yield from read_workbook(origin, is_header, note)
        elif origin.format == "text":
            yield from read_passages(origin)
        else:
            yield from read_columnar(origin)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadInput(f"Cannot read {origin.name}; is it complete? {error}") from None


def _of_parts(origin: DataFile, is_header: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    """The rows of a data set are known by their numbers in it, so they have no line."""

    def of_part(part: Part, note: Callable[[str], None]) -> Iterator[Record]:
        name = f"{origin.path}/{part.name}"
        file = replace(origin, path=part.path, format=part.format, shown_as=name, notes=(), parts=())
        found = records(replace(file, subset=None, split=None), is_header, note)
        if part.format == "text":  # a document is one row
            yield Record({"text": "".join(record.value.text for record in found)})
            return
        for value, line in found:
            is_fault = isinstance(value, RowError) and line
            yield Record(type(value)(f"{value} ({part.name} line {line})") if is_fault else value)

    def read(split: str, is_counting: bool) -> Iterator[Record]:
        for part in origin.parts:
            if part.split == split:
                yield from of_part(part, (lambda _: None) if is_counting else note)

    return selected(origin, read)


def content_digest(origin: DataFile) -> str:
    """What a run knows its data by. For a data set that `datasets` can load, it covers the copy that it makes."""
    if origin.format != "dataset":
        return hashlib.sha256(file_digest(origin.path)).hexdigest()
    if not origin.parts:
        return _dataset_digest(origin)
    if origin.is_listed:
        with suppress(BadInput):
            return _dataset_digest(origin)
    return hashlib.sha256(repr([origin.split, *(part.digest for part in origin.parts)]).encode()).hexdigest()


def _dataset_digest(origin: DataFile) -> str:
    dataset = load_dataset(origin)
    total = hashlib.sha256(f"{origin.split} {len(dataset)}".encode())
    for entry in dataset.cache_files:
        total.update(file_digest(entry["filename"]))
    return total.hexdigest()


def file_digest(path: str) -> bytes:
    """Return the SHA-256 of a data file. Raises BadInput if the file cannot be read."""
    try:
        return bytes.fromhex(file_sha256(Path(path)))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
