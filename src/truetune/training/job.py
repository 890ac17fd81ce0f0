"""Preparing a job: everything that can be resolved, or refused, before the ranks connect and the weights load."""

import datetime
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truetune import signals
from truetune.checkpoint import folder, manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.run import Run
from truetune.data import prepared_date
from truetune.data.batching.order import BatchSampler
from truetune.data.prepare import DataDigests, Dataset, prepare
from truetune.errors import BadInput
from truetune.export import model_files
from truetune.export.lineage import fetch_licences
from truetune.export.model_files import ModelFiles
from truetune.model.checks.balancing_weight import measure_balancing_weight
from truetune.model.loading import four_bit_choice
from truetune.model.loading.four_bit_choice import uses_four_bits
from truetune.model.loading.info import ModelInfo
from truetune.model.loading.source import context_length, vocabulary
from truetune.model.lora.targets import accepted_patterns
from truetune.model.lora.trainable import TrainableParameters, vision_modes
from truetune.model.spec import ModelSpec, load_meta_model, require_full_model
from truetune.model.structure import Model, returns_router_logits
from truetune.monitor.terminal import Terminal
from truetune.objectives.choice import longest_scored
from truetune.objectives.reference import ReferenceLogprobs
from truetune.parallel.layout import SPLITTING, Layout, check_layout
from truetune.parallel.mesh import world
from truetune.parallel.refusal import LayoutRefused
from truetune.recipe.objectives import TRAITS
from truetune.recipe.schema import Recipe, exports_an_adapter, updated
from truetune.stages import continued, requantising
from truetune.stages.adapter_files import adapter_digests
from truetune.stages.locator import Locator
from truetune.stages.start import locator_for, origin_of, start_of_run
from truetune.training import schedule
from truetune.training.second_model import SecondMetaModel
from truetune.training.tokens import kept_tokens, with_token_rows

# The data files to tokenise, or data that is loaded already, such as a sample of them.
DataInput = DataDigests | tuple[Dataset, BatchSampler]


@dataclass(frozen=True)
class Job:
    """What a run trains, and on what. It contains no weights, and is the same on every rank."""

    run: Run  # the output folder
    identity: Identity  # digests of the data and the base model, which a resume compares
    spec: ModelSpec
    files: ModelFiles  # the config and tokenizer files that go into the export beside the weights
    data: Dataset
    sampler: BatchSampler  # the number of steps, and the samples of each
    asked_warmup: int | str | None  # optimizer.warmup_steps before it was resolved
    predates_own_balance: bool  # the run began when train.balancing_loss defaulted to 0, not to the model's own
    reference_logprobs: ReferenceLogprobs = field(default_factory=ReferenceLogprobs)  # filled by `reference_pass.py`
    second_model: ModelSpec | None = None  # the teacher, or the model that objective.reference names
    reuses_checks: bool = False  # whether the results of start-up checks may come from an earlier run

    @property
    def recipe(self) -> Recipe:
        """Return the recipe with its training settings resolved. Its memory settings may still be `auto`."""
        return self.spec.recipe


@dataclass(frozen=True)
class Draft:
    """A job as far as it is known without the model's weight files."""

    given: Recipe  # with the settings of the adapter that it continues, if any
    recipe: Recipe  # with its training settings resolved
    run: Run
    run_info: RunInfo | None  # of the run that is being resumed
    locator: Locator
    info: ModelInfo
    base: Model  # a meta model
    trainable: TrainableParameters
    data: Dataset
    sampler: BatchSampler
    second: SecondMetaModel | None
    asked_warmup: int | str | None
    predates_own_balance: bool


def prepare_job(given: Recipe, device: torch.device, terminal: Terminal) -> Job:
    """Load the model's description and the data, and resolve every setting that affects the result.

    `given` is the recipe as the user gave it, with its `auto` values and unset defaults.
    """
    hashing = partial(signals.stopping, "files were hashed", lambda: "The cache keeps the finished digests.")
    with hashing():
        digests = DataDigests.of(given.data)
    output = given.output or folder.default_output(given, digests.digest)
    draft = draft_job(given, output, lambda *_: digests, device, world()[1], terminal)
    spec, files, second = match_weights(draft, terminal)
    with hashing():
        identity = identity_of(draft, digests, spec, files, second)
    resolved = (draft.data, draft.sampler, draft.asked_warmup, draft.predates_own_balance)
    return Job(draft.run, identity, spec, files, *resolved, second_model=second)


