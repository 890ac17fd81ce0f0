"""The layout's gradients against the plain loop's, parameter by parameter.

In fp32 and without dropout, whatever the recipe says: the noise of bf16 would hide an error of several percent.
"""

import math
from dataclasses import dataclass, replace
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
from truetune.parallel.gathered import Gathered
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
_TOKENS = 1024  # the plain loop holds full logits


@dataclass(frozen=True)
class _Found:
    """What the layout computed. The tensors are on the leader alone."""

    gradients: dict[str, torch.Tensor]
    norm: float
    adapters: dict[str, torch.Tensor]
    adapter_config: Any
    close_calls: list[Any]


def check_gradients(job: Job, mesh: Mesh, scratch: Path) -> Row:
    """Every rank calls."""
    recipe = updated(job.recipe, {"model.precision": "fp32", "output": str(scratch / "gradients")})
    job = replace(job, model=replace(job.model, recipe=recipe), run=Run(scratch / "gradients"))
    layers = truncated_model.layers_that_fit(job.model, mesh.all_gather_object(truncated_model.room(mesh.device))[0])
    subject = "the whole model" if layers is None else f"a twin with the first {count(layers, 'layer')}"
    if layers == 0:
        return NotRun(GRADIENTS, "not even one layer fits the plain loop on one device")
    if layers:
        mesh.on_rank_zero(lambda: truncated_model.write_truncated_model(scratch / "twin", job.model, layers))
        mesh = mesh.rearranged(layout := mesh.layout.shallower(layers))
        keys: dict[str, Any] = {"parallel.pipeline": layout.pipeline, "parallel.virtual_stages": layout.virtual_stages}
        keys |= {"model.name": str(scratch / "twin"), "model.config": {}}  # the twin's file has the changes
        try:
            job = prepare_job(updated(recipe, keys), mesh.device, Terminal(quiet=True))
            fault = None if len(structure.blocks(job.model.base)) == layers else "its config does not set its depth"
        except BadInput as error:  # the recipe was accepted, so it does not apply to fewer layers
            fault = str(error)
        if fault := mesh.first_error(fault):
            return NotRun(GRADIENTS, f"the model is too large for the plain loop, and {subject} fails: {fault}")

    samples = _choose(job, mesh.size)
    found = _on_the_layout(job, mesh, samples)
    memory.release()
    ranks = count(mesh.size, "rank") + f" ({mesh.layout})" * mesh.layout.splits_the_model
    where = f"{subject}, {count(len(samples), 'sample')}, {ranks}, fp32"
    return mesh.on_rank_zero(lambda: _against_plain(job, found, samples, mesh.device, where))


def _choose(job: Job, ranks: int) -> Samples:
    """Enough for several packed micro-batches on each rank. A long sample is cut to its end, where its targets are."""
    train = job.data.train
    numbers = np.linspace(0, len(train) - 1, min(4 * ranks + 1, _MAX_SAMPLES)).round().astype(np.int64)
    for kind in (train.has_images, ~train.has_images):  # both, if the data has both
        numbers = numbers if kind[numbers].any() or not kind.any() else np.append(numbers, kind.argmax())
    index = train.index[numbers].copy()
    for entry, number in zip(index, numbers, strict=True):
        end = int(np.flatnonzero(train[number].labels >= 0)[-1]) + 1
        start = 0 if entry["image_bytes"] else max(0, end - _TOKENS)
        entry["start"], entry["length"] = entry["start"] + start, end - start
        entry["targets"] = np.count_nonzero(train[number].labels[start + 1 : end] >= 0)
    return replace(train, index=index)


def _on_the_layout(job: Job, mesh: Mesh, samples: Samples) -> _Found:
    trainer = build_trainer(job, mesh, Terminal(quiet=True))
    if not job.model.loads_plainly:
        finish.write_base(job, trainer, Terminal(quiet=True))
    model = trainer.engine.sharded_model.model
    trained = {structure.plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    for name in (name for name in trained if ".lora_B." in name):  # or A gets no gradient
        generator = torch.Generator().manual_seed(derive_seed(0, name))
        load.fill(trained[name], 0.01 * torch.randn(trained[name].shape, generator=generator))
    engine = trainer.engine
    engine.micro_batch_tokens = min(engine.micro_batch_tokens, math.ceil(samples.lengths.sum() / (2 * mesh.size)))
    with RouterTies() as calls:
        engine.forward_backward(engine.share(samples).batches, int(samples.targets.sum()), dropout=False)

    def on_rank_zero(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: value.to("cpu" if mesh.is_rank_zero else "meta") for name, value in Gathered(tensors, mesh).items()
        }

    return _Found(
        on_rank_zero({name: parameter.grad for name, parameter in trained.items()}),
        engine.clip(None),
        on_rank_zero(trained if job.recipe.lora else {}),
        trainer.adapter_config,
        [call for seen in mesh.all_gather_object(calls.seen) for call in seen],
    )


def _against_plain(job: Job, found: _Found, samples: Samples, device: torch.device, where: str) -> Row:
    folder, balance = finish.plain_base(job), job.model.balance
    frozen = [name for name, p in job.model.base.named_parameters() if not (p.requires_grad or job.recipe.lora)]
    each: list[Sample] = [samples[number] for number in range(len(samples))]
    try:
        trust, sees = job.recipe.model.trust_remote_code, bool(job.model.info.vision_processor)
        model = plain.load(folder, trust, sees, found.adapter_config, found.adapters, device)
        for name in frozen:  # loading unfreezes what the model's own code froze
            model.get_parameter(name).requires_grad = False
        if (whole := job.model.trainable.trained) is not None:
            for name, parameter in model.named_parameters():
                parameter.requires_grad = ".lora_" in name or structure.plain_name(name) in whole
        with RouterTies(found.close_calls), full_precision(), bounded_attention(model):
            exact = plain.gradients(model, each, balance)
            with noisy(model, torch.float32, device):
                noise = {
                    name: _size(value - exact[name]) for name, value in plain.gradients(model, each, balance).items()
                }
    except (Exception, SystemExit) as error:
        if private_torch.ran_out(error):
            return NotRun(GRADIENTS, f"the plain loop does not fit in memory: {one_line(error)}")
        return crashed(GRADIENTS, "the plain loop", error)
    if odd := sorted(exact.keys() ^ found.gradients.keys()):
        return Check(GRADIENTS, len(odd), 0, f"only one of the two trains {odd[0]}")

    measured = {
        name: (_size(found.gradients[name] - value), noise[name], _size(value)) for name, value in exact.items()
    }
    norm = math.hypot(*(size for _, _, size in measured.values()))
    measured["the gradient norm"] = (abs(found.norm - norm), math.hypot(*noise.values()), norm)
    checks = [
        Check(
            GRADIENTS,
            error / (size or 1),
            NOISE_FACTOR * max(spread / (size or 1), torch.finfo(torch.float32).eps),
            f"{where}; relative error of the worst, {name}",
        )
        for name, (error, spread, size) in measured.items()
    ]
    return max(checks, key=lambda check: (not check.passed, check.value / check.limit))


def _size(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
