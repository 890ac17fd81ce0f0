"""What a job asks for, in FLOPs and in memory, worked out without weights."""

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
    flops: Flops
    memory_profile: MemoryProfile
    work: Work
    run_flops: int  # as if no prompt were shared

    @staticmethod
    def of(model: Model, dtype: torch.dtype, data: Dataset, plan: BatchSampler) -> "Sizing":
        """`model` is an unsharded skeleton, adapted and fused."""
        train, found = data.train, trace_shapes(model, dtype, data.longest)
        flops = count_flops(model, found.used if found else None, bool(train.has_images.any()))
        if (train.has_images & (train.index["patches"] == 0)).any():
            flops.doubts.append("the patches of its images")
        epochs, rest = plan.coverage()
        run_flops = epochs * flops.of(train.lengths, int(train.targets.sum()))
        run_flops += flops.of(train.lengths[rest], int(train.targets[rest].sum()))
        run_flops += epochs * flops.vision.of(train.index) + flops.vision.of(train.index[rest])
        memory_profile = MemoryProfile.of(model, dtype, found, data.longest)
        if train.has_images.any():
            memory_profile = memory_profile.with_tower(model, float((train.index["patches"] / train.lengths).max()))
        work = Work(data.longest, int(np.sum(train.lengths[plan.samples(1)])))
        return Sizing(flops, memory_profile, work, run_flops)
