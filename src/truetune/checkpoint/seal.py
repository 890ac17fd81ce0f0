"""The seal: a checksum in the last line of an HTML or XML file, by which truetune knows its own unedited files."""

import hashlib
from pathlib import Path

_START = "<!-- Written by truetune. SHA-256 of all above: "
_TAIL_BYTES = 4096


def sealed(text: str) -> str:
    """Return the text with a seal as its last line."""
    body = text if text.endswith("\n") else f"{text}\n"
    return body + _line(body.encode())


def has_seal(path: Path) -> bool:
    """Return whether there is a seal near the end of the file. Only its end is read, since it may be huge."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return _START.encode() in file.read()


def is_unedited(path: Path) -> bool:
    """Return whether the file ends with a seal that matches its content."""
    if not has_seal(path):
        return False
    content = path.read_bytes()
    body = content.rpartition(_START.encode())[0]
    return content == body + _line(body).encode()


def _line(body: bytes) -> str:
    return f"{_START}{hashlib.sha256(body).hexdigest()} -->\n"
