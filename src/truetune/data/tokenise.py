"""One pass over some sources: read, render, judge each sample, and account for every row."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from truetune.data.chat.choice import NONE
from truetune.data.chat.flags import FlagError
from truetune.data.chat.omissions import Omission
from truetune.data.chat.turns import TooLong
from truetune.data.lost_text import LostText
from truetune.data.read import formats
from truetune.data.read.record import Empty, Overlong, Passage, RowError, Unusable
from truetune.data.read.sources import DataFile
from truetune.data.render import Renderer
from truetune.data.rows.columns import RowFormatError
from truetune.data.rows.shapes import Continuation, Example, Shapes
from truetune.data.rows.tokenised import Packed
from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, count
from truetune.recipe.schema import Data

SHOWN_FAULTS = 10
PIECE_TOKENS = 4096  # for plain text, where neither the recipe nor the model limits the length
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 1 << 20
_IMAGE_CHARACTERS = 1 << 15  # so that a batch holds a few dozen
_MAX_KINDS = 200  # of remarks on one source

_DROP = "To leave faulty rows out, set data.invalid to drop."
_CURES: dict[type[RowError], str] = {
    Omission: "To train on what the template does write, set data.allow_omissions to true. "
    "To keep everything, give a template that writes it in data.chat_template.",
    FlagError: "Only whole replies are trained or left out: a reply with `weight: 0` is context.",
    LostText: "Use a model whose tokenizer can write this text, or set data.invalid to drop to leave such rows out.",
    TooLong: "Split such a chat into shorter ones, or set data.train_on to last.",
}

_Row = tuple[int, int | None, Example | RowError]  # its number, its line and its content


@dataclass
class SourceStats:
    """What became of one source's rows."""

    rows: int = 0
    samples: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    remarks: dict[str, list[int]] = field(default_factory=dict)  # the rows to which each applies
    notes: list[str] = field(default_factory=list)  # on the source as a whole

    def remark(self, text: str, row: int) -> None:
        if text not in self.remarks and len(self.remarks) >= _MAX_KINDS:
            text = text.partition(":")[0]
        rows = self.remarks.setdefault(text, [])
        if rows[-1:] != [row]:
            rows.append(row)


