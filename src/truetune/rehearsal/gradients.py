"""Compares the gradients of the recipe's parallel layout with the plain loop's, parameter by parameter.

The comparison always runs in fp32 and without dropout, since the noise of bf16 would hide an error of several percent.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from truetune.checkpoint.run import Run
from truetune.data.batching.order import BatchSampler, derive_seed
from truetune.data.samples import Sample, Samples
from truetune.errors import BadInput, count, one_line
from truetune.export.result_base import write_result_alone
from truetune.model import structure
from truetune.model.loading import load
from truetune.model.loading.first_values import first_values
from truetune.model.loading.shared_tokens import shared_tokens
from truetune.model.lora.lora import is_adapter
from truetune.model.noise import NOISE_FACTOR, noisy
from truetune.model.spec import ModelSpec
from truetune.model.values import local
from truetune.monitor.terminal import Terminal
from truetune.objectives import protocol
from truetune.objectives.reference import ReferenceLogprobs
from truetune.parallel.gathered import GatheredTensors
from truetune.parallel.mesh import Mesh
from truetune.private import torch as private_torch
from truetune.recipe.schema import Objective, updated
from truetune.rehearsal import formulas, plain, selection, truncated_model
from truetune.rehearsal.table import GRADIENTS, NotRun, Row, crashed
from truetune.rehearsal.truncated_model import Depths
from truetune.standalone.precision import full_precision
from truetune.standalone.router_ties import RouterTies
from truetune.standalone.stock_attention import bounded_attention
from truetune.standalone.token_rows import set_first_values
from truetune.training import finish, loop, memory, runner
from truetune.training.job import Job, prepare_job
from truetune.training.resume import Start
from truetune.training.second_model import second_model_key
from truetune.verification.checks import Check

# Fully trained weights are multiplied by this, so that the policy differs from its reference and from its teacher.
_SHRINKAGE = 31 / 32


@dataclass(frozen=True)
class _LayoutResult:
    """What the parallel layout computed. Only rank 0 has the tensors' values."""

    gradients: dict[str, torch.Tensor]
    norm: float
    adapters: dict[str, torch.Tensor]
    adapter_config: Any
    router_ties: list[Any]


class _WithoutDropout:
    """An objective that does what another does, but turns dropout off."""

    allows_dropout = False

    def __init__(self, objective: protocol.Objective) -> None:
        self._objective = objective

    def weigh(self, samples: Samples, logprobs: protocol.Logprobs) -> protocol.Weighting:
        return self._objective.weigh(samples, logprobs)

    def scored(self, samples: Samples) -> list[Sample]:
        return self._objective.scored(samples)


