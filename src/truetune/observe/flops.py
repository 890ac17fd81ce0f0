"""Model FLOPs of a step, from its samples' lengths on the host.

Counts matrix products and causal attention. Recomputation, scans, convolutions and elementwise work are left out.
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

from truetune.data.samples import Samples
from truetune.model import structure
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
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        for matrix in (parameter for parameter in module.parameters(recurse=False) if parameter.ndim in (2, 3)):
            cost = round(matrix.numel() * structure.active_share(model, matrix)) * (6 if matrix.requires_grad else 4)
            per_target += cost if module in in_head else 0
            per_token += 0 if module in in_head else cost

    config = model.config.get_text_config()
    per_pair: dict[int | None, int] = {}
    heads, layers = getattr(config, "num_attention_heads", None), getattr(config, "num_hidden_layers", None)
    if isinstance(heads, int) and isinstance(layers, int):
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        window = getattr(config, "sliding_window", None)
        for kind in getattr(config, "layer_types", None) or ["sliding_attention"] * layers:
            if kind.endswith("attention") and kind != "linear_attention":
                reach = window if kind == "sliding_attention" and isinstance(window, int) else None
                per_pair[reach] = per_pair.get(reach, 0) + 12 * width
    return Flops(per_token, per_target, per_pair)
