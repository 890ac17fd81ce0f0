"""What the live model computes on a few real samples. Each checkpoint keeps it, so it has to be quick."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, InstanceOf, TypeAdapter
from torch.nn import functional

from truetune.checkpoint import upgrade
from truetune.checkpoint.manifest import RECORDED_OUTPUTS, Checkpoint
from truetune.data.images.vision_processor import SampleImages, VisionProcessor
from truetune.data.samples import IGNORE, Sample, Samples
from truetune.estimate.footprint import CHECKED_TOKENS
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.noise import NOISE_FACTOR
from truetune.parallel.engine import Engine
from truetune.standalone import measure
from truetune.standalone.router_ties import RouterTies
from truetune.verification.checks import Check, divergence

POSITIONS = 32  # in one sample
_SHORT_TOKENS = 256
_LIKELIEST = 31
_MAX_IMAGE_BYTES = 4 << 20  # each checkpoint keeps them


class CheckSample(NamedTuple):
    input_ids: torch.Tensor
    positions: torch.Tensor  # those that are scored
    images: dict[str, torch.Tensor]  # what the processor gives beside the tokens
    pictures: SampleImages | None


Inputs = list[CheckSample]


@dataclass(frozen=True)
class RecordedOutputs:
    """The live model's outputs on a few samples. All fields but `vision_processor` are keys of probes.json."""

    samples: list[list[int]]
    losses: list[float]  # at the scored positions, on training's own path
    likeliest: list[list[int]]  # at those of the first sample's beginning, in fp32
    log_probabilities: list[list[float]]
    close_calls: list[Any]
    pictures: list[str | None]  # each sample's record in base64, with its images
    vision_processor: Annotated[InstanceOf[VisionProcessor] | None, Field(exclude=True)] = None

    @staticmethod
    def from_json(content: dict[str, Any], vision_processor: VisionProcessor | None) -> "RecordedOutputs":
        """Rebuild the outputs from a checkpoint's probes.json."""
        return TypeAdapter(RecordedOutputs).validate_python(
            upgrade.recorded(content) | {"vision_processor": vision_processor}
        )

    @property
    def inputs(self) -> Inputs:
        """Return the samples as inputs for a forward pass."""
        probes = []
        for ids, record in zip(self.samples, self.pictures, strict=True):
            pictures = (
                SampleImages(self.vision_processor, base64.b64decode(record))
                if record and self.vision_processor
                else None
            )
            probes.append(_probe(ids, pictures))
        return probes

    def as_json(self) -> dict[str, Any]:
        """Return the content of a checkpoint's probes.json."""
        return TypeAdapter(RecordedOutputs).dump_python(self)  # JSON mode could turn an infinite value into null


def read_recorded_outputs(checkpoint: Checkpoint, vision_processor: VisionProcessor | None) -> RecordedOutputs | None:
    """Return the outputs that a checkpoint has recorded, or None if it was saved without any."""
    if not checkpoint.is_checked:
        return None
    return RecordedOutputs.from_json(json.loads((checkpoint.path / RECORDED_OUTPUTS).read_bytes()), vision_processor)


def record_outputs(engine: Engine, reference_model: ReferenceModel, data: Samples) -> RecordedOutputs:
    """Record the live model's outputs and the fp32 reference's. Every rank calls."""
    return with_reference(live_pass(engine, data), reference_model)


def live_pass(engine: Engine, data: Samples) -> RecordedOutputs:
    """Record the losses on training's own path, and nothing of the reference yet. Every rank calls."""
    chosen = [data[number] for number in _choose(data)]
    pictures = [sample.pictures and sample.pictures.self_contained() for sample in chosen]
    samples = [sample.input_ids[: None if sample.pictures else CHECKED_TOKENS].tolist() for sample in chosen]
    with RouterTies() as calls:
        losses = engine.target_losses([_labelled(probe) for probe in map(_probe, samples, pictures)])
    # A rank may have routed only some of the tokens, or in only some of the layers.
    seen = [call for own in engine.mesh.all_gather_object(calls.seen * (engine.mesh.data_rank == 0)) for call in own]
    records = [base64.b64encode(own.record).decode() if own else None for own in pictures]
    return RecordedOutputs(samples, losses.tolist(), [], [], seen, records, data.vision_processor)


