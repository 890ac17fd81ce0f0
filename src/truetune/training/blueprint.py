"""The model's side of a run, without its weights: all that training and a later export have in common."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from truetune.checkpoint.companions import Companions
from truetune.checkpoint.export import DTYPES
from truetune.errors import count, some
from truetune.model import lora, structure
from truetune.model.digests import file_digests
from truetune.model.stored import open_weights
from truetune.model.structure import Model
from truetune.model.values import Values
from truetune.model.weights import WeightMap, untie
from truetune.recipe.schema import Recipe
from truetune.training.inputs import Described


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe  # its maths resolved
    described: Described
    base: Model  # a skeleton without adapters, which stays as it is
    weights: WeightMap
    lora_layers: list[str]
    companions: Companions

    @property
    def dtype(self) -> torch.dtype:
        """The compute type."""
        return DTYPES[self.recipe.model.precision]

    def build(self) -> tuple[Model, Any]:
        """A skeleton to train, and peft's config for its adapters if it has any."""
        model = copy.deepcopy(self.base)
        return model, lora.add_adapters(model, self.recipe.lora, self.lora_layers) if self.recipe.lora else None

    def base_values(self) -> Values:
        """Of the base model, as training holds them. Under adapters that is in the compute type."""
        own, parameters = structure.tensors(self.base), dict(self.base.named_parameters(remove_duplicate=False))
        stored = {
            name: next(filter(self.weights.__contains__, tie)) for tie in structure.ties(self.base) for name in tie
        }

        def value(name: str) -> torch.Tensor:
            if (name := stored.get(name, name)) not in self.weights:
                return own[name]
            tensor = self.weights.read(name)
            is_frozen = self.recipe.lora and name in parameters and tensor.is_floating_point()
            return tensor.to(self.dtype) if is_frozen else tensor

        return value

    def base_files(self) -> dict[str, str]:
        """The digests of a model in a folder. A commit on the hub needs none."""
        source = self.described.source
        if source.revision:
            return {}
        weights = source.weight_files() if self.recipe.model.init == "pretrained" else []
        return file_digests({source.folder / "config.json", *self.companions.sources, *weights}, source.folder)


def map_weights(recipe: Recipe, described: Described, base: Model, note: Callable[[str], None]) -> WeightMap:
    """Unties in `base` what the stored values show to be apart."""
    if recipe.model.init == "random":
        return WeightMap.for_new(base, described.config.dtype or torch.float32)
    weights = WeightMap(base, open_weights(described.source.weight_files()), described.source.name)
    for kept, other in list(weights.contradicted_ties()):
        note(f"The config ties {other} to {kept}, but their stored values differ. They stay apart.")
        untie(base, other)
    if unused := weights.unused:
        fate = "" if recipe.lora else ", and they are exported unchanged"
        note(f"The model does not use {count(len(unused), 'stored tensor')}{fate}: {some(unused, 3)}.")
    return weights
