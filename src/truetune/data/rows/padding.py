"""Padding in a tokenised row that nothing marks as padding."""

from typing import Any

import numpy as np

from truetune.data.read.record import Unusable
from truetune.data.samples import IGNORE, Ids, Sample


class Padding:
    """Many tokenizers pad with a token that also ends a text, so one such token by itself is no padding."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is None for a model without one. No token is then known as padding."""
        self._pad, self._end, self._start = (
            getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "eos", "bos")
        )
        self._fillers = {self._pad, self._end, getattr(tokenizer, "unk_token_id", None)} - {None}
        spelling = str(getattr(tokenizer, "pad_token", "")).lower()
        self._only_pads = "pad" in spelling and self._pad not in (self._end, self._start)

    def require_none(self, sample: Sample) -> None:
        """Padding at the end is harmless where it is no target. At the start, the real tokens would attend to it."""
        if len(sample) < 2:
            return
        ids = sample.input_ids
        trailing = self._trailing(ids)
        targets = np.count_nonzero(sample.labels[len(ids) - trailing :] != IGNORE)
        if targets:
            raise Unusable(
                f"it ends in padding (token {ids[-1]}), and {targets:,} of those tokens would be targets. "
                f"Store rows without padding, or give it the label {IGNORE}"
            )
        first, leading = int(ids[0]), _run(ids)
        is_padded = leading > 1 + (first == self._start) or (first == self._pad and self._only_pads)
        if is_padded and first in (self._pad, self._end):
            raise Unusable(f"it begins with padding (token {first}). Store rows without padding")

    def _trailing(self, ids: Ids) -> int:
        """How many of the last tokens are padding."""
        last, run = int(ids[-1]), _run(ids[::-1])
        follows_the_end = run < len(ids) and int(ids[-run - 1]) == self._end
        if last == self._end:
            is_between_texts = run == 2 and last == self._start  # one text ends, and the next begins
            return 0 if is_between_texts else run - 1
        if last == self._pad and (self._only_pads or follows_the_end):
            return run
        if run > 1 and follows_the_end and (last in self._fillers or last == 0):
            return run
        return run - 1 if last == self._pad or (last in self._fillers and run > 3) else 0


def _run(ids: Ids) -> int:
    """How often the first token stands at the start."""
    others = np.flatnonzero(ids != ids[0])
    return int(others[0]) if len(others) else len(ids)
