"""Everything that can be known, and refused, before ranks meet and weights load."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truetune.checkpoint import companions, folder, manifest
from truetune.checkpoint.folder import Marker
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.run import Run
from truetune.data.order import StepPlan
from truetune.data.prepare import Contents, Dataset
from truetune.errors import BadInput, some
from truetune.model.lora_targets import as_accepted
from truetune.model.source import locate, vocabulary
from truetune.model.structure import Model
from truetune.model.untrained import untrained_tokens
from truetune.model.weights import WeightMap
from truetune.observe.terminal import Terminal
from truetune.parallel.layout import SPLITTING, Layout, check_layout
from truetune.parallel.mesh import world
from truetune.parallel.refusal import LayoutRefused
from truetune.recipe.schema import Recipe, exports_an_adapter, updated
from truetune.training import schedule
from truetune.training.blueprint import Blueprint, balancing_weight, base_model, map_weights, require_whole_model
from truetune.training.inputs import Described, load_data, resolve_data
from truetune.training.learning import Learning, treatments

DEFAULT_LR = {"full": 2e-5, "lora": 2e-4}


@dataclass(frozen=True)
class Job:
    run: Run
    identity: Identity
    model: Blueprint
    data: Dataset
    plan: StepPlan
    asked_warmup: int | str | None = None  # optimizer.warmup_steps before it was resolved
    predates_own_balance: bool = False  # as in the run's marker

    @property
    def recipe(self) -> Recipe:
        """Its maths resolved."""
        return self.model.recipe


def plan_job(recipe: Recipe, device: torch.device, terminal: Terminal) -> Job:
    contents = Contents.of(recipe.data)
    recipe = updated(recipe, {"output": recipe.output or folder.default_output(recipe, contents.digest)})
    run = Run(Path(str(recipe.output)).expanduser())
    folder.require_ours(run.path)
    marker = Marker.of(run)
    earlier = marker.recipe if marker and (run.export.is_dir() or manifest.saved_steps(run)) else None
    is_same_name = marker and earlier and marker.identity.base == recipe.model.name
    revision = marker.identity.revision if marker and is_same_name else None
    model = Described.of(locate(recipe.model.name, revision), recipe)
    source, config, tokenizer = model.source, model.config, model.tokenizer
    base = base_model(recipe, model, device, terminal.note)
    require_whole_model(recipe, model, base)
    check_layout(Layout.of(recipe.parallel, world()[1]), base)
    predates_own_balance = bool(marker and earlier and marker.predates_own_balance and not earlier.train.balancing_loss)
    weight = balancing_weight(recipe, base, device, predates_own_balance, terminal.note)
    recipe = updated(recipe, {"train.balancing_loss": weight})
    recipe = with_defaults(resolve_data(as_accepted(recipe, earlier), config, earlier))
    recipe = updated(recipe, {"model.precision": compute_precision(recipe, earlier, device)})
    recipe, learning, data, plan = settle(recipe, contents, model, base, terminal)
    so_far = schedule.Earlier(earlier.optimizer, marker.steps, marker.asked_warmup) if marker and earlier else None
    asked_warmup = schedule.asked_warmup(recipe.optimizer, so_far)
    recipe = updated(recipe, {"optimizer.warmup_steps": schedule.warmup_steps(recipe.optimizer, plan.steps, so_far)})
    is_length_given = plan.steps in (recipe.train.steps, recipe.train.step_limit)
    schedule.require_consistent(recipe.optimizer, plan.steps, so_far, is_length_given)
    if remark := schedule.remark(recipe.optimizer, plan.steps):
        terminal.note(remark)

    extras = companions.gather(source, config, tokenizer, data.template, data.stop_ids)
    if source.words and not exports_an_adapter(recipe):
        extras.require_same_tokenizer(tokenizer)
    weights, fp32 = map_weights(recipe, model, base, terminal.note)
    for remark in source.remarks():
        terminal.note(remark)
    if not exports_an_adapter(recipe) or recipe.model.init == "random":
        weights.require_reversible()
    if tokenizer is not None and recipe.model.init == "pretrained":
        _mind_untrained_tokens(base, weights, learning, data, tokenizer, terminal)
    blueprint = Blueprint(recipe, model, base, weights, fp32, learning, extras, data.habits, (plan.steps, plan.steps))
    samples = hashlib.sha256(np.stack([data.train.index["digest"], data.train.targets]).data).hexdigest()
    identity = Identity(contents.named, samples, source.name, source.revision, blueprint.base_files())
    return Job(run, identity, blueprint, data, plan, asked_warmup, predates_own_balance)


def settle(
    recipe: Recipe, contents: Contents, model: Described, base: Model, terminal: Terminal
) -> tuple[Recipe, Learning, Dataset, StepPlan]:
    """What learns, and from what. For an image-text model the first depends on the second."""
    learning = None if model.sight else Learning.choose(base, recipe, False, terminal.note)
    data, plan = load_data(recipe, contents, model, terminal)
    if data.with_images and (axes := [axis for axis in SPLITTING if getattr(recipe.parallel, axis) > 1]):
        raise LayoutRefused(
            f"parallel.{axes[0]} does not work with images. Set it to 1: data parallelism, with or without "
            "parallel.replicas, then shards the model over all ranks."
        )
    if learning is None:
        recipe = updated(recipe, treatments(base, recipe, bool(data.train.has_images.any())))
        learning = Learning.choose(base, recipe, True, terminal.note)
    return recipe, learning, data, plan


def with_defaults(recipe: Recipe) -> Recipe:
    """Fill in the defaults that depend on the method."""
    lr, is_small = recipe.optimizer.lr, recipe.lora and "trained" not in (recipe.vision.tower, recipe.vision.language)
    values = {"optimizer.lr": DEFAULT_LR["lora" if is_small else "full"] if lr is None else lr}
    if recipe.lora:
        values["lora.alpha"] = recipe.lora.alpha or 2.0 * recipe.lora.rank
    return updated(recipe, values)


def compute_precision(recipe: Recipe, earlier: Recipe | None, device: torch.device) -> str:
    """What `auto` meant on the first machine holds for the run."""
    if recipe.model.precision != "auto":
        return recipe.model.precision
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return earlier.model.precision if earlier else "bf16" if has_bf16 else "fp32"


def _mind_untrained_tokens(
    base: Model, weights: WeightMap, learning: Learning, data: Dataset, tokenizer: Any, terminal: Terminal
) -> None:
    """A frozen output layer can never prefer a token to another whose row is the same."""
    added = set(tokenizer.added_tokens_decoder)
    spare = range(len(tokenizer), vocabulary(base.config))[:64]
    used = sorted(added.intersection(data.target_ids))
    if not (tokens := untrained_tokens(base, weights, used, [*added, *spare])):
        return
    names = some(tokenizer.convert_ids_to_tokens(tokens))
    head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
    is_trained = not learning.layers if learning.trained is None else f"{head}.weight" in learning.whole(base)
    if not is_trained and head not in learning.layers:
        raise BadInput(
            f"The base model never trained {names}: its output layer cannot tell them from other reserved tokens. "
            f"LoRA leaves that layer frozen, so the model could not learn to write them. Adapt it too "
            f"(--lora.targets all-linear,{head}), use a template without them (--data.chat_template plain), "
            "fine-tune in full, or start from the model's chat version."
        )
    terminal.note(
        f"The base model never trained {names}. This run trains the output layer, which needs some steps for it."
    )
