"""Read a table that is one JSON object, in the layouts that pandas writes with `to_json` and `to_dict`."""

from collections.abc import Iterable, Iterator
from typing import Any

from truetune.data.read.record import IsHeader, RowError

_MESSAGE_KEYS = {"role", "from", "content", "value"}

Rows = Iterable[dict[str, Any] | RowError]


def frame_rows(value: Any, is_row: IsHeader, is_alone: bool) -> Rows | None:
    """Return the rows in file order, or None if `value` is no such table.

    `is_alone` says that the file contains nothing else. Otherwise only an index of numbers tells a table from a row.
    """
    if type(value) is not dict or not value:
        return None
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:
        return _split(value["columns"], value["data"])
    nested = {key: inner for key, inner in value.items() if type(inner) is dict}
    if len(nested) == len(value):
        return _nested(nested, is_row, is_alone)
    index = _inner_keys(nested)
    if is_alone and index and _are_numbers(index) and is_row(list(nested)):
        # A key beside the columns applies to every row.
        return (value | row for row in _by_column(nested, index))
    if is_alone and _is_by_column(value) and is_row(list(value)):
        return (dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True))
    return None


def _split(names: Any, rows: Any) -> Rows | None:
    """Return the rows of the orient `split`, which has the column names and each row as a list."""
    if type(names) is not list or type(rows) is not list or not all(type(row) is list for row in rows):
        return None
    names = [str(name) for name in names]
    if len(set(names)) < len(names):
        return [RowError(f"two columns are called {max(names, key=names.count)}")] * len(rows)
    return (
        dict(zip(names, row, strict=True))
        if len(row) == len(names)
        else RowError(f"the row has {len(row)} values for {len(names)} columns")
        for row in rows
    )


def _nested(table: dict[str, dict[str, Any]], is_row: IsHeader, is_alone: bool) -> Rows | None:
    """Return the rows of the orients `columns`, which is pandas' default, and `index`."""
    outer = list(table)
    inner = _inner_keys(table)
    if not inner:
        return None
    has_numbers_outside = _are_numbers(outer)
    has_numbers_inside = _are_numbers(inner)
    if has_numbers_outside != has_numbers_inside:
        return _by_column(table, inner) if has_numbers_inside else table.values()
    if not is_alone:
        return None
    if not is_row(outer):
        return table.values() if all(is_row(list(row)) for row in table.values()) else None
    # One row may have objects as its cells too, such as a message each.
    is_rectangle = all(len(cells) == len(inner) for cells in table.values())
    if is_rectangle and len(inner) > 1 and not is_row(inner) and _MESSAGE_KEYS.isdisjoint(inner):
        return _by_column(table, inner)
    return None


def _inner_keys(table: dict[str, dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for cells in table.values() for key in cells))


def _by_column(table: dict[str, dict[str, Any]], index: list[str]) -> Iterator[dict[str, Any]]:
    """Return the rows of a table that maps each column to its cells by index."""
    return ({name: cells.get(key) for name, cells in table.items()} for key in index)


def _are_numbers(keys: list[str]) -> bool:
    return all(key.removeprefix("-").isdecimal() for key in keys)


def _is_by_column(value: dict[str, Any]) -> bool:
    """Return whether these are equally long columns, and not one row's messages or tokens."""
    columns = list(value.values())
    if not all(type(cells) is list and cells and len(cells) == len(columns[0]) for cells in columns):
        return False
    if any(type(cells[0]) is dict and not _MESSAGE_KEYS.isdisjoint(cells[0]) for cells in columns):
        return False
    has_texts_or_lists = any(type(cells[0]) in (str, list) for cells in columns)
    return has_texts_or_lists and type(value.get("input_ids", [[]])[0]) is list
