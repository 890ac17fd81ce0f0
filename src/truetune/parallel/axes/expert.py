"""Expert parallelism: each token is sent to the ranks that have its experts, where the model's own code runs them."""

import math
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
class ExpertGroups:
    """The groups of ranks that expert parallelism uses."""

    axis: Axis  # the ranks over which the experts are divided
    weights: DeviceMesh | None  # FSDP2's mesh of the ranks that have the same experts
    same_tokens: Axis  # the ranks that enter the layer with the same tokens

    @staticmethod
    def on(mesh: Mesh, with_tensor: bool) -> "ExpertGroups":
        """Build the groups. `with_tensor` divides the experts over the tensor axis too. Every rank must call this."""
        layout = mesh.layout
        outer = {"pipeline": layout.pipeline, "replicate": layout.replicas, "shard": layout.shards // layout.expert}
        if with_tensor:
            view = mesh.view(**outer, expert_tensor=layout.expert * layout.tensor)
        else:
            view = mesh.view(**outer, expert=layout.expert, tensor=layout.tensor)
        same_tokens = mesh.tensor if with_tensor and not layout.sequence else Axis()
        axis = Axis.of(within(view, "expert", "expert_tensor"))
        return ExpertGroups(axis, within(view, "replicate", "shard"), same_tokens)


def split_experts(model: Model, groups: ExpertGroups) -> dict[str, ShardSpec]:
    """Make the expert modules dispatch their tokens, and return how to shard their parameters, by plain name.

    LoRA adapters stay unsharded, because peft interleaves the experts in their matrices.
    """
    specs: dict[str, ShardSpec] = {}
    for name, module in structure.expert_modules(model).items():
        experts = Experts.of(model, name)
        spec = ShardSpec(groups.axis, 0)
        experts.piece = spec.piece
        specs |= {structure.plain_name(f"{name}.{key}"): spec for key, _ in module.named_parameters()}
        module.forward = _Dispatch(experts, groups).__call__
    return specs


class _Dispatch:
    """Replaces the forward pass of an expert module: all-to-all, this rank's experts, and all-to-all back."""

    def __init__(self, experts: Experts, groups: ExpertGroups) -> None:
        module = experts.module
        self._run = experts
        self._groups = groups
        self._slots = slots_of(module)
        self._all_experts = module.num_experts
        self._local_experts = module.num_experts // groups.axis.size
        module.num_experts = self._local_experts

    @never_compiled
    def __call__(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return the experts' weighted outputs, [tokens, width]. Every rank must call this.

        `hidden` is [tokens, width]. `chosen` and `weights` are [tokens, top k].
        """
        same_tokens = self._groups.same_tokens
        if same_tokens.size == 1:
            return self._route(hidden, chosen, weights)
        # Ranks with the same tokens each route a slice. The slices are padded to one length for the all-gather.
        tokens = len(hidden)
        part = self._route(*(same_tokens.local_shard(tensor, 0) for tensor in (hidden, chosen, weights)))
        padding = math.ceil(tokens / same_tokens.size) - len(part)
        return same_tokens.gather(functional.pad(part, (0, 0, 0, padding)), 0)[:tokens]

    def _route(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Send each token to its experts, and return the weighted sum of their outputs, [tokens, width]."""
        axis = self._groups.axis
        order = chosen.flatten().argsort(stable=True)  # by expert, and thus by rank
        sent_per_expert = torch.bincount(chosen.flatten(), minlength=self._all_experts)
        counts = [self._local_experts] * axis.size
        received_per_expert = axis.exchange(sent_per_expert, counts, counts)
        sent, received = torch.stack([sent_per_expert, received_per_expert]).view(2, axis.size, -1).sum(-1).tolist()
        rows = axis.exchange(hidden[order // chosen.shape[1]], sent, received)
        experts = torch.arange(self._local_experts, device=hidden.device).repeat(axis.size)
        results = self._compute(rows, experts.repeat_interleave(received_per_expert, output_size=len(rows)))
        results = axis.exchange(results, received, sent)[order.argsort()]
        return (results.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """Run each of `rows`, [rows, width], through the local expert that `experts`, [rows], names."""
        row_count = len(rows)
        if not row_count:  # a rank without tokens has to stay in the autograd graph, or its peers would wait for it
            rows = functional.pad(rows, (0, 0, 0, 1))
            experts = experts.new_zeros(1)
        with substituted(self._slots, lambda _, stack: self._run.piece(stack)):
            return self._run(rows, experts[:, None], rows.new_ones(len(rows), 1))[:row_count]
