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
    """Add hooks that all-gather the tokens before each tensor-parallel module, and slice them again after it.

    Between those modules, the hidden states are [batch, tokens / ranks, hidden]. A module with a row-parallel layer
    needs no hook to slice its output, because that layer can reduce-scatter instead of all-reduce. Return the names
    of the modules in which the caller must make it do so. Those nested in another module still all-reduce.
    """
    layers = model.get_submodule(structure.layer_list(model))

    def take_slice(dim: int, hidden: torch.Tensor) -> torch.Tensor:
        return axis.local_shard(hidden, dim).clone()  # a view would keep the full tensor alive

    # Slice at the first decoder layer and no earlier, since the model reads the number of tokens from the embeddings.
    on_input(layers[0], partial(take_slice, 1))
    on_output(layers[-1], partial(axis.gather, dim=1))

    names = {split.module for split in splits}
    outermost = set()
    for split in splits:
        module = model.get_submodule(split.module)
        is_layer = any(module is layer for layer in layers)
        enclosing = [name for name in names if split.module.startswith(f"{name}.")]
        if any(model.get_submodule(name) not in layers for name in enclosing):
            continue  # a module around this one, other than a decoder layer, has gathered the tokens already
        outermost.add(split.module)
        # If the linear layers belong directly to a decoder layer, its norms and residuals must still see only a slice.
        # So the tokens are gathered before each column-parallel layer instead of before the module.
        entries = [module.get_submodule(name) for name in (*split.columns, *split.gathered)] if is_layer else [module]
        for entry in entries:
            on_input(entry, partial(axis.gather, dim=-2))
        if not (split.rows or is_layer):
            on_output(module, partial(take_slice, -2))
    return outermost
