"""Tensor parallelism, through hooks on the model's own modules.

What is not cut needs no care here, whether it sees whole activations or parts of them: see `axis.py`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.model import structure
from truetune.model.forward.head import VocabularyPart
from truetune.model.hooks import Slot, substitute_in_forward
from truetune.model.structure import Model
from truetune.parallel.axes import sequence
from truetune.parallel.axes.shard_spec import ShardSpec
from truetune.parallel.axes.tensor_plan import Split
from truetune.parallel.axis import Axis


def split_layers(model: Model, splits: Sequence[Split], axis: Axis, by_sequence: bool) -> dict[str, ShardSpec]:
    """Returns the parameters to cut, by plain name."""
    cuts: dict[str, ShardSpec] = {}
    scattering = sequence.split_between(model, splits, axis) if by_sequence else set()
    for split in splits:
        module = model.get_submodule(split.module)
        for name in split.linear:
            layer = module.get_submodule(name)
            base = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
            is_row, is_transposed = name in split.rows, isinstance(base, Conv1D)
            dims = {"lora_A.weight": 1} if is_row else {"lora_B.weight": 0, "bias": 0}
            dims["weight"] = int(is_row != is_transposed)
            cuts |= {f"{split.module}.{name}.{own}": ShardSpec(axis, dim) for own, dim in dims.items()}
            if is_row:
                _close(layer, base, axis, split.module in scattering)
            elif is_transposed:
                base.nf //= axis.size
            if name in split.gathered:
                layer.register_forward_hook(lambda _, __, output: axis.gather(output, -1))
        cuts |= {f"{split.module}.{name}": ShardSpec(axis, 0) for name in split.by_head}
        for name in split.divided:
            setattr(module, name, getattr(module, name) // axis.size)
    return cuts


def has_plain_vocabulary(model: Model, size: int) -> bool:
    embedding, head = structure.embedding(model), model.get_output_embeddings()
    if not (isinstance(embedding, nn.Embedding) and type(head) is nn.Linear):
        return False
    return min(embedding.num_embeddings, head.out_features) >= size * size  # or a rank might get no row


def split_vocabulary(model: Model, axis: Axis) -> tuple[dict[str, ShardSpec], VocabularyPart]:
    """The embedding and the output layer by token. Logits are never gathered: the loss takes 3 numbers per target."""
    embedding, head = structure.embedding(model), model.get_output_embeddings()
    rows, look_up = axis.part(embedding.num_embeddings), embedding.forward
    embedding.padding_idx = embedding.padding_idx - rows.start if embedding.padding_idx in rows else None

    def forward(ids: torch.Tensor) -> torch.Tensor:
        is_foreign = (ids < rows.start) | (ids >= rows.stop)
        return axis.sum(look_up((ids - rows.start).masked_fill(is_foreign, 0)).masked_fill(is_foreign[..., None], 0))

    embedding.forward = forward
    cut = {id(tensor) for tensor in (embedding.weight, head.weight, head.bias)}
    cuts = {name: ShardSpec(axis, 0) for name, tensor in structure.tensors(model).items() if id(tensor) in cut}
    widest = len(Axis(size=axis.size).part(head.out_features))
    return cuts, VocabularyPart(axis.part(head.out_features).start, widest, partial(axis.gather, dim=0))


def _close(layer: nn.Module, base: Any, axis: Axis, scatters: bool) -> None:
    """An adapter's output joins the sum, and the bias does so once."""
    inputs = base.nx if isinstance(base, Conv1D) else base.in_features

    def take_part(_: nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return (axis.own(args[0], -1).contiguous(), *args[1:]) if args[0].shape[-1] == inputs else args

    layer.register_forward_pre_hook(take_part)
    layer.register_forward_hook(lambda _, __, output: axis.scatter(output, -2) if scatters else axis.sum(output))
    if base.bias is not None:
        substitute_in_forward(layer, [Slot("bias", base, "bias")], lambda _, bias: bias * (axis.rank == 0))
