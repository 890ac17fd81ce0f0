"""`truetune rehearse`: runs the rehearsal in a scratch folder."""

import os
import shutil
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from truetune.checkpoint.run import WATCH
from truetune.errors import BadInput, CheckFailed, RunFailed
from truetune.launch.preflight import require_launchable
from truetune.launch.ranks import on_ranks
from truetune.recipe.schema import Recipe
from truetune.signals import interrupting


def rehearse_recipe(recipe: Recipe, nproc: int | None) -> None:
    """Rehearse the recipe in a scratch folder, which is kept only if it helps to explain a failure."""
    require_launchable(recipe, nproc)
    # Use the run's own file system, which the ranks share and which has enough space.
    parent = next(path for path in Path(recipe.output or "runs").expanduser().absolute().parents if path.is_dir())
    if not os.access(parent, os.W_OK):
        raise BadInput(f"output: cannot write to {parent}.")
    scratch = parent / f"rehearsal-{uuid.uuid4().hex[:8]}"
    is_kept = False
    try:
        with interrupting():
            if findings := on_ranks(partial(_rehearse_rank, recipe, scratch), nproc):
                from truetune.monitor.terminal import Terminal
                from truetune.rehearsal import stages, table

                table.show(stages.conclude(findings, Terminal()), Terminal())
    except CheckFailed as error:
        is_kept = True
        raise CheckFailed(f"{error}\nIts files are kept in {scratch}.") from None
    except RunFailed:
        is_kept = any(scratch.glob(f"*/{WATCH}/*/diagnosis.json"))  # the message refers to the ranks' reports
        raise
    finally:
        if not is_kept:
            shutil.rmtree(scratch, ignore_errors=True)


def _rehearse_rank(recipe: Recipe, scratch: Path) -> Any:
    from truetune.rehearsal.stages import on_each_rank

    return on_each_rank(recipe, scratch)