class Tokeniser:
    def __init__(self, data: Data, renderer: Renderer, vocabulary: int) -> None:
        """`data.max_length` is resolved. `vocabulary` is the number of ids that the model knows."""
        self._data, self._renderer, self._vocabulary = data, renderer, vocabulary
        self._faults: list[str] = []
        self._cures: dict[str, None] = {}
        self._last_token = np.empty(0, np.int32)

    def run(
        self, origins: Sequence[DataFile], accounts: list[SourceStats], progress: Callable[[int], None]
    ) -> Iterator[tuple[int, int, Sample]]:
        """Yields `(source, row, sample)`, and appends to `accounts`. Faults are raised together, several at once."""
        taken: Counter[int] = Counter()  # rows of each of the recipe's entries
        for number, origin in enumerate(origins):
            accounts.append(account := SourceStats())
            room = origin.limit - taken[origin.entry] if origin.limit else None
            try:
                for batch in self._batches(origin, account, room):
                    for row, sample in self._judged(origin, account, batch):
                        account.samples += 1
                        yield number, row, sample
                    progress(sum(each.rows for each in accounts))
            except BadInput as error:
                raise self._refusal(str(error)) from None
            taken[origin.entry] += account.rows
            if not account.rows and room != 0:
                raise self._refusal(f"{origin.name} holds no rows.")
        if self._faults:
            raise self._refusal()

    def _batches(self, origin: DataFile, account: SourceStats, room: int | None) -> Iterator[list[_Row]]:
        """`room` is how many rows the limit leaves."""
        renderer = self._renderer
        wants_none = self._data.chat_template == NONE
        shapes = Shapes(
            origin, bool(renderer.templates), wants_none, bool(renderer.vision_processor), renderer.tokenizer
        )
        batch: list[_Row] = []
        size = 0
        for record in formats.records(origin, shapes.columns.is_header, account.notes.append):
            example = record.value
            if account.rows == room and not (room and isinstance(example, Passage)):
                account.notes.append(f"{origin.name}: reading stops after {count(room, 'row')}, at the recipe's limit.")
                break
            if isinstance(example, Passage):
                account.rows, account.shapes["plain text, as one document"] = 1, 1
            elif not isinstance(example, RowError):
                try:
                    reading, example = shapes.read(example)
                    how = "; no chat template" if isinstance(example, Continuation) else ""
                    account.shapes[reading.description + how] += 1
                except RowError as fault:
                    example = fault
            account.rows += not isinstance(record.value, Passage)
            batch.append((account.rows, record.line, example))
            size += _size(example)
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _judged(self, origin: DataFile, account: SourceStats, batch: Sequence[_Row]) -> Iterator[tuple[int, Sample]]:
        results = self._renderer.render_all([example for _, _, example in batch])
        for (row, line, example), result in zip(batch, results, strict=True):
            place = f"{origin.name} line {line}" if line else f"{origin.name} row {row}"
            try:
                if isinstance(result, RowError):
                    raise result
                samples, remarks = result
                if isinstance(example, Packed):
                    samples = example.trained(remarks)
                kept = (
                    self._pieces(samples[0], example)
                    if isinstance(example, Passage)
                    else self._fitted(samples, remarks)
                )
                for sample in kept:
                    self._require_trainable(sample)
            except Unusable as fault:
                raise BadInput(f"{place}: {fault}") from None
            except Overlong as fault:
                if self._data.overlong == "drop":
                    account.remark(f"dropped: longer than {self._data.max_length:,} tokens", row)
                else:
                    self._fault(
                        place, fault, "To drop or cut over-long samples, set data.overlong to drop or truncate."
                    )
            except RowError as fault:
                if isinstance(fault, RowFormatError) and not account.shapes and self._data.invalid != "drop":
                    raise BadInput(f"{place}: {fault}") from None
                if self._data.invalid == "drop" or (self._data.invalid == "drop_empty" and isinstance(fault, Empty)):
                    account.remark(f"dropped: {fault}", row)
                else:
                    self._fault(place, fault, _CURES.get(type(fault), _DROP))
            else:
                for remark in sorted(remarks):
                    account.remark(remark, row)
                yield from ((row, sample) for sample in kept)

    def _fitted(self, samples: list[Sample], remarks: set[str]) -> list[Sample]:
        limit, policy = self._data.max_length, self._data.overlong
        if limit is None or (longest := max(map(len, samples))) <= limit:
            return samples
        if policy == "error":
            raise Overlong(f"its {longest:,} tokens exceed data.max_length ({limit:,})")
        if policy == "drop":
            kept = [sample for sample in samples if len(sample) <= limit]
            remarks.add(f"{'some replies dropped' if kept else 'dropped'}: longer than {limit:,} tokens")
            return kept
        remarks.add(f"truncated to {limit:,} tokens, so the end of a reply is not trained")
        cut = [sample.head(limit) for sample in samples]
        if not (kept := [sample for sample in cut if sample.targets]):
            raise Empty(f"no target is left after truncation to {limit:,} tokens")
        if len(kept) < len(cut):
            remarks.add(f"some replies dropped: they begin after {limit:,} tokens")
        return kept

    def _pieces(self, sample: Sample, passage: Passage) -> list[Sample]:
        """Each piece begins with the last token of the one before, so that every token is a target exactly once."""
        ids = sample.input_ids if passage.is_first else np.concatenate([self._last_token, sample.input_ids])
        self._last_token = ids[-1:]
        limit = self._data.max_length or PIECE_TOKENS
        pieces = [ids[start : start + limit] for start in range(0, max(len(ids) - 1, 1), limit - 1)]
        return [Sample(piece, np.concatenate([[IGNORE], piece[1:]], dtype=np.int32)) for piece in pieces]

    def _require_trainable(self, sample: Sample) -> None:
        if not sample.targets:
            raise Empty("no token is a target")
        ids, vision_processor = sample.input_ids, self._renderer.vision_processor
        if vision_processor and len(ids := ids[ids != vision_processor.token]) + sample.seen.image_tokens != len(
            sample
        ):
            raise RowError(
                f"it has token {vision_processor.token}, which stands for a piece of an image, but no image for that"
            )
        if (worst := max(ids.max(), sample.labels.max())) >= self._vocabulary:
            raise RowError(f"token id {worst} is outside the model's vocabulary of {self._vocabulary:,}")

    def _fault(self, place: str, fault: RowError, cure: str) -> None:
        self._faults.append(f"{place}: {fault}")
        self._cures[cure] = None
        if len(self._faults) == SHOWN_FAULTS:
            raise BadInput(f"Reading stopped after {count(SHOWN_FAULTS, 'fault')}.")

    def _refusal(self, *last: str) -> BadInput:
        return BadInput("\n".join([*self._faults, *last, *self._cures]))


def _size(example: Example | RowError) -> int:
    """Roughly, in characters."""
    if isinstance(example, tuple):
        return sum(len(part) for part in example if isinstance(part, str))
    if isinstance(example, Sample | RowError):
        return len(example) if isinstance(example, Sample) else 0
    # Each reply of a chat that its template rewrites comes with all that went before.
    text = sum(len(message.content) + len(message.reasoning) for message in example.messages)
    return _IMAGE_CHARACTERS * example.images + (text + (1000 if example.tools else 0)) * max(
        1, len(example.messages) // 2
    )
