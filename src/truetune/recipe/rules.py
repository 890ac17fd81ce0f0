"""What is wrong with a recipe although each key by itself is valid."""

import re
from collections.abc import Iterator
from typing import Any

from truetune.errors import BadInput
from truetune.recipe import secrets, variables
from truetune.recipe.schema import DataSource, Recipe, exports_an_adapter, flatten
from truetune.recipe.values import slurm_seconds

_FREE_TEXT = ("prompt_template", "system_prompt", "chat_template", "template_args")  # a prompt may show any example


def refuse_unusable(recipe: Recipe) -> Recipe:
    """Refuse valid keys that would have no effect."""
    faults, slurm = [*variables.faults(recipe.env), *_secrets_outside_env(recipe)], recipe.slurm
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


def _secrets_outside_env(recipe: Recipe) -> Iterator[str]:
    """Yield a fault for each key that holds a secret, without quoting it."""
    stored = "looks like a secret, and the recipe is stored with the run."
    for key, value in flatten(recipe):
        texts = list(_texts(key.rpartition(".")[2], value))
        if key in ("slurm.setup", "slurm.directives", "slurm.srun_options"):
            lines = texts if key == "slurm.setup" else [" ".join(texts)]  # an option's value may be the next item
            for line in filter(secrets.has_secret, lines):
                name = secrets.secret_assigned_in(line)
                place = f"gives {secrets.hidden(name)} what" if name else "holds what"
                yield f"{key} {place} {stored} Set it in your shell, from which the job inherits it."
        elif key == "trackers.mlflow" and value and secrets.has_secret(value["uri"] or ""):
            yield f"trackers.mlflow.uri holds what {stored} Set MLFLOW_TRACKING_URI in your shell instead."
        elif key != "env" and any(map(secrets.has_token, texts)):
            yield f"{key} holds what {stored} Remove it. The hub's token comes from HF_TOKEN in your shell."


def _texts(name: str, value: Any) -> Iterator[str]:
    if name in _FREE_TEXT:
        return
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from _texts(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)
