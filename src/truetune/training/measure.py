"""What the loop measures beside the loss: speed, memory, and the loss on validation data."""

import resource
import sys
import time
from collections.abc import Mapping, Sequence

import torch

from truetune.data.samples import Samples
from truetune.objectives.protocol import Objective
from truetune.parallel.engine import Engine, Share
from truetune.training.assemble import Trainer


def cost(trainer: Trainer, samples: Samples, share: Share, started: float) -> dict[str, float]:
    """Of the step that has just ended."""
    mesh, peak, targets = trainer.engine.mesh, trainer.peak_tflops, int(samples.targets.sum())
    if mesh.device.type == "cuda":
        torch.cuda.synchronize(mesh.device)  # or the update would count towards the next step
    seconds = time.perf_counter() - started
    mesh.activity.enter("logging")  # so that a rank that waits here is known to be past the update
    memory = mesh.largest(_peak_memory(mesh.device))  # stages and experts differ, and the fullest rank is the limit
    flops = trainer.flops.of(samples.lengths, targets, share.pasts) + trainer.flops.vision.of(samples.index)
    rate = flops / seconds / mesh.size / 1e12
    line = {"tokens": int(samples.lengths.sum()), "target_tokens": targets, "flops": flops, "seconds": seconds}
    line |= {"tflops_per_second": rate, "memory_bytes": memory}
    return line | ({"mfu": rate / peak} if peak else {}) | ({"flops_estimated": True} if trainer.flops.doubts else {})


def validate(engine: Engine, objective: Objective, sets: Mapping[str | None, Samples]) -> dict[str, float]:
    """Return the objective's loss and metrics over all sets, and in each named set. Every rank must call this."""
    totals: dict[str, list[float]] = {}
    divisor = 0
    by_set = {}
    for name, samples in sets.items():
        weighting = objective.weigh(samples, engine.logprobs)
        if weighting.loss is None:
            sums = {"loss": _total_loss(engine, samples, weighting.weights)}
        else:
            sums = {"loss": weighting.loss * weighting.divisor}
        sums |= {key: mean * weighting.divisor for key, mean in weighting.metrics.items()}
        divisor += weighting.divisor
        for key, value in sums.items():
            totals.setdefault(key, []).append(value)
            if name:
                by_set[f"validation_{key}/{name}"] = value / weighting.divisor
    return {f"validation_{key}": sum(values) / divisor for key, values in totals.items()} | by_set


def _total_loss(engine: Engine, samples: Samples, weights: Sequence[torch.Tensor] | None) -> float:
    """Return the sum of the targets' weighted cross-entropies. Every rank must call this."""
    return sum(
        engine.total_loss(share.weighted(None if weights is None else weights[chunk]))
        for chunk, share in engine.shares_in_chunks(list(samples))
    )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
