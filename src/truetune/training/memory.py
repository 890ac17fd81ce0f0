"""The settings that trade memory for speed, chosen where the recipe says `auto`."""

import ctypes
import os
import platform
from typing import Any

import psutil
import torch

from truetune.model import structure
from truetune.model.head import CHUNK_LOGITS
from truetune.model.structure import Model
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Recipe

# Past these sizes a micro-batch is no faster per token.
_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 16384}
_USABLE_SHARE = 0.8


def fit(recipe: Recipe, model: Model, dtype: torch.dtype, longest: int, step_tokens: int, mesh: Mesh) -> dict[str, Any]:
    """Values for those keys, from a cautious estimate and the same on every rank. `model` is still unsharded."""
    parameters = list(model.parameters())
    total = sum(parameter.numel() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    # Master weights, gradients and Adam's two moments are sharded. What runs is gathered, with its gradient.
    layout = mesh.layout
    held = (16 * trained + dtype.itemsize * (total - trained)) / (layout.shards * layout.model_parts)
    experts = {p for module in structure.expert_modules(model).values() for p in module.parameters()}

    def own_size(module: torch.nn.Module) -> float:
        return sum(p.numel() / (layout.expert if p in experts else 1) for p in module.parameters()) / layout.tensor

    in_blocks = [own_size(block) for block in structure.blocks(model)]
    running = (dtype.itemsize + 4) * (own_size(model) - sum(in_blocks) + 2 * max(in_blocks, default=0))
    gathered = dtype.itemsize * own_size(model) / layout.pipeline
    memory = min(mesh.collect(_memory(mesh.device)))
    free = _USABLE_SHARE * memory - held - running - 12 * CHUNK_LOGITS[mesh.device.type]

    reshard = recipe.parallel.reshard_after_forward
    if reshard == "auto":
        reshard = gathered > free / 4
    if not reshard and layout.shards > 1:
        free -= gathered

    widths = _activation_widths(model)
    hidden = getattr(model.config.get_text_config(), "hidden_size", 0)
    buffers = dtype.itemsize * hidden * layout.buffered_states
    kept = buffers + dtype.itemsize * sum(widths) * layout.activation_share
    recomputed = buffers + dtype.itemsize * (
        len(widths) * hidden * layout.residual_share + 2 * max(widths) * layout.activation_share
    )
    enough, tokens = _ENOUGH_TOKENS[mesh.device.type], recipe.train.micro_batch_tokens
    enough = layout.micro_batch_tokens(enough, step_tokens)
    recompute = recipe.train.activation_checkpointing
    if recompute == "auto":
        recompute = kept * max(longest, enough // 8 if tokens == "auto" else tokens) > free
    if tokens == "auto":
        tokens = int(min(enough, max(free / (recomputed if recompute else kept), longest)))
    return {
        "train.micro_batch_tokens": tokens,
        "train.activation_checkpointing": recompute,
        "parallel.reshard_after_forward": reshard,
    }


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks. By default it unmaps each, and every activation pays for its pages anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _activation_widths(model: Model) -> list[float]:
    """For each block, about how many values a token leaves for the backward pass: twice its matrices' sides."""
    widths = []
    for block in structure.blocks(model) or [model]:
        width = 1.0
        for name, matrix in block.named_parameters():
            if matrix.ndim >= 2 and "lora_" not in name:
                copies = matrix.shape[:-2].numel() * structure.active_share(model, matrix)
                width += 2 * copies * sum(matrix.shape[-2:])
        widths.append(width)
    return widths
