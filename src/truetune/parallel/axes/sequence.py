"""Sequence parallelism: between the modules that the tensor axis splits, a rank holds only its part of the tokens."""

from collections.abc import Sequence
from functools import partial

import torch

from truetune.model import structure
from truetune.model.hooks import on_input, on_output
from truetune.model.structure import Model
from truetune.parallel.axes.tensor_plan import Split
from truetune.parallel.axis import Axis


def split_between(model: Model, splits: Sequence[Split], axis: Axis) -> set[str]:
    """Returns the modules whose closing layer has to scatter its sum."""
    layers = model.get_submodule(structure.layer_list(model))

    def take_part(dim: int, hidden: torch.Tensor) -> torch.Tensor:
        return axis.own(hidden, dim).clone()  # a view would keep the whole alive

    # Not at the embedding: the model reads the number of tokens off that.
    on_input(layers[0], partial(take_part, 1))
    on_output(layers[-1], partial(axis.gather, dim=1))

    names, outermost = {split.module for split in splits}, set()
    for split in splits:
        module = model.get_submodule(split.module)
        is_layer = any(module is layer for layer in layers)
        outer = [name for name in names if split.module.startswith(f"{name}.")]
        if any(model.get_submodule(name) not in layers for name in outer):
            continue
        outermost.add(split.module)
        opening = [module.get_submodule(name) for name in (*split.columns, *split.gathered)] if is_layer else [module]
        for entry in opening:
            on_input(entry, partial(axis.gather, dim=-2))
        if not (split.rows or is_layer):
            on_output(module, partial(take_part, -2))
    return outermost
