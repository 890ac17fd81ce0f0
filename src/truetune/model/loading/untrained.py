"""Finding special tokens that a base model has embedding rows for, but was never trained on."""

from collections.abc import Collection

import torch

from truetune.model.loading.weights import WeightMap
from truetune.model.structure import Model

# A fraction of the median distance between two tokens' rows. Rows that never were a target all get the same gradient,
# and end up together: in SmolLM2-135M, <|im_end|> is at 0.01 in the base model and at 0.14 after chat tuning.
_MIN_RELATIVE_DISTANCE = 0.05
_SAMPLED_ROWS = 64


def untrained_tokens(model: Model, weights: WeightMap, used: Collection[int], reserved: Collection[int]) -> list[int]:
    """Return the `used` tokens whose row in the output layer nearly equals that of another `reserved` token."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    parameters = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in parameters if parameter is head and name in weights]
    if head is None or not names or not used or len(reserved) < 2:
        return []
    others = sorted(token for token in reserved if token < len(head))

    def rows(tokens: Collection[int]) -> torch.Tensor:
        return torch.cat([weights.read(names[0], (slice(token, token + 1),)) for token in tokens]).float()

    sampled = range(0, len(head), max(1, len(head) // _SAMPLED_ROWS))
    threshold = _MIN_RELATIVE_DISTANCE * torch.pdist(rows(sampled)).median()
    distances = torch.cdist(rows(used), rows(others), compute_mode="donot_use_mm_for_euclid_dist")  # [used, others]
    is_same_token = torch.tensor(list(used))[:, None] == torch.tensor(others)
    distances[is_same_token] = torch.inf
    return [token for token, nearest in zip(used, distances.amin(1), strict=True) if nearest < threshold]
