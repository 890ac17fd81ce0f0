"""The tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from truetune.data.batching import sharing
from truetune.data.images.join import Positions, join
from truetune.data.samples import IGNORE, WEIGHT, Ids, Indices, Sample


@dataclass(frozen=True)
class Segments:
    """Where the samples of a row begin and end, and which earlier places they see. Attention reads this."""

    lengths: tuple[int, ...]  # of the tokens that are a sample's own
    prefix_lengths: tuple[int, ...]  # how many it borrows before those
    bounds: torch.Tensor  # int32 [samples + 1] on the device, as variable-length kernels take them
    key_bounds: torch.Tensor  # the same of `keys`
    keys: torch.Tensor | None  # each sample's borrowed and own places in turn; None when nothing is borrowed

    @staticmethod
    def of(places: Sequence[Indices], prefix_lengths: Sequence[int], device: torch.device) -> "Segments":
        lengths = tuple(len(own) - prefix_length for own, prefix_length in zip(places, prefix_lengths, strict=True))
        bounds, key_bounds = send(np.cumsum([[0, *lengths], [0, *map(len, places)]], 1), device, torch.int32)
        keys = send(np.concatenate(places), device) if any(prefix_lengths) else None
        return Segments(lengths, tuple(prefix_lengths), bounds, key_bounds, keys)

    @property
    def key_lengths(self) -> list[int]:
        return [prefix_length + length for prefix_length, length in zip(self.prefix_lengths, self.lengths, strict=True)]

    def seen(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values [1, heads, tokens, size] in the order of `keys`. The borrowers' gradients add up in fp32."""
        if self.keys is None:
            return states
        return states[0].transpose(0, 1).float().index_select(0, self.keys).to(states.dtype).transpose(0, 1)[None]


@dataclass(frozen=True)
class MicroBatch:
    """Samples end to end in one row, or each in a row of its own with padding after it.

    A place is a token's number when the rows are read one after the other. Where ranks share a row, the tensors hold
    this rank's part, and `scored` counts within that.
    """

    input_ids: torch.Tensor  # [rows, tokens]
    position_ids: torch.Tensor  # [rows, tokens], within each sample
    scored: torch.Tensor  # [targets]: the places whose next token is a target; a borrowed one may come again
    targets: torch.Tensor  # [targets]: the token that each of those places should predict
    numbers: torch.Tensor  # [targets]: which of the whole row's targets each is, counted sample by sample
    segments: Segments  # with the padding
    places: tuple[Indices, ...]  # of each sample's tokens
    counts: tuple[int, ...]  # of each sample's targets
    first_place: int = 0  # of this rank's part
    images: dict[str, torch.Tensor] = field(default_factory=dict)  # what the processor gives beside the tokens
    weights: torch.Tensor | None = None  # [targets] in fp32: multiplies each cross-entropy; None stands for ones

    def with_weights(self, weights: Sequence[np.ndarray]) -> "MicroBatch":
        """Return this micro-batch with the given weights: one [targets] array for each of its samples."""
        whole_row = np.concatenate([np.zeros(0, np.float32), *weights])  # a stand-in batch has no samples
        on_device = send(whole_row, self.numbers.device, torch.float32)
        return replace(self, weights=on_device.index_select(0, self.numbers))


@dataclass(frozen=True)
class BatchFormat:
    """How samples are laid out. The default is one after the other, whole."""

    pad: int | None = None  # with this token, one row for each sample
    shares: bool = False  # a sample borrows what it has in common with the one before it
    trims: bool = False  # the tokens from a sample's last target onwards are left out, since they predict none
    multiple: int = 1  # rows are filled up to a multiple of so many tokens
    part: tuple[int, int] = (0, 1)  # one of so many equal parts of a packed row
    positions: Positions | None = None  # of a sample with images in a packed row, if they are not its places

    def inputs(self, sample: Sample) -> Ids:
        if not self.trims:
            return sample.input_ids
        # Models take a single token for a step of generation.
        return sample.input_ids[: np.flatnonzero(sample.labels != IGNORE).max(initial=2)]

    def prefix_lengths(self, rows: Sequence[Ids]) -> list[int]:
        return sharing.borrowed(rows) if self.shares else [0] * len(rows)


def collate(samples: Sequence[Sample], device: torch.device, form: BatchFormat = BatchFormat()) -> MicroBatch:
    """Lay the samples out as one micro-batch on `device`, with their weights if any sample has them.

    With no samples, the batch is a stand-in without targets: its rank joins the collectives and adds nothing.
    """
    samples = samples or [Sample(np.zeros(2, np.int32), np.full(2, IGNORE, np.int32))]
    rows = [form.inputs(sample) for sample in samples]
    prefix_lengths = form.prefix_lengths(rows)
    sizes = [len(row) for row in rows]
    if form.pad is not None:
        width = max(sizes) + -max(sizes) % form.multiple
        rows = [np.pad(row, (0, width - len(row)), constant_values=form.pad) for row in rows]
    elif missing := (sum(prefix_lengths) - sum(sizes)) % form.multiple:
        rows.append(np.zeros(missing, np.int32))
        prefix_lengths.append(0)
    places = lay_out([len(row) for row in rows], prefix_lengths)
    ids = np.concatenate([row[prefix_length:] for row, prefix_length in zip(rows, prefix_lengths, strict=True)])
    positions = np.concatenate(
        [np.arange(prefix_length, len(row)) for row, prefix_length in zip(rows, prefix_lengths, strict=True)]
    )

    before_targets = [np.flatnonzero(sample.labels[1:] != IGNORE) for sample in samples]
    scored = np.concatenate([own[before] for own, before in zip(places, before_targets, strict=False)])
    targets = np.concatenate([s.labels[before + 1] for s, before in zip(samples, before_targets, strict=True)])
    part, parts = form.part
    first = part * len(ids) // parts
    end = (part + 1) * len(ids) // parts
    numbers = np.flatnonzero((first <= scored) & (scored < end))
    images = join(samples, rows, form.pad is None, form.positions)
    shape = (1 if form.pad is None else len(samples), -1)
    batch = MicroBatch(
        input_ids=send(ids[first:end].reshape(shape), device),
        position_ids=send(positions[first:end].reshape(shape), device),
        scored=send(scored[numbers] - first, device),
        targets=send(targets[numbers], device),
        numbers=send(numbers, device),
        segments=Segments.of(places, prefix_lengths, device),
        places=tuple(own[:size] for own, size in zip(places, sizes, strict=False)),
        counts=tuple(map(len, before_targets)),
        first_place=first,
        images={key: send(value.numpy(), device, value.dtype) for key, value in images.items()},
    )
    if any(WEIGHT in sample.values for sample in samples):
        return batch.with_weights([sample.values.get(WEIGHT, np.ones(sample.targets)) for sample in samples])
    return batch


def lay_out(lengths: Sequence[int], prefix_lengths: Sequence[int]) -> list[Indices]:
    """The places of each sample's tokens, borrowed ones included."""
    places, start = [np.arange(0)], 0
    for length, prefix_length in zip(lengths, prefix_lengths, strict=True):
        places.append(
            np.concatenate([places[-1][:prefix_length], np.arange(start, start := start + length - prefix_length)])
        )
    return places[1:]


def send(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Without waiting for the device, from any thread."""
    tensor = torch.from_numpy(values).to(dtype)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)
