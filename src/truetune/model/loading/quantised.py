"""Quantised checkpoints, seen as the plain tensors that they stand for. Each part is decoded as it is read."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from truetune.errors import BadInput, join_names
from truetune.model.loading.stored import Part, Stored

_KEYS = ("quantization_config", "compression_config")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_SCALES = ("{name}_scale_inv", "{layer}.scale", "{layer}.qscale_weight")


@dataclass(frozen=True)
class Quantisation:
    method: str
    block: tuple[int, int] | None  # of FP8's scales

    @staticmethod
    def of(config: Mapping[str, Any], origin: str) -> "Quantisation | None":
        """From the content of config.json. Refuses every format but MXFP4 and block-scaled FP8."""
        if not (found := quantisation_settings(config).get(_KEYS[0])):
            return None
        settings = found if isinstance(found, dict) else {}
        method = settings.get("quant_method") or "an unnamed method"
        if "quant_method" not in settings and {"load_in_4bit", "load_in_8bit"} & settings.keys():
            method = "bitsandbytes"
        if method == "fp8" and settings.get("expert_dtype", "fp8") != "fp8":
            method = f"fp8 and {settings['expert_dtype']} experts"
        if method not in ("mxfp4", "fp8"):
            raise BadInput(
                f"{origin} is quantised with {method}, which cannot be trained. Only mxfp4 and fp8 are read. "
                "Use the model's original."
            )
        match settings.get("weight_block_size", [128, 128]):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return Quantisation(method, (rows, columns))
            case None:
                return Quantisation(method, None)
            case other:
                raise BadInput(f"{origin}: weight_block_size must be two positive numbers, not {other}.")


@dataclass(frozen=True)
class Decoded:
    """Slices like a tensor, and decodes only the leading rows that are asked for."""

    rows: Callable[[int, int], torch.Tensor]
    size: int
    is_ragged: bool = False  # its last blocks are short, which transformers misreads or refuses

    def __getitem__(self, part: Part | Any) -> torch.Tensor:
        first, *rest = (slice(None),) if part is ... else part
        return self.rows(*first.indices(self.size)[:2])[(slice(None), *rest)]


def quantisation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Under their usual key, wherever the config has them. Empty for a plain model."""
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    return next(({_KEYS[0]: section[key]} for section in sections for key in _KEYS if section.get(key)), {})


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantisation(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def is_ragged(stored: Mapping[str, Stored]) -> bool:
    return any(isinstance(tensor.data, Decoded) and tensor.data.is_ragged for tensor in stored.values())


def dequantised(
    stored: Mapping[str, Stored], quantisation: Quantisation | None, declared: torch.dtype | None, origin: str
) -> dict[str, Stored]:
    """No packed name is left. A decoded tensor counts as stored in the `declared` type, but is read unrounded."""
    method, found = quantisation and quantisation.method, dict(stored)
    packed = [name for name in stored if name.endswith("_blocks") and stored[name].dtype == torch.uint8]
    small = [name for name, tensor in stored.items() if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
    for names, needed in ((packed, "mxfp4"), (small, "fp8")):
        if names and method != needed:
            raise BadInput(
                f"{origin} holds {needed} tensors ({join_names(names, 2)}), but its config.json has no "
                f"quantization_config for {needed}. transformers would load other values in their place. Restore the "
                "original config.json."
            )
    plain = Counter(t.dtype for t in stored.values() if t.dtype.is_floating_point and t.dtype.itemsize == 2)
    dtype = declared or (plain.most_common(1)[0][0] if plain else torch.float32)
    for name in packed:
        stem = name.removesuffix("_blocks")
        found[stem] = _mxfp4(
            found.pop(name), _take(found, [f"{stem}_scales"], name, origin), dtype, f"{origin}: {name}"
        )
    for name in small:
        assert quantisation
        layer = name.removesuffix(".weight")
        scales = _take(found, [form.format(name=name, layer=layer) for form in _FP8_SCALES], name, origin)
        found[name] = _fp8(stored[name], scales, quantisation.block, dtype, f"{origin}: {name}")
        for key in (f"{layer}.activation_scale", f"{layer}.input_scale", f"{name}_activation_scale"):
            found.pop(key, None)  # for rounding activations at inference
    if orphans := [name for name in found if name.endswith("_scale_inv") and name.removesuffix("_scale_inv") in found]:
        raise BadInput(f"{origin} holds scales for tensors that are not fp8: {join_names(orphans, 3)}.")
    return found


def _take(tensors: dict[str, Stored], names: list[str], owner: str, origin: str) -> Stored:
    if (name := next((name for name in names if name in tensors), None)) is None:
        raise BadInput(f"{origin} lacks {names[0]}, the scales of {owner}.")
    return tensors.pop(name)


def _mxfp4(blocks: Stored, scales: Stored, dtype: torch.dtype, what: str) -> Stored:
    """`blocks` is [experts, out, in / 32, 16], two values to a byte. The result is [experts, in, out]."""
    if len(blocks.shape) != 4 or blocks.shape[:3] != scales.shape or scales.dtype != torch.uint8:
        raise BadInput(f"{what} has the shape {list(blocks.shape)}, which its scales {list(scales.shape)} do not fit.")
    experts, outputs, groups, size = blocks.shape
    shape = (experts, 2 * groups * size, outputs)

    def rows(start: int, stop: int) -> torch.Tensor:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte; the low half is the even element
        result = torch.empty(stop - start, *shape[1:], dtype=torch.bfloat16)  # which holds every value exactly
        for expert, place in zip(range(start, stop), result, strict=True):
            packed, exponents = (tensor.read((slice(expert, expert + 1),))[0] for tensor in (blocks, scales))
            place.copy_(torch.ldexp(pairs[packed.int()].flatten(2), exponents.int()[..., None] - 127).flatten(1).T)
        return result

    return Stored(shape, dtype, Decoded(rows, experts))


def _fp8(weight: Stored, scales: Stored, block: tuple[int, int] | None, dtype: torch.dtype, what: str) -> Stored:
    """A matrix or a stack of them, with one scale for each block of each."""
    grid = scales.shape[-2:] if len(scales.shape) > 1 else (1, 1)
    sides = list(zip(weight.shape[-2:], grid, strict=False))
    is_whole = len(sides) == 2 and math.prod(scales.shape) == math.prod((*weight.shape[:-2], *grid))
    if is_whole and block and all(-(-side // size) == n for (side, n), size in zip(sides, block, strict=True)):
        sizes = block
    elif is_whole and all(n and side % n == 0 for side, n in sides):
        sizes = (sides[0][0] // grid[0], sides[1][0] // grid[1])
    else:
        raise BadInput(f"{what} has the shape {list(weight.shape)}, which its scales {list(scales.shape)} do not fit.")
    ragged = any(side % size and n > 1 for (side, n), size in zip(sides, sizes, strict=True))
    # An adapter on ragged blocks gets a plain copy of its base, and is trained on the values of that.
    rows = partial(_fp8_rows, weight, scales, grid, sizes, dtype if ragged else torch.float32)
    return Stored(weight.shape, dtype, Decoded(rows, weight.shape[0], ragged))


def _fp8_rows(
    weight: Stored,
    scales: Stored,
    grid: tuple[int, ...],
    sizes: tuple[int, int],
    dtype: torch.dtype,
    start: int,
    stop: int,
) -> torch.Tensor:
    factors = scales.read().reshape(*weight.shape[:-2], *grid)
    factors = (factors.float() - 127).exp2() if scales.dtype == torch.uint8 else factors.float()
    down, across = (torch.arange(side) // size for side, size in zip(weight.shape[-2:], sizes, strict=True))
    factors = factors[down[start:stop]] if factors.ndim == 2 else factors[start:stop][..., down, :]
    return weight.read((slice(start, stop),)).float().mul_(factors[..., across]).to(dtype)
