"""Parquet, Arrow, and whatever the `datasets` library loads.

These formats give all rows one schema, and fill the gaps with nulls. A field that was null cannot be told from one
that was absent, so both are read as absent.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from truetune.data import cache
from truetune.data.read.record import MAX_ROW_CHARACTERS, TOO_LARGE, Record, RowError
from truetune.data.read.slices import choose_split, shuffled_slice
from truetune.data.read.sources import DataFile
from truetune.data.read.text import open_bytes
from truetune.errors import BadInput, one_line

_BATCH_ROWS = 256


def read_columnar(origin: DataFile) -> Iterator[Record]:
    if origin.format == "dataset":
        dataset = load_dataset(origin)
        if dataset.info.builder_name == "csv" and not is_saved(origin):  # its card has options for pandas' parser
            dataset = load_dataset(origin, dataset.column_names)
        tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
        yield from _records(batch for table in tables for batch in table.to_batches())
        return
    with open_bytes(origin.path) as file:
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        try:
            if origin.format == "parquet":
                yield from _records(pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS))
            elif is_random_access:
                reader = pyarrow.ipc.open_file(file)
                yield from _records(map(reader.get_batch, range(reader.num_record_batches)))
            else:
                yield from _records(pyarrow.ipc.open_stream(file))
        except pyarrow.ArrowException as error:
            raise BadInput(f"{origin.name} cannot be read as {origin.format.title()}: {one_line(error)}") from None


def load_dataset(origin: DataFile, text_columns: Sequence[str] = ()) -> Any:
    """The split that `origin` names, as `datasets` loads it. `text_columns` keeps it from guessing types in CSV."""
    if origin.shuffle_seed is not None:
        split, rows = shuffled_slice(origin)
        whole = load_dataset(replace(origin, split=split, shuffle_seed=None), text_columns)
        shuffled = whole.shuffle(origin.shuffle_seed, keep_in_memory=True)
        return shuffled.select(range(len(whole))[rows], keep_in_memory=True)
    import datasets

    path, subset, split, purpose = origin.path, origin.subset, origin.split, origin.purpose
    saved = is_saved(origin)
    if saved and subset:
        raise BadInput(f"data.{purpose}: {path} was written by save_to_disk, so it has no subsets.")
    options: dict[str, Any] = {"split": split, "cache_dir": own_cache(origin)}
    if text_columns:
        features = datasets.Features({name: datasets.Value("string") for name in text_columns})
        options |= {"features": features, "na_filter": False}
    try:
        found = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, subset, **options)
    except Exception as error:
        raise cannot_load(origin, error) from None
    if not isinstance(found, dict):
        if saved and split:
            raise BadInput(f"data.{purpose}: {path} is a single split already. Remove `split`.")
        return found
    return found[choose_split(origin, found, Path(path).exists(), split)]


def own_cache(origin: DataFile) -> str | None:
    """Where `datasets` keeps its copy of a folder's data. Its usual cache can be read by other users."""
    return str(cache.private_home() / "datasets") if Path(origin.path).exists() and not is_saved(origin) else None


def cannot_load(origin: DataFile, error: Exception) -> BadInput:
    what = "cannot be loaded" if Path(origin.path).exists() else "is no file or folder, and the hub did not supply it"
    return BadInput(f"data.{origin.purpose}: {origin.path} {what}: {one_line(error.__cause__ or error)}")


def is_saved(origin: DataFile) -> bool:
    return any(Path(origin.path, name).exists() for name in ("state.json", "dataset_dict.json"))


def _records(batches: Iterable[Any]) -> Iterator[Record]:
    for batch in map(_shortest_floats, batches):
        for start in range(0, len(batch), _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            if rows.nbytes <= MAX_ROW_CHARACTERS:
                yield from (Record(_plain(row, is_top=True)) for row in rows.to_pylist())
                continue
            for row in (rows.slice(number, 1) for number in range(len(rows))):
                is_small = row.nbytes <= MAX_ROW_CHARACTERS
                yield Record(_plain(row.to_pylist()[0], is_top=True) if is_small else RowError(TOO_LARGE))


def _shortest_floats(batch: Any) -> Any:
    """0.1 in 32 bits would otherwise be spelt 0.10000000149011612."""
    columns = [c.cast("string").cast("double") if c.type == pyarrow.float32() else c for c in batch.columns]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


def _plain(value: Any, is_top: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None or is_top}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        # A map column comes as pairs.
        return _plain(dict(value)) if isinstance(value[0], tuple) else [_plain(item) for item in value]
    return value
