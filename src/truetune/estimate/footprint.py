"""How much memory a rank needs under a layout, and the fastest settings that fit. Arithmetic alone."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from truetune.estimate.shape_trace import ShapeTrace
from truetune.model import structure, vision
from truetune.model.checks.narrow import PART_ELEMENTS
from truetune.model.forward.head import CHUNK_LOGITS
from truetune.model.loading.source import vocabulary
from truetune.model.structure import Model
from truetune.parallel.layout import Layout
from truetune.recipe.schema import Recipe

# Past these sizes a micro-batch is no faster per token.
ENOUGH_TOKENS = {"cpu": 4096, "cuda": 16384}
_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 0.5e9}  # the interpreter and its libraries; CUDA's kernels and workspaces
_NCCL_BYTES = 1e9
_SLACK = {"cpu": 1.05, "cuda": 1.15}  # what an allocator loses between tensors that come and go
_BACKWARD_FACTOR = {"cpu": 1.0, "cuda": 1.5}  # a block's backward pass, over what its forward pass keeps
AUTO_SHARE = 0.9  # of a device's free memory, up to which `auto` trades memory for speed
MARGIN = {"cpu": 0.1, "cuda": 0.05}  # of the same, which a run that fits leaves for fragmentation
CHECKED_TOKENS = 8192  # of one sample, in the checks of a checkpoint and an export
_CLEARLY_LESS = 0.85  # than a single rank needs, given the error of these estimates
_NEGLIGIBLE_BYTES = 20e6
_MASK_BYTES = 10  # for a query and a key, where a model builds its own masks: two in fp32, and the steps to them


class Size(NamedTuple):
    """Numbers of parameters."""

    total: float
    trained: float
    experts: float

    @staticmethod
    def of(module: nn.Module, experts: set[nn.Parameter]) -> "Size":
        parts = [(p.numel(), p.numel() * p.requires_grad, p.numel() * (p in experts)) for p in module.parameters()]
        return Size(*map(sum, zip((0, 0, 0), *parts, strict=True)))

    def apart_from_experts(self, ranks: int) -> float:
        """The share that is left to one of so many ranks that divide the experts."""
        return 1 - self.experts / (self.total or 1) * (1 - 1 / ranks)


@dataclass(frozen=True)
class MemoryProfile:
    """What a model asks of memory, whatever the layout."""

    whole: Size
    block: Size  # the largest
    outside: Size  # of all blocks
    hidden: int
    chosen: int  # experts for each token
    vocabulary: int
    has_plain_head: bool
    itemsize: int
    kept: list[float]  # bytes for each token, by block
    kept_outside: float
    is_traced: bool
    longest: int = 0  # sample

    @staticmethod
    def of(model: Model, dtype: torch.dtype, survey: ShapeTrace | None, longest: int = 0) -> "MemoryProfile":
        """`model` is an unsharded skeleton with its adapters."""
        experts = {p for module in structure.expert_modules(model).values() for p in module.parameters()}
        whole, blocks = Size.of(model, experts), [Size.of(block, experts) for block in structure.blocks(model)]
        outside = Size(*(own - sum(others) for own, *others in zip(whole, *blocks, strict=True)))
        guessed = [dtype.itemsize * _guessed_width(model, block) for block in structure.blocks(model) or [model]]
        return MemoryProfile(
            whole,
            max(blocks, default=Size(0, 0, 0)),
            outside,
            hidden=getattr(model.config.get_text_config(), "hidden_size", 0),
            chosen=structure.experts_per_token(model.config) or 0,
            vocabulary=vocabulary(model.config),
            has_plain_head=type(model.get_output_embeddings()) is nn.Linear,
            itemsize=dtype.itemsize,
            kept=(survey.blocks or [0.0]) if survey else guessed,
            kept_outside=survey.outside if survey else 0.0,
            is_traced=survey is not None,
            longest=longest,
        )

    def with_tower(self, model: Model, patches: float) -> "MemoryProfile":
        """With so many patches for each token. The survey has not run the tower, and FSDP2 gathers it all at once."""
        blocks, language = structure.blocks(model), vision.language_blocks(model)
        seeing = [block for block in blocks if block not in language]
        sizes = [Size.of(block, set()) for block in seeing]
        widths = [sum(sum(p.shape) for p in block.parameters() if p.ndim == 2) for block in seeing]
        kept = [1.5 * self.itemsize * patches * width for width in widths]
        outside = Size(*map(sum, zip(self.outside, *sizes, strict=True)))
        if any(size.trained for size in sizes):
            return replace(self, outside=outside, kept=[*self.kept, *kept])
        return replace(self, outside=outside, kept_outside=self.kept_outside + max(kept, default=0.0))


@dataclass(frozen=True)
class MemorySettings:
    tokens: int  # in a micro-batch
    recompute: bool
    reshard: bool

    KEYS = ("train.micro_batch_tokens", "train.activation_checkpointing", "parallel.reshard_after_forward")

    def as_keys(self) -> dict[str, int | bool]:
        return dict(zip(self.KEYS, astuple(self), strict=True))


def footprint(
    memory_profile: MemoryProfile, layout: Layout, memory_settings: MemorySettings, kind: str, filled: int | None = None
) -> dict[str, int]:
    """Return the bytes on the fullest rank by what they hold, on a device of that kind.

    `filled` is the size of training's largest micro-batch, where that is known. The checks may fill more.
    """
    whole, narrow = memory_profile.whole, memory_profile.itemsize
    tokens = memory_settings.tokens if filled is None else max(memory_profile.longest, filled)
    parts = layout.shards * layout.model_parts

    def running(size: Size) -> float:
        """Of that, the share that a rank computes with."""
        return size.apart_from_experts(layout.expert) / layout.tensor

    # A weight is copied for computing where it is gathered or cast, and its gradient is whole before it is added up.
    def copies(size: Size) -> float:
        return narrow * running(size) * (size.total if layout.shards > 1 else size.trained * (narrow < 4))

    def fresh_gradients(size: Size) -> float:
        return size.trained * running(size) * (4 if layout.shards == 1 and narrow == 4 else narrow + 4)

    stays = not memory_settings.reshard if layout.shards > 1 else not memory_settings.recompute
    copied = copies(memory_profile.outside) + (copies(whole) - copies(memory_profile.outside)) / layout.pipeline
    working = (
        copied if stays else copies(memory_profile.outside) + 2 * copies(memory_profile.block)
    ) + fresh_gradients(memory_profile.outside)
    working += fresh_gradients(memory_profile.block)

    state = narrow * memory_profile.hidden
    if memory_settings.recompute:
        kept = len(memory_profile.kept) * state * layout.residual_share
    else:
        kept = sum(memory_profile.kept) * layout.activation_share
    backward = _BACKWARD_FACTOR[kind] * max(memory_profile.kept)
    kept += backward * layout.activation_share + state * layout.buffered_states
    kept += memory_profile.kept_outside / layout.context
    logits = tokens / layout.context * memory_profile.vocabulary
    loss = min(logits / layout.tensor, CHUNK_LOGITS[kind]) * (4 + narrow * (narrow < 4))
    found = {
        "weights": (4 * whole.trained + narrow * (whole.total - whole.trained)) / parts,
        "gradients": 4 * whole.trained / parts,
        "optimizer": 8 * whole.trained / parts,
        "working": working,
        "activations": _SLACK[kind] * tokens * kept,
        "loss": loss if memory_profile.has_plain_head else 16 * logits,
    }
    if kind == "cuda" and layout.ranks == 1 and memory_profile.has_plain_head:
        # The loss's buffers are gone before the first block runs backward. Of its fp32 gradient, a narrow copy stays.
        outside = memory_profile.outside.trained
        found["working"] += narrow * outside - fresh_gradients(memory_profile.outside)
        in_a_block = narrow * outside + fresh_gradients(memory_profile.block) + tokens * backward
        found["loss"] = max(0, 4 * outside + max(loss, narrow * outside) - in_a_block)
    found["checks"] = beyond_a_step(memory_profile, layout, memory_settings, found) if kind == "cuda" else 0
    found["runtime"] = _RUNTIME_BYTES[kind] + (_NCCL_BYTES if kind == "cuda" and layout.ranks > 1 else 0)
    return {name: round(size) for name, size in found.items()}


def fits_with_margin(sizes: Mapping[str, int], kind: str, memory: float) -> bool:
    """Return whether a footprint fits into `memory` free bytes, and leaves the margin for fragmentation."""
    return sum(sizes.values()) <= (1 - MARGIN[kind]) * memory


def beyond_a_step(
    memory_profile: MemoryProfile, layout: Layout, memory_settings: MemorySettings, sizes: Mapping[str, float]
) -> int:
    """Return the bytes that the checks add. They run between steps, in the room of what exists only within one."""
    within_a_step = sum(sizes.get(name, 0) for name in ("gradients", "working", "activations", "loss", "reused"))
    return max(
        0,
        round(
            _reference_weights(memory_profile, layout)
            + _reference_activations(memory_profile, memory_settings)
            - within_a_step
        ),
    )


def _reference_activations(memory_profile: MemoryProfile, memory_settings: MemorySettings) -> float:
    """Return the bytes that an fp32 pass without gradients needs beside its weights, on a whole micro-batch."""
    # Measuring the rounding noise makes a second copy of each layer's output.
    for_each_token = 1.5 * max(memory_profile.kept) * 4 / memory_profile.itemsize + 4 * 4 * memory_profile.hidden
    tokens = max(memory_profile.longest, min(memory_settings.tokens, ENOUGH_TOKENS["cuda"]))
    return tokens * for_each_token + _MASK_BYTES * min(memory_profile.longest, CHECKED_TOKENS) ** 2


def _reference_weights(memory_profile: MemoryProfile, layout: Layout) -> float:
    """Return the bytes that the fp32 reference pass borrows: one block, and what is outside of all blocks."""
    block, outside = memory_profile.block, memory_profile.outside
    in_parts = 4 * PART_ELEMENTS  # a 16-bit output layer
    if layout.ranks > 1:  # a gathered tensor is there twice for a moment, and so is a tied one
        stored = 4 * outside.trained + memory_profile.itemsize * (outside.total - outside.trained)
        return 2 * stored + (4 + 2) * block.total + in_parts
    # An export's reference has the trained weights rounded to 16 bits, a tied one under both names.
    return 2 * 2 * outside.trained + 4 * block.total + 2 * block.trained + in_parts


def verifier_room(memory_profile: MemoryProfile, planned: Mapping[str, int], memory_settings: MemorySettings) -> int:
    """Return the bytes of weights that the verifier may keep on a GPU, so that it stays within the `planned` ones."""
    # It fetches a block at a time in fp32, while the embedding and the output layer are both there.
    # peft adds an adapter's update to a copy of the experts.
    fetched = 4 * (memory_profile.outside.total + memory_profile.block.total + 2 * memory_profile.block.experts)
    one_sample = _reference_activations(memory_profile, replace(memory_settings, tokens=memory_profile.longest))
    return max(0, round(sum(planned.values()) - planned["runtime"] - one_sample - fetched))


class Work(NamedTuple):
    longest: int  # sample
    step: int  # its tokens, on all ranks

    def filled(self, layout: Layout, memory_settings: MemorySettings) -> int:
        """Estimate the size of the largest micro-batch. A rank's share of a step may be less than one can hold."""
        return min(memory_settings.tokens, 2 * self.step // layout.data)


def fit(
    recipe: Recipe, memory_profile: MemoryProfile, layout: Layout, work: Work, kind: str, memory: float
) -> MemorySettings:
    """The recipe's values, and for each `auto` the fastest that fits in `memory` bytes, or else the smallest."""
    train, wanted = recipe.train, recipe.parallel.reshard_after_forward
    # Two of the longest, so that they can share a prompt.
    enough = layout.micro_batch_tokens(max(ENOUGH_TOKENS[kind], 2 * work.longest), work.step)
    least = enough // 8 if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    least = max(work.longest, min(least, 2 * work.step // layout.data))

    def fits(memory_settings: MemorySettings) -> bool:
        return sum(footprint(memory_profile, layout, memory_settings, kind).values()) <= AUTO_SHARE * memory

    if wanted == "auto" and kind == "cpu" and _gathering_undoes_sharding(memory_profile, layout):
        wanted = True
    options = [
        MemorySettings(least, recompute, reshard)
        for recompute in (
            [False, True] if train.activation_checkpointing == "auto" else [train.activation_checkpointing]
        )
        for reshard in ([False, True][: 1 + (layout.shards > 1)] if wanted == "auto" else [wanted])
    ]
    memory_settings = next(filter(fits, options), options[-1])
    if train.micro_batch_tokens != "auto":
        return replace(memory_settings, tokens=train.micro_batch_tokens)
    most = bisect_left(range(1, enough + 1), True, key=lambda tokens: not fits(replace(memory_settings, tokens=tokens)))
    return replace(memory_settings, tokens=min(enough, max(most, work.longest)))


def _gathering_undoes_sharding(memory_profile: MemoryProfile, layout: Layout) -> bool:
    """Return whether a CPU rank that keeps all weights gathered needs nearly as much as a single rank, or more.

    That is so with LoRA, and with a large vocabulary. The ranks share a machine's memory, and a CPU takes far longer to
    compute with a weight than to gather it again.
    """

    def for_weights(layout: Layout, reshard: bool) -> int:
        sizes = footprint(memory_profile, layout, MemorySettings(0, False, reshard), "cpu")
        return sum(sizes.values()) - sizes["runtime"]

    gathered = for_weights(layout, False)
    is_worth_it = gathered - for_weights(layout, True) > _NEGLIGIBLE_BYTES
    return is_worth_it and gathered > _CLEARLY_LESS * for_weights(Layout(), False)


def _guessed_width(model: Model, block: nn.Module) -> float:
    """About how many values a token leaves for the backward pass: twice the sides of the matrices."""
    matrices = (p for name, p in block.named_parameters() if p.ndim >= 2 and "lora_" not in name)
    return sum(2 * m.shape[:-2].numel() * structure.active_share(model, m) * sum(m.shape[-2:]) for m in matrices)