def in_precision(job: Job, given: Recipe, precision: str, device: torch.device) -> Job:
    """Return the job prepared again in another precision, for the same folder."""
    changed = updated(given, {"model.precision": precision, "output": job.recipe.output})
    return prepare_job(changed, device, Terminal(quiet=True))


def how_to_go_on_in_fp32(job: Job) -> str:
    """Return advice on how to resume in fp32. It names the folder, since another precision has another default."""
    options = f"--model.precision fp32 --accept-changes --output {shlex.quote(str(job.recipe.output))}"
    return f"Run it with `{options}`, which goes on from the last checkpoint if there is one."


def draft_job(
    given: Recipe,
    output: str,
    data_for: Callable[[Recipe, ModelInfo], DataInput],
    device: torch.device,
    ranks: int,
    terminal: Terminal,
) -> Draft:
    """Read the model's description and the data, and resolve the training settings. This downloads no weights.

    `data_for` is called with the recipe once its data settings are resolved.
    """
    run = Run(Path(output).expanduser())
    folder.require_ours(run.path)
    run_info = run_info_if_begun(run)
    earlier = run_info.recipe if run_info else None  # the resolved recipe of the run that is being resumed

    # Describe the model, without its weights. A run that has begun keeps the hub revision that it began with.
    locator = locator_for(given, run, run_info, terminal.note)
    tokens = kept_tokens(given, run_info)
    info, base = load_meta_model(given, start_of_run(locator, run, run_info), device, terminal.note, tokens)
    given = continued.with_adapter_settings(given, info.source, base, terminal.note)
    require_full_model(given, info, base)
    four_bit_choice.require_supported(given, info.source.quantisation())
    is_four_bit = given.model.init == "pretrained" and uses_four_bits(given, info.source.quantisation())
    layout = Layout.of(given.parallel, ranks)
    check_layout(layout, base, is_four_bit)

    # Resolve the training settings: first those that depend on the model, then those that depend on the data.
    predates_own_balance = bool(run_info and run_info.predates_own_balance and not run_info.recipe.train.balancing_loss)
    settings = {
        "output": output,
        "train.balancing_loss": _balancing_weight(given, base, device, predates_own_balance, terminal),
        "model.precision": compute_precision(given, earlier, device),
        **accepted_patterns(given, earlier),
        **data_settings(given, info.config, earlier),
        **lr_and_alpha(given),
        **objective_defaults(given),
    }
    recipe = updated(given, settings)
    second = SecondMetaModel.of(recipe, info, device, terminal.note, locator)
    if second:
        second.require_layout(layout)
    recipe, trainable, data, sampler = prepare_data_and_trainable(recipe, data_for(recipe, info), info, base, terminal)
    if second:
        second.require_data(data, longest_scored(recipe, data), info)
    recipe, asked_warmup = _resolve_warmup(recipe, sampler.steps, run_info, terminal)
    return Draft(
        given=given,
        recipe=recipe,
        run=run,
        run_info=run_info,
        locator=locator,
        info=info,
        base=base,
        trainable=trainable,
        data=data,
        sampler=sampler,
        second=second,
        asked_warmup=asked_warmup,
        predates_own_balance=predates_own_balance,
    )


