"""Opening text files as people save them, and reading plain ones."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from truetune.data.read.record import MAX_ROW_CHARACTERS, TOO_LARGE, Passage, Record, RowError
from truetune.data.read.sources import DataFile
from truetune.errors import BadInput

_PASSAGE_CHARACTERS = 1 << 20
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` returns for a byte order mark
_SEPARATOR = re.compile('[ \r\n"]')
_BINARY = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "an Excel file",
}
_CONTROL = re.compile("[\0-\x06]")  # the upper bytes of the alphabets in UTF-16
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: str) -> IO[bytes]:
    """Unpacks gzip, whatever the file is called."""
    with Path(path).open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else Path(path).open("rb")  # type: ignore[return-value]


@contextmanager
def open_text(origin: DataFile) -> Iterator[TextIO]:
    """Every line ends in LF. Bytes that do not decode are kept, for `require_decoded` to find with their line."""
    with open_bytes(origin.path) as file:
        start = file.read(4096)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise BadInput(f"{origin.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if kind := _BINARY.get(start[:4]):
            raise BadInput(f"{origin.name} is {kind}, and not text. Give it the ending of what it is.")
        yield io.TextIOWrapper(file, _encoding(start, origin.encoding), "surrogateescape")


def _encoding(start: bytes, stated: str | None) -> str:
    """Return the encoding of a file that begins with `start`. A byte order mark overrides the `stated` encoding."""
    detected = json.detect_encoding(start)
    if detected in _MARKED_ENCODINGS:
        return detected
    if stated:
        return stated
    # The guess rests on four bytes. Text that is decoded in the wrong byte order has no separators.
    return detected if _SEPARATOR.search(start.decode(detected, "ignore")) else "utf-8"


def require_decoded(text: str, origin: DataFile, line: int) -> None:
    """Code pages cannot be told apart, so none is guessed. The whole file is in doubt, so no row is just dropped."""
    if not text.isascii() and (found := _UNDECODED.search(text)):
        line += text.count("\n", 0, found.start())
        byte = ord(found[0]) & 0xFF
        raise BadInput(
            f"{origin.name} line {line}: the byte 0x{byte:02x} is not valid {origin.encoding or 'UTF-8'}. "
            "Save the file as UTF-8, or name its encoding in data.encoding (cp1252 for Western Windows)."
        )


def lines(file: TextIO, origin: DataFile) -> Iterator[tuple[int, str | RowError]]:
    """Numbered from 1. A line past the limit is never held whole."""
    number = 0
    while text := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(text) > MAX_ROW_CHARACTERS:
            while text and not text.endswith("\n"):
                text = file.readline(MAX_ROW_CHARACTERS)
            yield number, RowError(TOO_LARGE)
        else:
            require_decoded(text, origin, number)
            yield number, text.removeprefix("\ufeff")  # files that were joined keep their marks


def read_passages(origin: DataFile) -> Iterator[Record]:
    """The file is one document. It is handed on in stretches, cut before white space, to keep memory bounded."""
    with open_text(origin) as file:
        line, held, is_first = 1, file.read(_PASSAGE_CHARACTERS), True
        while held and (not is_first or held.strip() or len(held) == _PASSAGE_CHARACTERS):
            following = file.read(_PASSAGE_CHARACTERS)
            cut = len(held[: max(held.rfind(" "), 0)].rstrip()) if following else 0
            text, held = (held[:cut], held[cut:] + following) if cut else (held, following)
            require_decoded(text, origin, line)
            if "\0" in text or len(_CONTROL.findall(text)) > len(text) / 10:
                raise BadInput(
                    f"{origin.name} holds NUL or control characters, so it is not plain text, or not in UTF-8. "
                    "If it is text, name its encoding in data.encoding, such as utf-16-le."
                )
            yield Record(Passage(text, is_first, not held), line)
            line, is_first = line + text.count("\n"), False
