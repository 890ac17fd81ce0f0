"""`truetune.train` and `truetune.verify`. torch is imported only once the cheap checks have passed."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from truetune.checkpoint.run import REPORT, Run
from truetune.launch import environment
from truetune.launch.caller import python_state_kept, torch_state_kept
from truetune.launch.preflight import require_launchable
from truetune.launch.ranks import on_ranks, tell
from truetune.monitor.trackers.packages import require_packages
from truetune.recipe import read
from truetune.recipe.rules import check_recipe
from truetune.recipe.schema import Recipe


@python_state_kept()
def train(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
    *,
    nproc: int | None = None,
    accept_changes: bool = False,
) -> Run:
    """Train or resume, export and verify. `recipe` may also be nested dictionaries or the path of a YAML file.

    `nproc` is the number of ranks to start on this machine: by default one per GPU, or one. Under torchrun this
    process is one of the ranks, and only rank 0 waits for the verdict. `accept_changes` resumes although the data,
    the base model or the training settings have changed.

    The caller's random generators, environment variables and other process-wide settings are left as they were.

    Raises BadInput, RunFailed, CheckFailed or Stopped, where the command would exit with 2, 1, 3 or 75.
    """
    if isinstance(recipe, Recipe):
        recipe = check_recipe(recipe)
    elif isinstance(recipe, Mapping):
        recipe = read.from_tree(recipe, note=tell)
    else:
        recipe = read.from_file(Path(recipe), note=tell)
    require_launchable(recipe, nproc)
    with environment.applied(recipe.env) as late_variables:
        if "PYTHONPATH" not in late_variables:  # otherwise only the ranks can tell what is installed
            require_packages(recipe.trackers)
        return on_ranks(partial(_train_rank, recipe, accept_changes), nproc, late_variables)


def _train_rank(recipe: Recipe, accept_changes: bool) -> Run:
    """Run one rank of the job. This is where torch is first imported."""
    from truetune.training.runner import run_rank

    return run_rank(recipe, accept_changes)


@python_state_kept()
def verify(
    run: Run | str | os.PathLike[str], *, export: str | os.PathLike[str] | None = None, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Check the run's export, or the copy of it in `export`, against the outputs recorded from the trained model.

    A model's own code is run only if you have trained with it on this machine, or with `trust_remote_code`.

    Returns the verdict in the form of verification.json. Raises CheckFailed if the export fails a check.
    """
    from truetune.export import verdict
    from truetune.monitor.report import page
    from truetune.monitor.terminal import Terminal

    run = Run(Path(run))
    terminal = Terminal()
    try:
        with torch_state_kept(gpus=0):  # the model runs in another process
            return verdict.verify(run, terminal, None if export is None else Path(export), trust_remote_code)
    finally:
        if export is None and (run.path / REPORT).exists():
            page.refresh(run, terminal.note)
