"""Lists candidate tensor-parallel splits of a model's layers: from its `tp_plan`, and inferred from its shapes.

No candidate is trusted. `plan_check.py` takes the first one that reproduces the unsplit model's losses.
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
    """How to split one module, such as a layer's attention. The fields after `module` name its attributes."""

    module: str
    columns: tuple[str, ...] = ()  # column-parallel linear layers: a rank computes a slice of the outputs
    gathered: tuple[str, ...] = ()  # the same, followed by an all-gather of the outputs
    rows: tuple[str, ...] = ()  # row-parallel linear layers: a rank reads a slice of the inputs, and outputs are summed
    by_head: tuple[str, ...] = ()  # parameters with one entry for each head
    divided: tuple[str, ...] = ()  # integers that the module reshapes by, to be divided by the number of ranks

    @property
    def linear(self) -> tuple[str, ...]:
        """Return the names of all linear layers that are split. There are none if the module stays unsplit."""
        return (*self.columns, *self.gathered, *self.rows)


Candidate = tuple[Split, ...]  # one split for each module of a kind, such as every layer's attention


def candidate_splits(model: Model, size: int) -> dict[str, list[Candidate]]:
    """Return the candidates for each kind of module on `size` ranks, best first. The last one splits nothing.

    `model` must not have LoRA adapters.
    """
    layers = structure.layer_list(model)
    if layers is None:
        return {}
    tp_plan = {structure.with_layer_wildcards(pattern): style for pattern, style in (model.tp_plan or {}).items()}
    heads = Sizes.of(model).heads
    width = getattr(model.config.get_text_config(), "hidden_size", None)

    options_by_kind: dict[str, list[list[Split]]] = {}  # for each kind, the options of each of its modules
    for name, module in model.get_submodule(layers).named_modules(prefix=layers):
        declared = _declared(name, module, tp_plan)
        inferred = _inferred(name, module, width)
        if declared or inferred:
            # Either one stands in for the other, so that all modules have the same number of options.
            options = _variants(declared or inferred, module, heads) + _variants(inferred or declared, module, heads)
            options = [split if _divides(split, module, size) else Split(name) for split in options]
            kind = f"{structure.with_layer_wildcards(name)} ({type(module).__name__})"
            options_by_kind.setdefault(kind, []).append(options)

    candidates = {}
    for kind, module_options in options_by_kind.items():
        useful = [splits for splits in zip(*module_options, strict=True) if any(split.linear for split in splits)]
        unsplit = tuple(Split(options[0].module) for options in module_options)
        candidates[kind] = [*dict.fromkeys(useful), unsplit]
    return candidates


def _features(layer: nn.Module) -> tuple[int, int]:
    """Return a linear layer's numbers of output and input features."""
    first, second = layer.get_parameter("weight").shape
    return (second, first) if isinstance(layer, Conv1D) else (first, second)


def _declared(name: str, module: nn.Module, plan: Mapping[str, str]) -> Split | None:
    """Return the split that the model's `tp_plan` declares for this module's own layers, if any."""

    def with_style(names: Iterator[str] | list[str], *styles: str) -> tuple[str, ...]:
        return tuple(child for child in names if plan.get(structure.with_layer_wildcards(f"{name}.{child}")) in styles)

    linear = list(_linear_children(module))
    split = Split(
        name,
        columns=with_style(linear, "colwise"),
        gathered=with_style(linear, "colwise_gather_output"),
        rows=with_style(linear, "rowwise", "rowwise_split_input"),
        by_head=with_style((child for child, _ in module.named_parameters(recurse=False)), "colwise"),
    )
    return split if split.linear else None


def _inferred(name: str, module: nn.Module, width: int | None) -> Split | None:
    """Guess a split from the shapes, given the model's hidden size `width`.

    The last linear layer with `width` outputs is row-parallel, and the others with `width` inputs are column-parallel.
    """
    linear = {child: _features(layer) for child, layer in _linear_children(module).items()}
    rows = [child for child, (outputs, _) in linear.items() if outputs == width][-1:]
    columns = [child for child, (_, inputs) in linear.items() if inputs == width and child not in rows]
    return Split(name, columns=tuple(columns), rows=tuple(rows)) if rows and columns else None


def _variants(split: Split | None, module: nn.Module, heads: set[int]) -> list[Split]:
    """Return four variants of a split, best first.

    Older modeling code reshapes by its own head counts and sizes, so two variants divide those. A slice of a fused
    projection does not consist of complete heads, so the last variant gathers the outputs.
    """
    assert split
    per_head = [name for name, p in module.named_parameters(recurse=False) if p.ndim == 1 and len(p) in heads]
    if split.columns:
        split = replace(split, by_head=tuple(dict.fromkeys((*split.by_head, *per_head))))
    numbers = {name: value for name, value in vars(module).items() if type(value) is int and split.columns}
    widths = {_features(module.get_submodule(name))[0] for name in split.columns}
    counts = tuple(filter(HEAD_COUNT.fullmatch, numbers))
    sizes = tuple(name for name, value in numbers.items() if value in widths and name not in counts)
    gathered = Split(split.module, gathered=(*split.columns, *split.gathered), rows=split.rows)
    return [split, replace(split, divided=counts), replace(split, divided=counts + sizes), gathered]


def _divides(split: Split, module: nn.Module, size: int) -> bool:
    """Return whether `size` divides every dimension and integer that the split divides."""
    lengths = []
    for name in split.linear:
        outputs, inputs = _features(module.get_submodule(name))
        lengths.append(inputs if name in split.rows else outputs)
    lengths += [len(module.get_parameter(name)) for name in split.by_head]
    lengths += [getattr(module, name) for name in split.divided]
    return not any(length % size for length in lengths)


def _linear_children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if isinstance(child, nn.Linear | Conv1D)}
