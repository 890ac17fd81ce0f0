"""Which of a row's columns play which role: by the names of a known shape, or as the recipe says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from truetune.data.read.record import RowError
from truetune.data.read.sources import DataFile
from truetune.data.rows.prompt_template import fields
from truetune.errors import did_you_mean, join_names

_ANSWERS = ("answer", "response", "output", "completion", "solution")
IMAGES = ("images", "image", "image_path", "image_paths", "image_url", "image_urls")
# The names under which each shape's roles are found. Shapes that need more come before those that they include.
_SHAPES: tuple[tuple[str, dict[str, tuple[str, ...]]], ...] = (
    ("tokenised rows", {"input_ids": ("input_ids",)}),
    ("OpenAI messages", {"messages": ("messages",)}),
    ("ShareGPT conversations", {"messages": ("conversations", "conversation")}),
    ("HellaSwag", {"prompt": ("ctx",), "endings": ("endings",), "label": ("label",)}),
    ("SQuAD", {"context": ("context",), "prompt": ("question",), "answers": ("answers",)}),
    ("xLAM", {"prompt": ("query",), "answers": ("answers",), "tools": ("tools",)}),
    ("Alpaca", {"prompt": ("instruction",), "completion": _ANSWERS}),
    ("prompt and completion", {"prompt": ("prompt",), "completion": _ANSWERS}),
    ("question and answer", {"prompt": ("question", "query", "problem"), "completion": _ANSWERS}),
    ("input and output", {"prompt": ("input",), "completion": ("output",)}),
    ("plain text", {"text": ("text",)}),
)
# Columns that belong to a shape when they are there, by the role that they accompany.
_OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "input_ids": {"labels": ("labels",)},
    "messages": {
        "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
        "tools": ("tools", "functions"),
        "images": IMAGES,
        "args": ("chat_template_kwargs",),
    },
    "answers": {"system": ("system", "system_prompt")},
    "completion": {
        "system": ("system", "system_prompt"),
        "tools": ("tools",),
        "images": IMAGES,
        "context": ("context", "input"),
        "history": ("history",),
        "reasoning": ("reasoning", "reasoning_content"),
        "args": ("chat_template_kwargs",),
    },
}
IF_HARMLESS = "If that column means something else, list it in data.ignore_columns"
_NAMED = "the named columns"
_NEEDED = ({"input_ids"}, {"messages"}, {"prompt", "completion"}, {"text"})


class RowFormatError(RowError):
    """The columns, not this row's values, are the trouble."""


@dataclass(frozen=True)
class ColumnMapping:
    shape: str
    paths: Mapping[str, tuple[str, ...]]  # for each role: its column as written, then any keys within it
    columns: tuple[str, ...]
    unused: tuple[str, ...]
    template: str | None = None  # which makes the prompt

    @property
    def is_named(self) -> bool:
        return self.shape == _NAMED

    def without(self, role: str) -> "ColumnMapping":
        """Return the reading in which the column of this role is not used."""
        paths = {other: path for other, path in self.paths.items() if other != role}
        return replace(self, paths=paths, unused=(*self.unused, self.paths[role][0]))

    @cached_property
    def description(self) -> str:
        used = ", ".join(dict.fromkeys(".".join(path) for path in self.paths.values()))
        return f"{self.shape} ({used})" + (f"; not used: {join_names(self.unused, 8)}" if self.unused else "")


def normalised(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@lru_cache(4096)
def snake_case(name: str) -> str:
    """As `normalised`, and lossMask becomes loss_mask."""
    return normalised(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))


