"""JSON and JSON Lines. Each row is read as written: nothing is added to it, and no row shapes another."""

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

MAX_DOCUMENT_CHARACTERS = 256 << 20  # of one object that holds all rows, as SQuAD's files do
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
    found = dict(pairs)
    if len(found) < len(pairs):
        found[_REPEATED] = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return found


_REPEATED = "\0repeated"
_DECODER = json.JSONDecoder(parse_float=_decimal, object_pairs_hook=_object)


def parse(text: str) -> Any:
    """One JSON value, from a line or a cell."""
    try:
        return _checked(_DECODER.decode(text))
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}") from None
    except ValueError as error:
        raise RowError(f"not valid JSON: {error}") from None


def _checked(value: Any) -> Any:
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
        if not (level := below):
            return value
    raise RowError(TOO_DEEP)


def read_json(origin: DataFile, is_row: IsHeader, note: Callable[[str], None]) -> Iterator[Record]:
    """The content decides between the two: people mix up the endings. `is_row` knows the keys of a row."""
    with open_text(origin) as file:
        start = file.read(_CHUNK).lstrip()
    first, _, rest = start.partition("\n")
    opens_document = first.strip() == "{" or first.startswith("[")
    value, second = (_attempt(parse, line) for line in (first, rest.lstrip().partition("\n")[0]))
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}
    # A first line that is broken does not make a document: its rows would be indented, or end in a comma.
    is_broken = len(first.strip()) > 1 and rest.lstrip("\n")[:1] == first[:1] and isinstance(second, dict | list)
    is_by_line = is_chat or is_broken or (rest.strip() and isinstance(value, dict | list))
    rows = _Rows(is_row)
    with open_text(origin) as file:
        if is_by_line or (origin.format == "jsonl" and not opens_document):
            for number, text in lines(file, origin):
                if isinstance(text, RowError):
                    yield Record(text, number)
                elif text.strip():
                    value = _attempt(parse, text.strip())
                    yield from rows.of_frame(value, is_alone=False) or rows.of(value, number)
        else:
            yield from _Document(file, origin, rows).records(note)
    if rows.without_questions:
        places = rows.without_questions
        note(
            f"{origin.name}: no row comes from {count(len(places), 'passage')} without a question: "
            f"{join_names(places)}."
        )


def _attempt(function: Any, argument: Any) -> Any:
    try:
        return function(argument)
    except RowError as fault:
        return fault


class _Rows:
    """The rows in a JSON value, which is mostly one row."""

    def __init__(self, is_row: IsHeader) -> None:
        self.is_row = is_row
        self.without_questions: list[str] = []
        self._articles = 0

    def of(self, value: Any, line: int | None) -> Iterator[Record]:
        """An article in SQuAD's nested form is one record for each of its questions."""
        if not (type(value) is dict and type(value.get("paragraphs")) is list) or self.is_row(list(value)):
            yield Record(value, line)
            return
        self._articles += 1
        article = f"article {self._articles}" + (f" ({str(value['title'])[:40]})" if value.get("title") else "")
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

    def of_frame(self, value: Any, is_alone: bool) -> Iterator[Record] | None:
        """None unless the value is a whole table."""
        rows = frame_rows(value, self.is_row, is_alone)
        if rows is None:
            return None
        checked = _attempt(_checked, value)
        if isinstance(checked, RowError):  # an index that repeats would lose rows
            return iter([Record(checked)])
        return (Record(row if isinstance(row, RowError) else _attempt(_sized, row)) for row in rows)


class _Document:
    """Top-level values one after another. The items of a list are read one at a time, however long it is."""

    def __init__(self, file: TextIO, origin: DataFile, rows: _Rows) -> None:
        self._file, self._origin, self._rows = file, origin, rows
        self._text, self._place, self._line = "", 0, 1

    def records(self, note: Callable[[str], None]) -> Iterator[Record]:
        is_first = True
        while character := self._peek():
            if character == "[":
                yield from self._items()
            else:
                line = self._line
                value, size = self._value(MAX_DOCUMENT_CHARACTERS)
                is_alone = is_first and not self._peek()
                rows = self._rows.of_frame(value, is_alone) or self._wrapped(value, line, note)
                if rows is None:
                    row = RowError(TOO_LARGE) if size > MAX_ROW_CHARACTERS else _attempt(_checked, value)
                    rows = self._rows.of(row, line)
                yield from rows
            is_first = False

    def _wrapped(self, value: Any, line: int, note: Callable[[str], None]) -> Iterator[Record] | None:
        """None unless the value is an object around one list of rows."""
        stated = self._origin.rows_key
        if not isinstance(value, dict) or self._rows.is_row(list(value)):
            return None
        lists = [key for key in ([stated] if stated else _WRAPPERS) if isinstance(value.get(key), list)]
        if len(lists) != 1 or not all(isinstance(item, dict) for item in value[lists[0]]):
            return None
        others = [key for key, other in value.items() if isinstance(other, list) and key not in lists]
        if others and not stated:
            raise self._error(f"it holds the lists {lists[0]} and {others[0]}. Give each its own file", line)
        if shared := [key for key in value if key.lower() in _PROMPTS]:
            raise self._error(f"{shared[0]} stands beside the rows in {lists[0]}. Put it into each row", line)
        if unread := [key for key in value if key not in (*lists, "version", "schema")]:
            note(f"{self._origin.name}: the rows are those in {lists[0]}. Not read: {join_names(unread)}.")
        return (record for item in value[lists[0]] for record in self._rows.of(_attempt(_sized, item), None))

    def _items(self) -> Iterator[Record]:
        self._advance(self._place + 1)
        while self._peek() != "]":
            line = self._line
            yield from self._rows.of(_attempt(_checked, self._value(MAX_ROW_CHARACTERS)[0]), line)
            if self._peek() == ",":
                self._advance(self._place + 1)
            elif self._peek() != "]":
                raise self._error("not valid JSON: expected a comma or the end of the list", self._line)
        self._advance(self._place + 1)

    def _value(self, limit: int) -> tuple[Any, int]:
        while True:
            held = len(self._text) - self._place
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except RecursionError:
                raise self._error(TOO_DEEP, self._line) from None
            except json.JSONDecodeError as error:
                is_cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut_off and held > limit:
                    raise self._error(f"the value is larger than the limit of {limit >> 20} MiB", self._line) from None
                line = self._line + self._text.count("\n", self._place, error.pos)
                if not (is_cut_off and self._fill(max(min(held, limit + 1 - held), _CHUNK))):
                    raise self._error(f"not valid JSON: {error.msg.removesuffix(' at')}", line) from None
            except ValueError as error:
                raise self._error(f"not valid JSON: {error}", self._line) from None
            else:
                size = end - self._place
                self._advance(end)
                return value, size

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _CONTENT.search(self._text, self._place)):
            self._advance(len(self._text))
            if not self._fill(_CHUNK):
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _fill(self, size: int) -> bool:
        more = self._file.read(size)
        self._text, self._place = self._text[self._place :] + more, 0
        require_decoded(self._text, self._origin, self._line)
        return bool(more)

    def _error(self, what: str, line: int) -> BadInput:
        return BadInput(f"{self._origin.name} line {line}: {what}.")


def _sized(item: Any) -> Any:
    if len(json.dumps(_checked(item), ensure_ascii=False)) > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LARGE)
    return item
