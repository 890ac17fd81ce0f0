"""Expert parallelism: each token travels to the ranks that hold its experts, where the model's own code runs them."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from truetune.model import structure
from truetune.model.forward.compiled import never_compiled
from truetune.model.forward.fused.experts import Experts
from truetune.model.hooks import slots_of, substituted
from truetune.model.structure import Model
from truetune.parallel.axes.shard_spec import ShardSpec
from truetune.parallel.axis import Axis
from truetune.parallel.mesh import Mesh, within


@dataclass(frozen=True)
class Spread:
    axis: Axis  # over which the experts are divided
    weights: DeviceMesh | None  # the ranks that hold the same ones, as FSDP2 takes them
    alike: Axis  # the ranks that arrive with the same tokens

    @staticmethod
    def on(mesh: Mesh, with_tensor: bool) -> "Spread":
        """`with_tensor` divides them over the tensor axis too. Every rank calls."""
        layout = mesh.layout
        outer = {"pipeline": layout.pipeline, "replicate": layout.replicas, "shard": layout.shards // layout.expert}
        if with_tensor:
            view = mesh.view(**outer, expert_tensor=layout.expert * layout.tensor)
        else:
            view = mesh.view(**outer, expert=layout.expert, tensor=layout.tensor)
        alike = mesh.tensor if with_tensor and not layout.sequence else Axis()
        return Spread(Axis.of(within(view, "expert", "expert_tensor")), within(view, "replicate", "shard"), alike)


def split_experts(model: Model, spread: Spread) -> dict[str, ShardSpec]:
    """Returns the parameters to cut, by plain name. Adapters stay whole: peft interleaves the experts in theirs."""
    cuts: dict[str, ShardSpec] = {}
    for name, module in structure.expert_modules(model).items():
        experts, cut = Experts.of(model, name), ShardSpec(spread.axis, 0)
        experts.piece = cut.piece
        cuts |= {structure.plain_name(f"{name}.{key}"): cut for key, _ in module.named_parameters()}
        module.forward = _Dispatch(experts, spread).__call__
    return cuts


class _Dispatch:
    def __init__(self, experts: Experts, spread: Spread) -> None:
        self._run, self._spread, self._slots = experts, spread, slots_of(module := experts.module)
        self._experts = module.num_experts
        module.num_experts = self._own = module.num_experts // spread.axis.size

    @never_compiled
    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[tokens, width], and [tokens, experts of a token] twice."""
        alike, tokens = self._spread.alike, len(hidden)
        if alike.size == 1:
            return self._route(hidden, chosen, weights)
        part = self._route(*(alike.own(tensor, 0) for tensor in (hidden, chosen, weights)))
        return alike.gather(functional.pad(part, (0, 0, 0, -(tokens // -alike.size) - len(part))), 0)[:tokens]

    def _route(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        axis, order = self._spread.axis, chosen.flatten().argsort(stable=True)
        leaving = torch.bincount(chosen.flatten(), minlength=self._experts)
        arriving = axis.exchange(leaving, [self._own] * axis.size, [self._own] * axis.size)
        sent, received = torch.stack([leaving, arriving]).view(2, axis.size, -1).sum(-1).tolist()
        rows = axis.exchange(hidden[order // chosen.shape[1]], sent, received)
        experts = torch.arange(self._own, device=hidden.device).repeat(axis.size)
        results = self._compute(rows, experts.repeat_interleave(arriving, output_size=len(rows)))
        results = axis.exchange(results, received, sent)[order.argsort()]
        return (results.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        if not (wanted := len(rows)):  # a rank without tokens has to stay in the graph, or its peers would wait
            rows, experts = functional.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1)
        with substituted(self._slots, lambda _, stack: self._run.piece(stack)):
            return self._run(rows, experts[:, None], rows.new_ones(len(rows), 1))[:wanted]
