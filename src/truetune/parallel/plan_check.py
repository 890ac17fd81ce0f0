"""Choosing a plan for a model and a layout, and proving it before any weight is loaded.

The model runs split and whole, in fp32, on stand-in weights that exist for one block at a time. Equal losses are
enough, since the gradients then follow (`axis.py`). Every rank runs all stages, so none waits for one that fails.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from truetune.data.samples import Sample
from truetune.errors import BadInput, join_names
from truetune.model import structure
from truetune.model.checks.fast_paths import FastPathChecks, MaxLengths
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward.balance import Balance
from truetune.model.forward.forward import FastPaths, Losses
from truetune.model.loading.source import context_length
from truetune.model.noise import NOISE_FACTOR, hooked
from truetune.model.structure import Model
from truetune.parallel.axes import pipeline, tensor, tensor_plan
from truetune.parallel.axes.expert import Spread
from truetune.parallel.axis import in_lockstep
from truetune.parallel.layout import Sizes, refusal
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import ParallelPlan, Passed, ShardedModel

_CAUSES = {
    "tensor": "it does not run with its layers split",
    "sequence": "something outside its attention and its MLPs needs all of the tokens",
    "pipeline": "more than the hidden states passes between its layers",
    "context": "something other than its attention mixes positions",
    "expert": "its experts do not run apart from each other",
}


def first_plan(base: Model, model: Model, mesh: Mesh, paths: FastPaths, target_share: float) -> ParallelPlan:
    """The best one, unproved. `model` is `base` with its adapters, and both are skeletons."""
    layout, sizes = mesh.layout, Sizes.of(base)
    experts = sizes.experts
    has_tensor = layout.tensor > 1
    with_tensor = has_tensor and bool(experts) and not any(n % (layout.expert * layout.tensor) for n in experts)
    ways = tensor_plan.ways(base, layout.tensor) if has_tensor else {}
    return ParallelPlan(
        paths,
        splits=[split for options in ways.values() for split in options[0]],
        vocabulary=has_tensor and paths.head is not None and tensor.has_plain_vocabulary(model, layout.tensor),
        sequence=layout.sequence,
        context=layout.context > 1,
        experts=Spread.on(mesh, with_tensor) if with_tensor or layout.expert > 1 else None,
        stages=pipeline.balance(base, layout.stages, target_share) if layout.pipeline > 1 else (),
        returns=[None] * sizes.layers,
    )


class PlanCheck:
    """Every rank makes the same calls."""

    def __init__(
        self,
        base: Model,
        reference_model: ReferenceModel,
        model: Model,
        balance: Balance | None,
        mesh: Mesh,
        probes: FastPathChecks,
    ) -> None:
        """`reference_model` is one of the skeleton `model`, on stand-in weights, and `probes` run on it."""
        self._base, self._reference_model, self._model, self._balance = base, reference_model, model, balance
        self._mesh, self._probes = mesh, probes
        self._trials: list[tuple[Sequence[Sample], torch.Tensor, float]] = []
        self._returns: dict[torch.nn.Module, int | None] = {}

    def plan(
        self, paths: FastPaths, max_lengths: MaxLengths, target_share: float, note: Callable[[str], None]
    ) -> ParallelPlan:
        layout = self._mesh.layout
        if layout.context > 1 and not paths.packed:
            raise self._refusal("context", f"its samples cannot be packed, as happens when {_CAUSES['context']}")
        if layout.sequence and paths.batching == "single":
            raise self._refusal("sequence", "its samples can be neither packed nor padded")
        limit, padded = context_length(self._base.config), max_lengths.sample + -max_lengths.sample % layout.tensor
        if layout.sequence and not paths.packed and limit and padded > limit:
            raise self._refusal("sequence", f"it pads a sample to {padded} tokens, past the model's context")
        # Rounding may tip a router to another expert. A wrong plan fails on any tokens, so it has to fail twice.
        for _ in range(2 if structure.expert_stacks(self._base) else 1):
            self._trials.append(self._reference(paths, self._probes.across_thresholds(max_lengths, paths)))
        plan = first_plan(self._base, self._model, self._mesh, paths, target_share)
        plan = replace(plan, returns=list(self._returns.values()))
        if self._fault(plan):
            plan = self._repaired(plan)
        if layout.tensor > 1:
            self._report_whole(plan, note)
        return plan

    def _repaired(self, first: ParallelPlan) -> ParallelPlan:
        """One axis after the other, so that a refusal names the right one."""
        layout, plan = self._mesh.layout, ParallelPlan(first.paths, returns=first.returns)
        for options in tensor_plan.ways(self._base, layout.tensor).values() if layout.tensor > 1 else ():
            passing = (way for way in options[:-1] if not self._fault(replace(plan, splits=[*plan.splits, *way])))
            plan = replace(plan, splits=[*plan.splits, *next(passing, options[-1])])
        if first.vocabulary and not self._fault(replace(plan, vocabulary=True)):
            plan = replace(plan, vocabulary=True)
        if first.experts and layout.expert == 1 and not self._fault(replace(plan, experts=first.experts)):
            plan = replace(plan, experts=first.experts)
        steps: dict[str, dict[str, Any]] = {
            "expert": {"experts": first.experts},
            "sequence": {"sequence": True},
            "context": {"context": True},
            "pipeline": {"stages": first.stages},
        }
        for key, change in steps.items():
            if layout != layout.without(key) and (fault := self._fault(plan := replace(plan, **change))):
                raise self._refusal(key, f"{_CAUSES[key]}: {fault}")
        return plan

    def _report_whole(self, plan: ParallelPlan, note: Callable[[str], None]) -> None:
        if not any(split.linear for split in plan.splits):
            raise self._refusal("tensor", _CAUSES["tensor"])
        whole = [split.module for split in plan.splits if not split.linear]
        whole += ["the vocabulary"] * (not plan.vocabulary)
        whole += ["the routed experts"] * bool(structure.expert_stacks(self._base) and not plan.experts)
        if whole:
            note(
                f"parallel.tensor found no exact way to split {join_names(whole[::-1], 3)}. Each of its ranks has a "
                "copy."
            )

    def _refusal(self, key: str, cause: str) -> BadInput:
        fault = f"parallel.{key} does not work with this model: {cause}"
        return refusal(fault, self._mesh.layout, Sizes.of(self._base), without=key)

    def _reference(self, paths: FastPaths, samples: Sequence[Sample]) -> tuple[Sequence[Sample], torch.Tensor, float]:
        def note_length(layer: torch.nn.Module, _: Any, output: Any) -> None:
            self._returns[layer] = len(output) if isinstance(output, tuple | list) else None

        name, alone = structure.layer_list(self._model), Mesh(self._mesh.device)
        layers = self._reference_model.model.get_submodule(name) if name else []
        self._returns = dict.fromkeys(layers)
        whole = ShardedModel(self._reference_model.model, self._balance, ParallelPlan(paths), alone, torch.float32)
        with hooked(note_length, layers):
            exact = self._losses(self._reference_model, whole, samples, alone)
        with self._reference_model.noisy(torch.float32):
            noise = (self._losses(self._reference_model, whole, samples, alone) - exact).abs().max().item()
        return samples, exact, NOISE_FACTOR * max(noise, torch.finfo(torch.float32).eps * exact.max().item())

    def _fault(self, plan: ParallelPlan) -> str | None:
        split: list[ShardedModel] = []

        def prepare(model: Model) -> None:
            split.append(ShardedModel(model, self._balance, plan, self._mesh, torch.float32))
            split[0].use_pieces()

        def compare(samples: Sequence[Sample], exact: torch.Tensor, limit: float) -> str | None:
            with in_lockstep(self._mesh.patient):
                error = (self._losses(reference_model, split[0], samples, self._mesh) - exact).abs().max().item()
            return None if error <= limit else f"a loss is off by {error:.1e}, and rounding explains {limit:.1e}"

        reference_model, fault = (
            ReferenceModel(self._model, self._reference_model.values, self._mesh.device, prepare),
            None,
        )
        for trial in self._trials:
            if (fault := self._probes.comparer.attempt(lambda trial=trial: compare(*trial))) is None:  # type: ignore[misc]
                break
        return fault

    def _losses(
        self, reference_model: ReferenceModel, sharded_model: ShardedModel, samples: Sequence[Sample], mesh: Mesh
    ) -> torch.Tensor:
        """At each target, then their mean and the balancing loss, both put together from the ranks' shares."""
        batch = sharded_model.collate(samples)
        result: Any = None
        with reference_model.on(sharded_model.paths):
            for stage in range(len(sharded_model.plan.stages) or 1):
                result = sharded_model(batch, stage, result)
                if isinstance(result, Passed):
                    _require_tokens_first(result.hidden, batch.input_ids.shape, sharded_model.plan, mesh)
        if not isinstance(result, Losses):
            raise NotImplementedError("its last layers are never called")
        each = sharded_model.at_every_target(batch, result.each)
        sums = mesh.tensor.sum(torch.stack([result.total, result.balancing]))
        return torch.cat([each, (mesh.context.sum(sums) if sharded_model.plan.context else sums) / len(each)])


def _require_tokens_first(hidden: torch.Tensor, shape: torch.Size, plan: ParallelPlan, mesh: Mesh) -> None:
    """A stage has to know the shape of what it will receive."""
    if hidden.shape[:2] != (shape[0], shape[1] // (mesh.tensor.size if plan.sequence else 1)):
        raise NotImplementedError("its hidden states do not begin with rows and tokens")
