"""Read JSON and JSON Lines. Each row is read as written: no key is added, and no row affects the types of another."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from truetune.data.read.frames import frame_rows
from truetune.data.read.record import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, IsHeader, Record, RowError
from truetune.data.read.sources import DataFile
from truetune.data.read.text import lines, open_text, require_decoded
from truetune.errors import BadInput, count, join_names

MAX_DOCUMENT_CHARACTERS = 256 << 20  # of one object that contains all rows, as in SQuAD's files
_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s\ufeff]")
_PROMPTS = ("system", "system_prompt", "instruction", "prompt", "context", "question", "tools")
_WRAPPERS = ("data", "rows", "train", "examples", "items", "records", "instances")


class Decimal(float):
    """A number that remembers its spelling: as an answer, 3.10 is not 3.1."""

    spelling: str


def _decimal(spelling: str) -> Decimal:
    number = Decimal(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. A repeated key is recorded under `_REPEATED`, for `_checked` to report."""
    result = dict(pairs)
    if len(result) < len(pairs):
        result[_REPEATED] = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return result


_REPEATED = "\0repeated"
_DECODER = json.JSONDecoder(parse_float=_decimal, object_pairs_hook=_object)


def parse(text: str) -> Any:
    """Parse one JSON value from a line or a cell. Raises RowError if it is invalid."""
    try:
        return _checked(_DECODER.decode(text))
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}") from None
    except ValueError as error:
        raise RowError(f"not valid JSON: {error}") from None


def _checked(value: Any) -> Any:
    """Return `value`, or raise RowError if it repeats a key or is nested too deeply."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if type(item) is dict:
                if _REPEATED in item:
                    raise RowError(f"the key {item[_REPEATED]} is given twice")
                below += [inner for inner in item.values() if type(inner) in (dict, list)]
            elif type(item) is list and not set(map(type, item)).isdisjoint((dict, list)):
                below += item
        if not below:
            return value
        level = below
    raise RowError(TOO_DEEP)


def read_json(data_file: DataFile, is_row: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    """Yield the rows of a JSON or JSON Lines file. `is_row` says whether an object with the given keys is a row."""
    is_json_lines = _is_json_lines(data_file)
    rows = _Rows(is_row)
    with open_text(data_file) as file:
        if is_json_lines:
            for number, text in lines(file, data_file):
                if isinstance(text, RowError):
                    yield Record(text, number)
                elif text.strip():
                    value = _attempt(parse, text.strip())
                    table = rows.from_frame(value, is_alone=False)
                    yield from rows.from_value(value, number) if table is None else table
        else:
            yield from _Document(file, data_file, rows).records(note)
    if skipped := rows.without_questions:
        note(
            f"{data_file.name}: no row comes from {count(len(skipped), 'passage')} without a question: "
            f"{join_names(skipped)}."
        )


def _is_json_lines(data_file: DataFile) -> bool:
    """Return whether a file has one value on each line. The content decides, since people mix up the extensions."""
    with open_text(data_file) as file:
        start = file.read(_CHUNK).lstrip()
    first_line, _, later_lines = start.partition("\n")
    first = _attempt(parse, first_line)
    second = _attempt(parse, later_lines.lstrip().partition("\n")[0])
    if isinstance(first, list) and first and isinstance(first[0], dict) and first[0].keys() & {"role", "from"}:
        return True  # the first line is a chat
    # The first line may just be invalid. In a document, the next row would be indented, or end in a comma.
    lines_start_alike = len(first_line.strip()) > 1 and later_lines.lstrip("\n")[:1] == first_line[:1]
    if lines_start_alike and isinstance(second, dict | list):
        return True
    if later_lines.strip() and isinstance(first, dict | list):
        return True
    opens_document = first_line.strip() == "{" or first_line.startswith("[")
    return data_file.format == "jsonl" and not opens_document


def _attempt(function: Any, argument: Any) -> Any:
    """Return `function(argument)`, or the RowError that it raises."""
    try:
        return function(argument)
    except RowError as error:
        return error


class _Rows:
    """Extracts the rows from JSON values. A value is usually one row, but may be a table or a SQuAD article."""

    def __init__(self, is_row: IsHeader) -> None:
        self.is_row = is_row
        self.without_questions: list[str] = []
        self._articles = 0

    def from_value(self, value: Any, line: int | None) -> Iterator[Record]:
        """Yield a value as one record, or an article in SQuAD's nested format as one record for each question."""
        if not (type(value) is dict and type(value.get("paragraphs")) is list) or self.is_row(list(value)):
            yield Record(value, line)
            return
        self._articles += 1
        article = f"article {self._articles}"
        if value.get("title"):
            article += f" ({str(value['title'])[:40]})"
        if not value["paragraphs"]:
            self.without_questions.append(article)
        for number, paragraph in enumerate(value["paragraphs"], 1):
            if not (isinstance(paragraph, dict) and isinstance(paragraph.get("qas"), list)):
                yield Record(RowError("a paragraph of this article has no list `qas`"), line)
                continue
            if not paragraph["qas"]:
                self.without_questions.append(f"paragraph {number} of {article}")
            for question in paragraph["qas"]:
                yield Record({"context": paragraph.get("context"), **question} if type(question) is dict else question)

    def from_frame(self, value: Any, is_alone: bool) -> Iterator[Record] | None:
        """Return the rows of a table that pandas wrote as one object, or None if the value is no such table."""
        rows = frame_rows(value, self.is_row, is_alone)
        if rows is None:
            return None
        checked = _attempt(_checked, value)
        if isinstance(checked, RowError):  # an index that repeats would lose rows
            return iter([Record(checked)])
        return (Record(row if isinstance(row, RowError) else _attempt(_sized, row)) for row in rows)


