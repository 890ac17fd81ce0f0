"""`truetune.train` and `truetune.verify`. torch is imported only once the cheap checks have passed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune.checkpoint import folder
from truetune.checkpoint.run import Run
from truetune.data.read.sources import origins
from truetune.errors import BadInput
from truetune.recipe import read
from truetune.recipe.schema import Recipe


def train(recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str], *, nproc: int | None = None) -> Run:
    """Train, export and verify. `recipe` may also be nested dictionaries or the path of a YAML file.

    `nproc` is the number of ranks to start on this machine: by default one per GPU, or one. Under torchrun this
    process is one of the ranks, and only rank 0 waits for the verdict.

    Raises BadInput, RunFailed or CheckFailed, where the command would exit with 2, 1 or 3.
    """
    if isinstance(recipe, Recipe):
        recipe = read.refuse_unusable(recipe)
    elif isinstance(recipe, Mapping):
        recipe = read.from_tree(recipe)
    else:
        recipe = read.from_file(Path(recipe))
    is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if nproc is not None and nproc < 1:
        raise BadInput(f"nproc must be at least 1, not {nproc}.")
    if nproc is not None and is_rank:
        raise BadInput("nproc starts ranks, but torchrun has started this one already. Use one or the other.")
    for purpose in ("train", "validation"):
        origins(recipe.data, purpose)
    if recipe.output:
        folder.require_ours(Path(recipe.output).expanduser())

    import torch

    if not is_rank and (ranks := nproc or torch.cuda.device_count()) > 1:
        from truetune.launch.local import launch

        return launch(recipe, ranks)
    from truetune.training.rank import run_rank

    return run_rank(recipe)


def verify(run: Run | str | os.PathLike[str], *, export: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Check the run's export, or the copy of it in `export`, against what the live model computed.

    Returns the verdict in the form of verification.json. Raises CheckFailed if it is not a pass.
    """
    from truetune.observe.terminal import Terminal
    from truetune.verification import verdict

    return verdict.verify(Run(Path(run)), Terminal(), None if export is None else Path(export))
