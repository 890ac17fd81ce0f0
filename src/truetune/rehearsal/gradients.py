"""Compares the gradients of the recipe's parallel layout with the plain loop's, parameter by parameter.

The comparison always runs in fp32 and without dropout, since the noise of bf16 would hide an error of several percent.
"""

import math
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truetune.checkpoint.run import Run
from truetune.data.batching.order import derive_seed
from truetune.data.samples import Sample, Samples
from truetune.errors import BadInput, count, one_line
from truetune.model import structure
from truetune.model.loading import load
from truetune.model.noise import NOISE_FACTOR, noisy
from truetune.monitor.terminal import Terminal
from truetune.parallel.gathered import GatheredTensors
from truetune.parallel.mesh import Mesh
from truetune.private import torch as private_torch
from truetune.recipe.schema import updated
from truetune.rehearsal import plain, truncated_model
from truetune.rehearsal.table import GRADIENTS, NotRun, Row, crashed
from truetune.standalone.precision import full_precision
from truetune.standalone.router_ties import RouterTies
from truetune.standalone.stock_attention import bounded_attention
from truetune.training import finish, memory
from truetune.training.build import build_trainer
from truetune.training.job import Job, prepare_job
from truetune.verification.checks import Check

_MAX_SAMPLES = 64
_MAX_TOKENS = 1024  # for each sample, since the plain loop keeps all its logits in memory


@dataclass(frozen=True)
class _LayoutResult:
    """What the parallel layout computed. Only rank 0 has the tensors' values."""

    gradients: dict[str, torch.Tensor]
    norm: float
    adapters: dict[str, torch.Tensor]
    adapter_config: Any
    router_ties: list[Any]


def check_gradients(job: Job, mesh: Mesh, scratch: Path) -> Row:
    """Compare the layout's gradients with the plain loop's. Every rank must call this.

    If the full model does not fit the plain loop, both use a model truncated to its first layers.
    """
    recipe = updated(job.recipe, {"model.precision": "fp32", "output": str(scratch / "gradients")})
    job = replace(job, spec=replace(job.spec, recipe=recipe), run=Run(scratch / "gradients"))
    budget = mesh.all_gather_object(truncated_model.room(mesh.device))[0]
    layers = truncated_model.layers_that_fit(job.spec, budget)
    subject = "the full model" if layers is None else f"a truncated model with the first {count(layers, 'layer')}"
    if layers == 0:
        return NotRun(GRADIENTS, "not even one layer fits the plain loop on one device")
    if layers:
        folder = scratch / "truncated"
        mesh.on_rank_zero(lambda: truncated_model.write_truncated_model(folder, job.spec, layers))
        layout = mesh.layout.shallower(layers)
        mesh = mesh.rearranged(layout)
        keys: dict[str, Any] = {
            "parallel.pipeline": layout.pipeline,
            "parallel.virtual_stages": layout.virtual_stages,
            "model.name": str(folder),
            "model.config": {},  # the truncated config.json already contains these changes
        }
        try:
            job = prepare_job(updated(recipe, keys), mesh.device, Terminal(quiet=True))
            problem = None if len(structure.blocks(job.spec.base)) == layers else "its config does not set its depth"
        except BadInput as error:  # the recipe is valid for the full model, so the truncation is the cause
            problem = str(error)
        if problem := mesh.first_error(problem):
            return NotRun(GRADIENTS, f"the model is too large for the plain loop, and {subject} fails: {problem}")

    samples = _choose_samples(job, mesh.size)
    result = _run_on_layout(job, mesh, samples)
    memory.release()
    ranks = count(mesh.size, "rank")
    if mesh.layout.splits_the_model:
        ranks += f" ({mesh.layout})"
    description = f"{subject}, {count(len(samples), 'sample')}, {ranks}, fp32"
    return mesh.on_rank_zero(lambda: _compare_with_plain_loop(job, result, samples, mesh.device, description))


def _choose_samples(job: Job, ranks: int) -> Samples:
    """Return enough samples for several packed micro-batches on each rank.

    A long sample without images is cut to the tokens that end at its last target.
    """
    train = job.data.train
    chosen = np.linspace(0, len(train) - 1, min(4 * ranks + 1, _MAX_SAMPLES)).round().astype(np.int64)
    # Include a sample with images and one without, if the data has both.
    for mask in (train.has_images, ~train.has_images):
        if mask.any() and not mask[chosen].any():
            chosen = np.append(chosen, mask.argmax())
    index = train.index[chosen].copy()
    for entry, position in zip(index, chosen, strict=True):
        end = int(np.flatnonzero(train[position].labels >= 0)[-1]) + 1
        start = 0 if entry["image_bytes"] else max(0, end - _MAX_TOKENS)
        entry["start"] = entry["start"] + start
        entry["length"] = end - start
        entry["targets"] = np.count_nonzero(train[position].labels[start + 1 : end] >= 0)
    return replace(train, index=index)


def _run_on_layout(job: Job, mesh: Mesh, samples: Samples) -> _LayoutResult:
    """Run one forward and backward pass with the training engine. Every rank must call this."""
    trainer = build_trainer(job, mesh, Terminal(quiet=True))
    if not job.spec.loads_with_stock_transformers:
        finish.write_base(job, trainer, Terminal(quiet=True))
    model = trainer.engine.sharded_model.model
    trained = {structure.plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    for name in trained:
        if ".lora_B." in name:  # B starts at zero, which would give A no gradient
            generator = torch.Generator().manual_seed(derive_seed(0, name))
            load.fill(trained[name], 0.01 * torch.randn(trained[name].shape, generator=generator))
    engine = trainer.engine
    engine.micro_batch_tokens = min(engine.micro_batch_tokens, math.ceil(samples.lengths.sum() / (2 * mesh.size)))
    with RouterTies() as ties:
        engine.forward_backward(engine.rank_batches(samples).batches, int(samples.targets.sum()), dropout=False)

    def gather(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: value.to("cpu" if mesh.is_rank_zero else "meta")
            for name, value in GatheredTensors(tensors, mesh).items()
        }

    return _LayoutResult(
        gradients=gather({name: parameter.grad for name, parameter in trained.items()}),
        norm=engine.clip(None),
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
    folder = finish.stock_base_folder(job)
    balance = job.spec.balance
    frozen = [name for name, p in job.spec.base.named_parameters() if not (p.requires_grad or job.recipe.lora)]
    sample_list: list[Sample] = [samples[number] for number in range(len(samples))]
    try:
        trust_remote_code = job.recipe.model.trust_remote_code
        takes_images = bool(job.spec.info.vision_processor)
        model = plain.load(folder, trust_remote_code, takes_images, result.adapter_config, result.adapters, device)
        for name in frozen:  # loading unfreezes what the model's own code froze
            model.get_parameter(name).requires_grad = False
        fully_trained = job.spec.trainable.trained
        if fully_trained is not None:
            for name, parameter in model.named_parameters():
                parameter.requires_grad = ".lora_" in name or structure.plain_name(name) in fully_trained
        with RouterTies(result.router_ties), full_precision(), bounded_attention(model):
            exact = plain.gradients(model, sample_list, balance)
            with noisy(model, torch.float32, device):
                noise = {
                    name: _norm(noisy_gradient - exact[name])
                    for name, noisy_gradient in plain.gradients(model, sample_list, balance).items()
                }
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


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
