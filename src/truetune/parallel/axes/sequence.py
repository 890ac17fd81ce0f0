"""Sequence parallelism: outside the tensor-parallel modules, each rank has only its slice of the tokens."""

from collections.abc import Sequence
from functools import partial

import torch

from truetune.model import structure
from truetune.model.hooks import on_input, on_output
from truetune.model.structure import Model
from truetune.parallel.axes.tensor_plan import Split
from truetune.parallel.axis import Axis


def split_tokens(model: Model, splits: Sequence[Split], axis: Axis) -> set[str]:
    """Add hooks that gather the tokens before each tensor-parallel module, and slice them again after it.

    Return the names of the modules whose row-parallel layer must reduce-scatter its output instead of all-reducing it.
    """
    layers = model.get_submodule(structure.layer_list(model))

    def take_slice(dim: int, hidden: torch.Tensor) -> torch.Tensor:
        return axis.local_shard(hidden, dim).clone()  # a view would keep the full tensor alive

    # Slice after the embedding, since the model reads the number of tokens from the embedding's output.
    on_input(layers[0], partial(take_slice, 1))
    on_output(layers[-1], partial(axis.gather, dim=1))

    names = {split.module for split in splits}
    outermost = set()
    for split in splits:
        module = model.get_submodule(split.module)
        is_layer = any(module is layer for layer in layers)
        enclosing = [name for name in names if split.module.startswith(f"{name}.")]
        if any(model.get_submodule(name) not in layers for name in enclosing):
            continue  # the enclosing module has gathered the tokens already
        outermost.add(split.module)
        entries = [module.get_submodule(name) for name in (*split.columns, *split.gathered)] if is_layer else [module]
        for entry in entries:
            on_input(entry, partial(axis.gather, dim=-2))
        if not (split.rows or is_layer):
            on_output(module, partial(take_slice, -2))
    return outermost
