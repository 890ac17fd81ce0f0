"""Decide from its file names whether a folder is laid out in splits.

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


class _SplitWord(NamedTuple):
    """A word in a file's path that names a split, such as `dev`."""

    split: str
    word: str
    remainder: str  # what else the name says, apart from numbering
    order: tuple[int, bool, bool]  # `datasets` reads a split's files in this order


def split_called(name: str) -> str | None:
    """Return the split that `name` means, ignoring any numbering, or None."""
    return next((hit.split for hit in _split_words(name) if not hit.remainder), None)


def may_be_a_topic(file: str) -> bool:
    """Return whether the split word in a file name may instead be its topic, as in dog_training.jsonl."""
    hit = _word_in_name(file, is_prose=False)
    return bool(hit and hit.remainder and hit.word in _ALSO_TOPICS)


def splits_of(files: Sequence[str], documents: Collection[str]) -> dict[str, list[str]]:
    """Return the files of each split. In a folder without splits, all files are `train`.

    `files` are sorted paths within the folder. `documents` are those of them that contain plain text and not rows.
    """
    shards: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file):
            shards[shard[1]].append(file)
    if shards:
        return dict(shards)
    is_prose = 2 * len(documents) > len(files)
    by_folder = {file: _word_in_folders(file) for file in files}
    by_name = {file: _word_in_name(file, is_prose) for file in files}
    for candidates in (by_folder, by_name):
        hits = {file: hit for file, hit in candidates.items() if hit}
        if hits and _is_layout(list(hits.values()), len(files) - len(hits), is_prose):
            ordered = sorted(hits, key=lambda file: hits[file].order)
            splits = {split: [file for file in ordered if hits[file].split == split] for split in _WORDS}
            return {split: members for split, members in splits.items() if members}
    return {"train": list(files)}


def _is_layout(hits: list[_SplitWord], unmarked: int, is_prose: bool) -> bool:
    """Return whether the split words in a folder really mean splits.

    `unmarked` is the number of files without such a word. `is_prose` says that most files are plain text.
    """
    splits = {hit.split for hit in hits}
    splits_by_remainder: dict[str, set[str]] = defaultdict(set)  # such as wiki.train.txt and wiki.test.txt
    for hit in hits:
        if not (hit.remainder and hit.word in _ALSO_TOPICS):
            splits_by_remainder[hit.remainder].add(hit.split)
    has_pair = any("train" in paired and len(paired) > 1 for paired in splits_by_remainder.values())
    if len(splits) == 1 and not unmarked:  # nothing is left out
        return True
    if is_prose:
        # A handbook may have the folders training/ and testing/ among its others.
        is_meant = not unmarked or any(hit.word == "train" for hit in hits)
        return has_pair and is_meant and unmarked < len(hits)
    if not unmarked or has_pair:
        return True
    return any(not hit.remainder and hit.word not in _ALSO_TOPICS for hit in hits)


def _word_in_folders(file: str) -> _SplitWord | None:
    """Return the split word in the folders of a path, preferring a folder whose name says nothing else."""
    hits = [hit for name in PurePosixPath(file).parts[:-1] for hit in _split_words(name)]
    return min(hits, key=lambda hit: bool(hit.remainder), default=None)


def _word_in_name(file: str, is_prose: bool) -> _SplitWord | None:
    """Return the split word in a file's name, or None."""
    stem = PurePosixPath(re.sub(r"\.(gz|bz2|xz|zst)$", "", file)).stem
    hits = [hit for hit in _split_words(stem) if not (is_prose and hit.word in _ALSO_TOPICS)]
    # In train_test.jsonl the last word names the split.
    last = max(hits, key=lambda hit: stem.lower().rfind(hit.word), default=None)
    if last is None:
        return None
    return last._replace(order=(*last.order[:2], False))


def _split_words(name: str) -> list[_SplitWord]:
    """Return all split words in the name of a file or a folder."""
    name = name.lower()
    hits = []
    for split, words in _WORDS.items():
        for number, word in enumerate(words):
            if match := re.search(rf"(?<![^-._ \d]){word}(?![^-._ \d])", name):
                before = name[: match.start()]
                after = name[match.end() :]
                remainder = _NUMBERING.sub("", f"{before} {after}")
                hits.append(_SplitWord(split, word, remainder, (number, bool(before), bool(after))))
    return hits
