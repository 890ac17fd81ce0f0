"""Model FLOPs of a step, from its samples' lengths on the host. docs/performance.md has the conventions."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from truetune.data.samples import Indices
from truetune.estimate.vision_flops import VisionFlops, count_vision_flops
from truetune.model import structure, vision
from truetune.model.lora import lora
from truetune.model.structure import Model

_ROUTER = re.compile(r"\.(router|gate|\w*expert_gate)\b")
_EXPERT = re.compile(r"(.*\.experts)\.")
_OTHER_WINDOW = re.compile(r"\w*window_(size|len)")
_LATENT_NORM = re.compile(r"\.(q|kv)_a_layernorm\.weight$")
_ATTENTION_KINDS = ("full_attention", "attention", "sliding_attention", "chunked_attention", "hybrid")


class Span(NamedTuple):
    """How far back a query sees."""

    window: int | None = None
    chunk: int | None = None

    def pairs(self, lengths: Indices) -> int:
        """Of a query and a key, the query's own included."""
        if self.chunk:
            whole, rest = np.divmod(lengths, self.chunk)
            return int(whole.sum()) * self.chunk * (self.chunk + 1) // 2 + Span().pairs(rest)
        seen = np.minimum(lengths, self.window) if self.window else lengths
        return int((seen * lengths - seen * (seen - 1) // 2).sum())


@dataclass
class Flops:
    per_token: int = 0
    per_target: int = 0
    per_pair: Counter[Span] = field(default_factory=Counter)
    vision: VisionFlops = field(default_factory=VisionFlops)
    doubts: list[str] = field(default_factory=list)  # with any, the count is an estimate

    def of(self, lengths: Indices, targets: int, prefix_lengths: Indices | None = None) -> int:
        """`prefix_lengths` are the tokens that each sample borrows from another."""
        prefix_lengths = lengths[:0] if prefix_lengths is None else prefix_lengths
        total = self.per_token * int(lengths.sum() - prefix_lengths.sum()) + self.per_target * targets
        return total + sum(
            cost * (span.pairs(lengths) - span.pairs(prefix_lengths)) for span, cost in self.per_pair.items()
        )


def count_flops(model: Model, used: Mapping[str, bool] | None, has_images: bool = False) -> Flops:
    """`used` is a survey's. Without it, every weight is taken to be used and to pass a gradient on."""
    flops = Flops()
    if used is None:
        used = {name: True for name, _ in model.named_parameters(remove_duplicate=False)}
        if lora.adapted_layers(model):
            flops.doubts.append("frozen layers that no gradient may pass through")
    if has_images:
        flops.vision, parts = count_vision_flops(model), vision.parts(model)
        used = {name: value for name, value in used.items() if parts.get(structure.plain_name(name)) == "language"}
    passes = {
        name: 3 if model.get_parameter(name).requires_grad else 2 if is_passed else 1
        for name, is_passed in used.items()
    }
    _count_matrices(flops, model, passes)
    _count_mixers(flops, model, used)
    flops.doubts = list(dict.fromkeys(flops.doubts))
    return flops


def _count_matrices(flops: Flops, model: Model, passes: Mapping[str, int]) -> None:
    head = model.get_output_embeddings()
    in_head = set(head.modules()) if head is not None else set()
    stack_of = {
        matrix: layer.get_param()
        for layer in lora.adapted_stacks(model)
        for matrix in (*layer.lora_A.parameters(), *layer.lora_B.parameters())
    }
    has_experts = structure.experts_per_token(model.config) is not None
    for name, times in passes.items():
        matrix, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        is_matrix = matrix.ndim in (2, 3) and not name.endswith(("bias", "A_log")) and min(matrix.shape[-2:]) > 1
        if not (is_matrix or "lora_" in name or _LATENT_NORM.search(name)):
            continue
        if isinstance(module, nn.Embedding | nn.Conv1d) or (has_experts and _ROUTER.search(name)):
            continue
        stack = stack_of.get(matrix, matrix)
        share = structure.active_share(model, stack) if stack.ndim == 3 else _share_of_unstacked(flops, model, name)
        cost = 2 * times * round(matrix.numel() * share)
        flops.per_target += cost * (module in in_head)
        flops.per_token += cost * (module not in in_head)


def _share_of_unstacked(flops: Flops, model: Model, name: str) -> float:
    """The fraction of the tokens that meet a matrix. Remote code often has a module for each expert."""
    if not (match := _EXPERT.match(name)) or "shared" in name:
        return 1.0
    experts, chosen = model.get_submodule(match[1]), structure.experts_per_token(model.config)
    if chosen and isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return min(1.0, chosen / len(experts))
    flops.doubts.append(type(experts).__name__)
    return 1.0


def _count_mixers(flops: Flops, model: Model, used: Mapping[str, bool]) -> None:
    configs, text = structure.layer_configs(model.config), model.config.get_text_config()
    kinds = getattr(text, "layer_types", None) or []
    place, found = structure.layer_list(model), 0
    for number, layer in model.get_submodule(place).named_children() if place else ():
        config, kind = configs[min(int(number), len(configs) - 1)], next(iter(kinds[int(number) :]), None)
        for name, mixer in _mixers(f"{place}.{number}", layer):
            own = [used[key] for key, _ in mixer.named_parameters(name) if key in used and "lora_" not in key]
            times = 3 if any(own) else int(bool(own))  # both sides of its products are activations
            found += 1
            if (cost := _recurrence(mixer)) is not None:
                flops.per_token += times * cost
            elif (cost := _pair(mixer, config)) is not None and kind in (None, *_ATTENTION_KINDS):
                flops.per_pair[_span(config, kind)] += times * cost
            elif times:
                flops.doubts.append(type(mixer).__name__)
            if any("indexer" in key for key, _ in mixer.named_children()):
                flops.doubts.append(type(mixer).__name__)
    if not getattr(text, "sliding_window", None):
        flops.doubts += [key for key, value in vars(text).items() if _OTHER_WINDOW.fullmatch(key) and value]
    if not found:
        flops.doubts.append("whatever mixes its positions")


def _mixers(name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost modules that carry something from one position to another."""
    for key, child in module.named_children():
        has_own_state = hasattr(child, "A_log") or any(isinstance(part, nn.Conv1d) for part in child.children())
        is_attention = "attention" in type(child).__name__.lower() or "is_causal" in vars(child)
        matrices = sum(p.ndim > 1 and "lora_" not in own for own, p in child.named_parameters())
        if (has_own_state or is_attention) and matrices > 1:
            yield f"{name}.{key}", child
        else:
            yield from _mixers(f"{name}.{key}", child)


def _recurrence(mixer: Any) -> int | None:
    """Forward, for each token, beside the projections."""
    with_sizes = {key for key, value in vars(mixer).items() if isinstance(value, int)}
    if hasattr(mixer, "D") and {"intermediate_size", "ssm_state_size"} <= with_sizes:  # Mamba
        return 7 * mixer.intermediate_size * mixer.ssm_state_size
    if (
        hasattr(mixer, "A_log") and {"num_v_heads", "head_v_dim", "key_dim", "conv_kernel_size"} <= with_sizes
    ):  # DeltaNet
        values = mixer.num_v_heads * mixer.head_v_dim
        return 2 * (mixer.conv_kernel_size * (2 * mixer.key_dim + values) + 4 * values * mixer.head_v_dim)
    return None


def _pair(mixer: Any, config: Any) -> int | None:
    """Forward, for each query and key."""

    def size(*names: str) -> int | None:
        values = (getattr(holder, name, None) for holder in (mixer, config) for name in names)
        return next((value for value in values if isinstance(value, int) and value), None)

    heads = size("num_heads", "num_attention_heads")
    keys = size("qk_head_dim", "q_head_dim", "head_dim") or structure.head_size(config)
    if not (heads and keys) or hasattr(mixer, "A_log") or any(isinstance(m, nn.Conv1d) for m in mixer.modules()):
        return None
    return 2 * heads * (keys + (size("v_head_dim") or keys))


def _span(config: Any, kind: str | None) -> Span:
    window = getattr(config, "sliding_window", None)
    if kind == "chunked_attention":
        return Span(chunk=getattr(config, "attention_chunk_size", None))
    return Span(window if kind in (None, "sliding_attention") and isinstance(window, int) else None)
