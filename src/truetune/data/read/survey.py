"""The files of a folder: which hold data, and why each of the others is not read."""

import codecs
import mimetypes
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from truetune.data.read.formats import records
from truetune.data.read.sources import DataFile, format_inside
from truetune.data.read.text import open_bytes
from truetune.data.rows.columns import Columns
from truetune.errors import BadInput, join_names

_TOOLS_OWN = ("__pycache__", "__MACOSX")
_ABOUT_THE_FOLDER = re.compile(
    r"(?i:licen[cs]e|copying|citation)(\.\w+)?|requirements\.txt|(config|dataset_infos?|dataset-metadata)\.json"
)
_README = re.compile(r"readme(\.\w+)?", re.IGNORECASE)
_CARD_KEY = re.compile(r"^(configs|dataset_info|task_categories|size_categories|pretty_name):", re.MULTILINE)
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
_SNIFFED_BYTES = 4096


@dataclass
class Survey:
    """Paths are within the folder, and sorted."""

    formats: dict[str, str] = field(default_factory=dict)  # of the files that hold data
    unread: dict[str, list[str]] = field(default_factory=dict)  # by the reason
    has_media: bool = False

    @property
    def documents(self) -> list[str]:
        return [file for file, kind in self.formats.items() if kind == "text"]

    @property
    def is_image_folder(self) -> bool:
        """`datasets` joins the images of such a folder with the rows of its metadata file."""
        return self.has_media and any(map(_METADATA.fullmatch, self.formats))

    def leave_out(self, file: str, reason: str) -> None:
        self.formats.pop(file, None)
        self.unread.setdefault(reason, []).append(file)

    def notes(self, folder: str) -> tuple[str, ...]:
        return tuple(
            f"{folder}: not read, as {reason}: {join_names(Path(folder, file) for file in files)}."
            for reason, files in self.unread.items()
        )


def card_keys(folder: Path) -> list[str]:
    """The keys at the top of README.md that make it the card of a data set."""
    try:
        text = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace").lstrip()
    except OSError:
        return []
    return _CARD_KEY.findall(text.partition("\n---")[0]) if text.startswith("---") else []


def survey(origin: DataFile) -> Survey:
    found, folder, media = Survey(), Path(origin.path), []
    try:
        for file in _files(folder):
            kind = origin.stated_format or format_inside(file)
            if _ABOUT_THE_FOLDER.fullmatch(file):
                found.leave_out(file, "they describe the folder")
            elif not format_inside(file) and _is_media(folder / file):
                media.append(file)
            elif not kind:
                found.leave_out(file, "their endings are unknown (a source's `format` reads any ending)")
            elif kind == "text" and not format_inside(file) and _is_binary(folder / file):
                found.leave_out(file, "they are not text")
            elif kind == "text" and _is_blank(folder / file):
                found.leave_out(file, "they are empty")
            else:
                found.formats[file] = kind
    except OSError as error:
        raise BadInput(f"data.{origin.purpose}: cannot read {error.filename}: {error.strerror}.") from None
    found.has_media = bool(media)
    _leave_out_readmes(found, origin)
    if 2 * len(found.documents) > len(found.formats):  # among rows, images are what the rows name
        for file in media:
            found.leave_out(file, "they are not text")
        for file, kind in list(found.formats.items()):
            if kind != "text" and not holds_rows(origin, file, kind):
                found.leave_out(file, "they are neither documents nor rows of a known shape")
    return found


def _files(folder: Path) -> list[str]:
    """Hidden files and those of tools, such as .git and Excel's ~$ locks, are no part of the data."""

    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(place)
        if here.resolve() in seen:  # a link has led back
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _TOOLS_OWN)
        files += [here / name for name in names if not name.startswith((".", "~$"))]
    # A link that leads nowhere is kept, so that reading it fails. A pipe would never end.
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file() or not file.exists())


def _leave_out_readmes(found: Survey, origin: DataFile) -> None:
    """A README is a document among documents of its own kind. Beside other data, it describes that data."""
    readmes = [file for file in found.formats if _README.fullmatch(Path(file).name)]
    others = {file: kind for file, kind in found.formats.items() if file not in readmes}
    endings = {Path(file).suffix for file, kind in others.items() if kind == "text"}
    for file in readmes:
        if file == "README.md" and (card_keys(Path(origin.path)) or (others and not endings)):
            del found.formats[file]  # every data set has one, so it is not worth a note
        elif others and Path(file).suffix not in endings and not (endings and (origin.stated_format or "/" in file)):
            found.leave_out(file, "they describe the folder")


def _start(path: Path) -> bytes:
    try:
        with open_bytes(str(path)) as file:
            return file.read(_SNIFFED_BYTES)
    except EOFError:
        raise BadInput(f"Cannot read {path}; is it complete?") from None


def _is_media(path: Path) -> bool:
    """The ending alone does not tell: .ts is a video, or TypeScript."""
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith("image/") or (kind.startswith(("audio/", "video/")) and _is_binary(path))


def _is_binary(path: Path) -> bool:
    start = _start(path)
    return start.startswith(b"%PDF-") or (
        b"\0" in start and start[:2] not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    )


def _is_blank(path: Path) -> bool:
    return path.stat().st_size < _SNIFFED_BYTES and not _start(path).removeprefix(codecs.BOM_UTF8).strip()


def holds_rows(folder: DataFile, name: str, kind: str) -> bool:
    """A file whose first row is faulty counts as holding rows, so that the fault is reported."""
    if kind == "text":
        return False
    file = replace(folder, path=str(Path(folder.path, name)), format=kind, subset=None, split=None)
    is_header = Columns(file).is_header
    for record in records(file, is_header, lambda _: None):
        if isinstance(record.value, dict):
            return is_header(list(record.value))
        return isinstance(record.value, list | Exception)
    return False
