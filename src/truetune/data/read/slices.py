"""The rows that a split such as `train[:10%]+test` and a `shuffle_seed` select, in the order of `datasets`."""

import pickle
import re
import sys
import tempfile
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

import numpy as np

from truetune.data.read.record import Record
from truetune.data.read.sources import DataFile
from truetune.errors import BadInput, join_names, one_line

# Takes the name of a split, and whether this pass over its rows is only to count them.
Reader = Callable[[str, bool], Iterable[Record]]


def is_sliced(origin: DataFile) -> bool:
    """Whether the source takes anything but one whole split in its own order."""
    return origin.shuffle_seed is not None or origin.split == "all" or bool(re.search(r"[\[+]", origin.split or ""))


def choose_split(origin: DataFile, splits: Collection[str], is_local: bool, wanted: str | None) -> str:
    """By default it is the split that is called as the source's purpose is, or a folder's only one."""
    if (wanted or origin.purpose) in splits:
        return wanted or origin.purpose
    if len(splits) == 1 and not wanted and is_local:
        return next(iter(splits))
    key = f"data.{origin.purpose}"
    raise BadInput(f"{key}: {origin.path} has the splits {join_names(splits, 10)}. Name one in {key}.split.")


def named_splits(origin: DataFile, splits: Collection[str], is_local: bool) -> list[str]:
    """The splits from which the source takes rows."""
    if origin.split == "all":
        return list(splits)
    names = [term.partition("[")[0].strip() for term in (origin.split or "").split("+")]
    return list(dict.fromkeys(choose_split(origin, splits, is_local, name) for name in names))


def shuffled_slice(origin: DataFile) -> tuple[str | None, slice]:
    """The split and its rows. They are taken after the shuffle, so slices under one seed have no row in common."""
    parts = re.fullmatch(r"([^\[+]*)(?:\[(-?\d*):(-?\d*)\])?", (origin.split or "").replace(" ", ""))
    if not parts:
        raise BadInput(f"data.{origin.purpose}: with shuffle_seed, a split is a name and rows, such as train[:1000].")
    start, stop = (int(bound) if bound else None for bound in parts.groups()[1:])
    return parts[1] or None, slice(start, stop)


def selected(origin: DataFile, read: Reader) -> Iterator[Record]:
    splits = list(dict.fromkeys(part.split for part in origin.parts))
    whole = (record for split in splits for record in read(split, False))
    if origin.shuffle_seed is not None:
        yield from _shuffled(whole, origin.shuffle_seed, shuffled_slice(origin)[1])
    elif origin.split in (None, "all"):
        yield from whole
    else:
        yield from _sliced(origin, splits, read)


def _sliced(origin: DataFile, splits: list[str], read: Reader) -> Iterator[Record]:
    import datasets

    sizes = {}
    needs_sizes = bool(re.search("[-%]", str(origin.split)))
    for split in splits:
        sizes[split] = sum(1 for _ in read(split, True)) if needs_sizes else sys.maxsize
    try:
        terms = datasets.ReadInstruction.from_spec(origin.split).to_absolute(sizes)
    except ValueError as error:
        raise BadInput(
            f"data.{origin.purpose}: cannot take {origin.split} of {origin.path}: {one_line(error)}"
        ) from None
    for term in terms:
        yield from islice(read(term.splitname, False), term.from_, term.to)


def _shuffled(records: Iterable[Record], seed: int, rows: slice) -> Iterator[Record]:
    """The records wait in a file without a name, since they may not fit in memory."""
    with tempfile.TemporaryFile() as file:
        starts = array("q")
        for record in records:
            starts.append(file.tell())
            pickle.dump(record, file)
        for number in np.random.default_rng(seed).permutation(len(starts))[rows]:
            file.seek(starts[number])
            yield pickle.load(file)
