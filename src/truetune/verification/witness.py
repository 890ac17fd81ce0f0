"""What the live model computes on a few real samples. Each checkpoint keeps it, so it has to be quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from truetune.data.samples import IGNORE, Sample, Samples
from truetune.model.mirror import Mirror
from truetune.model.noise import NOISE_FACTOR
from truetune.parallel.engine import Engine
from truetune.verification.checks import Check, divergence
from truetune.verification.stranger import measure
from truetune.verification.stranger.close_calls import CloseCalls

MAX_TOKENS = 8192  # of one sample
POSITIONS = 32  # in one sample
_SHORT_TOKENS = 256
_LIKELIEST = 31

Inputs = list[tuple[torch.Tensor, torch.Tensor]]  # for each sample: its tokens, and the positions that are scored


@dataclass(frozen=True)
class Witness:
    """Holds only what JSON can."""

    samples: list[list[int]]
    losses: list[float]  # at the scored positions, on training's own path
    likeliest: list[list[int]]  # at those of the first sample's beginning, in fp32
    log_probabilities: list[list[float]]
    close_calls: list[Any]

    @property
    def inputs(self) -> Inputs:
        return _inputs(self.samples)


def observe(engine: Engine, mirror: Mirror, data: Samples) -> Witness:
    """On the longest sample and the first. Every rank calls."""
    samples = [data[n].input_ids[:MAX_TOKENS].tolist() for n in dict.fromkeys([int(data.lengths.argmax()), 0])]
    with CloseCalls() as calls:
        losses = engine.target_losses([_labelled(ids, places) for ids, places in _inputs(samples)])
    # A rank may have routed only some of the tokens, or in only some of the layers.
    seen = [call for own in engine.mesh.collect(calls.seen * (engine.mesh.data_rank == 0)) for call in own]
    with CloseCalls(seen) as short_calls:
        logits = logits_of(mirror, _short(samples))
    likeliest = logits.topk(min(_LIKELIEST, logits.shape[-1] - 1)).indices.cpu()
    described = measure.describe_logits(logits, likeliest)
    return Witness(samples, losses.tolist(), likeliest.tolist(), described.tolist(), seen + short_calls.seen)


def check_training(witness: Witness, mirror: Mirror, dtype: torch.dtype) -> Check:
    """`dtype` is the compute type of training."""
    targets = torch.cat([ids[places + 1] for ids, places in witness.inputs]).to(mirror.device)

    def losses(logits: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits, targets, reduction="none").double().cpu()

    with CloseCalls(witness.close_calls) as calls:
        logits = logits_of(mirror, witness.inputs)
    with CloseCalls(calls.seen), mirror.noisy(dtype):
        disturbed = logits_of(mirror, witness.inputs)
    exact = losses(logits.double())
    # The softmax has rounding of its own, which grows with the vocabulary.
    noise = (losses(disturbed.double()) - exact).abs() + (losses(logits) - exact).abs()
    return Check(
        "training forward",
        (exact.new_tensor(witness.losses) - exact).abs().mean().item(),
        NOISE_FACTOR * max(noise.mean().item(), torch.finfo(torch.float32).eps * exact.mean().item()),
        "mean difference in a token's loss between training's own path and a plain fp32 pass over its weights",
    )


def check_rebuilt(witness: Witness, mirror: Mirror, name: str) -> Check:
    """Whether a model that was put together later is the live one."""
    likeliest = torch.tensor(witness.likeliest)

    def described() -> torch.Tensor:
        with CloseCalls(witness.close_calls):
            return measure.describe_logits(logits_of(mirror, _short(witness.samples)), likeliest)

    found = described()
    with mirror.noisy(torch.float32):
        noise = divergence(found, described())
    return Check(
        name,
        divergence(found.new_tensor(witness.log_probabilities), found).mean().item(),
        NOISE_FACTOR**2 * noise.mean().item(),
        "mean KL in nats from what the live model computed when the checkpoint was saved",
    )


def logits_of(mirror: Mirror, inputs: Inputs) -> torch.Tensor:
    with mirror.running() as model:
        return measure.logits_at(model, inputs, mirror.device)


def _inputs(samples: Sequence[Sequence[int]]) -> Inputs:
    """Positions are spread over the whole length."""
    spread = [np.unique(np.linspace(0, len(ids) - 2, POSITIONS).round().astype(np.int64)) for ids in samples]
    return [(torch.tensor(ids), torch.from_numpy(places)) for ids, places in zip(samples, spread, strict=True)]


def _short(samples: Sequence[Sequence[int]]) -> Inputs:
    return _inputs([samples[0][:_SHORT_TOKENS]])


def _labelled(ids: torch.Tensor, places: torch.Tensor) -> Sample:
    labels = torch.full_like(ids, IGNORE).index_copy(0, places + 1, ids[places + 1])
    return Sample(ids.int().numpy(), labels.int().numpy())
