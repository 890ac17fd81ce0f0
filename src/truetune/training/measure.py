"""What the loop measures beside the loss: speed, memory, and the loss on validation data."""

import math
import resource
import sys
import time
from collections.abc import Mapping

import numpy as np
import torch

from truetune.data.samples import Samples
from truetune.parallel.engine import Engine, Share
from truetune.training.assemble import Trainer

_CHUNK = 1024  # samples collated at a time
_IMAGE_CHUNK = 16  # the same for each rank, where they have images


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


def validate(engine: Engine, sets: Mapping[str | None, Samples]) -> dict[str, float]:
    """The mean loss of a target, over all sets and in each that has a name."""
    totals = {name: _total_loss(engine, samples) for name, samples in sets.items()}
    targets = {name: int(samples.targets.sum()) for name, samples in sets.items()}
    named = {f"validation_loss/{name}": totals[name] / targets[name] for name in sets if name}
    return {"validation_loss": sum(totals.values()) / sum(targets.values())} | named


def _total_loss(engine: Engine, samples: Samples) -> float:
    size = _IMAGE_CHUNK * engine.mesh.size if samples.has_images.any() else _CHUNK
    chunks = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / size))
    return sum(engine.total_loss(engine.share(samples.select(chunk)).batches) for chunk in chunks)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
