"""What a planned run trains, and on how much data. It is found as a run finds it, but without weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from truetune.checkpoint import folder, manifest
from truetune.checkpoint.run import Run
from truetune.data.batching.order import BatchSampler
from truetune.data.prepare import DataDigests, Dataset
from truetune.data.samples import Ids
from truetune.estimate.flops import count_flops
from truetune.estimate.sizing import Sizing
from truetune.model.forward.fused import fusion
from truetune.model.loading import fp32
from truetune.model.loading.four_bit_choice import planned_names, uses_four_bits
from truetune.model.loading.info import ModelInfo
from truetune.model.lora.trainable import TrainableParameters
from truetune.model.spec import load_meta_model, require_full_model
from truetune.model.structure import Model
from truetune.model.values import DTYPES
from truetune.monitor.terminal import Terminal
from truetune.objectives.choice import longest_scored
from truetune.parallel.layout import Layout, check_layout
from truetune.recipe.schema import Recipe, updated
from truetune.stages.continued import with_adapter_settings
from truetune.stages.requantising import refuse_by_local_weights
from truetune.stages.start import locate_start
from truetune.training import cadence
from truetune.training.job import DataInput, data_settings, lr_and_alpha, prepare_data_and_trainable, run_info_if_begun
from truetune.training.layout_choice import usable_layouts
from truetune.training.planning.host_memory import ModelSize
from truetune.training.planning.sampled import Extrapolation
from truetune.training.planning.target import Target
from truetune.training.second_model import FROZEN, SecondMetaModel

_CPU = torch.device("cpu")
_MEASURED_STEPS = 8  # whose micro-batches are really packed
_MEASURED_SAMPLES = 1024  # in those steps together, since packing them for each layout takes time
_FIRST_SAMPLES = 1 << 20  # The measured steps are among these, since each epoch's order takes time to work out.


@dataclass(frozen=True)
class Workload:
    """A run's models and data. With a `sample`, the totals are scaled to all the data."""

    recipe: Recipe  # with its data settings resolved
    info: ModelInfo
    second_info: ModelInfo | None  # of a teacher, or of `objective.reference`
    parameters: int  # without adapters
    model: ModelSize
    second: ModelSize
    layouts: list[Layout]  # those that `parallel: auto` considers
    sizing: Sizing
    data: Dataset
    sampler: BatchSampler
    sample: Extrapolation | None
    steps: int
    samples: int  # of the training and the validation data
    validation_flops: float  # of one validation on all its data
    output: Path | None  # None if the default folder's name is unknown, since the data was not hashed

    @staticmethod
    def of(given: Recipe, target: Target, terminal: Terminal) -> "Workload":
        """Read the model's config and the data, or a sample of the data. Refuse what a run would refuse."""
        hardware = target.hardware
        note = terminal.note
        layout = Layout.of(given.parallel, target.ranks)
        info, model = load_meta_model(given, locate_start(given), _CPU, note)
        recipe = with_adapter_settings(given, info.source, model, note)
        require_full_model(recipe, info, model)
        is_four_bit = recipe.model.init == "pretrained" and uses_four_bits(recipe, info.source.quantisation())
        check_layout(layout, model, is_four_bit)
        parameters = model.num_parameters()
        second = SecondMetaModel.of(updated(recipe, {"model.precision": hardware.precision}), info, _CPU, note)
        if second:
            second.require_layout(layout)

        # A run that has begun keeps its date, on which its cached tokens may depend.
        begun = run_info_if_begun(Run(Path(given.output).expanduser())) if given.output else None
        recipe = updated(
            recipe, data_settings(recipe, info.config, begun.recipe if begun else None) | lr_and_alpha(recipe)
        )
        sample = Extrapolation.of(recipe, info, terminal)
        output = given.output
        source: DataInput
        if sample:
            source = (sample.data, sample.sampler)
        else:
            source = DataDigests.of(given.data)
            output = output or folder.default_output(given, source.digest)
        recipe, trainable, data, sampler = prepare_data_and_trainable(recipe, source, info, model, terminal)
        if second:
            second.require_data(data, longest_scored(recipe, data), info)
        has_images = bool(data.with_images)
        layouts = usable_layouts(recipe, target.ranks, hardware.ranks_per_node, model, is_four_bit, second, has_images)

        refuse_by_local_weights(recipe, info, model, trainable)
        four_bit = _four_bit_names(model, info, recipe, trainable)
        trainable.apply(model, recipe)
        size = ModelSize.of(model, recipe)
        fusion.fuse_experts(model, _CPU, note)
        fusion.fuse(model, _CPU, note)
        second_base = second.base if second else None
        second_four_bit = _four_bit_names(second.base, second.info, second.recipe, FROZEN) if second else []
        sized = replace(data, validation=None) if sample else data
        dtype = DTYPES[hardware.precision]
        sizing = Sizing.of(model, dtype, sized, sampler, recipe, second_base, four_bit, second_four_bit)
        one_pass = 0.0
        if data.validation:
            one_pass = count_flops(model, None, has_images, with_backward=False).of_samples(data.validation)
            one_pass *= sample.validation_scale if sample else 1
        return Workload(
            recipe=recipe,
            info=info,
            second_info=second.info if second else None,
            parameters=parameters,
            model=size,
            second=ModelSize.of(second.base, second.recipe) if second else ModelSize(),
            layouts=layouts,
            sizing=sample.scaled(sizing, recipe, one_pass) if sample else sizing,
            data=data,
            sampler=sampler,
            sample=sample,
            steps=sample.steps if sample else sampler.steps,
            samples=sample.samples if sample else len(data.train) + len(data.validation or ()),
            validation_flops=one_pass * _validation_passes(recipe, parameters, second),
            output=Path(output).expanduser() if output else None,
        )

    @property
    def step_flops(self) -> float:
        """Return the FLOPs of an average step."""
        return self.sizing.run_flops / self.steps

    @property
    def reference_flops(self) -> int:
        """Return the FLOPs of the reference pass, or 0 if the objective has none."""
        return self.sizing.reference_flops

    @property
    def validations(self) -> int:
        """Return the most validations after training has begun, the last one included."""
        return cadence.most_validations(self.steps, self.recipe.train.validate_every) if self.data.validation else 1

    @property
    def run(self) -> Run | None:
        """Return the run folder, which may not exist yet."""
        return Run(self.output) if self.output else None

    @property
    def kept_precision(self) -> str | None:
        """Return what `precision: auto` has chosen, if the run has begun and has steps left."""
        begun = run_info_if_begun(self.run) if self.run and self.recipe.model.precision == "auto" else None
        return begun.recipe.model.precision if begun and (not begun.finished or self.steps > begun.steps) else None

    @cached_property
    def saved_steps(self) -> list[int]:
        """Return the steps that the run folder has checkpoints of, the newest first."""
        return manifest.saved_steps(self.run) if self.run else []

    @property
    def done(self) -> int:
        """Return the step from which the run would resume."""
        return min(self.steps, max(self.saved_steps, default=0))

    @cached_property
    def some_steps(self) -> list[list[Ids]]:
        """Return the tokens of each sample in a few steps that are spread over the run. Large steps give none."""
        train = self.data.train
        step_size = len(self.sampler.samples(1))
        last = min(self.sampler.steps, len(train) // self.recipe.objective.group_size, 1 + _FIRST_SAMPLES // step_size)
        number = min(_MEASURED_STEPS, _MEASURED_SAMPLES // step_size)
        steps = np.unique(np.linspace(1, last, number).astype(int)).tolist()
        return [[train[index].input_ids for index in self.sampler.samples(step)] for step in steps]


def _four_bit_names(base: Model, info: ModelInfo, recipe: Recipe, trainable: TrainableParameters) -> list[str]:
    """Return the names of the weights that a run keeps in 4 bits. `base` has no adapters."""
    stored_as = info.source.quantisation() if recipe.model.init == "pretrained" else None
    return planned_names(base, recipe, trainable, stored_as, fp32.by_name(base, recipe.model.keep_fp32))


def _validation_passes(recipe: Recipe, parameters: int, second: SecondMetaModel | None) -> float:
    """Return how many forward passes of the trained model a validation costs."""
    if second and recipe.objective.teacher:
        return 1 + second.base.num_parameters() / parameters
    return 2 if recipe.objective.name == "kto" else 1  # KTO also scores mismatched samples
