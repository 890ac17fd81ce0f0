"""A last line for HTML and XML files, by which truetune knows a file of its own that nobody has edited."""

import hashlib
from pathlib import Path

_START = "<!-- Written by truetune. SHA-256 of all above: "
_TAIL_BYTES = 4096


def sealed(text: str) -> str:
    body = text if text.endswith("\n") else f"{text}\n"
    return body + _line(body.encode())


def has_seal(path: Path) -> bool:
    """Tell whether the file ends with a seal, or nearly so. Only its end is read, since it may be huge."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return _START.encode() in file.read()


def is_unedited(path: Path) -> bool:
    if not has_seal(path):
        return False
    content = path.read_bytes()
    body = content.rpartition(_START.encode())[0]
    return content == body + _line(body).encode()


def _line(body: bytes) -> str:
    return f"{_START}{hashlib.sha256(body).hexdigest()} -->\n"
