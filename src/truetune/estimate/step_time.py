"""About how long a step takes under a layout: enough to rank layouts, from stated assumptions and no measurement."""

import math
from typing import NamedTuple

from truetune.estimate.footprint import MemoryProfile, MemorySettings, Work
from truetune.parallel.layout import Layout


class Cluster(NamedTuple):
    flops: float  # that a rank reaches on a large micro-batch, in a second
    half_speed_tokens: int  # a micro-batch of this size runs at half of that
    block_seconds: float  # that the host takes to issue a block's work for a micro-batch, forward and backward
    node: int  # ranks
    near: float  # bytes that a rank exchanges in a second within a node
    far: float  # and between nodes

    def rate(self, span: int) -> float:
        """For a group that stretches over so many ranks."""
        return self.near if span <= self.node else self.far


def seconds(
    memory_profile: MemoryProfile,
    layout: Layout,
    memory_settings: MemorySettings,
    work: Work,
    flops: float,
    cluster: Cluster,
) -> float:
    """`flops` is the step's. Gathering weights hides behind the computation, and other exchanges do not."""
    tokens = max(work.step / layout.data, min(work.longest, work.step))  # of the busiest data rank
    batches = math.ceil(tokens / max(memory_settings.tokens, work.longest) / layout.pipeline) * layout.pipeline
    size, repeats = tokens / batches, 1.5 if memory_settings.recompute else 1.0
    in_group = layout.ranks // layout.data
    compute = flops * tokens / work.step / in_group / cluster.flops * (4 / 3 if memory_settings.recompute else 1)
    compute *= 1 + cluster.half_speed_tokens * layout.context * layout.tensor**0.5 / size
    cuts = sum(ranks > 1 for ranks in (layout.tensor, layout.context, layout.expert))  # each adds about as many calls
    compute = max(
        compute, batches * len(memory_profile.kept) / layout.pipeline * repeats * (1 + cuts) * cluster.block_seconds
    )

    def others(ranks: int) -> float:
        return 1 - 1 / ranks

    states = (
        tokens
        / layout.context
        * memory_profile.hidden
        * memory_profile.itemsize
        * len(memory_profile.kept)
        / layout.pipeline
        * repeats
    )
    exchanges = 8 * states * others(layout.tensor) / cluster.rate(layout.tensor)
    exchanges += 6 * states / layout.tensor * others(layout.context) / cluster.rate(layout.tensor * layout.context)
    to_experts = 4 * memory_profile.chosen * states / layout.tensor * others(layout.expert)
    exchanges += to_experts / cluster.rate(layout.tensor * layout.expert)

    whole, span = memory_profile.whole, layout.shards * layout.tensor
    share = whole.apart_from_experts(layout.expert) * others(layout.shards) / layout.model_parts
    gathers = 2 * batches if memory_settings.reshard else 1
    weights = (
        (gathers * memory_profile.itemsize * whole.total + batches * 4 * whole.trained) * share / cluster.rate(span)
    )
    replicas = 8 * whole.trained / layout.shards / layout.model_parts * others(layout.replicas)
    busy = max(compute + exchanges, weights) + min(compute, weights) / 10
    idle = (layout.pipeline - 1) / layout.virtual_stages / batches
    return busy * (1 + idle) + replicas / cluster.rate(span * layout.replicas)
