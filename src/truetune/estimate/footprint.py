"""Estimate the memory that a rank needs under a layout and given memory settings. Nothing is run."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch

from truetune.estimate.checks import check_bytes, least_for_the_verifier
from truetune.estimate.profile import MemoryProfile, Size
from truetune.model.forward.head import CHUNK_LOGITS
from truetune.model.forward.kernels import short
from truetune.parallel.axes.overlap import PREFETCHING_DEVICES
from truetune.parallel.layout import Layout

_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 0.5e9}  # the interpreter and its libraries; CUDA's kernels and workspaces
_NCCL_BYTES = 1e9
_SLACK = {"cpu": 1.05, "cuda": 1.15}  # The allocator's overhead on short-lived tensors.
_BACKWARD_FACTOR = {"cpu": 1.0, "cuda": 1.5}  # The memory of a block's backward pass, relative to what it saved.
# The same without its MLP. Flash attention forms the queries' gradient in fp32, and the keys' for every head.
_ATTENTION_FACTOR = 2.0
_DECODING_BYTES = 128e6  # The temporaries with which a 4-bit weight is decoded.
MARGIN = {"cpu": 0.1, "cuda": 0.05}  # A run fits if it leaves this fraction of the free memory for fragmentation.
STREAMED_ELEMENTS = 1 << 23  # An offloaded optimizer updates this many values at a time.


@dataclass(frozen=True)
class MemorySettings:
    """The settings that trade speed for memory. `KEYS` has their recipe keys, in the same order."""

    tokens: int  # per micro-batch
    recompute: bool | Literal["mlp"]
    reshard: bool
    tile: int = False  # tokens per tile, or False
    offload_activations: bool = False
    offload_optimizer: bool = False
    reduces_once: bool = False  # whether a rank keeps unsharded gradients until a step's last micro-batch

    KEYS = (
        "train.micro_batch_tokens",
        "train.activation_checkpointing",
        "parallel.reshard_after_forward",
        "train.tile_tokens",
        "train.offload_activations",
        "train.offload_optimizer",
        "parallel.reduce_once_per_step",
    )

    @staticmethod
    def of(values: Mapping[str, Any]) -> "MemorySettings":
        """Return the settings among a resolved recipe's values, which are given by dotted key."""
        return MemorySettings(*(values[key] for key in MemorySettings.KEYS))

    def as_keys(self) -> dict[str, int | bool | str]:
        """Return the settings by recipe key."""
        return dict(zip(self.KEYS, astuple(self), strict=True))

    def savings(self) -> list[str]:
        """Return a phrase for each way to save memory that is in use."""
        phrases = {
            "resharding": self.reshard,
            "activation checkpointing of the MLPs": self.recompute == "mlp",
            "activation checkpointing": self.recompute is True,
            f"tiles of {self.tile:,} tokens": self.tile,
            "offloaded activations": self.offload_activations,
            "an offloaded optimizer": self.offload_optimizer,
        }
        return [phrase for phrase, is_used in phrases.items() if is_used]


