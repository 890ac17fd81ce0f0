"""Runs a model's own attention code without the full matrix of scores, which can be larger than the model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

MAX_SCORES = 1 << 25  # the attention scores that eager attention computes at a time
_SAME_FOR_ALL_QUERIES = ("position_ids", "cache_position", "s_aux")  # unused, or one value for each head
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def bounded_attention(model: torch.nn.Module) -> Iterator[None]:
    """Keep the memory of SDPA and of eager attention linear in the length. The results stay the same.

    It works through transformers' registry, so it also applies to a recomputation in autograd's thread.
    """
    registry = ALL_ATTENTION_FUNCTIONS
    entries = {"sdpa": partial(_sdpa, registry["sdpa"])}
    classes: set[type] = {type(module) for module in model.modules() if not isinstance(module, PreTrainedModel)}
    if all(_eager_function(cls) for cls in classes if _uses_registry(cls)):
        entries["eager"] = _eager_in_blocks
    replaced = {name: registry[name] for name in entries if name in registry}
    registry.update(entries)
    try:
        yield
    finally:
        for name in entries:
            del registry[name]
            if name in replaced and registry.get(name) is not replaced[name]:
                registry[name] = replaced[name]


def without_cudnn() -> Any:
    """Return a context in which SDPA avoids cuDNN, which builds a new plan for every new length."""
    return sdpa_kernel(_WITHOUT_CUDNN)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _sdpa(original: Callable[..., Any], module: torch.nn.Module, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call transformers' SDPA function, on CUDA with a kernel whose memory is linear in the length."""
    if not query.is_cuda:
        return original(module, query, *args, **kwargs)
    with _RepeatedHeads(), without_cudnn():
        return original(module, query, *args, **kwargs)


class _RepeatedHeads(TorchFunctionMode):
    """Gives each query head its own key and value head. In fp32, CUDA has no fused kernel for grouped heads."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.scaled_dot_product_attention or not kwargs.get("enable_gqa"):
            return function(*args, **kwargs)
        query, key, value, *others = args
        has_flash = query.itemsize == 2 and torch.cuda.get_device_capability(query.device) >= (8, 0)
        if has_flash or query.shape[-2] == 1:
            return function(*args, **kwargs)
        groups = query.shape[-3] // key.shape[-3]
        key = key.repeat_interleave(groups, -3)
        value = value.repeat_interleave(groups, -3)
        return function(query, key, value, *others, **kwargs | {"enable_gqa": False})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eager_in_blocks(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call the model's function on a block of queries at a time, where the mask alone says what each may see."""
    cls: type = type(module)
    original = _eager_function(cls)
    rows = max(1, MAX_SCORES // max(1, query.shape[:-2].numel() * key.shape[-2]))
    has_mask = isinstance(attention_mask, torch.Tensor) and attention_mask.shape[-2:-1] == query.shape[-2:-1]
    others = [*args, *(other for name, other in kwargs.items() if name not in _SAME_FOR_ALL_QUERIES)]
    if rows >= query.shape[-2] or not has_mask or any(isinstance(other, torch.Tensor) for other in others):
        return original(module, query, key, value, attention_mask, *args, **kwargs)

    def attend(queries: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return original(module, queries, key, value, mask, *args, **kwargs)[0]

    run = partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
    blocks = zip(query.split(rows, -2), attention_mask.split(rows, -2), strict=True)
    return torch.cat([run(queries, mask) for queries, mask in blocks], 1), None


@cache
def _uses_registry(cls: type) -> bool:
    """Return whether a module class looks its attention function up in transformers' registry."""
    return any("ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in _methods(cls))


@cache
def _eager_function(cls: type) -> Any:
    """Return the eager attention function that a module class names, or None unless it names exactly one."""
    functions = set()
    for method in _methods(cls):
        for name in method.__code__.co_names:
            if name.endswith("eager_attention_forward"):
                functions.add(method.__globals__.get(name))
    return functions.pop() if len(functions) == 1 else None


def _methods(cls: type) -> list[Any]:
    """Return the methods that a class has beyond those of nn.Module, without their decorators."""
    functions = []
    for base in cls.__mro__:
        if base not in torch.nn.Module.__mro__:
            functions += [member for member in vars(base).values() if inspect.isfunction(member)]
    return list(filter(inspect.isfunction, map(inspect.unwrap, functions)))