class _Document:
    """A streaming parser for consecutive top-level JSON values. It reads a list of any length one item at a time."""

    def __init__(self, file: TextIO, data_file: DataFile, rows: _Rows) -> None:
        self._file = file
        self._data_file = data_file
        self._rows = rows
        self._text = ""  # the part of the file that is in memory
        self._position = 0  # the next character of `_text` to parse
        self._line = 1

    def records(self, note: Callable[[str], None]) -> Iterator[Record]:
        """Yield the rows of every top-level value."""
        is_first = True
        while character := self._peek():
            if character == "[":
                yield from self._items()
            else:
                line = self._line
                value, size = self._value(MAX_DOCUMENT_CHARACTERS)
                is_alone = is_first and not self._peek()
                rows = self._rows.from_frame(value, is_alone)
                if rows is None:
                    rows = self._wrapped(value, line, note)
                if rows is None:
                    row = RowError(TOO_LARGE) if size > MAX_ROW_CHARACTERS else _attempt(_checked, value)
                    rows = self._rows.from_value(row, line)
                yield from rows
            is_first = False

    def _wrapped(self, value: Any, line: int, note: Callable[[str], None]) -> Iterator[Record] | None:
        """Return the rows of an object that wraps one list of rows, such as {"data": [...]}, or else None."""
        stated = self._data_file.rows_key
        if not isinstance(value, dict) or self._rows.is_row(list(value)):
            return None
        lists = [key for key in ([stated] if stated else _WRAPPERS) if isinstance(value.get(key), list)]
        if len(lists) != 1 or not all(isinstance(item, dict) for item in value[lists[0]]):
            return None
        others = [key for key, other in value.items() if isinstance(other, list) and key not in lists]
        if others and not stated:
            raise self._error(f"it contains the lists {lists[0]} and {others[0]}. Give each its own file", line)
        if shared := [key for key in value if key.lower() in _PROMPTS]:
            raise self._error(f"{shared[0]} stands beside the rows in {lists[0]}. Put it into each row", line)
        if unread := [key for key in value if key not in (*lists, "version", "schema")]:
            note(f"{self._data_file.name}: the rows are those in {lists[0]}. Not read: {join_names(unread)}.")
        return (record for item in value[lists[0]] for record in self._rows.from_value(_attempt(_sized, item), None))

    def _items(self) -> Iterator[Record]:
        """Yield the rows of the list that starts at the current position."""
        self._advance(self._position + 1)
        while self._peek() != "]":
            line = self._line
            yield from self._rows.from_value(_attempt(_checked, self._value(MAX_ROW_CHARACTERS)[0]), line)
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() != "]":
                raise self._error("not valid JSON: expected a comma or the end of the list", self._line)
        self._advance(self._position + 1)

    def _value(self, limit: int) -> tuple[Any, int]:
        """Parse the next value, reading more of the file as needed. Return it and its length in characters."""
        while True:
            buffered = len(self._text) - self._position
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise self._error(TOO_DEEP, self._line) from None
            except json.JSONDecodeError as error:
                is_cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut_off and buffered > limit:
                    raise self._error(f"the value is larger than the limit of {limit >> 20} MiB", self._line) from None
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not (is_cut_off and self._fill(max(min(buffered, limit + 1 - buffered), _CHUNK))):
                    raise self._error(f"not valid JSON: {error.msg.removesuffix(' at')}", line) from None
            except ValueError as error:
                raise self._error(f"not valid JSON: {error}", self._line) from None
            else:
                size = end - self._position
                self._advance(end)
                return value, size

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            if match := _CONTENT.search(self._text, self._position):
                self._advance(match.start())
                return match[0]
            self._advance(len(self._text))
            if not self._fill(_CHUNK):
                return ""

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _fill(self, size: int) -> bool:
        """Drop the parsed text and read up to `size` more characters. Return whether there were any."""
        more = self._file.read(size)
        self._text = self._text[self._position :] + more
        self._position = 0
        require_decoded(self._text, self._data_file, self._line)
        return bool(more)

    def _error(self, what: str, line: int) -> BadInput:
        return BadInput(f"{self._data_file.name} line {line}: {what}.")


def _sized(item: Any) -> Any:
    """Return `item`, or raise RowError if it fails `_checked` or is too large for a row."""
    if len(json.dumps(_checked(item), ensure_ascii=False)) > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LARGE)
    return item