class Columns:
    """Of one source."""

    def __init__(self, origin: DataFile, takes_images: bool = False) -> None:
        self._columns, self._template = origin.columns, origin.prompt_template
        self._takes_images = takes_images
        self._ignored = {normalised(name) for name in origin.ignored}
        self._is_inherited = "columns" in origin.inherited or (
            "prompt_template" in origin.inherited and not origin.columns
        )

    def visible(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row without the columns of data.ignore_columns."""
        if not self._ignored:
            return row
        return {name: value for name, value in row.items() if normalised(name) not in self._ignored}

    def _uses_keys(self, names: tuple[str, ...]) -> bool:
        """Keys that come from the training source do not hold for a row that lacks their columns and has a shape."""
        if self._is_inherited and _candidates(names):
            try:
                self._named(names)
            except RowFormatError:
                return False
        return bool(self._columns or self._template)

    def is_header(self, names: Sequence[str]) -> bool:
        try:
            return bool(self._named(tuple(names)) if self._uses_keys(tuple(names)) else _candidates(tuple(names)))
        except RowFormatError:
            return False

    def reading(self, names: tuple[str, ...]) -> ColumnMapping:
        if self._uses_keys(names):
            return replace(self._named(names), template=self._template)
        found = _candidates(names)
        if not found:
            raise RowFormatError(
                f"no known shape has the columns {join_names(names, 12) or '(none)'}. Say which to use in "
                "data.columns, "
                "such as {prompt: COLUMN, completion: COLUMN}, {messages: COLUMN} or {text: COLUMN}"
            )
        if len(found) > 1:
            options = " or ".join(
                "{" + ", ".join(f"{role}: {path[0]}" for role, path in _as_columns(reading)) + "}" for reading in found
            )
            raise RowFormatError(f"the row can be read in {len(found)} ways. Choose one in data.columns: {options}")
        return found[0]

    def unanswered(self, row: Mapping[str, object], reading: ColumnMapping) -> str | None:
        """The column of a null reply, if the row was read in another shape only for that."""
        for other in [] if reading.is_named else _candidates(tuple(row)):
            prompt, answer = other.paths.get("prompt"), other.paths.get("completion") or other.paths.get("answers")
            if prompt and answer and prompt[0] in reading.unused and row[answer[0]] is None:
                return answer[0]
        return None

    def _named(self, names: tuple[str, ...]) -> ColumnMapping:
        paths = {role: _find(name, names, f"data.columns.{role}") for role, name in self._columns.items()}
        roles = set(paths)
        if [normalised(key) for key in paths.get("completion", ())] == ["answers"]:
            paths["answers"] = paths.pop("completion")
        if self._template:
            if roles & {"prompt", "context"}:
                raise RowFormatError("data.prompt_template makes the prompt, so data.columns cannot name one too")
            paths |= {f"{{{name}}}": _find(name, names, "data.prompt_template") for name in fields(self._template)}
            used = {path[0] for path in paths.values()}
            answers = [name for name in names if normalised(name) in (*_ANSWERS, "answers") and name not in used]
            if "completion" not in paths and len(answers) == 1:
                paths["answers" if normalised(answers[0]) == "answers" else "completion"] = (answers[0],)
                roles.add("completion")
            roles.add("prompt")
        complete = [needed for needed in _NEEDED if needed <= roles]
        allowed = {role for main in roles for role in _OPTIONAL.get(main, ())}
        if len(complete) != 1 or roles - complete[0] - allowed:
            raise RowFormatError(
                f"data.columns gives the roles {', '.join(sorted(roles))}, which make no one shape. "
                "It needs messages, or prompt and completion, or text, or input_ids"
            )
        # A chat's or a tokenised row's companions mean nothing else. Beside a prompt, only what is named counts.
        # Images are the exception: a model that takes them needs them, and any other can do without.
        images = [name for name in names if normalised(name) in IMAGES and (name,) not in paths.values()]
        if images and "images" not in paths and roles & {"messages", "completion"}:
            if not self._takes_images:
                found = _reading(_NAMED, paths, tuple(n for n in names if n not in images), "messages" in roles)
                return replace(found, columns=names, unused=(*found.unused, *images))
            paths["images"] = (images[0],)
        return _reading(_NAMED, paths, names, with_optional="completion" not in roles)


def _candidates(names: tuple[str, ...]) -> list[ColumnMapping]:
    found: list[ColumnMapping] = []
    for shape, roles in _SHAPES:
        options: list[dict[str, tuple[str, ...]]] = [{}]
        for role, wanted in roles.items():
            options = [{**paths, role: (name,)} for paths in options for name in names if normalised(name) in wanted]
        for paths in options:
            if not any(set(paths.values()) <= set(earlier.paths.values()) for earlier in found):
                found.append(_reading(shape, paths, names, with_optional=True))
    return found


def _reading(
    shape: str, paths: dict[str, tuple[str, ...]], names: tuple[str, ...], with_optional: bool
) -> ColumnMapping:
    for main in [main for main in _OPTIONAL if main in paths and with_optional]:
        for role, wanted in _OPTIONAL[main].items():
            free = [name for name in names if normalised(name) in wanted and (name,) not in paths.values()]
            paths = {**paths, role: (free[0],)} if free and role not in paths else paths
    used = {path[0] for path in paths.values()}
    return ColumnMapping(shape, paths, names, tuple(name for name in names if name not in used))


def _as_columns(reading: ColumnMapping) -> list[tuple[str, tuple[str, ...]]]:
    """The reading as data.columns would spell it, as far as it can."""
    hidden = ("args", "history", "endings", "label")
    return [(role.replace("answers", "completion"), path) for role, path in reading.paths.items() if role not in hidden]


def _find(wanted: str, names: tuple[str, ...], key: str) -> tuple[str, ...]:
    """`a.b.0` is a column of that name if there is one, or else a path into the column `a`."""
    for column, *inner in ([wanted], wanted.split(".")):
        matches = [name for name in names if name == column] or [
            name for name in names if normalised(name) == normalised(column)
        ]
        if len(matches) == 1:
            return (matches[0], *inner)
    message = f"{key} names the column {wanted}, but the row has {join_names(names, 12)}."
    raise RowFormatError(f"{message}{did_you_mean(wanted, names)}".rstrip("."))
