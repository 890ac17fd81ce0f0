"""Compares an attention kernel with the formula, in its outputs and its gradients, on a small made-up row."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from truetune.data.batching.batch import Segments, lay_out
from truetune.errors import one_line
from truetune.model.forward.kernels import flex
from truetune.model.forward.kernels.layer import Kernel, Layer, Visibility
from truetune.model.noise import NOISE_FACTOR
from truetune.standalone.precision import full_precision

# Each row's own tokens and shared prefixes. The first fills a whole block of a mask. The second is another length.
_ROWS = (((37, 1, 350), (0, 20, 9)), ((9, 40), (0, 0)))
_WINDOW, _CHUNK = 5, 24
_NOISE_FACTORS = {torch.float32: NOISE_FACTOR, torch.bfloat16: 5}
_RESULTS = ("output", "query's gradient", "key's gradient", "value's gradient", "sinks' gradient")


def fault(kernel: Kernel, layer: Layer, device: torch.device, with_chunks: bool) -> str | None:
    """Return why the kernel cannot be trusted with such a layer on this device, or None."""
    masks: list[dict[str, int]] = [{}, {"window": _WINDOW}]
    if with_chunks:
        masks.append({"chunk": _CHUNK})
    cases = [(_ROWS[0], mask) for mask in masks] + [(_ROWS[1], masks[0])]
    with torch.enable_grad(), full_precision():
        for (lengths, prefixes), mask in cases:
            places = lay_out([prefix + own for prefix, own in zip(prefixes, lengths, strict=True)], prefixes)
            try:
                found = _compare(kernel, layer, Visibility(Segments.of(places, prefixes, device), **mask))  # type: ignore[arg-type]
            except Exception as error:  # running out of memory too, since another kernel can take its place
                return f"it fails with {one_line(error)}"
            if found:
                return found
    return None


def _compare(kernel: Kernel, layer: Layer, visibility: Visibility) -> str | None:
    segments, generator = visibility.segments, torch.Generator().manual_seed(0)
    device, tokens, keys = segments.bounds.device, sum(segments.lengths), sum(segments.key_lengths)

    def random(*shape: int, scale: float = 1.0) -> torch.Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(device, layer.dtype)

    # Scores have a spread of about 2, or a quarter of the cap, so that the scale and the cap both show.
    spread = max(2.0, (layer.cap or 0) / 4) / (layer.scale * math.sqrt(layer.size))
    inputs = [
        random(1, layer.heads, tokens, layer.size, scale=spread),
        random(1, layer.key_heads, keys, layer.size),
        random(1, layer.key_heads, keys, layer.value_size),
    ]
    if layer.has_sinks:
        inputs.append(random(layer.heads) + 2)
    upstream = random(1, tokens, layer.heads, layer.value_size)

    def results(attend: Callable[..., torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # all get the same dropout
            output = attend(layer, visibility, *leaves[:3], leaves[3] if layer.has_sinks else None)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    found, rounded, exact = results(kernel, layer.dtype), results(formula, layer.dtype), results(formula, torch.float64)
    for name, own, noisy, expected in zip(_RESULTS, found, rounded, exact, strict=False):
        noise = max((noisy - expected).norm().item(), torch.finfo(layer.dtype).eps / 4 * expected.norm().item())
        error = (own - expected).norm().item()
        if not error <= _NOISE_FACTORS[layer.dtype] * noise:
            return f"its {name} is off by {error / noise:.0f} times the rounding noise"
    return None


def formula(
    layer: Layer,
    visibility: Visibility,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Compute attention as `Kernel` describes it, with whole matrices. Dropout is drawn as FlexAttention draws it."""
    groups = layer.heads // layer.key_heads
    scores = query @ key.repeat_interleave(groups, 1).mT * layer.scale
    if layer.cap is not None:
        scores = torch.tanh(scores / layer.cap) * layer.cap
    scores = scores.masked_fill(~_seen(visibility).to(query.device), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    queries, keys = query.shape[2], key.shape[2]
    weights = scores.softmax(-1)[..., :keys]
    if layer.dropout:
        of_queries, of_keys = flex.draw_dropout(layer, queries, keys, query.device)
        is_kept = flex.survives_dropout(of_queries[:queries].T[..., None], of_keys[:keys], layer.dropout)
        weights = weights * is_kept / (1 - layer.dropout)
    return (weights @ value.repeat_interleave(groups, 1)).transpose(1, 2)


def _seen(visibility: Visibility) -> torch.Tensor:
    """Return [queries, keys], true where the query sees the key."""
    samples = []
    for prefix, length in zip(visibility.segments.prefix_lengths, visibility.segments.key_lengths, strict=True):
        queries, keys = np.arange(prefix, length)[:, None], np.arange(length)
        is_seen = keys <= queries
        if visibility.window:
            is_seen &= queries - keys < visibility.window
        if visibility.chunk:
            is_seen &= queries // visibility.chunk == keys // visibility.chunk
        samples.append(torch.from_numpy(is_seen))
    return torch.block_diag(*samples)
