"""torch's variable-length attention kernel for CUDA: all samples of a row in one launch."""

import inspect
from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from truetune.data.batch import Segments, lay_out
from truetune.errors import brief


def accepts(query: torch.Tensor, value: torch.Tensor) -> bool:
    size = query.shape[-1]
    return query.dtype == value.dtype == torch.bfloat16 and size == value.shape[-1] and takes_size(size)


def takes_size(size: int) -> bool:
    return size % 8 == 0 and size <= 256


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: int | None
) -> torch.Tensor:
    """Causal attention in transformers' shapes, on keys and values as `segments.seen` gives them.

    `window` counts the token itself; the kernel's does not.
    """
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    groups = q.shape[1] // k.shape[1]
    options = {"enable_gqa": True} if _takes_grouped_heads() else {}
    if groups > 1 and not options:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    sizes = (segments.bounds, segments.key_bounds, max(segments.lengths), max(segments.key_lengths))
    reach = (-1 if window is None else window - 1, 0)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    output = varlen_attn(q, k, v, *sizes, scale=scale, window_size=reach, **options)  # type: ignore[arg-type]
    assert isinstance(output, torch.Tensor)
    return output[None]


def fault(device: torch.device, head_size: int, shared: bool) -> str | None:
    """Why the kernel cannot be trusted on this device, or None. Compares outputs and gradients with fp32."""
    pasts = (0, 20, 9) if shared else (0, 0, 0)
    lengths = (37, 1, 150)
    places = lay_out([past + own for past, own in zip(pasts, lengths, strict=True)], pasts)
    segments = Segments.of(places, pasts, device)
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, heads, sum(lengths), head_size, generator=generator).to(device, torch.bfloat16)
        for heads in (4, 2, 2, 4)
    )
    scale = 1.5 * head_size**-0.5
    behind = torch.full((sum(lengths), sum(lengths)), -1)  # by how many positions a key is, of the query's sample
    for own, past in zip(map(torch.from_numpy, places), pasts, strict=True):
        behind[own[past:, None], own] = torch.arange(past, len(own))[:, None] - torch.arange(len(own))

    def run(function: Callable[..., torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        gradients = torch.autograd.grad(output, leaves, upstream.to(dtype))
        return torch.cat([tensor.flatten() for tensor in (output.detach(), *gradients)]).float()

    for window in (None, 5):
        allowed = ((behind >= 0) & (behind < (window or sum(lengths)))).to(device)

        def dense(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, allowed: torch.Tensor = allowed) -> torch.Tensor:
            return functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale, enable_gqa=True)

        def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int | None = window) -> torch.Tensor:
            return attend(q, segments.seen(k), segments.seen(v), segments, scale, window).transpose(1, 2)

        exact = run(dense, torch.float32)
        noise = (run(dense, torch.bfloat16) - exact).norm()
        try:
            error = (run(kernel, torch.bfloat16) - exact).norm()
        except Exception as failure:
            return brief(failure)
        if not error <= 5 * noise:
            return f"it is off by {error / noise:.0f} times the rounding noise"
    return None


@cache
def _takes_grouped_heads() -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters
