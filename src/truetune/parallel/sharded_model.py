"""The loss of a model that is split by a plan: each rank computes its share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from truetune.data.batching.batch import BatchFormat, MicroBatch, collate
from truetune.data.samples import Sample
from truetune.model.forward import balance as balancing
from truetune.model.forward.balance import Balance
from truetune.model.forward.forward import FastPaths, Losses, score
from truetune.model.hooks import slots_by_unit, substitute_in_forward
from truetune.model.lora.lora import adapted_layers
from truetune.model.structure import Model
from truetune.parallel.axes import context, expert, tensor
from truetune.parallel.axes.pipeline import Stages
from truetune.parallel.axes.shard_spec import ShardSpec
from truetune.parallel.axes.tensor_plan import Split
from truetune.parallel.axis import Axis
from truetune.parallel.mesh import Mesh


@dataclass(frozen=True)
class ParallelPlan:
    """What each axis does to one model. The defaults do nothing."""

    paths: FastPaths = field(default_factory=FastPaths)
    splits: Sequence[Split] = ()
    vocabulary: bool = False
    sequence: bool = False
    context: bool = False
    experts: expert.Spread | None = None
    stages: Sequence[range] = ()
    returns: Sequence[int | None] = ()  # see `Stages`


class Passed(NamedTuple):
    """From one stage to the next."""

    hidden: torch.Tensor
    tally: torch.Tensor  # [samples, 2, experts]: for the balancing loss


class ShardedModel(nn.Module):
    """The model and its weighted cross-entropy as one module, so that a sharded output layer is gathered for both.

    Built in two steps, between which the caller may remove and distribute parameters.
    """

    def __init__(
        self, model: Model, balance: Balance | None, plan: ParallelPlan, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        """Split `model` as `plan` says. `dtype` is the dtype of the embedding's output."""
        super().__init__()
        self.model = model
        self.balance = balance
        self.plan = plan
        self._tensor = mesh.tensor
        self._device = mesh.device
        self._has_lora = bool(adapted_layers(model))  # asked now: a pipeline stage may be left without any
        self._context = mesh.context if plan.context else Axis()
        self._layer_cuts = tensor.split_layers(model, plan.splits, mesh.tensor, plan.sequence)
        self.paths = plan.paths
        if plan.vocabulary:
            cuts, part = tensor.split_vocabulary(model, mesh.tensor)
            self._layer_cuts = self._layer_cuts | cuts
            self.paths = replace(self.paths, vocabulary=part)
        if plan.context:
            self.paths = replace(self.paths, across=partial(context.attend_by_heads, mesh.context))
        self.cuts: dict[str, ShardSpec] = self._layer_cuts | (
            expert.split_experts(model, plan.experts) if plan.experts else {}
        )
        self.stages = Stages(model, plan.stages, plan.returns, dtype) if plan.stages else None

    def use_pieces(self) -> None:
        """For a whole block at once, so that code which reads a weight directly gets the piece too."""
        cuts = {f"model.{name}": cut for name, cut in self._layer_cuts.items()}
        for unit, slots in slots_by_unit(self).items():
            if own := [slot for slot in slots if slot.name in cuts]:
                substitute_in_forward(unit, own, lambda name, parameter: cuts[name].piece(parameter))

    @property
    def form(self) -> BatchFormat:
        """The balancing loss reads every token."""
        multiple = self._context.size * (self._tensor.size if self.plan.sequence else 1)
        trims, part = self.paths.packed and not self.balance, (self._context.rank, self._context.size)
        return replace(self.paths.form, trims=trims, multiple=multiple, part=part)

    def collate(self, samples: Sequence[Sample]) -> MicroBatch:
        return collate(samples, self._device, self.form)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Compute as the model without LoRA does, by scaling every LoRA update by zero.

        peft's own switch would not do: the fused layers ignore it, and it freezes parameters that FSDP2 tracks.
        """
        if not self._has_lora:
            raise ValueError("The model has no LoRA adapters to switch off: a full fine-tune changes its own weights.")
        scalings = {layer: layer.scaling for layer in adapted_layers(self.model).values()}
        try:
            for layer, scaling in scalings.items():
                layer.scaling = dict.fromkeys(scaling, 0.0)
            yield
        finally:
            for layer, scaling in scalings.items():
                layer.scaling = scaling

    def forward(self, batch: MicroBatch, stage: int = 0, received: Passed | None = None) -> Losses | Passed:
        only = self.stages.only(stage, received.hidden if received else None) if self.stages else nullcontext()
        options = {"output_router_logits": True} if self.balance else {}
        with only as handover:
            total, each, output = score(self.model, self.paths, batch, **options)
        is_last = handover is None or handover.hidden is None
        tally = self._tally(batch, output if is_last else handover.output, received)  # type: ignore[union-attr]
        if not is_last:
            return Passed(handover.hidden, tally)  # type: ignore[union-attr]
        share = total if self.plan.vocabulary else total / self._tensor.size
        if not self.balance:
            return Losses(share, each, share.new_zeros(()))
        whole = balancing.weighted_loss(self._tensor.sum(self._context.sum(tally)), batch, self.balance)
        return Losses(share, each, whole / (self._tensor.size * self._context.size))

    def at_every_target(self, batch: MicroBatch, each: torch.Tensor) -> torch.Tensor:
        """From the losses at this rank's part of the row."""
        return self._context.sum(each.new_zeros(sum(batch.counts)).index_copy_(0, batch.numbers, each))

    def _tally(self, batch: MicroBatch, output: object, received: Passed | None) -> torch.Tensor:
        """This rank's share. Under sequence parallelism a router may see all of the tokens, or this rank's."""
        tally = received.tally if received else torch.zeros(len(batch.counts), 2, 1, device=self._device)
        if self.balance:
            member = balancing.membership(batch)
            for logits in getattr(output, "router_logits", None) or ():
                is_whole = logits.shape[:-1].numel() == batch.input_ids.numel()
                own = member / self._tensor.size if is_whole else self._tensor.own(member, 2)
                tally = tally + balancing.tally(logits, own, self.balance)
        return tally
