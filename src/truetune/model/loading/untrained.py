"""Control tokens that a base model has rows for but never learned."""

from collections.abc import Collection

import torch

from truetune.model.loading.weights import WeightMap
from truetune.model.structure import Model

# As a share of the usual distance between two tokens' rows. Rows that never were a target all get the same gradient,
# and end up together: in SmolLM2-135M, <|im_end|> is at 0.01 in the base model and at 0.14 after chat tuning.
_INDISTINCT = 0.05
_ORDINARY_ROWS = 64


def untrained_tokens(model: Model, weights: WeightMap, used: Collection[int], reserved: Collection[int]) -> list[int]:
    """Those of `used` whose row in the output layer cannot be told from that of another `reserved` token."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p is head and name in weights]
    if head is None or not names or not used or len(reserved) < 2:
        return []
    others = sorted(token for token in reserved if token < len(head))

    def rows(tokens: Collection[int]) -> torch.Tensor:
        return torch.cat([weights.read(names[0], (slice(token, token + 1),)) for token in tokens]).float()

    usual = torch.pdist(rows(range(0, len(head), max(1, len(head) // _ORDINARY_ROWS)))).median()
    distances = torch.cdist(rows(used), rows(others), compute_mode="donot_use_mm_for_euclid_dist")
    distances[torch.tensor(list(used))[:, None] == torch.tensor(others)] = torch.inf
    return [token for token, nearest in zip(used, distances.amin(1), strict=True) if nearest < _INDISTINCT * usual]
