"""A job's FLOPs and memory needs, estimated without loading weights."""

from dataclasses import dataclass

import numpy as np
import torch

from truetune.data.batching.order import BatchSampler
from truetune.data.prepare import Dataset
from truetune.estimate.flops import Flops, count_flops
from truetune.estimate.footprint import MemoryProfile, Work
from truetune.estimate.shape_trace import trace_shapes
from truetune.model.structure import Model


@dataclass(frozen=True)
class Sizing:
    """All that the memory and time estimates need to know about a job's model and data."""

    flops: Flops
    memory_profile: MemoryProfile
    work: Work
    run_flops: int  # The FLOPs of the whole run, as if no prefix were shared.

    @staticmethod
    def of(model: Model, dtype: torch.dtype, data: Dataset, sampler: BatchSampler) -> "Sizing":
        """Estimate a job. `model` is the unsharded meta model, with its LoRA adapters and fused modules."""
        train = data.train
        trace = trace_shapes(model, dtype, data.longest)
        has_images = bool(train.has_images.any())

        flops = count_flops(model, trace.used if trace else None, has_images)
        if (train.has_images & (train.index["patches"] == 0)).any():
            flops.without_formula.append("the patches of its images")
        full_epochs, last_epoch = sampler.coverage()  # `last_epoch` has the samples of the final, partial epoch.
        run_flops = full_epochs * flops.of(train.lengths, int(train.targets.sum()))
        run_flops += flops.of(train.lengths[last_epoch], int(train.targets[last_epoch].sum()))
        run_flops += full_epochs * flops.vision.of(train.index) + flops.vision.of(train.index[last_epoch])

        memory_profile = MemoryProfile.of(model, dtype, trace, data.longest)
        if has_images:
            patches_per_token = float((train.index["patches"] / train.lengths).max())
            memory_profile = memory_profile.with_vision_encoder(model, patches_per_token)
        first_step_tokens = int(np.sum(train.lengths[sampler.samples(1)]))
        return Sizing(flops, memory_profile, Work(data.longest, first_step_tokens), run_flops)
