"""Running a step's micro-batches through the stages with torch's 1F1B schedules, plain or interleaved."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional

from truetune.data.batching.batch import MicroBatch
from truetune.data.samples import Sample
from truetune.errors import BadInput, one_line
from truetune.model.forward.forward import Losses
from truetune.parallel.axes import data_parallel
from truetune.parallel.layout import ROUNDS
from truetune.parallel.mesh import Mesh
from truetune.parallel.sharded_model import Passed, ShardedModel
from truetune.private import torch as private_torch

Goal = Callable[[Losses], torch.Tensor]  # what the backward pass begins from


@dataclass(frozen=True)
class _Border:
    """What crosses from one stage to the next."""

    per_token: tuple[int, ...]
    dtype: torch.dtype
    experts: int


class Pipeline:
    def __init__(self, sharded_model: ShardedModel, mesh: Mesh, sample: Sample) -> None:
        """Finds out the borders, by running one stage after the other on a few tokens. Every rank calls."""
        self.sharded_model, self.mesh = sharded_model, mesh
        self._own = range(mesh.pipeline.rank, mesh.layout.stages, mesh.pipeline.size)
        self._borders: list[_Border] = []
        batch = sharded_model.eval().collate([sample])
        for stage in range(mesh.layout.stages):
            found = self._try(stage, batch) if stage in self._own else None
            outcomes = [outcome for outcome in mesh.all_gather_object(found) if outcome]
            if faults := [outcome for outcome in outcomes if isinstance(outcome, str)]:
                raise BadInput(f"parallel.pipeline does not work with this model: stage {stage} fails with {faults[0]}")
            self._borders += outcomes[:1]  # type: ignore[arg-type]
        data_parallel.release(sharded_model)

    def run(self, batches: Sequence[MicroBatch], goal: Goal | None) -> list[Losses]:
        """The last stage gets each micro-batch's losses, and the others nothing. Without `goal`, no backward pass."""
        size = ROUNDS * self.mesh.pipeline.size
        try:
            return [x for start in range(0, len(batches), size) for x in self._run(batches[start : start + size], goal)]
        except RuntimeError as error:  # torch wraps whatever a stage raises
            raise error.__cause__ or error  # noqa: B904

    def received(self, stage: int, batch: MicroBatch, wires: Sequence[torch.Tensor]) -> Passed:
        shapes = self._shapes(stage - 1, batch)
        return Passed(*(wire[: math.prod(shape)].view(shape) for wire, shape in zip(wires, shapes, strict=True)))

    def _run(self, batches: Sequence[MicroBatch], goal: Goal | None) -> list[Losses]:
        """A schedule wants one shape for all micro-batches. So each run has its own, and only the wires are padded."""
        last, device, group = self.mesh.layout.stages - 1, self.mesh.device, self.mesh.wires
        losses: list[Losses] = []
        stages = []
        for stage in self._own:
            inputs = self._wires(stage - 1, batches, "meta") if stage else (torch.empty(1, device="meta"),)
            outputs = self._wires(stage, batches, "meta") if stage < last else (torch.empty(1, device="meta"),)
            for tensor in (*(inputs if stage else ()), *outputs):
                tensor.requires_grad = goal is not None
            module = _Stage(self, stage, iter(enumerate(batches, 1 - len(batches))), outputs, goal, losses)
            stages.append(PipelineStage(module, stage, last + 1, device, inputs, outputs, group=group))
        options = {"n_microbatches": len(batches), "loss_fn": _as_it_is if goal else None, "scale_grads": False}
        schedule = ScheduleInterleaved1F1B(stages, **options) if stages[1:] else Schedule1F1B(stages[0], **options)  # type: ignore[arg-type]
        nothing = torch.zeros(len(batches), device=device)  # the stages take their micro-batches themselves
        (schedule.step if goal else schedule.eval)(*[nothing] * (0 in self._own), target=nothing, return_outputs=False)
        return losses

    def _shapes(self, border: int, batch: MicroBatch) -> list[tuple[int, ...]]:
        rows, tokens = batch.input_ids.shape
        tokens //= self.mesh.tensor.size if self.sharded_model.plan.sequence else 1
        return [(rows, tokens, *self._borders[border].per_token), (len(batch.counts), 2, self._borders[border].experts)]

    def _wires(
        self, border: int, batches: Sequence[MicroBatch], device: str | torch.device
    ) -> tuple[torch.Tensor, ...]:
        lengths = [max(map(math.prod, own)) for own in zip(*(self._shapes(border, b) for b in batches), strict=True)]
        types = (self._borders[border].dtype, torch.float32)
        return tuple(torch.zeros(n, dtype=dtype, device=device) for n, dtype in zip(lengths, types, strict=True))

    @torch.no_grad()
    def _try(self, stage: int, batch: MicroBatch) -> _Border | str | None:
        received = self.received(stage, batch, self._wires(stage - 1, [batch], self.mesh.device)) if stage else None
        try:
            passed = self.sharded_model(batch, stage, received)
        except Exception as error:
            private_torch.reraise_if_fatal(error)
            return one_line(error)
        if not isinstance(passed, Passed):
            return None
        return _Border(tuple(passed.hidden.shape[2:]), passed.hidden.dtype, passed.tally.shape[-1])


def _as_it_is(output: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return output


class _Stage(nn.Module):
    """Holds no parameters, so that torch leaves FSDP2 alone: a rank's stages have one root between them."""

    def __init__(
        self,
        pipeline: Pipeline,
        number: int,
        batches: Iterator[tuple[int, MicroBatch]],
        outputs: Sequence[torch.Tensor],
        goal: Goal | None,
        losses: list[Losses],
    ) -> None:
        """The numbers of the batches count up to 0."""
        super().__init__()
        self._pipeline, self._number, self._batches = pipeline, number, batches
        self._lengths, self._goal, self._losses = [len(output) for output in outputs], goal, losses

    def forward(self, *wires: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        (count, batch), sharded_model = next(self._batches), self._pipeline.sharded_model
        received = self._pipeline.received(self._number, batch, wires) if self._number else None
        with self._pipeline.mesh.activity.during("forward" if self._goal else "evaluation"):
            result = sharded_model(batch, self._number, received)
        if isinstance(result, Losses):
            self._losses.append(result.detached())
            # Every wire has to get a gradient, even one that carries nothing.
            outputs = [((self._goal(result) if self._goal else result.total) + wires[1][:0].sum()).reshape(1)]
        else:
            outputs = [
                functional.pad(t.flatten(), (0, n - t.numel())) for t, n in zip(result, self._lengths, strict=True)
            ]
        if self._goal:
            assert sharded_model.stages
            layers = sharded_model.stages.other_layers(self._number)
            for output in outputs:
                output.requires_grad_()  # frozen layers give none
                output.register_hook(lambda _: data_parallel.reduce_all_but(sharded_model, layers, is_last=count == 0))
        return outputs[0] if isinstance(result, Losses) else tuple(outputs)
