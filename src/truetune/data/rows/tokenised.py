"""Read rows that are already tokenised. They are trained as given, so no column that marks targets may be ignored."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from truetune.data.read.record import Empty, RowError, UnusableSource
from truetune.data.rows import boundaries
from truetune.data.rows.columns import IGNORE_COLUMNS_HINT, ColumnMapping, snake_case
from truetune.data.rows.padding import PaddingCheck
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
    """A row that contains several samples. `starts` has the index of each sample's first token."""

    starts: tuple[int, ...] = ()

    def parts(self) -> list[Sample]:
        """Return every sample in the row."""
        spans = [slice(start, end) for start, end in pairwise([*self.starts, len(self)])]
        return [Sample(self.input_ids[span], self.labels[span]) for span in spans]

    def trained(self, remarks: set[str]) -> list[Sample]:
        """Return the samples that have a target. Dropping any other adds a note to `remarks`."""
        parts = self.parts()
        kept = [part for part in parts if part.targets]
        if not kept:
            raise Empty("no token is a target")
        if len(kept) < len(parts):
            remarks.add("some of its packed samples are dropped: they have no target")
        return kept


def is_read(name: str, value: Any) -> bool:
    """Return whether a column without a role is still used, as a loss mask or as sample boundaries."""
    if _TARGET_MASK.fullmatch(snake_case(name)):
        return True
    return boundaries.is_marker(snake_case(name)) and _is_list(value)


