"""What the live model computes on a few real samples, stored so that any copy of the export can be judged by it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from truetune.checkpoint.run import write_json
from truetune.data.batch import collate
from truetune.data.samples import IGNORE, Sample, Samples
from truetune.model import structure
from truetune.model.forward import Paths
from truetune.model.mirror import Mirror, whole
from truetune.model.probes import NOISE_FACTOR
from truetune.parallel.engine import Engine
from truetune.verification import stranger
from truetune.verification.checks import Check, divergence

FORMAT = 1
MAX_TOKENS = 8192  # of one sample
POSITIONS = 32  # in one sample
LIKELIEST = 255  # tokens kept apart at one position


@dataclass(frozen=True)
class Exported:
    """What the export is meant to be."""

    types: Mapping[str, torch.dtype]  # of the parameters that are rounded on the way out
    base_dtype: torch.dtype | None  # to which an adapter's base was rounded for training
    tokenizer: Any
    stop_ids: Sequence[int]


def record(
    folder: Path | None, engine: Engine, mirror: Mirror, data: Samples, dtype: torch.dtype, exported: Exported
) -> None:
    """Every rank calls; `folder` is None on all but the leader. `dtype` is the compute type of training."""
    samples = _choose(data)
    batches = [collate([sample], mirror.device) for sample in samples]
    targets = torch.cat([batch.targets for batch in batches])
    paths = Paths(head=engine.objective.paths.head)

    def logits(rounding: Mapping[str, torch.dtype] | None = None) -> torch.Tensor:
        return torch.cat([mirror.logits(paths, batch, rounding) for batch in batches])

    def losses(values: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(values.double(), targets, reduction="none")

    is_rounded = any(kind != torch.float32 for kind in exported.types.values())
    reference = logits(exported.types)
    trained = logits() if is_rounded else reference
    with mirror.noisy(torch.float32):
        disturbed = logits(exported.types)
    if dtype == torch.float32:
        noise = losses(disturbed) - losses(reference)
    else:
        with mirror.noisy(dtype):
            noise = losses(logits()) - losses(trained)
    # The softmax has rounding of its own, which grows with the vocabulary.
    noise = noise.abs() + (functional.cross_entropy(trained, targets, reduction="none") - losses(trained)).abs()
    live = Check(
        "training forward",
        (engine.target_losses(samples) - losses(trained)).abs().mean().item(),
        NOISE_FACTOR * max(noise.mean().item(), torch.finfo(torch.float32).eps * losses(trained).mean().item()),
        "mean difference in a token's loss between training's own path and a plain fp32 pass over its weights",
    )

    digests = {}
    parameters = {
        structure.plain_name(name) for name, _ in engine.objective.model.named_parameters(remove_duplicate=False)
    }
    for name, tensor in structure.tensors(engine.objective.model).items():
        if name in parameters:
            value = whole(tensor)
            digests[name] = folder and stranger.describe_tensor(value.to(exported.types.get(name, value.dtype)))
    if folder is None:
        return

    tokens = reference.topk(min(LIKELIEST, reference.shape[-1] - 1)).indices.cpu()
    expected = stranger.describe_logits(reference, tokens)
    spread = divergence(expected, stranger.describe_logits(disturbed, tokens))
    cost = divergence(stranger.describe_logits(trained, tokens), expected)
    tensors = {"tokens": tokens, "log_probabilities": expected, "noise": spread, "rounding": cost}
    for number, batch in enumerate(batches):
        tensors |= {f"input_ids.{number}": batch.input_ids[0].cpu(), f"positions.{number}": batch.scored.cpu()}
    save_file(tensors, folder / "probes.safetensors")
    tokenizer = exported.tokenizer
    texts = [] if tokenizer is None else [tokenizer.decode(sample.input_ids[-512:]) for sample in samples]
    description = {
        "format": FORMAT,
        "samples": len(samples),
        "parameters": sum(parameter.numel() for parameter in engine.objective.parameters()),
        "base_dtype": exported.base_dtype and str(exported.base_dtype).removeprefix("torch."),
        "live": asdict(live),
        "stop_ids": list(exported.stop_ids),
        "texts": texts,
        "tokenizer": None if tokenizer is None else stranger.describe_tokenizer(tokenizer, texts),
        "tensors": digests,
    }
    write_json(folder / "probes.json", description)


def _choose(data: Samples) -> list[Sample]:
    """The longest sample and the first, each scored at positions spread over its whole length."""
    chosen = []
    for number in dict.fromkeys([int(data.lengths.argmax()), 0]):
        ids = np.array(data[number].input_ids[:MAX_TOKENS])
        places = np.linspace(1, len(ids) - 1, POSITIONS).round().astype(int)
        labels = np.full_like(ids, IGNORE)
        labels[places] = ids[places]
        chosen.append(Sample(ids, labels))
    return chosen
