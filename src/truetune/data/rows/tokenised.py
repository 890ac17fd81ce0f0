"""Rows that are tokenised already. They are trained as given, so nothing in them may be overlooked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from truetune.data.read.record import Empty, RowError, Unusable
from truetune.data.rows import boundaries
from truetune.data.rows.columns import IF_HARMLESS, ColumnMapping, snake_case
from truetune.data.rows.padding import Padding
from truetune.data.rows.values import as_number, as_structure, is_absent
from truetune.data.samples import IGNORE, Sample

# In these masks a 1 is a target, whoever wrote them.
_TARGET_MASK = re.compile(
    r"(completion|assistant|loss|label|target|response|answer|reply|output|action|generation|train|training)s?"
    r"(_tokens?)?_masks?|(loss|token|label)_(weights?|scales?)|weights|trainable"
)
_ABOUT_TARGETS = re.compile(r"mask|loss|weight|train|label|target|ignore|supervis")
_HARMLESS = re.compile(r"special_tokens_mask|(labels?|targets?)_(names?|texts?)")
_PROMPT_LENGTH = re.compile(
    r"(prompt|source|prefix|context)_(len|length)|(answer|response|completion)_(start(_idx)?|len|length)"
)
_PROMPT_IDS = re.compile(r"(prompt|source|prefix|context)(_input|_token)?_(ids|tokens)")


@dataclass(frozen=True)
class Packed(Sample):
    """A row that holds several samples."""

    starts: tuple[int, ...] = ()

    def parts(self) -> list[Sample]:
        spans = [slice(start, end) for start, end in pairwise([*self.starts, len(self)])]
        return [Sample(self.input_ids[span], self.labels[span]) for span in spans]

    def trained(self, remarks: set[str]) -> list[Sample]:
        """The samples that have a target."""
        parts = self.parts()
        kept = [part for part in parts if part.targets]
        if not kept:
            raise Empty("no token is a target")
        if len(kept) < len(parts):
            remarks.add("some of its packed samples are dropped: they have no target")
        return kept


def is_read(name: str, value: Any) -> bool:
    """Whether a column is obeyed, beside those that have a role."""
    return bool(_TARGET_MASK.fullmatch(snake_case(name))) or (
        boundaries.is_marker(snake_case(name)) and _is_list(value)
    )


def about_the_row(row: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Return those columns that hold one value for the whole row. They are judged as in rows of any other shape."""
    return [name for name in names if not _is_list(row[name])]


def read_tokenised(
    row: Mapping[str, Any], reading: ColumnMapping, values: Mapping[str, Any], padding: Padding
) -> Sample:
    """`values` holds the columns that have a role."""
    ids = [] if is_absent(values["input_ids"]) else _numbers(values["input_ids"], "input_ids")
    with_roles = {reading.paths[role][0] for role in ("input_ids", "labels") if role in values}
    others = {name: value for name, value in row.items() if name not in with_roles}
    if "labels" not in values and any(snake_case(name) == "labels" for name in others):
        values = {**values, "labels": None}  # a null has no role
    labels = _labels(ids, values, others)
    tokens = [*ids, *(label for label in labels if label != IGNORE)]
    if tokens and not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise RowError(f"token id {min(tokens) if min(tokens) < 0 else max(tokens)} is outside the model's vocabulary")

    markers = {
        snake_case(name): as_structure(value, list, name)
        for name, value in others.items()
        if boundaries.is_marker(snake_case(name)) and _is_list(value)
    }
    if _marks_the_reply(markers.get("segment_ids"), labels):
        del markers["segment_ids"]
    packed = Packed(np.array(ids, np.int32), np.array(labels, np.int32), starts=boundaries.starts(markers, len(ids)))
    parts = packed.parts()
    _require_unshifted(packed)
    _require_no_filler(packed)
    for part in parts:
        padding.require_none(part)
    return packed if len(parts) > 1 else parts[0]


def _marks_the_reply(segments: list[Any] | None, labels: list[int]) -> bool:
    """As for BERT, segments 0 and 1 may be a prompt and its reply, which are one sample."""
    return segments == [int(label != IGNORE) for label in labels]


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _numbers(value: Any, name: str) -> list[int]:
    numbers = as_structure(value, list, name)
    if not set(map(type, numbers)) <= {int}:
        raise RowError(f"{name} must hold whole numbers only")
    return numbers


def _require_aligned(numbers: Sequence[Any], ids: Sequence[int], name: str) -> None:
    if len(numbers) != len(ids):
        raise RowError(f"it has {len(ids)} input_ids but {len(numbers)} values in {name}")