def match_weights(draft: Draft, terminal: Terminal) -> tuple[ModelSpec, ModelFiles, ModelSpec | None]:
    """Return the model with its stored tensors, the export's other files, and any second model.

    Weights on the hub are downloaded here. This refuses what would make the export fail or the training useless.
    """
    recipe, info, data, run_info = draft.recipe, draft.info, draft.data, draft.run_info
    source = info.source
    files = model_files.gather(source, info.config, info.tokenizer, data.template, data.stop_ids)
    if source.result:  # the card's licence is that of a model further back
        fetch_licences(draft.locator.commits)
    if source.tokenizer_source and not exports_an_adapter(recipe):
        files.require_same_tokenizer(info.tokenizer)
    spec = ModelSpec.of(recipe, info, draft.base, draft.trainable, terminal.note)
    continued.require_same_weights(spec)
    requantising.refuse_by_weights(spec, run_info)
    for remark in source.remarks():
        terminal.note(remark)
    if not exports_an_adapter(recipe) or recipe.model.init == "random":
        spec.weights.require_reversible()
    spec = with_token_rows(spec, data, run_info, terminal.note)
    return spec, files, draft.second.spec(terminal.note) if draft.second else None


def identity_of(
    draft: Draft, digests: DataDigests, spec: ModelSpec, files: ModelFiles, second: ModelSpec | None
) -> Identity:
    """Return the digests that a resume compares. This hashes the models' files."""
    source = draft.info.source
    identity = Identity(
        digests.named, draft.data.train.digest, source.name, source.revision, spec.file_digests(files.sources)
    )
    identity = replace(identity, adapter_files=adapter_digests(source.adapter), commits=draft.locator.commits)
    identity = replace(identity, origin=origin_of(draft.given, source, draft.run_info))
    if second:
        identity = replace(identity, second_revision=second.info.source.revision, second_files=second.file_digests(()))
    return identity


def prepare_data_and_trainable(
    recipe: Recipe, source: DataInput, info: ModelInfo, base: Model, terminal: Terminal
) -> tuple[Recipe, TrainableParameters, Dataset, BatchSampler]:
    """Tokenise the data, and choose the trainable parameters.

    For an image-text model, the returned recipe has its `vision` section resolved, which depends on the data.
    """
    # A text model's choice does not depend on the data, so a wrong LoRA pattern is found before tokenising.
    trainable = None if info.vision_processor else TrainableParameters.choose(base, recipe, False, terminal.note)
    data, sampler = load_data(recipe, source, info, terminal) if isinstance(source, DataDigests) else source
    for line in data.shares():
        terminal.say(f"Mix    {line}")
    splitting_axes = [axis for axis in SPLITTING if getattr(recipe.parallel, axis) > 1]
    if data.with_images and splitting_axes:
        raise LayoutRefused(
            f"parallel.{splitting_axes[0]} does not work with images. Set it to 1: data parallelism, with or without "
            "parallel.replicas, then shards the model over all ranks."
        )
    if trainable is None:
        recipe = updated(recipe, vision_modes(base, recipe, bool(data.train.has_images.any())))
        trainable = TrainableParameters.choose(base, recipe, True, terminal.note)
    return recipe, trainable.starting_from(info.source.adapter, base), data, sampler


def load_data(
    recipe: Recipe, digests: DataDigests, info: ModelInfo, terminal: Terminal
) -> tuple[Dataset, BatchSampler]:
    """Read and tokenise the data, and tell the user how it was understood.

    If the data is rendered with another chat template than the model's, this sets it on `info.tokenizer`.
    """
    renderer = info.renderer(recipe)
    if remark := prepared_date.remark(digests.digest, renderer, recipe.data.date):
        terminal.note(remark)
    data = prepare(recipe, digests, renderer, vocabulary(info.config), terminal.progress)
    for line in data.readings():
        terminal.say(f"Read   {line}")
    for line in data.remarks():
        terminal.note(line)
    if data.template:
        if recipe.data.chat_template is None:
            terminal.note("The model has no chat template, so a plain one is used. The export carries it.")
        info.tokenizer.chat_template = data.template
    sampler = BatchSampler(data.train.lengths, recipe, data.mixture)
    if data.mixture:
        data = replace(data, usage=data.mixture.usage(sampler.uses(), data.train.targets))
    return data, sampler


def data_settings(recipe: Recipe, config: Any, earlier: Recipe | None = None) -> dict[str, Any]:
    """Return the values of data.max_length and data.date. A resumed run keeps the date of its `earlier` recipe."""
    context = context_length(config)
    limit = recipe.data.max_length
    if context and limit and limit > context and recipe.data.overlong == "error":
        raise BadInput(f"data.max_length is {limit}, but the model's context length is {context} tokens.")
    return {
        "data.max_length": min(filter(None, (limit, context)), default=None),
        "data.date": recipe.data.date or (earlier.data.date if earlier else datetime.date.today()),
    }