def footprint(
    profile: MemoryProfile,
    layout: Layout,
    settings: MemorySettings,
    device_type: str,
    filled: int | None = None,
    accumulates: bool = True,
) -> dict[str, int]:
    """Return the bytes that the fullest rank needs, by purpose. `device_type` is "cpu" or "cuda".

    `filled` is the number of tokens in training's largest micro-batch, if known. The checks may use a larger one.
    `accumulates` says whether a rank may run several micro-batches in a step.
    """
    full_model = profile.full_model
    itemsize = profile.itemsize
    tokens = settings.tokens if filled is None else max(profile.longest, filled)
    parts = layout.shards * layout.model_parts

    backward = _backward_bytes(profile, settings, device_type, tokens)
    activations = tokens * _kept_per_token(profile, layout, settings) + backward * layout.activation_share
    if device_type == "cpu" and settings.recompute is not True:
        activations += tokens * _kept_softmax_bytes(profile) * layout.activation_share

    logits = tokens / layout.context * profile.vocabulary
    bytes_per_logit = 4 + itemsize if itemsize < 4 else 4  # fp32, and a copy in a 16-bit compute dtype
    chunk = min(logits, settings.tile * profile.vocabulary) if settings.tile else logits
    chunked_loss = min(chunk / layout.tensor, CHUNK_LOGITS[device_type]) * bytes_per_logit

    sizes = {
        "weights": (full_model.nbytes(itemsize) + (4 - itemsize) * full_model.trained) / parts,
        "gradients": _gradient_bytes(full_model, layout, settings.reduces_once and accumulates),
        "optimizer": 8 * full_model.trained / parts,
        "working": _working_bytes(profile, layout, settings, device_type),
        "activations": _SLACK[device_type] * activations,
        "loss": chunked_loss if profile.has_linear_head else 16 * logits,
    }
    is_cuda = device_type == "cuda"
    if is_cuda and layout.ranks == 1 and profile.has_linear_head:
        # The loss's buffers are freed before the first block runs backward, so only their excess over a block's
        # needs counts. Of the loss's fp32 gradient, only a copy in the compute dtype stays.
        outside = profile.outside.trained
        sizes["working"] += itemsize * outside - _unreduced_gradient_bytes(profile.outside, layout, itemsize)
        in_a_block = itemsize * outside + _unreduced_gradient_bytes(profile.block, layout, itemsize) + backward
        sizes["loss"] = max(0, 4 * outside + max(chunked_loss, itemsize * outside) - in_a_block)
    if profile.teacher:
        sizes["loss"] += chunked_loss  # The divergence needs about as much again as the cross-entropy.
    sizes["reused"] = 0 if accumulates else -_reused_bytes(profile, layout, device_type, sizes)
    if settings.offload_optimizer:  # Three parts of both moments are on the device, in the room of the activations.
        streamed = min(sizes["optimizer"], 3 * 8 * STREAMED_ELEMENTS)
        sizes["optimizer"] = max(0, streamed - sizes["activations"] - sizes["loss"] - sizes["reused"])
    sizes |= _bytes_between_steps(profile, layout, settings, device_type, sizes)
    sizes["runtime"] = _RUNTIME_BYTES[device_type]
    if is_cuda and layout.ranks > 1:
        sizes["runtime"] += _NCCL_BYTES
    return {name: round(size) for name, size in sizes.items()}


def _kept_per_token(profile: MemoryProfile, layout: Layout, settings: MemorySettings) -> float:
    """Return the bytes per token that stay on the device from the forward pass until the backward pass."""
    hidden_bytes = profile.itemsize * profile.hidden
    if settings.recompute is True:
        inputs = min(2, len(profile.kept)) if settings.offload_activations else len(profile.kept)
        in_blocks = inputs * hidden_bytes * layout.residual_share
    else:
        in_blocks = sum(profile.kept_without_mlps if settings.recompute else profile.kept) * layout.activation_share
    return in_blocks + hidden_bytes * layout.buffered_states + profile.kept_outside / layout.context


def _kept_softmax_bytes(profile: MemoryProfile) -> float:
    """Return the bytes per token that attention for short samples keeps beyond what the flash kernel does.

    That kernel keeps a second copy of the output. A usual query is taken to be a third into the longest sample.
    """
    if not short.serves_dtype(torch.float32 if profile.itemsize == 4 else torch.bfloat16):
        return 0.0
    keys = profile.longest / 3 + short.BLOCK_QUERIES / 2
    scores = sum(heads * max(0, min(keys, short.MOST_KEPT * size) - size) for heads, size in profile.attention_heads)
    return profile.itemsize * scores


