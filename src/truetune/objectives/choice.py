"""From a recipe to its objective."""

from truetune.objectives.kto import Kto
from truetune.objectives.pairs import Pairwise
from truetune.objectives.protocol import Objective
from truetune.objectives.reference import ReferenceLogprobs
from truetune.objectives.sft import Sft
from truetune.recipe.schema import Recipe


def objective_of(recipe: Recipe, reference: ReferenceLogprobs) -> Objective:
    """Return the objective of a resolved recipe. `reference` may still be empty."""
    settings = recipe.objective
    if settings.name == "sft":
        return Sft()
    if settings.name == "kto":
        return Kto(settings, reference, recipe.data.max_length)
    return Pairwise(settings, reference)
