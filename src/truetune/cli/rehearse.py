"""`truetune rehearse`."""

import os
import shutil
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from truetune.checkpoint import folder
from truetune.checkpoint.run import WATCH
from truetune.data.read.sources import require_sources
from truetune.errors import BadInput, CheckFailed, RunFailed
from truetune.launch.ranks import on_ranks, require_nproc
from truetune.recipe.schema import Recipe
from truetune.training.signals import interrupting


def rehearse_recipe(recipe: Recipe, nproc: int | None) -> None:
    require_nproc(nproc)
    require_sources(recipe.data)
    if recipe.output:
        folder.require_ours(Path(recipe.output).expanduser())
    # On the file system that the run will use: it is shared, and has the room.
    parent = next(path for path in Path(recipe.output or "runs").expanduser().absolute().parents if path.is_dir())
    if not os.access(parent, os.W_OK):
        raise BadInput(f"output: cannot write to {parent}.")
    scratch, is_kept = parent / f"rehearsal-{uuid.uuid4().hex[:8]}", False
    try:
        with interrupting():
            if findings := on_ranks(partial(_rehearse_rank, recipe, scratch), nproc):
                from truetune.observe.terminal import Terminal
                from truetune.rehearsal import stages, table

                table.show(stages.conclude(findings, Terminal()), Terminal())
    except CheckFailed as error:
        is_kept = True
        raise CheckFailed(f"{error}\nIts files are kept in {scratch}.") from None
    except RunFailed:
        is_kept = any(scratch.glob(f"*/{WATCH}/*/diagnosis.json"))  # it points to the ranks' reports
        raise
    finally:
        if not is_kept:
            shutil.rmtree(scratch, ignore_errors=True)


def _rehearse_rank(recipe: Recipe, scratch: Path) -> Any:
    from truetune.rehearsal.stages import on_each_rank

    return on_each_rank(recipe, scratch)
