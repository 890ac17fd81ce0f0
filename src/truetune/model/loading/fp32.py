"""The tensors that are never rounded to 16 bits: not for computing, and not in the export."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from truetune.errors import BadInput, did_you_mean
from truetune.model import structure
from truetune.model.loading.weights import WeightMap
from truetune.model.structure import Model
from truetune.private import transformers as private_transformers

# What the field calls decay rates and time steps, attention sinks, rotary frequencies and routers' biases. They are
# exponentiated, multiplied by a position, or decide between near ties, so 8 bits of precision change the model.
_DELICATE = re.compile(
    r"(^|\.)(A_log|D|dt_bias|dt_proj[._]bias|sinks|inv_freq|e_score_correction_bias|expert_bias|balancing_biases"
    r"|router\.bias|(mlp|moe|block_sparse_moe)\.gate\.bias)$"
)


def by_name(model: Model, patterns: Sequence[str]) -> set[str]:
    """Those that are known without a checkpoint. `patterns` is model.keep_fp32, and each has to match."""
    names = [name for name, tensor in model.state_dict().items() if tensor.is_floating_point()]
    # transformers 4 had one way to declare them. In 5, that one means fp16 alone.
    dtype = torch.float16 if private_transformers.is_remote(model) else torch.bfloat16
    kept = {name for name in names if _DELICATE.search(name) or private_transformers.needs_fp32(model, name, dtype)}
    kept |= {name for name, parameter in model.named_parameters() if not parameter.ndim} & set(names)
    for pattern in patterns:
        forms = (pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*")
        if not (found := {name for name in names if any(fnmatchcase(name, form) for form in forms)}):
            words = {word for name in names for word in name.split(".")}
            raise BadInput(
                f"model.keep_fp32: {pattern} matches no tensor or module of the model.{did_you_mean(pattern, words)} "
                f"A whole name is {names[len(names) // 2]}."
            )
        kept |= found
    return _with_ties(model, kept)


def by_storage(model: Model, weights: WeightMap) -> set[str]:
    """Those that a 16-bit checkpoint holds in fp32."""
    stored = {name: tensor for name, tensor in structure.tensors(model).items() if name in weights}
    wide = {name for name in stored if weights.stored_dtype(name) == torch.float32 and not weights.is_decoded(name)}
    matrices = {name for name, tensor in stored.items() if tensor.ndim > 1 and tensor.is_floating_point()}
    return _with_ties(model, wide) if 2 * len(matrices & wide) < len(matrices) else set()


def summary(names: Sequence[str]) -> str:
    """Each kind once."""
    return ", ".join(dict.fromkeys(map(structure.starred, names)))


def _with_ties(model: Model, names: set[str]) -> set[str]:
    return names.union(*(group for group in structure.ties(model) if names.intersection(group)))
