"""Model FLOPs of a step, from its samples' lengths on the host.

Counts matrix products and causal attention. Recomputation, scans, convolutions and elementwise work are left out.
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

from truetune.data.samples import Samples
from truetune.model import lora, structure
from truetune.model.structure import Model


@dataclass(frozen=True)
class Flops:
    per_token: int
    per_target: int
    per_pair: dict[int | None, int]  # of a query and a key, by the window of the layers

    def of(self, samples: Samples) -> int:
        total = self.per_token * int(samples.lengths.sum()) + self.per_target * int(samples.targets.sum())
        for window, cost in self.per_pair.items():
            seen = samples.lengths if window is None else np.minimum(samples.lengths, window)
            total += cost * int((seen * samples.lengths - seen * (seen - 1) // 2).sum())
        return total


def count_flops(model: Model) -> Flops:
    """A multiply-add is 2. The backward pass doubles a frozen matrix's cost and triples a trained one's."""
    head = model.get_output_embeddings()
    in_head = set(head.modules()) if head is not None else set()
    per_token = per_target = 0
    stack_of = {
        matrix: layer.get_param() for layer in lora.adapted_stacks(model) for matrix in layer.lora_A.parameters()
    }
    stack_of |= {
        matrix: layer.get_param() for layer in lora.adapted_stacks(model) for matrix in layer.lora_B.parameters()
    }
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        for matrix in (parameter for parameter in module.parameters(recurse=False) if parameter.ndim in (2, 3)):
            share = structure.active_share(model, stack_of.get(matrix, matrix))
            cost = round(matrix.numel() * share) * (6 if matrix.requires_grad else 4)
            per_target += cost if module in in_head else 0
            per_token += 0 if module in in_head else cost

    per_pair: dict[int | None, int] = {}
    configs = structure.layer_configs(model.config)
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding_attention"] * len(configs)
    for config, kind in zip(configs, kinds, strict=False):
        heads, size = getattr(config, "num_attention_heads", None), structure.head_size(config)
        if isinstance(heads, int) and size and kind.endswith("attention") and kind != "linear_attention":
            window = getattr(config, "sliding_window", None)
            reach = window if kind == "sliding_attention" and isinstance(window, int) else None
            per_pair[reach] = per_pair.get(reach, 0) + 12 * heads * size
    return Flops(per_token, per_target, per_pair)
