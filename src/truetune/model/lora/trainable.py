"""Which weights of a model learn: in full, through adapters, or not at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from truetune.errors import BadInput
from truetune.model import structure, vision
from truetune.model.lora import lora
from truetune.model.lora.targets import choose_layers
from truetune.model.structure import Model
from truetune.recipe.schema import Recipe


@dataclass(frozen=True)
class TrainableParameters:
    layers: list[str]  # those with adapters
    trained: set[str] | None  # of an image-text model, the parameters that are trained in full

    @staticmethod
    def choose(
        base: Model, recipe: Recipe, takes_images: bool, note: Callable[[str], None] = lambda _: None
    ) -> "TrainableParameters":
        """`recipe` has its vision section resolved."""
        if not takes_images:
            return TrainableParameters(choose_layers(base, recipe.lora, note) if recipe.lora else [], None)
        treated = {name: getattr(recipe.vision, part) for name, part in vision.parts(base).items()}

        def may_adapt(name: str) -> bool:
            return treated.get(f"{name}.weight", treated.get(name)) == "adapted"

        layers = choose_layers(base, recipe.lora, note, may_adapt) if recipe.lora else []
        # What the model's own code has frozen stays so.
        trained = {name for name, p in base.named_parameters() if treated.get(name) == "trained" and p.requires_grad}
        return TrainableParameters(layers, trained)

    def whole(self, base: Model) -> set[str]:
        """`trained`, under every name of a tie."""
        first = structure.first_names(base)
        return {name for name in structure.tensors(base) if first.get(name, name) in (self.trained or ())}

    def apply(self, model: Model, recipe: Recipe) -> Any:
        """To a skeleton. Returns peft's config for its adapters, if it has any."""
        config = lora.add_adapters(model, recipe.lora, self.layers) if recipe.lora else None
        if self.trained is not None:
            for name, parameter in model.named_parameters():
                name = structure.plain_name(name)
                parameter.requires_grad = name in self.trained or lora.is_adapter(name)
            if {recipe.vision.tower, recipe.vision.projector} != {"frozen"}:
                vision.pass_gradients_to_the_embedding(model)
        return config


def treatments(base: Model, recipe: Recipe, has_images: bool) -> dict[str, str]:
    """The keys of the vision section without `auto`. That adapts a projector only where lora.targets reach it."""
    method, given = "adapted" if recipe.lora else "trained", {p: getattr(recipe.vision, p) for p in vision.PARTS}
    if not has_images and (idle := [part for part in ("tower", "projector") if given[part] in ("adapted", "trained")]):
        raise BadInput(f"vision.{idle[0]} is {given[idle[0]]}, but the training data has no image.")
    usual = {"tower": method, "projector": method, "language": method} if has_images else {"language": method}
    found = {part: usual.get(part, "frozen") if own == "auto" else own for part, own in given.items()}
    if set(found.values()) == {"frozen"}:
        raise BadInput("vision: every part of the model is frozen, so there is nothing to train.")
    if recipe.lora:
        if "adapted" not in found.values():
            raise BadInput("There is a lora section, but vision has no part that is adapted.")
        parts = vision.parts(base)
        reached = {parts.get(f"{name}.weight", parts.get(name)) for name in choose_layers(base, recipe.lora)}
        for part in (part for part in vision.PARTS if found[part] == "adapted" and part not in reached):
            if given[part] == "adapted":
                raise BadInput(f"vision.{part} is adapted, but lora.targets selects no linear layer of it.")
            found[part] = "frozen"
    return {f"vision.{part}": treatment for part, treatment in found.items()}
