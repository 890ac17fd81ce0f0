"""Ways to split a model's layers over the tensor axis: the plan that it declares, and those that its shapes suggest.

None is trusted. The proof takes the first that gives the model's own results.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.model import structure
from truetune.model.structure import Model
from truetune.parallel.layout import HEAD_COUNT, Sizes


@dataclass(frozen=True)
class Split:
    """Of one module, such as a layer's attention. The other fields name what it holds."""

    module: str
    columns: tuple[str, ...] = ()  # linear layers of whose outputs a rank computes a part
    gathered: tuple[str, ...] = ()  # the same, and then every rank gets the whole
    rows: tuple[str, ...] = ()  # linear layers that take a part of their inputs, and whose outputs are added up
    by_head: tuple[str, ...] = ()  # parameters with an entry for each head
    divided: tuple[str, ...] = ()  # numbers by which its code reshapes

    @property
    def linear(self) -> tuple[str, ...]:
        return (*self.columns, *self.gathered, *self.rows)


Way = tuple[Split, ...]  # for all modules of one kind


def ways(model: Model, size: int) -> dict[str, list[Way]]:
    """For each kind of module, best first. The last way leaves it whole. `model` has no adapters."""
    if (layers := structure.layer_list(model)) is None:
        return {}
    declared = {structure.starred(pattern): style for pattern, style in (model.tp_plan or {}).items()}
    heads, width = Sizes.of(model).heads, getattr(model.config.get_text_config(), "hidden_size", None)
    found: dict[str, list[list[Split]]] = {}
    for name, module in model.get_submodule(layers).named_modules(prefix=layers):
        own, inferred = _declared(name, module, declared), _inferred(name, module, width)
        if own or inferred:
            options = [*_variants(own or inferred, module, heads), *_variants(inferred or own, module, heads)]
            options = [split if _divides(split, module, size) else Split(name) for split in options]
            found.setdefault(f"{structure.starred(name)} ({type(module).__name__})", []).append(options)
    result = {}
    for kind, modules in found.items():
        useful = [way for way in zip(*modules, strict=True) if any(split.linear for split in way)]
        result[kind] = [*dict.fromkeys(useful), tuple(Split(options[0].module) for options in modules)]
    return result


def sides(layer: nn.Module) -> tuple[int, int]:
    """Its numbers of outputs and of inputs."""
    first, second = layer.get_parameter("weight").shape
    return (second, first) if isinstance(layer, Conv1D) else (first, second)


def _declared(name: str, module: nn.Module, plan: Mapping[str, str]) -> Split | None:
    def styled(names: Iterator[str] | list[str], *styles: str) -> tuple[str, ...]:
        return tuple(own for own in names if plan.get(structure.starred(f"{name}.{own}")) in styles)

    linear = list(_linear(module))
    split = Split(
        name,
        columns=styled(linear, "colwise"),
        gathered=styled(linear, "colwise_gather_output"),
        rows=styled(linear, "rowwise", "rowwise_split_input"),
        by_head=styled((own for own, _ in module.named_parameters(recurse=False)), "colwise"),
    )
    return split if split.linear else None


def _inferred(name: str, module: nn.Module, width: int | None) -> Split | None:
    """The last linear layer that gives the model's width closes what the others open."""
    linear = {own: sides(layer) for own, layer in _linear(module).items()}
    rows = [own for own, (outputs, _) in linear.items() if outputs == width][-1:]
    columns = [own for own, (_, inputs) in linear.items() if inputs == width and own not in rows]
    return Split(name, columns=tuple(columns), rows=tuple(rows)) if rows and columns else None


def _variants(split: Split | None, module: nn.Module, heads: set[int]) -> list[Split]:
    """Old code reshapes by its own counts of heads, and a fused projection does not fall into heads when it is cut."""
    assert split
    per_head = [name for name, p in module.named_parameters(recurse=False) if p.ndim == 1 and len(p) in heads]
    if split.columns:
        split = replace(split, by_head=tuple(dict.fromkeys((*split.by_head, *per_head))))
    numbers = {name: value for name, value in vars(module).items() if type(value) is int and split.columns}
    widths = {sides(module.get_submodule(name))[0] for name in split.columns}
    counts = tuple(filter(HEAD_COUNT.fullmatch, numbers))
    sizes = tuple(name for name, value in numbers.items() if value in widths and name not in counts)
    gathered = Split(split.module, gathered=(*split.columns, *split.gathered), rows=split.rows)
    return [split, replace(split, divided=counts), replace(split, divided=counts + sizes), gathered]


def _divides(split: Split, module: nn.Module, size: int) -> bool:
    lengths = [sides(module.get_submodule(name))[name in split.rows] for name in split.linear]
    lengths += [len(module.get_parameter(name)) for name in split.by_head]
    lengths += [getattr(module, name) for name in split.divided]
    return not any(length % size for length in lengths)


def _linear(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if isinstance(child, nn.Linear | Conv1D)}