def check_gradients(job: Job, mesh: Mesh, scratch: Path) -> Row:
    """Compare the layout's gradients with the plain loop's. Every rank must call this.

    If the full model does not fit the plain loop, both use a model truncated to its first layers.
    The same goes for a teacher and for `objective.reference`.
    """
    job = _in_fp32(job, scratch / "gradients")
    budget = mesh.all_gather_object(truncated_model.room(mesh.device))[0]
    depths = truncated_model.depths_that_fit(job.spec, job.second_model, budget)
    subject = _describe(depths, job)
    if 0 in depths:
        return NotRun(GRADIENTS, "not even one layer fits the plain loop on one device")
    second = job.second_model
    if second and not (second.loads_with_stock_transformers or second.info.source.result):
        return NotRun(GRADIENTS, f"stock transformers does not load {second_model_key(job.recipe)} correctly")
    if any(depths):
        layout = mesh.layout.shallower(min(filter(None, depths)))
        keys: dict[str, Any] = {"parallel.pipeline": layout.pipeline, "parallel.virtual_stages": layout.virtual_stages}
        keys |= mesh.on_rank_zero(lambda: _write_truncated_models(job, depths, scratch))
        mesh = mesh.rearranged(layout)
        try:
            job = prepare_job(updated(job.recipe, keys), mesh.device, Terminal(quiet=True))
            problem = None if _has_depths(job, depths) else "its config does not set its depth"
        except BadInput as error:  # the recipe is valid for the full model, so the truncation is the cause
            problem = str(error)
        if problem := mesh.first_error(problem):
            return NotRun(GRADIENTS, f"the model is too large for the plain loop, and {subject} fails: {problem}")

    objective = job.recipe.objective
    samples = selection.for_gradients(job.data.train, objective, mesh.size)
    result = _run_on_layout(job, mesh, samples)
    memory.release()
    ranks = count(mesh.size, "rank")
    if mesh.layout.splits_the_model:
        ranks += f" ({mesh.layout})"
    amount = count(len(samples) // objective.group_size, "pair" if objective.data_kind == "pairs" else "sample")
    description = f"{subject}, {amount}, {ranks}, fp32"
    return mesh.on_rank_zero(lambda: _compare_with_plain_loop(job, result, samples, mesh.device, description))


def _in_fp32(job: Job, output: Path) -> Job:
    """Return the job with both of its models in fp32, in another folder."""
    spec = replace(job.spec, recipe=updated(job.recipe, {"model.precision": "fp32", "output": str(output)}))
    second = job.second_model
    if second:
        second = replace(second, recipe=updated(second.recipe, {"model.precision": "fp32"}))
    return replace(job, spec=spec, second_model=second, run=Run(output), reference_logprobs=ReferenceLogprobs())


def _describe(depths: Depths, job: Job) -> str:
    """Return a phrase that names the models which are compared."""
    subject = "the full model"
    if depths.trained is not None:
        subject = f"a truncated model with the first {count(depths.trained, 'layer')}"
    if depths.second is not None:
        subject += f" and the first {count(depths.second, 'layer')} of {second_model_key(job.recipe)}"
    return subject


def _write_truncated_models(job: Job, depths: Depths, scratch: Path) -> dict[str, Any]:
    """Write the models that have to be truncated, and return the recipe keys that select them."""
    keys: dict[str, Any] = {}
    if depths.trained:
        folder = scratch / "truncated"
        truncated_model.write_truncated_model(folder, job.spec, depths.trained)
        keys |= {"model.name": str(folder), "model.config": {}}  # its config.json already contains these changes
        keys["model.revision"] = None
        if job.spec.trainable.start:  # it has layers that the truncated model lacks
            keys["lora.adapter"] = None
    if job.second_model and depths.second:
        folder = scratch / "truncated-second"
        truncated_model.write_truncated_model(folder, job.second_model, depths.second)
        keys[second_model_key(job.recipe)] = str(folder)
    return keys


def _has_depths(job: Job, depths: Depths) -> bool:
    specs = zip((job.spec, job.second_model), depths, strict=True)
    return all(len(structure.blocks(spec.base)) == layers for spec, layers in specs if spec and layers)


def _with_one_step(job: Job, samples: Samples) -> Job:
    """Return a job whose only step has these samples, so that its reference pass covers them and nothing else.

    The other training samples stay in its data, since the start-up checks depend on their lengths.
    """
    train = samples.followed_by(job.data.train)
    groups = len(samples) // job.recipe.objective.group_size
    keys = {"train.batch_size": groups, "train.batch_tokens": None, "train.pack_tokens": None}
    sampler = BatchSampler(samples.lengths, updated(job.recipe, keys | {"train.steps": 1, "data.shuffle": False}))
    return replace(job, data=replace(job.data, train=train, validation=None), sampler=sampler)


@torch.no_grad()
def _shrink_trained_weights(trained: Mapping[str, torch.Tensor], objective: Objective) -> None:
    """Move the fully trained weights away from the base model's, if the objective compares two models.

    At the base model's weights, DPO's gradient does not depend on the reference, and a wrong one would go unseen.
    """
    if objective.has_reference or objective.teacher:
        for name, parameter in trained.items():
            if not is_adapter(name):
                local(parameter).mul_(_SHRINKAGE)


def _run_on_layout(job: Job, mesh: Mesh, samples: Samples) -> _LayoutResult:
    """Compute one step's gradients as training does, but without dropout. Every rank must call this."""
    objective = job.recipe.objective
    if objective.has_reference:
        job = _with_one_step(job, samples)
        mesh.on_rank_zero(lambda: job.run.path.mkdir(parents=True, exist_ok=True))
    trainer = runner.prepare(job, mesh, Start(), Terminal(quiet=True))
    mesh.activity.enter("verifying")
    trainer.optimizer.state.clear()  # frees its memory
    if not job.spec.loads_with_stock_transformers:
        finish.write_base(job, trainer, Terminal(quiet=True))
    engine = trainer.engine
    ties = RouterTies()
    if objective.has_reference and not job.second_model and structure.experts_per_token(job.spec.base.config):
        with ties:  # The reference pass is repeated, to see how its routers broke their ties.
            engine.step_logprobs(samples)
            engine.logprobs(trainer.objective.scored(samples)[len(samples) :])
    model = trainer.engine.sharded_model.model
    trained = {structure.plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    for name in trained:
        if ".lora_B." in name:  # B starts at zero, which would give A no gradient
            generator = torch.Generator().manual_seed(derive_seed(0, name))
            load.fill(trained[name], 0.01 * torch.randn(trained[name].shape, generator=generator))
    _shrink_trained_weights(trained, objective)
    batcher = engine.batcher
    batcher.micro_batch_tokens = min(batcher.micro_batch_tokens, math.ceil(samples.lengths.sum() / (2 * mesh.size)))
    with ties:
        loop.forward_backward(engine, _WithoutDropout(trainer.objective), samples)

    def gather(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: value.to("cpu" if mesh.is_rank_zero else "meta")
            for name, value in GatheredTensors(tensors, mesh).items()
        }

    return _LayoutResult(
        gradients=gather({name: parameter.grad for name, parameter in trained.items()}),
        norm=engine.gradient_norm().item(),
        adapters=gather(trained if job.recipe.lora else {}),
        adapter_config=trainer.adapter_config,
        router_ties=list(chain.from_iterable(mesh.all_gather_object(ties.seen))),
    )


def _compare_with_plain_loop(
    job: Job, result: _LayoutResult, samples: Samples, device: torch.device, description: str
) -> Row:
    """Run the plain loop, and return the check for the gradient that differs most.

    A second pass with injected rounding noise sets each gradient's tolerance.
    """
    try:
        with RouterTies(result.router_ties), full_precision(), ExitStack() as stack:
            model, step = _load_plain_step(job, result, list(samples), device)
            models = list(filter(None, (model, step.teacher)))
            for each in models:
                stack.enter_context(bounded_attention(each))
            exact = plain.gradients(model, step)
            for each in models:
                stack.enter_context(noisy(each, torch.float32, device))
            noise = {name: _norm(gradient - exact[name]) for name, gradient in plain.gradients(model, step).items()}
    except (Exception, SystemExit) as error:
        if private_torch.is_out_of_memory(error):
            return NotRun(GRADIENTS, f"the plain loop does not fit in memory: {one_line(error)}")
        return crashed(GRADIENTS, "the plain loop", error)
    if unmatched := sorted(exact.keys() ^ result.gradients.keys()):
        return Check(GRADIENTS, len(unmatched), 0, f"only one of the two trains {unmatched[0]}")

    def compare(name: str, error: float, rounding_noise: float, size: float) -> Check:
        scale = size or 1
        limit = NOISE_FACTOR * max(rounding_noise / scale, torch.finfo(torch.float32).eps)
        return Check(GRADIENTS, error / scale, limit, f"{description}; relative error of the worst, {name}")

    sizes = {name: _norm(value) for name, value in exact.items()}
    checks = [compare(name, _norm(result.gradients[name] - exact[name]), noise[name], sizes[name]) for name in exact]
    norm = math.hypot(*sizes.values())
    checks.append(compare("the gradient norm", abs(result.norm - norm), math.hypot(*noise.values()), norm))
    return max(checks, key=lambda check: (not check.passed, check.value / check.limit))


def _load_plain_step(
    job: Job, result: _LayoutResult, samples: list[Sample], device: torch.device
) -> tuple[Any, plain.Step]:
    """Return the stock model with the weights that the layout had, and the rest of what its loss depends on."""
    recipe = job.recipe
    objective = recipe.objective
    second = job.second_model
    mismatched = formulas.mismatched(samples, recipe.data.max_length) if objective.name == "kto" else []
    step = plain.Step(objective, samples, job.spec.balance, mismatched)

    def load_stock(spec: ModelSpec, folder: Path) -> Any:
        return plain.load(
            folder,
            recipe.model.trust_remote_code,
            bool(spec.info.vision_processor),
            device,
            spec.weights.quantised_on_reading,
        )

    def with_reference(reference: Any) -> plain.Step:
        with bounded_attention(reference):
            return replace(step, reference=plain.logprobs(reference, [*samples, *mismatched]))

    if second and objective.teacher:
        teacher = load_stock(second, _stock_folder(second, job.run.path / "second"))
        step = replace(step, teacher=teacher, shared_tokens=shared_tokens(job.spec.info, second.info))
    elif second:
        step = with_reference(load_stock(second, _stock_folder(second, job.run.path / "second")))
        memory.release()
    model = load_stock(job.spec, finish.stock_base_folder(job))
    start = job.spec.trainable.start
    set_first_values(model, first_values(job.spec.weights, job.spec.base, job.spec.info.tokens, start))
    if start:
        model = plain.with_adapters(model, result.adapter_config, start.matrices)
    if objective.has_reference and not second:
        step = with_reference(model)

    if start:
        for name, parameter in plain.trainable_parameters(model).items():
            parameter.data.copy_(result.adapters[name])
    elif result.adapter_config:
        model = plain.with_adapters(model, result.adapter_config, result.adapters)
    for name, parameter in job.spec.base.named_parameters():
        if not (parameter.requires_grad or recipe.lora):  # loading unfreezes what the model's own code froze
            model.get_parameter(name).requires_grad = False
    fully_trained = job.spec.trainable.trained
    if fully_trained is not None:
        for name, parameter in model.named_parameters():
            name = structure.plain_name(name)
            parameter.requires_grad = is_adapter(name) or name in fully_trained
    _shrink_trained_weights(plain.trainable_parameters(model), objective)
    return model, step


def _stock_folder(spec: ModelSpec, folder: Path) -> Path:
    """Return a model's own folder. The result of an earlier stage is first written to `folder`."""
    if not spec.info.source.result:
        return spec.info.source.folder
    write_result_alone(folder, spec)
    return folder


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
