"""Tokens for a chat's turns: each prompt exactly as inference tokenises it, then its reply.

A tokenizer never merges across a control token. So text that follows one can be tokenised by itself, with that
token in front as an anchor, and a chat costs its length once however many turns it has.
"""

import re
from collections.abc import Generator, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from truetune.data.chat.turns import Turn, prompts, require_few_characters
from truetune.data.read.record import RowError
from truetune.data.samples import IGNORE, Sample

_BATCH_CHARACTERS = 1 << 22
_SEAM_WITHIN = 200  # characters from a prompt's end

# Asks for texts to be tokenised, so that those of many rows can go into one batch, and returns the row's samples.
Encoding = Generator[list[str], list[list[int]], list[Sample]]


class _Piece(NamedTuple):
    anchor: str  # the previous reply's stop token, if the prompt continues that reply
    gap: str  # the rest of the prompt
    seam: str  # the prompt from its last control token on
    reply: str
    stop: str
    length: int  # of the whole prompt


class Encoder:
    def __init__(self, tokenizer: Any, controls: re.Pattern[str]) -> None:
        self._tokenizer, self._controls = tokenizer, controls
        self._encode_seam = lru_cache(256)(self._encode)
        self._is_anchor = cache(self._splits)
        self._id = cache(tokenizer.convert_tokens_to_ids)
        self.stop_ids: set[int] = set()

    def chat(self, turns: Sequence[Turn], opens: bool) -> Encoding:
        """One sample for as long as each prompt continues the sample before it, token for token.

        With `opens`, each begins with what the tokenizer puts before any text.
        """
        pieces = list(self._pieces(turns))
        encoded = yield [text for piece in pieces for text in (piece.anchor + piece.gap, piece.seam + piece.reply)]
        gaps, joints = encoded[::2], encoded[1::2]
        seams = [
            gap if piece.seam == piece.anchor + piece.gap else self._encode_seam(piece.seam)
            for piece, gap in zip(pieces, gaps, strict=True)
        ]
        # Where a reply's first token would merge with its prompt, later prompts have other tokens for that reply.
        natural = [joint[: len(seam)] == seam for seam, joint in zip(seams, joints, strict=True)]
        continued = [bool(piece.anchor) and natural[number - 1] for number, piece in enumerate(pieces)]
        require_few_characters(sum(piece.length for piece, own in zip(pieces, continued, strict=True) if not own))
        samples: list[tuple[list[int], list[int]]] = []
        text = ""
        for piece, gap, joint, seam, is_natural, continues in zip(
            pieces, gaps, joints, seams, natural, continued, strict=True
        ):
            text = (text if piece.anchor else "") + piece.gap
            if continues:
                prompt = gap[1:]
            else:
                prompt = (self._start if opens else []) + (self._encode(text) if piece.anchor else gap)
                samples.append(([], []))
            reply = joint[len(seam) :] if is_natural else self._apart(seam, piece.reply, joint)
            if not reply or reply[-1] != self._id(piece.stop):
                raise RowError(f"the tokenizer does not keep {piece.stop} as one token at the end of the reply")
            self.stop_ids.add(reply[-1])
            samples[-1][0].extend(prompt + reply)
            samples[-1][1].extend([IGNORE] * len(prompt) + reply)
            text += piece.reply
        return [Sample(np.array(ids, np.int32), np.array(labels, np.int32)) for ids, labels in samples]

    def continuation(self, prompt: str, completion: str, is_apart: bool) -> Encoding:
        """Without a template: the tokenizer's own start, the two texts, and the end-of-text token."""
        first, rest = yield [prompt, completion if is_apart else prompt + completion]
        if not is_apart:
            rest = rest[len(first) :] if rest[: len(first)] == first else self._apart(first, completion, rest)
        start = self._start_before(first or rest)
        ids = [*start, *first, *self._ended(rest)]
        labels = [IGNORE] * (len(start) + len(first)) + self._ended(rest)
        return [Sample(np.array(ids, np.int32), np.array(labels, np.int32))]

    def passage(self, text: str, is_first: bool, is_last: bool) -> Encoding:
        (body,) = yield [text]
        start = self._start_before(body) if is_first else []
        ids = np.array([*start, *(self._ended(body) if is_last else body)], np.int32)
        return [Sample(ids, ids)]

    def _pieces(self, turns: Sequence[Turn]) -> Iterable[_Piece]:
        stop = ""
        for turn, prompt in zip(turns, prompts(turns), strict=True):
            anchor = stop if turn.continues and self._is_anchor(stop) else ""
            gap = turn.added if anchor else prompt
            tail = prompt[-_SEAM_WITHIN:]
            anchors = [found.start() for found in self._controls.finditer(tail) if self._is_anchor(found[0])]
            seam = tail[anchors[-1] :] if anchors else anchor + gap
            yield _Piece(anchor, gap, seam, turn.reply, turn.stop, len(prompt))
            stop = turn.stop

    def _start_before(self, ids: list[int]) -> list[int]:
        """Return what the tokenizer puts before a text, unless the text spells that itself."""
        return [] if ids[: len(self._start)] == self._start else self._start

    def _apart(self, prompt: Sequence[int], reply: str, joint: Sequence[int]) -> list[int]:
        """The reply's tokens where, written together, its first would merge with the prompt's last.

        Tokenising it alone is not enough: many tokenizers then add a space in front.
        """
        wanted = self._tokenizer.decode(joint)
        for lead in ("", "\n", self._tokenizer.eos_token or ""):
            ids, skipped = self._encode(lead + reply), self._encode(lead)
            if ids[: len(skipped)] == skipped and self._tokenizer.decode([*prompt, *ids[len(skipped) :]]) == wanted:
                return ids[len(skipped) :]
        raise RowError("the reply cannot be tokenised so that it follows its prompt's tokens")

    def _splits(self, token: str) -> bool:
        """Whether what stands before this control token has no bearing on what follows it."""
        alone = self._encode(f"{token}a b")
        return alone[:1] == [self._id(token)] and self._encode(f"c{token}a b")[-len(alone) :] == alone

    def _ended(self, ids: list[int]) -> list[int]:
        if (eos := self._tokenizer.eos_token_id) is None:
            raise RowError("the tokenizer has no end-of-text token")
        self.stop_ids.add(eos)
        return ids if ids[-1:] == [eos] else [*ids, eos]

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        whole, bare = list(self._tokenizer("a")["input_ids"]), self._encode("a")
        return whole[: whole.index(bare[0])] if bare else whole[:1]

    def _encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        backend.no_truncation()  # a tokenizer.json can carry either, and transformers would switch them off too
        backend.no_padding()
        # An encoding takes many times the memory of its ids, so a long list of texts goes in several batches.
        size = max(1, len(texts) * _BATCH_CHARACTERS // max(1, sum(map(len, texts))))
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        return [own.ids for batch in batches for own in backend.encode_batch_fast(batch, add_special_tokens=False)]
