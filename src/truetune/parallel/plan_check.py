"""Chooses a parallel plan for a model and a layout, and checks it before any weight is loaded.

The model runs both split and unsplit, in fp32, on stand-in weights that exist for one block at a time. Equal losses are
enough, since equal gradients follow from them (see `axis.py`). Every rank runs all pipeline stages, so no rank waits
for another that has failed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from truetune.data.samples import Sample
from truetune.errors import BadInput, join_names
from truetune.model import structure
from truetune.model.checks.fast_paths import CheckInputs, FastPathChecks
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.forward.balance import Balance
from truetune.model.forward.forward import FastPaths, Losses
from truetune.model.loading.source import context_length
from truetune.model.noise import NOISE_FACTOR, hooked
from truetune.model.structure import Model
from truetune.parallel.axes import pipeline, tensor, tensor_plan
from truetune.parallel.axes.expert import ExpertGroups
from truetune.parallel.axis import in_lockstep
from truetune.parallel.layout import Sizes, refusal
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import ParallelPlan, ShardedModel, StageOutput

_CAUSES = {
    "tensor": "it does not run with its layers split",
    "sequence": "something outside its attention and its MLPs needs all of the tokens",
    "pipeline": "more than the hidden states passes between its layers",
    "context": "something other than its attention mixes positions",
    "expert": "its experts do not run apart from each other",
}


def first_plan(base: Model, model: Model, mesh: Mesh, paths: FastPaths, target_share: float) -> ParallelPlan:
    """Return the preferred plan, unchecked. `base` is a meta model, and `model` is the same with its LoRA adapters."""
    layout = mesh.layout
    sizes = Sizes.of(base)
    splits: list[tensor_plan.Split] = []
    split_vocabulary = False
    experts_use_tensor_axis = False
    if layout.tensor > 1:
        for candidates in tensor_plan.candidate_splits(base, layout.tensor).values():
            splits.extend(candidates[0])
        split_vocabulary = paths.head is not None and tensor.can_split_vocabulary(model, layout.tensor)
        ranks = layout.expert * layout.tensor
        experts_use_tensor_axis = bool(sizes.experts) and all(number % ranks == 0 for number in sizes.experts)
    experts = None
    if experts_use_tensor_axis or layout.expert > 1:
        experts = ExpertGroups.on(mesh, experts_use_tensor_axis)
    return ParallelPlan(
        paths,
        splits=splits,
        vocabulary=split_vocabulary,
        sequence=layout.sequence,
        context=layout.context > 1,
        experts=experts,
        stages=pipeline.balance(base, layout.stages, target_share) if layout.pipeline > 1 else (),
        returns=[None] * sizes.layers,
    )


class _Trial(NamedTuple):
    """Samples, and the losses that the unsplit model computes for them."""

    samples: Sequence[Sample]
    losses: torch.Tensor  # [targets + 2], as `PlanCheck._losses` returns them
    tolerance: float


class PlanCheck:
    """Finds a plan under which the split model computes the unsplit model's losses.

    Every rank must make the same calls.
    """

    def __init__(
        self,
        base: Model,
        reference_model: ReferenceModel,
        model: Model,
        balance: Balance | None,
        mesh: Mesh,
        fast_path_checks: FastPathChecks,
    ) -> None:
        """Prepare to check plans for the meta model `model`, which is `base` with its LoRA adapters.

        `reference_model` runs `model` on stand-in weights, and `fast_path_checks` use that reference model.
        """
        self._base = base
        self._reference_model = reference_model
        self._model = model
        self._balance = balance
        self._mesh = mesh
        self._fast_path_checks = fast_path_checks
        self._trials: list[_Trial] = []
        self._returns: dict[torch.nn.Module, int | None] = {}

    def plan(
        self, paths: FastPaths, check_inputs: CheckInputs, target_share: float, note: Callable[[str], None]
    ) -> ParallelPlan:
        """Return a checked plan, or raise LayoutRefused. Every rank must call this.

        `target_share` is the fraction of tokens that are targets. `note` receives a message for the user if tensor
        parallelism leaves parts of the model unsplit.
        """
        layout = self._mesh.layout
        if layout.context > 1 and not paths.packed:
            raise self._refusal("context", f"its samples cannot be packed, as happens when {_CAUSES['context']}")
        if layout.sequence and paths.batching == "single":
            raise self._refusal("sequence", "its samples can be neither packed nor padded")
        limit = context_length(self._base.config)
        padded = check_inputs.sample + -check_inputs.sample % layout.tensor  # rounded up to a multiple
        if layout.sequence and not paths.packed and limit and padded > limit:
            raise self._refusal("sequence", f"it pads a sample to {padded} tokens, past the model's context")
        # Rounding may make a router choose another expert. A wrong plan fails on any tokens, so it has to fail twice.
        trial_count = 2 if structure.expert_stacks(self._base) else 1
        for _ in range(trial_count):
            samples = self._fast_path_checks.samples_past_thresholds(check_inputs, paths)
            self._trials.append(self._make_trial(paths, samples))
        plan = first_plan(self._base, self._model, self._mesh, paths, target_share)
        plan = replace(plan, returns=list(self._returns.values()))
        if self._error(plan):
            plan = self._repair(plan)
        if layout.tensor > 1:
            self._report_unsplit(plan, note)
        return plan

    def _repair(self, first: ParallelPlan) -> ParallelPlan:
        """Rebuild a failing plan one axis at a time, so that a refusal names the axis that fails."""
        layout = self._mesh.layout
        plan = ParallelPlan(first.paths, returns=first.returns)
        if layout.tensor > 1:
            for candidates in tensor_plan.candidate_splits(self._base, layout.tensor).values():
                plan = self._with_first_passing(plan, candidates)
        if first.vocabulary and not self._error(replace(plan, vocabulary=True)):
            plan = replace(plan, vocabulary=True)
        if first.experts and layout.expert == 1 and not self._error(replace(plan, experts=first.experts)):
            plan = replace(plan, experts=first.experts)
        steps: dict[str, dict[str, Any]] = {
            "expert": {"experts": first.experts},
            "sequence": {"sequence": True},
            "context": {"context": True},
            "pipeline": {"stages": first.stages},
        }
        for key, change in steps.items():
            if layout == layout.without(key):
                continue
            plan = replace(plan, **change)
            if problem := self._error(plan):
                raise self._refusal(key, f"{_CAUSES[key]}: {problem}")
        return plan

    def _with_first_passing(self, plan: ParallelPlan, candidates: Sequence[tensor_plan.Candidate]) -> ParallelPlan:
        """Add the first candidate that passes to the plan. The last one splits nothing, and needs no check."""
        for candidate in candidates[:-1]:
            extended = replace(plan, splits=[*plan.splits, *candidate])
            if not self._error(extended):
                return extended
        return replace(plan, splits=[*plan.splits, *candidates[-1]])

    def _report_unsplit(self, plan: ParallelPlan, note: Callable[[str], None]) -> None:
        """Tell the user what tensor parallelism leaves unsplit. Refuse a plan that splits no layer."""
        if not any(split.linear for split in plan.splits):
            raise self._refusal("tensor", _CAUSES["tensor"])
        unsplit = [split.module for split in plan.splits if not split.linear]
        if not plan.vocabulary:
            unsplit.append("the vocabulary")
        if structure.expert_stacks(self._base) and not plan.experts:
            unsplit.append("the routed experts")
        if unsplit:
            names = join_names(unsplit[::-1], 3)
            note(f"parallel.tensor found no exact way to split {names}. Each of its ranks has a copy.")

    def _refusal(self, key: str, cause: str) -> BadInput:
        problem = f"parallel.{key} does not work with this model: {cause}"
        return refusal(problem, self._mesh.layout, Sizes.of(self._base), without=key)

    def _make_trial(self, paths: FastPaths, samples: Sequence[Sample]) -> _Trial:
        """Run the unsplit model on the samples, and record what each layer returns in `_returns`."""

        def record_length(layer: torch.nn.Module, _: Any, output: Any) -> None:
            self._returns[layer] = len(output) if isinstance(output, tuple | list) else None

        reference_model = self._reference_model
        list_name = structure.layer_list(self._model)
        layers = reference_model.model.get_submodule(list_name) if list_name else []
        self._returns = dict.fromkeys(layers)
        one_rank = Mesh(self._mesh.device)
        unsplit = ShardedModel(reference_model.model, self._balance, ParallelPlan(paths), one_rank, torch.float32)
        with hooked(record_length, layers):
            exact = self._losses(reference_model, unsplit, samples, one_rank)
        with reference_model.noisy(torch.float32):
            noise = (self._losses(reference_model, unsplit, samples, one_rank) - exact).abs().max().item()
        tolerance = NOISE_FACTOR * max(noise, torch.finfo(torch.float32).eps * exact.max().item())
        return _Trial(samples, exact, tolerance)

    def _error(self, plan: ParallelPlan) -> str | None:
        """Return why the plan fails the last trial, or None if it passes any trial."""
        split_models: list[ShardedModel] = []  # `prepare` appends one

        def prepare(model: Model) -> None:
            split_models.append(ShardedModel(model, self._balance, plan, self._mesh, torch.float32))
            split_models[0].use_local_shards()

        reference_model = ReferenceModel(self._model, self._reference_model.values, self._mesh.device, prepare)

        def compare(trial: _Trial) -> str | None:
            with in_lockstep(self._mesh.gloo_group):
                losses = self._losses(reference_model, split_models[0], trial.samples, self._mesh)
                difference = (losses - trial.losses).abs().max().item()
            if difference <= trial.tolerance:
                return None
            return f"a loss is off by {difference:.1e} (tolerance {trial.tolerance:.1e})"

        problem = None
        for trial in self._trials:
            problem = self._fast_path_checks.comparer.attempt(partial(compare, trial))
            if problem is None:
                break
        return problem

    def _losses(
        self, reference_model: ReferenceModel, sharded_model: ShardedModel, samples: Sequence[Sample], mesh: Mesh
    ) -> torch.Tensor:
        """Return [targets + 2]: the loss at each target, then the mean loss and the balancing loss.

        The last two are summed from the ranks' terms, as in training.
        """
        batch = sharded_model.collate(samples)
        result: Any = None
        with reference_model.on(sharded_model.paths):
            for stage in range(len(sharded_model.plan.stages) or 1):
                result = sharded_model(batch, stage, result)
                if isinstance(result, StageOutput):
                    _require_tokens_first(result.hidden, batch.input_ids.shape, sharded_model.plan, mesh)
        if not isinstance(result, Losses):
            raise NotImplementedError("its last layers are never called")
        per_target = sharded_model.gather_target_losses(batch, result.per_target)
        sums = mesh.tensor.sum(torch.stack([result.total, result.balancing]))
        if sharded_model.plan.context:
            sums = mesh.context.sum(sums)
        return torch.cat([per_target, sums / len(per_target)])


def _require_tokens_first(hidden: torch.Tensor, shape: torch.Size, plan: ParallelPlan, mesh: Mesh) -> None:
    """Raise unless `hidden` is [rows, tokens, ...]. A stage has to know the shape that it will receive."""
    rows, tokens = shape
    if plan.sequence:
        tokens //= mesh.tensor.size
    if hidden.shape[:2] != (rows, tokens):
        raise NotImplementedError("its hidden states do not begin with rows and tokens")
