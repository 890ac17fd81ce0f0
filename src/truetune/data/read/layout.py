"""Whether a folder is laid out in splits, judged from the names of its files.

`datasets` takes any file with "training" in its name for the training split, and leaves the others out. Here a name
means a split only where the folder as a whole shows that it does.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_ALSO_TOPICS = ("training", "testing", "evaluation")  # in the name of a file, these often say what it is about
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_NUMBERING = re.compile(r"[-._ \d]|(?<![a-z])(?:of|part|shard|set|split|data)(?![a-z])")


class _Mark(NamedTuple):
    """A split's word in the path of a file."""

    split: str
    word: str
    rest: str  # what else the name says, apart from numbering
    order: tuple[int, bool, bool]  # `datasets` reads a split's files in this order


def split_called(name: str) -> str | None:
    """The split that has this name, give or take a number."""
    return next((mark.split for mark in _marks(name) if not mark.rest), None)


def may_be_a_topic(file: str) -> bool:
    """Whether the split's word in a name may instead say what the file is about, as in dog_training.jsonl."""
    mark = _file_mark(file, is_prose=False)
    return bool(mark and mark.rest and mark.word in _ALSO_TOPICS)


def splits_of(files: Sequence[str], documents: Collection[str]) -> dict[str, list[str]]:
    """The files of each split. A folder that has no splits is all `train`.

    `files` are sorted paths within the folder. `documents` are those of them that hold plain text and not rows.
    """
    shards: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if found := _SHARD.fullmatch(file):
            shards[found[1]].append(file)
    if shards:
        return dict(shards)
    is_prose = 2 * len(documents) > len(files)
    by_folder = {file: _folder_mark(file) for file in files}
    by_name = {file: _file_mark(file, is_prose) for file in files}
    for candidates in (by_folder, by_name):
        marks = {file: mark for file, mark in candidates.items() if mark}
        if marks and _is_layout(list(marks.values()), len(files) - len(marks), is_prose):
            ordered = sorted(marks, key=lambda file: marks[file].order)
            splits = {split: [file for file in ordered if marks[file].split == split] for split in _WORDS}
            return {split: own for split, own in splits.items() if own}
    return {"train": list(files)}


def _is_layout(marks: list[_Mark], unmarked: int, is_prose: bool) -> bool:
    splits = {mark.split for mark in marks}
    alike: dict[str, set[str]] = defaultdict(set)  # such as wiki.train.txt and wiki.test.txt
    for mark in marks:
        if not (mark.rest and mark.word in _ALSO_TOPICS):
            alike[mark.rest].add(mark.split)
    has_pair = any("train" in own and len(own) > 1 for own in alike.values())
    if len(splits) == 1 and not unmarked:  # nothing is left out
        return True
    if is_prose:
        # A handbook may have the folders training/ and testing/ among its others.
        is_meant = not unmarked or any(mark.word == "train" for mark in marks)
        return has_pair and is_meant and unmarked < len(marks)
    if not unmarked or has_pair:
        return True
    return any(not mark.rest and mark.word not in _ALSO_TOPICS for mark in marks)


def _folder_mark(file: str) -> _Mark | None:
    marks = [mark for name in PurePosixPath(file).parts[:-1] for mark in _marks(name)]
    return min(marks, key=lambda mark: bool(mark.rest), default=None)


def _file_mark(file: str, is_prose: bool) -> _Mark | None:
    stem = PurePosixPath(re.sub(r"\.(gz|bz2|xz|zst)$", "", file)).stem
    marks = [mark for mark in _marks(stem) if not (is_prose and mark.word in _ALSO_TOPICS)]
    # In train_test.jsonl the last word names the split.
    last = max(marks, key=lambda mark: stem.lower().rfind(mark.word), default=None)
    return last and last._replace(order=(*last.order[:2], False))


def _marks(name: str) -> list[_Mark]:
    name, marks = name.lower(), []
    for split, words in _WORDS.items():
        for number, word in enumerate(words):
            if found := re.search(rf"(?<![^-._ \d]){word}(?![^-._ \d])", name):
                before, after = name[: found.start()], name[found.end() :]
                rest = _NUMBERING.sub("", f"{before} {after}")
                marks.append(_Mark(split, word, rest, (number, bool(before), bool(after))))
    return marks
