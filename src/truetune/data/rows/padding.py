"""Detect padding in a tokenised row that no mask marks as padding."""

from typing import Any

import numpy as np

from truetune.data.read.record import UnusableSource
from truetune.data.samples import IGNORE, Ids, Sample


class PaddingCheck:
    """Rejects unmarked padding. Many tokenizers pad with their EOS token, so a single EOS is not padding."""

    def __init__(self, tokenizer: Any) -> None:
        """Read the special token ids. `tokenizer` is None for a model without one, and then no token is padding."""
        self._pad = getattr(tokenizer, "pad_token_id", None)
        self._eos = getattr(tokenizer, "eos_token_id", None)
        self._bos = getattr(tokenizer, "bos_token_id", None)
        self._fillers = {self._pad, self._eos, getattr(tokenizer, "unk_token_id", None)} - {None}
        spelling = str(getattr(tokenizer, "pad_token", "")).lower()
        self._has_dedicated_pad = "pad" in spelling and self._pad not in (self._eos, self._bos)

    def require_none(self, sample: Sample) -> None:
        """Raise Unusable if a sample starts with padding, or ends with padding that is a target.

        Padding at the end is harmless if it is not a target. At the start, the real tokens would attend to it.
        """
        if len(sample) < 2:
            return
        ids = sample.input_ids
        trailing = self._trailing_padding(ids)
        targets = np.count_nonzero(sample.labels[len(ids) - trailing :] != IGNORE)
        if targets:
            raise UnusableSource(
                f"it ends in padding (token {ids[-1]}), and {targets:,} of those tokens would be targets. "
                f"Store rows without padding, or give it the label {IGNORE}"
            )
        first = int(ids[0])
        allowed_repeats = 2 if first == self._bos else 1
        is_padded = _leading_repeats(ids) > allowed_repeats or (first == self._pad and self._has_dedicated_pad)
        if is_padded and first in (self._pad, self._eos):
            raise UnusableSource(f"it begins with padding (token {first}). Store rows without padding")

    def _trailing_padding(self, ids: Ids) -> int:
        """Return how many of the last tokens are padding."""
        last = int(ids[-1])
        repeats = _leading_repeats(ids[::-1])
        follows_eos = repeats < len(ids) and int(ids[-repeats - 1]) == self._eos
        if last == self._eos:
            is_between_texts = repeats == 2 and last == self._bos  # one text ends, and the next begins
            return 0 if is_between_texts else repeats - 1
        if last == self._pad and (self._has_dedicated_pad or follows_eos):
            return repeats
        if repeats > 1 and follows_eos and (last in self._fillers or last == 0):
            return repeats
        if last == self._pad or (last in self._fillers and repeats > 3):
            return repeats - 1
        return 0


def _leading_repeats(ids: Ids) -> int:
    """Return the length of the run of equal tokens at the start."""
    others = np.flatnonzero(ids != ids[0])
    return int(others[0]) if len(others) else len(ids)