def with_reference(live: RecordedOutputs, reference_model: ReferenceModel) -> RecordedOutputs:
    """Add the fp32 log-probabilities at the first sample's beginning. Every rank calls."""
    with RouterTies(live.close_calls) as calls:
        logits = logits_of(reference_model, _short(live.inputs))
    likeliest = logits.topk(min(_LIKELIEST, logits.shape[-1] - 1)).indices.cpu()
    described = measure.describe_logits(logits, likeliest).tolist()
    close_calls = live.close_calls + calls.seen
    return replace(live, likeliest=likeliest.tolist(), log_probabilities=described, close_calls=close_calls)


def check_training(recorded: RecordedOutputs, reference_model: ReferenceModel, dtype: torch.dtype) -> Check:
    """`dtype` is the compute type of training."""
    inputs = recorded.inputs
    targets = torch.cat([probe.input_ids[probe.positions + 1] for probe in inputs]).to(reference_model.device)

    def losses(logits: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits, targets, reduction="none").double().cpu()

    with RouterTies(recorded.close_calls) as calls:
        logits = logits_of(reference_model, inputs)
    with RouterTies(calls.seen), reference_model.noisy(dtype):
        disturbed = logits_of(reference_model, inputs)
    exact = losses(logits.double())
    # The softmax has rounding of its own, which grows with the vocabulary.
    noise = (losses(disturbed.double()) - exact).abs() + (losses(logits) - exact).abs()
    return Check(
        "training forward",
        (exact.new_tensor(recorded.losses) - exact).abs().mean().item(),
        NOISE_FACTOR * max(noise.mean().item(), torch.finfo(torch.float32).eps * exact.mean().item()),
        "mean difference in a token's loss between training's own path and a plain fp32 pass over its weights",
    )


def check_rebuilt(recorded: RecordedOutputs, reference_model: ReferenceModel, name: str) -> Check:
    """Whether a model that was put together later is the live one."""
    likeliest, short = torch.tensor(recorded.likeliest), _short(recorded.inputs)

    def described() -> torch.Tensor:
        with RouterTies(recorded.close_calls):
            return measure.describe_logits(logits_of(reference_model, short), likeliest)

    found = described()
    with reference_model.noisy(torch.float32):
        noise = divergence(found, described())
    return Check(
        name,
        divergence(found.new_tensor(recorded.log_probabilities), found).mean().item(),
        NOISE_FACTOR**2 * noise.mean().item(),
        "mean KL in nats from what the live model computed when the checkpoint was saved",
    )


def logits_of(reference_model: ReferenceModel, inputs: Inputs) -> torch.Tensor:
    with reference_model.running() as model:
        return measure.logits_at(model, inputs, reference_model.device)


def _choose(data: Samples) -> list[int]:
    """The longest sample and the first. Images are never cut, so with them it is one of the longest that are small."""
    if not (seeing := data.has_images).any():
        return list(dict.fromkeys([int(data.lengths.argmax()), 0]))
    sizes = np.maximum(data.index["image_bytes"] / _MAX_IMAGE_BYTES, data.lengths / CHECKED_TOKENS)
    with_images = np.where(sizes <= 1, data.lengths, -sizes)[seeing].argmax()
    without = [] if seeing.all() else [int((data.lengths * ~seeing).argmax())]
    return [int(np.flatnonzero(seeing)[with_images]), *without]


def _probe(ids: Sequence[int], pictures: SampleImages | None = None) -> CheckSample:
    """Positions are spread over the whole length, or over what follows the last image."""
    tokens, first, images = np.array(ids), 0, {}
    if pictures:
        first = min(int(np.flatnonzero(tokens == pictures.vision_processor.token).max(initial=0)), len(ids) - 2)
        images = Sample(tokens, tokens, pictures).image_inputs()
    places = np.unique(np.linspace(first, len(ids) - 2, POSITIONS).round().astype(np.int64))
    return CheckSample(torch.tensor(ids), torch.from_numpy(places), images, pictures)


def _short(inputs: Inputs) -> Inputs:
    return inputs[:1] if inputs[0].pictures else [_probe(inputs[0].input_ids[:_SHORT_TOKENS].tolist())]


def _labelled(probe: CheckSample) -> Sample:
    ids, places = probe.input_ids, probe.positions
    labels = torch.full_like(ids, IGNORE).index_copy(0, places + 1, ids[places + 1])
    return Sample(ids.int().numpy(), labels.int().numpy(), probe.pictures)
