"""The load audit: every parameter and buffer comes from the checkpoint, a tie, or the model's own constructor."""

from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch.distributed.tensor import DTensor

from truetune.errors import BadInput, count, join_names
from truetune.model import structure
from truetune.model.loading.weights import WeightMap
from truetune.model.lora import lora
from truetune.model.structure import Model
from truetune.model.values import Values, local
from truetune.private import transformers as private_transformers


def require_stored_numbers(name: str, tensor: torch.Tensor) -> None:
    if _has_nan(tensor):
        raise BadInput(f"The base model's {name} holds NaN. Its weights are damaged.")


def loading_faults(model: Model, built: Model) -> list[str]:
    """What `from_pretrained` would get wrong once it has read the weights. Uses up `model`, which is like `built`."""
    faults = []
    if rewritten := private_transformers.finish_loading(model):
        faults.append(f"it overwrites the stored values of {join_names(rewritten, 3)}")
    found = structure.constants(model)
    if lost := [name for name, value in structure.constants(built).items() if not _first_error(found.get(name), value)]:
        faults.append(f"it leaves {join_names(lost, 3)} without the values that the constructor computes")
    return faults


def broken_ties(model: Model, base: Model) -> list[str]:
    """`model` may be one stage of `base`."""
    live, held = [set(group) for group in structure.ties(model)], structure.tensors(model).keys()
    return [name for group in structure.ties(base) if held & group and set(group) not in live for name in group]


def loaded_fault(model: Model, base: Model, fp32: Collection[str]) -> str | None:
    """Of this rank's part of the model, after sharding and loading. Its storage held NaN before."""
    tensors, built = structure.tensors(model), structure.constants(base, attributes=False)
    if broken := broken_ties(model, base):
        return f"the tie of {join_names(broken)} is broken"
    unknown = [name for name in tensors if name in built and not _first_error(tensors[name], built[name])]
    unknown += [name for name, tensor in tensors.items() if name not in built and _has_nan(local(tensor))]
    if unknown:
        return f"no checkpoint, tie or constructor gave their values to {join_names(unknown, 10)}"
    kept = {name: tensors[name] for name in fp32 if name in tensors}
    if split := [name for name, own in kept.items() if isinstance(own, DTensor) or own.dtype != torch.float32]:
        return f"these should be whole and in fp32: {join_names(split, 10)}"
    return None


def misplaced(base: Model, values: Values, weights: WeightMap, reads: bool) -> Iterator[str]:
    """The tensors of which a few rows, put together from the ranks' parts, are not the stored ones.

    Every rank has to go through all of this, and one that `reads` is enough.
    """
    for name in filter(weights.__contains__, structure.tensors(base)):
        value = values(name)
        rows = (
            torch.linspace(0, len(value) - 1, 4).long().unique().tolist() if reads and value.ndim and len(value) else []
        )
        parts = [(slice(row, row + 1),) for row in rows]
        if not all(value[part].cpu().equal(weights.read(name, part).to(value.dtype)) for part in parts):
            yield name


def sources(model: Model, weights: WeightMap, is_random: bool) -> str:
    """How many tensors come from where."""
    tied = {name for group in structure.ties(model) for name in group if name not in weights}
    stored = "initialised by the model" if is_random else "from the checkpoint"
    kinds = Counter(
        stored if name in weights else "tied" if name in tied else "computed by its constructor"
        for name in structure.tensors(model)
        if not lora.is_adapter(name)
    )
    return f"{count(kinds.total(), 'tensor')}: " + ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())


def _has_nan(tensor: torch.Tensor) -> bool:
    # `max` passes NaN on, and needs no second tensor of that size.
    return tensor.is_meta or bool(tensor.numel() and tensor.is_floating_point() and tensor.detach().max().isnan())


def _first_error(found: torch.Tensor | None, expected: torch.Tensor) -> bool:
    if found is None or found.is_meta or found.shape != expected.shape:
        return False
    return torch.allclose(found.cpu().to(expected.dtype), expected.cpu(), rtol=1e-6, atol=0)
