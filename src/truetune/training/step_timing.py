"""Times a training step on the CPU before the model is loaded, with a scale model of it.

The scale model has the first blocks at their real sizes, and the same fraction of the vocabulary. So its time divides
as the whole model's does. It has the run's adapters, fused modules and casts, and random weights.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from truetune.data.samples import IGNORE, Sample
from truetune.estimate.footprint import MemorySettings
from truetune.estimate.planner import AUTO_SHARE
from truetune.model import structure
from truetune.model.checks.dummy_weights import stand_in_values
from truetune.model.forward import attention
from truetune.model.forward.forward import FastPaths
from truetune.model.forward.fused import merging
from truetune.model.forward.head import Head
from truetune.model.forward.kernels.choice import Kernels
from truetune.model.loading import load
from truetune.model.loading.four_bit_load import load_four_bit
from truetune.model.loading.source import vocabulary
from truetune.model.qlora import weight as qlora
from truetune.model.spec import ModelSpec
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import ParallelPlan
from truetune.recipe.schema import updated
from truetune.standalone import host
from truetune.training.build_engine import build_meta_models, place_model
from truetune.training.job import Job
from truetune.training.optimizer import adam, update

TOKENS = 1024  # the most that are timed
_LEAST_BLOCKS = 2
_ROUNDS = 3  # The fastest counts. The first also builds the kernels and the optimizer's state.
# Bytes for a parameter. A trained one has a gradient, Adam's two averages, and a cast or a temporary gradient.
_FROZEN_BYTES = 4
_TRAINED_BYTES = 20
_CPU = torch.device("cpu")


def samples_to_time(job: Job, data_ranks: int) -> tuple[list[Sample], int]:
    """Return samples of the first step that fill a micro-batch, and a data rank's tokens in that step.

    The last sample loses its beginning if it does not fit.
    """
    step = job.data.train.select(job.sampler.samples(1))
    step_tokens = math.ceil(int(step.lengths.sum()) / data_ranks)
    given = job.recipe.train.micro_batch_tokens
    room = min(TOKENS, step_tokens, TOKENS if given == "auto" else max(given, len(step[0])))
    samples: list[Sample] = []
    for sample in step:
        if samples and room < 2:
            break
        samples.append(Sample(sample.input_ids[-max(room, 2) :], sample.labels[-max(room, 2) :]))
        room -= len(samples[-1])
    return samples, step_tokens


def step_seconds(
    spec: ModelSpec, samples: Sequence[Sample], step_tokens: int, precisions: Sequence[str]
) -> list[float]:
    """Return the seconds of a step of the scale model in each precision. They take turns, and one rank runs them.

    The step has `step_tokens` tokens, in micro-batches like `samples`. Only the ratios of the results have a meaning.
    """
    with torch.random.fork_rng([]):
        small = scale_model(spec)
        _require_room(small, len(precisions))
        tokens = vocabulary(small.base.config)
        samples = [_within(tokens, sample) for sample in samples]
        in_each = (updated(spec.recipe, {"model.precision": precision}) for precision in precisions)
        steps = [_step(replace(small, recipe=recipe), samples, step_tokens) for recipe in in_each]
        return np.min([[step() for step in steps] for _ in range(_ROUNDS)], axis=0).tolist()


def scale_model(spec: ModelSpec) -> ModelSpec:
    """Return the model with only as many blocks as it takes to have one of each kind, and as much of its vocabulary."""
    base = structure.copy_of(spec.base)
    if name := structure.layer_list(base):
        layers = base.get_submodule(name)
        kinds = [[parameter.shape for parameter in layer.parameters()] for layer in layers]
        kept = min(len(kinds), max(_LEAST_BLOCKS, 1 + max(map(kinds.index, kinds))))
        del layers[kept:]
        base.resize_token_embeddings(math.ceil(vocabulary(base.config) * kept / len(kinds)), mean_resizing=False)
    modules, tensors = dict(base.named_modules()), structure.tensors(base)
    adapted = [name for name in spec.trainable.layers if name in modules or name in tensors]
    trainable = replace(spec.trainable, layers=adapted, token_indices={}, start=None)
    return replace(
        spec, base=base, trainable=trainable, four_bit_names=[n for n in spec.four_bit_names if n in tensors]
    )


def _require_room(small: ModelSpec, copies: int) -> None:
    """Raise MemoryError unless that many scale models fit together. The kernel would end a process that tried."""
    per_parameter = _FROZEN_BYTES if small.recipe.lora else _TRAINED_BYTES
    needed = copies * per_parameter * small.base.num_parameters()
    if needed > AUTO_SHARE * host.free_memory():
        raise MemoryError(f"the timing needs about {needed / 1e9:.3g} GB, which is too much of the free memory")


def _within(tokens: int, sample: Sample) -> Sample:
    return Sample(sample.input_ids % tokens, np.where(sample.labels == IGNORE, IGNORE, sample.labels % tokens))


def _step(spec: ModelSpec, samples: Sequence[Sample], step_tokens: int) -> Callable[[], float]:
    """Build the model, and return a function that trains it on one micro-batch and returns the seconds of a step."""
    tokens = sum(map(len, samples))
    mesh = Mesh(_CPU)
    model, meta_model, _ = build_meta_models(spec, _CPU, _ignore)
    # The fast paths are unchecked, since no result is used.
    plan = ParallelPlan(FastPaths(Head(), Kernels(), packed=True, by_position=True))
    settings = MemorySettings(tokens, spec.recipe.train.activation_checkpointing is True, reshard=False)
    placed = place_model(spec, settings, model, plan, mesh)
    attention.install(model)

    load.allocate(model, _CPU)
    values = stand_in_values(meta_model, _CPU)
    names = structure.tensors(meta_model).keys() - set(spec.four_bit_names)
    with torch.no_grad():
        for weight in qlora.on_this_rank(model):
            load_four_bit(weight, spec.weights)
        for name, tensor in structure.tensors(model).items():
            if name in names:
                tensor.copy_(values(name))

    engine = Engine(placed, mesh, tokens, samples[0])
    short = Sample(samples[0].input_ids[:8], samples[0].input_ids[:8])
    with merging.after_observing(model, placed.casts, _CPU, _ignore):
        engine.forward_backward([engine.sharded_model.collate([short])], 1)
    engine.clear_gradients()
    placed.mixed.is_on = bool(placed.mixed.casts or (spec.fp32 and spec.dtype != torch.float32))
    optimizer = adam(engine.parameters, spec.recipe.optimizer, mesh, _ignore)
    batch = engine.sharded_model.collate(samples)

    def step() -> float:
        started = time.perf_counter()
        engine.forward_backward([batch], tokens)
        passed = time.perf_counter()
        engine.gradient_norm()
        update(optimizer, 0.0, 1.0, _CPU)
        return (passed - started) * step_tokens / tokens + time.perf_counter() - passed

    return step


def _ignore(note: str) -> None:
    """Drop a note. The real model will give its own."""