def scalar_columns(row: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Return the columns that have one value for the whole row. They are checked as in any other row format."""
    return [name for name in names if not _is_list(row[name])]


def read_tokenised(
    row: Mapping[str, Any], mapping: ColumnMapping, values: Mapping[str, Any], padding: PaddingCheck
) -> Sample:
    """Check a tokenised row and return its sample, which is a Packed if the row contains several.

    `values` has the row's value for each role.
    """
    ids = [] if is_absent(values["input_ids"]) else _numbers(values["input_ids"], "input_ids")
    with_roles = {mapping.paths[role][0] for role in ("input_ids", "labels") if role in values}
    others = {name: value for name, value in row.items() if name not in with_roles}
    if "labels" not in values and any(snake_case(name) == "labels" for name in others):
        values = {**values, "labels": None}  # a null has no role
    labels = _labels(ids, values, others)
    tokens = [*ids, *(label for label in labels if label != IGNORE)]
    if tokens and not 0 <= min(tokens) <= max(tokens) < 2**31:
        invalid = min(tokens) if min(tokens) < 0 else max(tokens)
        raise RowError(f"token id {invalid} is outside the model's vocabulary")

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
    """Return whether segments 0 and 1 are the prompt and the reply of one sample, as they may be for BERT."""
    return segments == [int(label != IGNORE) for label in labels]


def _is_list(value: Any) -> bool:
    """Return whether a value is a list, or text that starts like one."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _numbers(value: Any, name: str) -> list[int]:
    numbers = as_structure(value, list, name)
    if not set(map(type, numbers)) <= {int}:
        raise RowError(f"{name} must contain whole numbers only")
    return numbers


def _require_aligned(numbers: Sequence[Any], ids: Sequence[int], name: str) -> None:
    if len(numbers) != len(ids):
        raise RowError(f"it has {len(ids)} input_ids but {len(numbers)} values in {name}")


def _labels(ids: list[int], values: Mapping[str, Any], others: Mapping[str, Any]) -> list[int]:
    """Return the labels with every mask applied: a token is a target only where its label and all masks say so."""
    masks = {name: value for name, value in others.items() if _TARGET_MASK.fullmatch(snake_case(name))}
    if is_absent(values.get("labels")):
        unmasked = ids
    else:
        unmasked = _numbers(values["labels"], "labels")
        _require_aligned(unmasked, ids, "labels")
    labels = unmasked
    for name, value in masks.items():
        if _is_list(value):
            labels = [label if kept else IGNORE for label, kept in zip(labels, _mask(value, ids, name), strict=True)]
        elif not is_absent(value):
            _require_unit_weight(name, value)

    has_context = IGNORE in labels[1:]
    target_columns = {**masks, "labels": values["labels"]} if "labels" in values else masks
    for name, value in target_columns.items():
        # Where rows with different columns were stored together, each has the others' columns as nulls.
        if is_absent(value) and not (value is None and has_context):
            raise RowError(f"its {name} is empty or null, so nothing says which tokens are targets")
    for name, value in others.items():
        if name not in masks and not boundaries.is_marker(snake_case(name)) and not is_absent(value):
            _require_harmless(name, value, unmasked, labels)
    return labels


def _mask(value: Any, ids: list[int], name: str) -> list[Any]:
    """Return a mask column as a list with a 0 or a 1 for each token."""
    mask = as_structure(value, list, name)
    _require_aligned(mask, ids, name)
    if not all(entry in (0, 1) for entry in mask):
        raise RowError(f"{name} must contain only 0 and 1: a token is a target or it is not")
    return mask


def _require_unit_weight(name: str, value: Any) -> None:
    """Raise unless a mask or a weight that is one value for the whole row is 1. A 0 raises Empty."""
    if as_number(value) == 0:
        raise Empty(f"its column {name} says that it is not to be trained")
    if as_number(value) != 1:
        raise RowError(f"its {name} must be 0 or 1, not {str(value)[:40]}")


def _require_harmless(name: str, value: Any, unmasked: list[int], labels: list[int]) -> None:
    """Reject an unused column that may say which tokens to train. `unmasked` are the labels before any mask."""
    snake_name = snake_case(name)
    is_prompt_length = _PROMPT_LENGTH.fullmatch(snake_name) and 1 < (as_number(value) or 0) < len(labels)
    is_prompt_ids = _PROMPT_IDS.fullmatch(snake_name) and _is_list(value) and value
    if (is_prompt_length or is_prompt_ids) and IGNORE not in labels:
        raise UnusableSource(
            f"its {name} marks a prompt, but every token is a target. Give it labels or a loss_mask. "
            f"{IGNORE_COLUMNS_HINT}"
        )
    if not _is_list(value) or not _ABOUT_TARGETS.search(snake_name) or _HARMLESS.fullmatch(snake_name):
        return
    try:
        entries = as_structure(value, list, name)
    except RowError:
        return
    is_per_token = len(entries) == len(labels) and all(isinstance(entry, int | float) for entry in entries)
    if not is_per_token and "mask" not in snake_name and "loss" not in snake_name:
        return
    if entries in (unmasked, labels) or (snake_name.startswith("pad") and is_per_token and len(set(entries)) == 1):
        return
    if is_per_token and set(entries) <= {0, 1} and _agrees(entries, labels):
        return
    raise UnusableSource(
        f"its column {name} may say which tokens to train, in an unknown way. If it contains labels, name it in "
        f"data.columns.labels. If a 1 in it is a target, call it loss_mask. {IGNORE_COLUMNS_HINT}"
    )


def _agrees(mask: list[Any], labels: list[int]) -> bool:
    """Return whether a mask of unknown meaning masks nothing, or only repeats the labels or their inverse."""
    targets = [label != IGNORE for label in labels[1:]]
    marked = [bool(entry) for entry in mask[1:]]
    return all(mask) or (not all(targets) and marked in (targets, [not target for target in targets]))


def _require_unshifted(sample: Sample) -> None:
    """Reject labels that match the next or the previous token better than their own."""
    ids = sample.input_ids
    labels = sample.labels
    unshifted_matches = np.count_nonzero(labels == ids)
    for direction, shifted_labels, shifted_ids in (("next", labels[:-1], ids[1:]), ("previous", labels[1:], ids[:-1])):
        matches = np.count_nonzero(shifted_labels == shifted_ids)
        if matches > unshifted_matches and 2 * matches > np.count_nonzero(shifted_labels != IGNORE):
            raise UnusableSource(
                f"its labels are shifted already: each is the id of the {direction} token. Training shifts them "
                "itself, as transformers does, so store each label at the position of its own token"
            )


def _require_no_filler(sample: Sample) -> None:
    """Reject labels that are really a mask, or that use 0 for a token that is not a target."""
    mismatched = sample.labels[(sample.labels != sample.input_ids) & (sample.labels != IGNORE)]
    if len(mismatched) > 1 and mismatched.max() <= 1:
        raise UnusableSource(
            f"its labels contain 0 or 1 in the place of other tokens, so the model would learn to write those ids. "
            f"Give a token that is not a target the label {IGNORE}, or call a mask loss_mask"
        )
