"""What the recipe's data keys name. Imports nothing heavy, so a wrong path fails at once."""

import codecs
import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from truetune.errors import BadInput, did_you_mean
from truetune.recipe.schema import Data, DataSource

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".md": "text",
    ".markdown": "text",
    ".mdx": "text",
    ".rst": "text",
}
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*|[\w-]+")


class Part(NamedTuple):
    """One of the files from which a data set's rows are selected."""

    split: str
    path: str  # on this machine
    format: str
    name: str
    digest: str = ""


@dataclass(frozen=True)
class DataFile:
    """One file, or one split of a data set."""

    path: str
    format: str  # one of FORMATS, or "dataset"
    subset: str | None
    split: str | None
    columns: Mapping[str, str]
    prompt_template: str | None
    encoding: str | None
    purpose: str  # "train" or "validation"
    notes: tuple[str, ...] = ()  # on how it came to be chosen
    entry: int = 0  # which of the recipe's sources it is a part of. They share the limit.
    label: str | None = None  # of a validation set
    limit: int | None = None
    shuffle_seed: int | None = None
    system_prompt: str | None = None
    is_apart: bool = False
    ignored: tuple[str, ...] = ()  # columns that the recipe says not to read
    stated_format: str | None = None  # the recipe's `format`, which holds for files of any ending
    inherited: tuple[str, ...] = ()  # the fields that come from training. They apply to the rows that they fit.
    parts: tuple[Part, ...] = ()  # of a data set that our own readers read
    is_listed: bool = False  # `datasets` finds the same files
    rows_key: str | None = None  # where a data set's card says that the rows of a JSON file are
    shown_as: str | None = None  # in the place of a path that leads into a cache

    @property
    def folder(self) -> Path:
        """Where the paths in its rows start."""
        return Path(self.path) if self.format == "dataset" else Path(self.path).parent

    @property
    def name(self) -> str:
        part = "/".join(filter(None, (self.subset, self.split)))
        return self.shown_as or (f"{self.path} ({part})" if part else self.path)


def origins(data: Data, purpose: str) -> list[DataFile]:
    """The sources of `data.train` or `data.validation`, with each glob expanded."""
    value = getattr(data, purpose)
    found = []
    items = value if isinstance(value, list) else [value] if isinstance(value, str | DataSource) else []
    for entry, item in enumerate(items):
        source = DataSource(path=item) if isinstance(item, str) else item
        columns = {str(role): name for role, name in (source.columns or data.columns).items()}
        template, encoding = source.prompt_template or data.prompt_template, source.encoding or data.encoding
        _require_encoding(encoding)
        own = (entry, source.name, source.limit, source.shuffle_seed, source.system_prompt, source.tokenise_apart)
        origin = DataFile("", "", source.subset, source.split, columns, template, encoding, purpose, (), *own)
        origin = replace(origin, ignored=tuple(data.ignore_columns))
        names = [source.path] if isinstance(source.path, str) else source.path
        for path in (path for name in names for path in _expand(name, purpose)):
            kind = _format(path, purpose, source.format)
            found.append(replace(origin, path=path, format=kind, stated_format=source.format))
            if kind not in ("dataset", "xlsx") and (source.subset or source.split):
                raise BadInput(f"data.{purpose}: {path} is a single file, so it has no subsets or splits.")
            if kind != "dataset" and source.shuffle_seed is not None:
                raise BadInput(f"data.{purpose}: shuffle_seed is for a data set, and {path} is a single file.")
    return found


def require_sources(data: Data) -> list[DataFile]:
    """Those for training and for validation."""
    return [*origins(data, "train"), *origins(data, "validation")]


def _expand(name: str, purpose: str) -> list[str]:
    name = str(Path(name).expanduser()) if name[0] == "~" else name
    path = Path(name)
    try:
        if path.exists():
            return [name]
    except OSError as error:
        raise BadInput(f"data.{purpose}: cannot use {name}: {error.strerror}.") from None
    if glob.has_magic(name) and (matches := glob.glob(name, recursive=True)):  # noqa: PTH207
        files = [match for match in matches if not Path(match).is_dir()] or matches
        return sorted(files, key=lambda match: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", match)])
    if _HUB_ID.fullmatch(name) and path.suffix.lower() not in (*FORMATS, ".gz"):
        return [name]
    neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise BadInput(f"data.{purpose}: there is no file {name}.{did_you_mean(name, neighbours)}")


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def format_inside(name: str) -> str | None:
    """Also knows the ways of compressing that only `datasets` unpacks."""
    return format_of(re.sub(r"\.(bz2|xz|zst)$", "", name))


def _format(name: str, purpose: str, stated: str | None) -> str:
    if Path(name).is_dir() or not Path(name).exists():
        return "dataset"
    if not Path(name).is_file():
        raise BadInput(f"data.{purpose}: {name} is not a regular file. It has to be read more than once.")
    if kind := stated or format_of(name):
        return kind
    raise BadInput(
        f"data.{purpose}: the name of {name} does not say what it holds. It should end in {', '.join(FORMATS)}, "
        f"or one of these and .gz. Otherwise give its format, as in {{path: {name}, format: text}}: text, jsonl or "
        "csv. Save any other spreadsheet as .xlsx or CSV."
    )


def _require_encoding(encoding: str | None) -> None:
    try:
        if encoding:
            codecs.lookup(encoding)
            "".encode(encoding)
    except LookupError:
        raise BadInput(f"data.encoding: {encoding} is no text encoding. Examples: cp1252, cp1251, gbk.") from None
