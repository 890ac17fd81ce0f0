"""A checkpoint's model as a source of single tensors."""

import torch

from truetune.checkpoint.manifest import Checkpoint
from truetune.checkpoint.tensors import Reader
from truetune.model import structure
from truetune.model.spec import Blueprint
from truetune.model.values import Values


def saved_values(blueprint: Blueprint, checkpoint: Checkpoint) -> Values:
    """Return a function that reads a tensor from the checkpoint, or from the base model if it was frozen."""
    reader = Reader(checkpoint)
    base = blueprint.base_values()
    first = structure.first_names(blueprint.base)

    def value(name: str) -> torch.Tensor:
        key = f"model.{first.get(name, name)}"
        return reader.read(key) if key in reader.headers else base(name)

    return value
