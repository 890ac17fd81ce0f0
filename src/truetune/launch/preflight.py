"""The checks that run before any rank starts. They do not import torch."""

from pathlib import Path

from truetune.checkpoint import folder
from truetune.data.read.sources import require_sources
from truetune.launch.ranks import require_nproc
from truetune.recipe.schema import Recipe


def require_launchable(recipe: Recipe, nproc: int | None) -> None:
    """Raise BadInput if `nproc` is invalid, a data source is missing, or the output folder contains other files."""
    require_nproc(nproc)
    require_sources(recipe.data)
    if recipe.output:
        folder.require_ours(Path(recipe.output).expanduser())
