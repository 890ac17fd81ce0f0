"""What is wrong with a recipe although each key by itself is valid."""

import re

from truetune.errors import BadInput
from truetune.recipe import variables
from truetune.recipe.schema import DataSource, Recipe, exports_an_adapter
from truetune.recipe.values import slurm_seconds


def refuse_unusable(recipe: Recipe) -> Recipe:
    """Refuse valid keys that would have no effect."""
    faults, slurm = list(variables.faults(recipe.env)), recipe.slurm
    for key in ("setup", "directives", "srun_options"):
        faults += variables.secrets_in(f"slurm.{key}", getattr(slurm, key))
    if (mlflow := recipe.trackers.mlflow) and variables.has_password(mlflow.uri or ""):
        faults.append("trackers.mlflow.uri holds a password, and the recipe is stored. Use MLFLOW_TRACKING_URI.")
    if any(re.match(r"--time[= ]|-t", directive) for directive in slurm.directives):
        faults.append("slurm.directives sets the time limit. Use slurm.time, which also decides when the job saves.")
    if recipe.train.validate_every and recipe.data.validation is None:
        faults.append("train.validate_every is set, but there is no data.validation.")
    train, optimizer = recipe.train, recipe.optimizer
    if train.pack_tokens and (not train.batch_tokens or train.batch_tokens % train.pack_tokens):
        faults.append("train.pack_tokens divides a step into packs, so train.batch_tokens must be a multiple of it.")
    if optimizer.cooldown_steps and optimizer.schedule != "wsd":
        faults.append(f"optimizer.cooldown_steps is for the wsd schedule, and this one is {optimizer.schedule}.")
    if optimizer.schedule == "constant" and (optimizer.min_lr or optimizer.decay_steps):
        faults.append("optimizer.min_lr and optimizer.decay_steps shape a decay, but the schedule is constant.")
    sources = recipe.data.train if isinstance(recipe.data.train, list) else [recipe.data.train]
    if any(isinstance(source, DataSource) and source.name for source in sources):
        faults.append("data.train.name is set, but only a source of data.validation has a loss of its own.")
    if recipe.parallel.sequence and recipe.parallel.tensor == 1:
        faults.append("parallel.sequence splits tokens over the ranks of parallel.tensor, which is 1.")
    if recipe.parallel.virtual_stages > 1 and recipe.parallel.pipeline == 1:
        faults.append("parallel.virtual_stages counts stages on each rank of parallel.pipeline, which is 1.")
    if recipe.parallel.context > 1 and recipe.data.packing is False:
        faults.append("parallel.context splits packed rows, but data.packing is false.")
    if "adapted" in recipe.vision.treatments and not recipe.lora:
        faults.append("vision has a part that is adapted, but there is no lora section. Add --lora {}.")
    if exports_an_adapter(recipe) and recipe.export.dtype not in ("auto", "source", "fp32"):
        faults.append(f"export.dtype is {recipe.export.dtype}, but adapters are always exported in fp32.")
    if slurm.save_seconds and slurm.time and 0 < slurm_seconds(slurm.time) <= slurm.save_seconds:
        faults.append(f"slurm.save_seconds is {slurm.save_seconds}, which leaves nothing of slurm.time to train in.")
    if slurm.gpus_per_node and (slurm.ranks_per_node or 0) > slurm.gpus_per_node:
        faults.append("slurm.ranks_per_node is above slurm.gpus_per_node, but each rank needs a GPU of its own.")
    if faults:
        raise BadInput("\n".join(faults))
    return recipe
