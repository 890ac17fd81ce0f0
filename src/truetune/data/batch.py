"""The tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch

from truetune.data.samples import IGNORE, Sample


@dataclass(frozen=True)
class Segments:
    """Where the samples of a row begin and end. Attention, the loss and FLOPs all read this."""

    lengths: tuple[int, ...]
    bounds: torch.Tensor  # int32 [samples + 1] on the device, as variable-length kernels take them

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.lengths, initial=0)))

    @property
    def longest(self) -> int:
        return max(self.lengths)


@dataclass(frozen=True)
class MicroBatch:
    """Samples end to end in one row, or each in a row of its own with padding after it.

    A place is a token's number when the rows are read one after the other. Where ranks share a row, the tensors hold
    this rank's part, and `scored` counts within that.
    """

    input_ids: torch.Tensor  # [rows, tokens]
    position_ids: torch.Tensor  # [rows, tokens], from 0 in each sample
    scored: torch.Tensor  # [targets]: the places whose next token is a target
    targets: torch.Tensor  # [targets]: the token that each of those places should predict
    segments: Segments  # with the padding
    sizes: tuple[tuple[int, int], ...]  # each sample's own number of tokens, and of targets
    first_place: int = 0  # of this rank's part
    first_target: int = 0

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The places of each sample's own tokens."""
        return [(start, start + size) for (start, _), (size, _) in zip(self.segments.spans, self.sizes, strict=False)]


def collate(
    samples: Sequence[Sample],
    device: torch.device,
    pad: int | None = None,
    multiple: int = 1,
    part: tuple[int, int] = (0, 1),
) -> MicroBatch:
    """With the token `pad`, one row for each sample. Rows are filled up to a `multiple` of tokens.

    `part` picks one of so many equal parts of a packed row. With no samples, the batch is a stand-in without targets:
    its rank joins the collectives and adds nothing.
    """
    samples = samples or [_filler(2)]
    sizes, rows = tuple((len(sample), sample.targets) for sample in samples), 1
    if pad is not None:
        rows, width = len(samples), max(map(len, samples))
        samples = [_padded(sample, width + -width % multiple, pad) for sample in samples]
    elif missing := -sum(map(len, samples)) % multiple:
        samples = [*samples, _filler(missing)]
    lengths = tuple(len(sample) for sample in samples)
    following = np.concatenate([np.append(sample.labels[1:], IGNORE) for sample in samples])
    own = slice(*(number * len(following) // part[1] for number in (part[0], part[0] + 1)))
    scored = np.flatnonzero(following[own] != IGNORE)

    def send(values: np.ndarray, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        tensor = torch.from_numpy(values).to(dtype)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    return MicroBatch(
        input_ids=send(np.concatenate([sample.input_ids for sample in samples])[own].reshape(rows, -1)),
        position_ids=send(np.concatenate([np.arange(length) for length in lengths])[own].reshape(rows, -1)),
        scored=send(scored),
        targets=send(following[own][scored]),
        segments=Segments(lengths, send(np.cumsum([0, *lengths]), torch.int32)),
        sizes=sizes,
        first_place=own.start,
        first_target=int(np.count_nonzero(following[: own.start] != IGNORE)),
    )


def _filler(length: int) -> Sample:
    return Sample(np.zeros(length, np.int32), np.full(length, IGNORE, np.int32))


def _padded(sample: Sample, width: int, token: int) -> Sample:
    after = (0, width - len(sample))
    return Sample(
        np.pad(sample.input_ids, after, constant_values=token), np.pad(sample.labels, after, constant_values=IGNORE)
    )