def _labels(ids: list[int], values: Mapping[str, Any], others: Mapping[str, Any]) -> list[int]:
    """A token is a target only where its label and every mask say so."""
    masks = {name: value for name, value in others.items() if _TARGET_MASK.fullmatch(snake_case(name))}
    given = labels = ids
    if not is_absent(values.get("labels")):
        given = labels = _numbers(values["labels"], "labels")
        _require_aligned(labels, ids, "labels")
    for name, value in masks.items():
        if _is_list(value):
            labels = [label if kept else IGNORE for label, kept in zip(labels, _mask(value, ids, name), strict=True)]
        elif not is_absent(value):
            _require_whole_weight(name, value)

    has_context = IGNORE in labels[1:]
    deciding = {**masks, "labels": values["labels"]} if "labels" in values else masks
    for name, value in deciding.items():
        # Where rows with different columns were stored together, each has the others' columns as nulls.
        if is_absent(value) and not (value is None and has_context):
            raise RowError(f"its {name} is empty or null, so nothing says which tokens are targets")
    for name, value in others.items():
        if name not in masks and not boundaries.is_marker(snake_case(name)) and not is_absent(value):
            _require_harmless(name, value, given, labels)
    return labels


def _mask(value: Any, ids: list[int], name: str) -> list[Any]:
    mask = as_structure(value, list, name)
    _require_aligned(mask, ids, name)
    if not all(entry in (0, 1) for entry in mask):
        raise RowError(f"{name} must hold only 0 and 1: a token is a target or it is not")
    return mask


def _require_whole_weight(name: str, value: Any) -> None:
    """For a mask or a weight that is one value for the whole row."""
    if as_number(value) == 0:
        raise Empty(f"its column {name} says that it is not to be trained")
    if as_number(value) != 1:
        raise RowError(f"its {name} must be 0 or 1, not {str(value)[:40]}")


def _require_harmless(name: str, value: Any, given: list[int], labels: list[int]) -> None:
    """Refuses any other column that may say what to train. `given` are the labels before the masks."""
    plain = snake_case(name)
    is_length = _PROMPT_LENGTH.fullmatch(plain) and 1 < (as_number(value) or 0) < len(labels)
    if (is_length or (_PROMPT_IDS.fullmatch(plain) and _is_list(value) and value)) and IGNORE not in labels:
        raise Unusable(
            f"its {name} marks a prompt, but every token is a target. Give it labels or a loss_mask. {IF_HARMLESS}"
        )
    if not _is_list(value) or not _ABOUT_TARGETS.search(plain) or _HARMLESS.fullmatch(plain):
        return
    try:
        entries = as_structure(value, list, name)
    except RowError:
        return
    is_by_token = len(entries) == len(labels) and all(isinstance(entry, int | float) for entry in entries)
    if not is_by_token and "mask" not in plain and "loss" not in plain:
        return
    if entries in (given, labels) or (plain.startswith("pad") and is_by_token and len(set(entries)) == 1):
        return
    if is_by_token and set(entries) <= {0, 1} and _agrees(entries, labels):
        return
    raise Unusable(
        f"its column {name} may say which tokens to train, in a way that is not known. If it holds labels, name it in "
        f"data.columns.labels. If a 1 in it is a target, call it loss_mask. {IF_HARMLESS}"
    )


def _agrees(mask: list[Any], labels: list[int]) -> bool:
    """Whether a mask of unknown meaning only repeats what the labels say, or leaves out nothing."""
    targets, marked = [label != IGNORE for label in labels[1:]], [bool(entry) for entry in mask[1:]]
    return all(mask) or (not all(targets) and marked in (targets, [not target for target in targets]))


def _require_unshifted(sample: Sample) -> None:
    ids, labels = sample.input_ids, sample.labels
    own = np.count_nonzero(labels == ids)
    for which, moved, compared in (("next", labels[:-1], ids[1:]), ("previous", labels[1:], ids[:-1])):
        matches = np.count_nonzero(moved == compared)
        if matches > own and 2 * matches > np.count_nonzero(moved != IGNORE):
            raise Unusable(
                f"its labels are shifted already: each is the id of the {which} token. Training shifts them itself, "
                "as transformers does, so store each label in the place of its own token"
            )


def _require_no_filler(sample: Sample) -> None:
    """Refuse labels that are a mask, or in which 0 stands for a token that is no target."""
    others = sample.labels[(sample.labels != sample.input_ids) & (sample.labels != IGNORE)]
    if len(others) > 1 and others.max() <= 1:
        raise Unusable(
            f"its labels hold 0 or 1 in the place of other tokens, so the model would learn to write those ids. "
            f"Give a token that is no target the label {IGNORE}, or call a mask loss_mask"
        )