def _backward_bytes(profile: MemoryProfile, settings: MemorySettings, device_type: str, tokens: int) -> float:
    """Return the bytes of one block's activations and their gradients, in its backward pass."""
    factor = _BACKWARD_FACTOR[device_type]
    untiled = factor * tokens * max(profile.kept)
    if not (settings.tile and profile.mlps):
        return untiled
    rest = max(profile.kept_without_mlps)
    # While the tiles run, the gradients of the MLP's input and output exist in full.
    in_tiles = tokens * (rest + 2 * profile.itemsize * profile.hidden)
    in_tiles += factor * settings.tile * max(profile.kept_in_mlps)
    return min(untiled, max(in_tiles, _ATTENTION_FACTOR * tokens * rest))


def _reused_bytes(profile: MemoryProfile, layout: Layout, device_type: str, sizes: Mapping[str, float]) -> float:
    """Return the bytes of gradients that take the place of activations, in a step's first backward pass."""
    freed = sizes["activations"]
    if device_type == "cpu" and layout.shards > 1:  # the last gradient shards appear only as the full ones are freed
        freed += 4 * profile.outside.trained / (layout.shards * layout.model_parts)
    return min(sizes["gradients"], freed)


def _bytes_between_steps(
    profile: MemoryProfile, layout: Layout, settings: MemorySettings, device_type: str, sizes: Mapping[str, float]
) -> dict[str, float]:
    """Return the bytes that the checks and a second model add to the `sizes` of a training pass, by purpose.

    Their passes never overlap with a training pass, so they reuse what it frees.
    """
    added: dict[str, float] = {}
    freed = sum(sizes[name] for name in ("gradients", "working", "activations", "loss", "reused"))
    if teacher := profile.teacher:
        for_its_pass = max(0, _frozen_pass_bytes(teacher, layout, settings, device_type) - freed)
        # The states of a step wait on the host, and a GPU gets those of one micro-batch at a time.
        targets = profile.step_targets / layout.data
        states = min(targets, max(profile.longest, settings.tokens)) if device_type == "cuda" else targets
        added["teacher"] = _teacher_bytes(teacher, states, layout) + for_its_pass
        freed += for_its_pass
    added["checks"] = max(0, check_bytes(profile, layout, settings.tokens) - freed) if device_type == "cuda" else 0
    if device_type == "cuda" and profile.full_model.four_bit:  # Its fp32 embedding can outweigh a small 4-bit model.
        added["checks"] += max(0, least_for_the_verifier(profile) - sum(sizes.values()) - sum(added.values()))
    if reference := profile.separate_reference:  # It is freed before the policy is loaded.
        alone = _frozen_weight_bytes(reference, layout) + _frozen_pass_bytes(reference, layout, settings, device_type)
        added["reference"] = max(0, alone - sum(sizes.values()) - sum(added.values()))
    return added


def _frozen_weight_bytes(frozen: MemoryProfile, layout: Layout) -> float:
    """Return the bytes of a rank's shards of a frozen model."""
    return frozen.full_model.nbytes(frozen.itemsize) / (layout.shards * layout.model_parts)


def _teacher_bytes(teacher: MemoryProfile, targets: float, layout: Layout) -> float:
    """Return the bytes that a teacher keeps during the training pass.

    Those are its shards, its hidden states at a data rank's `targets`, and on several ranks a copy of its output layer.
    """
    output_layer = teacher.vocabulary / layout.tensor * teacher.hidden if layout.ranks > 1 else 0
    hidden_states = targets / layout.context * teacher.hidden
    return _frozen_weight_bytes(teacher, layout) + teacher.itemsize * (output_layer + hidden_states)


def _frozen_pass_bytes(frozen: MemoryProfile, layout: Layout, settings: MemorySettings, device_type: str) -> float:
    """Return the bytes that a frozen model needs for a pass or for its start-up checks, apart from its shards."""
    resharding = MemorySettings(settings.tokens, recompute=False, reshard=True)
    gathered = _working_bytes(frozen, layout, resharding, device_type)
    tokens = max(frozen.longest, settings.tokens)
    # Without gradients, only one block's activations exist at a time.
    activations = _SLACK[device_type] * tokens * max(frozen.kept) * layout.activation_share
    logits = min(tokens / layout.context * frozen.vocabulary / layout.tensor, CHUNK_LOGITS[device_type])
    needed = gathered + max(activations, (4 + frozen.itemsize) * logits)
    return max(needed, check_bytes(frozen, layout, settings.tokens)) if device_type == "cuda" else needed


