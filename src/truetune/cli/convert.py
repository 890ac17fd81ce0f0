"""`truetune convert`: prints a recipe as truetune's YAML."""

from truetune.cli.outputs import print_file
from truetune.recipe import syntax
from truetune.recipe.schema import Recipe


def print_recipe(recipe: Recipe) -> None:
    """Print the keys that the recipe sets, as YAML, which escapes control characters."""
    tree = recipe.model_dump(mode="json", exclude_unset=True)
    print_file(syntax.dump({key: value for key, value in tree.items() if value != {} or key == "lora"}))