def lr_and_alpha(recipe: Recipe) -> dict[str, float]:
    """Return the learning rate and LoRA's alpha, whose defaults depend on what is trained."""
    is_lora_only = recipe.lora and "trained" not in (recipe.vision.tower, recipe.vision.language)
    traits = TRAITS[recipe.objective.name]
    default_lr = traits.lora_lr if is_lora_only else traits.full_lr
    values = {"optimizer.lr": default_lr if recipe.optimizer.lr is None else recipe.optimizer.lr}
    if recipe.lora:
        values["lora.alpha"] = recipe.lora.alpha or 2.0 * recipe.lora.rank
    return values


def objective_defaults(recipe: Recipe) -> dict[str, float | None]:
    """Return the objective's own defaults for the keys that the recipe leaves unset."""
    defaults = TRAITS[recipe.objective.name].keys
    return {f"objective.{key}": value for key, value in defaults.items() if getattr(recipe.objective, key) is None}


def compute_precision(recipe: Recipe, earlier: Recipe | None, device: torch.device) -> str:
    """Return the value of model.precision. A resumed run keeps what `auto` chose in its `earlier` recipe.

    A new run on a CPU starts out in fp32, and `cpu_precision.faster_job` has the last word.
    """
    if recipe.model.precision != "auto":
        return recipe.model.precision
    if earlier:
        return earlier.model.precision
    if device.type != "cuda":
        return "fp32"
    return gpu_precision(recipe, torch.cuda.is_bf16_supported(including_emulation=False))


def gpu_precision(recipe: Recipe, has_bf16: bool) -> str:
    """Return the value of model.precision for a new run on a GPU.

    Where `auto` gives fp16, `fp16.checked_job` has the last word. It needs stored weights, so random ones get fp32.
    """
    if recipe.model.precision != "auto":
        return recipe.model.precision
    if has_bf16:
        return "bf16"
    return "fp16" if recipe.model.init == "pretrained" else "fp32"


def run_info_if_begun(run: Run) -> RunInfo | None:
    """Return the run's run.json if it has a checkpoint or an export. Only then do its earlier settings count."""
    run_info = RunInfo.of(run)
    if run_info and (run.export.is_dir() or manifest.saved_steps(run)):
        return run_info
    return None


def _balancing_weight(
    recipe: Recipe, base: Model, device: torch.device, predates_own_balance: bool, terminal: Terminal
) -> float:
    """Return the value of train.balancing_loss. The default is its weight in the model's own loss.

    A run that `predates_own_balance` began when the default was 0, and keeps that.
    """
    if recipe.train.balancing_loss is not None:
        return recipe.train.balancing_loss
    if not predates_own_balance:
        return measure_balancing_weight(base, device)
    if returns_router_logits(base):
        terminal.note(
            "This run began without the balancing loss that the model's config asks for. A new run would train it."
        )
    return 0.0


def _resolve_warmup(
    recipe: Recipe, steps: int, run_info: RunInfo | None, terminal: Terminal
) -> tuple[Recipe, int | str | None]:
    """Return the recipe with its warm-up resolved for that many steps, and the warm-up that the user asked for."""
    earlier = None
    if run_info:
        earlier = schedule.Earlier(run_info.recipe.optimizer, run_info.steps, run_info.asked_warmup)
    asked_warmup = schedule.asked_warmup(recipe.optimizer, earlier)
    recipe = updated(recipe, {"optimizer.warmup_steps": schedule.warmup_steps(recipe.optimizer, steps, earlier)})
    is_length_given = steps in (recipe.train.steps, recipe.train.step_limit)
    schedule.require_consistent(recipe.optimizer, steps, earlier, is_length_given)
    if remark := schedule.remark(recipe.optimizer, steps):
        terminal.note(remark)
    return recipe, asked_warmup