def _gradient_bytes(size: Size, layout: Layout, is_unsharded: bool) -> float:
    """Return the bytes of a rank's fp32 gradients. Unsharded ones are freed as their shards appear."""
    if is_unsharded:
        return 4 * size.trained * _compute_share(size, layout) / layout.pipeline
    return 4 * size.trained / (layout.shards * layout.model_parts)


def _working_bytes(profile: MemoryProfile, layout: Layout, settings: MemorySettings, device_type: str) -> float:
    """Return the bytes of the weights' temporary copies, and of gradients that are not yet accumulated."""
    itemsize = profile.itemsize
    outside = _copy_bytes(profile.outside, layout, itemsize)
    keeps_all_copies = not settings.reshard if layout.shards > 1 else settings.recompute is not True
    if keeps_all_copies:
        working = outside + (_copy_bytes(profile.full_model, layout, itemsize) - outside) / layout.pipeline
    else:
        working = outside + 2 * _copy_bytes(profile.block, layout, itemsize)
    working += _unreduced_gradient_bytes(profile.outside, layout, itemsize)
    in_a_block = _unreduced_gradient_bytes(profile.block, layout, itemsize)
    if layout.shards > 1 and settings.reshard and device_type in PREFETCHING_DEVICES:
        # In the forward pass, which has no such gradients, the next block arrives beside this one and its buffer.
        in_a_block = max(in_a_block, _copy_bytes(profile.block, layout, itemsize))
    working += in_a_block
    if settings.tile:  # The gradients of one tile, beside their sums.
        working += itemsize * profile.block.trained
    if profile.full_model.four_bit:  # One matrix, or one stack of experts, is decoded at a time.
        working += itemsize * profile.matrices.largest + min(_DECODING_BYTES, 16 * profile.matrices.largest)
    return working


def _compute_share(size: Size, layout: Layout) -> float:
    """Return the fraction of these parameters that one rank computes with."""
    return size.share_per_expert_rank(layout.expert) / layout.tensor


def _copy_bytes(size: Size, layout: Layout, itemsize: int) -> float:
    """Return the bytes of the copies made for computing: gathered shards, or fp32 master weights cast to 16 bits."""
    if layout.shards > 1:
        copied = size.nbytes(itemsize)
    elif itemsize < 4:
        copied = itemsize * size.trained
    else:
        copied = 0
    return _compute_share(size, layout) * copied


def _unreduced_gradient_bytes(size: Size, layout: Layout, itemsize: int) -> float:
    """Return the bytes of these parameters' unsharded gradients, before they are added to the accumulated ones."""
    bytes_per_parameter = 4 if layout.shards == 1 and itemsize == 4 else itemsize + 4
    return size.trained * _compute_share(size, layout) * bytes_per_parameter


def fits_with_margin(sizes: Mapping[str, int], device_type: str, memory: float) -> bool:
    """Return whether a footprint fits into `memory` free bytes, and leaves the margin for fragmentation."""
    return sum(sizes.values()) <= (1 - MARGIN[device_type]) * memory


def host_bytes(profile: MemoryProfile, layout: Layout, settings: MemorySettings, filled: int | None = None) -> int:
    """Return the bytes of pinned host memory that a rank offloads to. `filled` is as in `footprint`."""
    tokens = max(profile.longest, settings.tokens if filled is None else filled)
    activations = tokens * len(profile.kept) * profile.itemsize * profile.hidden * layout.residual_share
    optimizer = 8 * profile.full_model.trained * profile.pinned_rounding / (layout.shards * layout.model_parts)
    return round(settings.offload_activations * activations + settings.offload_optimizer * optimizer)
