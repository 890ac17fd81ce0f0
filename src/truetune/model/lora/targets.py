"""Which layers get an adapter."""

import copy
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.errors import BadInput, did_you_mean, join_names
from truetune.model import structure
from truetune.model.lora.lora import inject
from truetune.model.structure import Model
from truetune.private import torch as private_torch
from truetune.private import transformers as private_transformers
from truetune.recipe.schema import ALL_LINEAR, Lora, Recipe


def choose_layers(
    model: Model, lora: Lora, note: Callable[[str], None] = lambda _: None, may_adapt: Callable[[str], bool] = bool
) -> list[str]:
    """The names of the linear layers and of the stacks of experts to adapt, among those that `may_adapt` allows."""
    everything, stacks = structure.linear_layers(model), list(filter(may_adapt, structure.expert_stacks(model)))
    layers = {name: layer for name, layer in everything.items() if may_adapt(name)}
    explicit, broad = set[str](), set[str]()
    matches: dict[str, set[str]] = {}
    for pattern in lora.targets:
        if pattern == ALL_LINEAR:
            broad |= {*stacks, *(name for name, layer in layers.items() if layer is not model.get_output_embeddings())}
            continue
        # Experts multiply the cost, so `down_proj` alone does not mean theirs.
        reached = stacks if "experts" in pattern or pattern.startswith("^") else ()
        matches[pattern] = _matching(pattern, layers, reached)
        (broad if pattern[0] in "*^" else explicit).update(matches[pattern])
        if matches[pattern]:
            continue
        if _matching(pattern, everything, ()) and pattern not in lora.optional:
            raise BadInput(f"lora.targets: {pattern} matches only layers of parts that `vision` does not adapt.")
        _unmatched("lora.targets", pattern, [*layers, *reached], lora, note)
    if not explicit | broad:
        raise BadInput(f"lora.targets selects no layer. {_layer_names(layers)}")
    unfit = _unfit(model, [n for n in layers if n in broad], [n for n in stacks if n in broad]) if broad else set()
    excluded = set[str]()
    for pattern in lora.exclude:
        # Excluding the head from `all-linear` is a common precaution: it changes nothing, and is no mistake.
        found = _matching(pattern, everything, structure.expert_stacks(model))
        if not found:
            _unmatched("lora.exclude", pattern, [*everything, *stacks], lora, note)
        excluded |= found
    if not explicit | broad - unfit:
        raise BadInput(
            f"lora.targets selects only layers that peft cannot adapt in this model: {join_names(sorted(unfit), 3)}."
        )
    if not (chosen := (explicit | broad - unfit) - excluded):
        raise BadInput("lora.exclude removes every layer that lora.targets selects.")
    if lost := _lost_on_loading(model, chosen - set(stacks)):
        if named := sorted(lost & explicit):
            raise BadInput(
                f"lora.targets: peft would rename and then drop the saved adapters of {join_names(named, 3)}."
            )
        chosen, unfit = chosen - lost, unfit | lost
    for pattern, found in matches.items():
        if found and found <= unfit - chosen and pattern not in lora.optional:
            raise BadInput(f"lora.targets: {pattern} matches only layers that peft cannot adapt in this model.")
    if left_out := sorted({_short(name, chosen) for name in unfit - chosen - excluded}):
        subject = ALL_LINEAR if ALL_LINEAR in lora.targets else "LoRA"
        note(f"{subject} leaves out {join_names(left_out)}, which peft cannot adapt in this model.")
    if lora.dropout and chosen <= set(stacks):
        raise BadInput("lora.dropout must be 0 when only routed experts are adapted: peft has no dropout for them.")
    if lora.dropout and chosen & set(stacks):
        note("lora.dropout leaves out the adapters of the routed experts: peft has no dropout for them.")
    return [name for name in (*layers, *stacks) if name in chosen]


def accepted_patterns(recipe: Recipe, earlier: Recipe | None) -> dict[str, list[str]]:
    """Return lora.optional with the patterns that the run was already trained with, so that it can always go on."""
    if not (recipe.lora and earlier and earlier.lora):
        return {}
    names = [name for name in ("targets", "exclude") if getattr(recipe.lora, name) == getattr(earlier.lora, name)]
    patterns = [pattern for name in names for pattern in getattr(recipe.lora, name) if pattern[0] in "*^"]
    return {"lora.optional": list(dict.fromkeys([*recipe.lora.optional, *patterns]))}


def _matching(pattern: str, layers: Collection[str], stacks: Collection[str]) -> set[str]:
    """A glob is for the whole name, or for its end from a dot onwards.

    A regular expression is for the whole name of a layer, or of the module that holds a stack.
    """
    if pattern.startswith("^"):
        modules = {name: name for name in layers} | {name: name.rpartition(".")[0] for name in stacks}
        return {name for name, module in modules.items() if re.fullmatch(pattern, module)}
    return {name for name in (*layers, *stacks) if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}


def _unmatched(key: str, pattern: str, names: Collection[str], lora: Lora, note: Callable[[str], None]) -> None:
    """Refuse a pattern that matches nothing, unless the recipe says that it may."""
    if pattern in lora.optional:
        note(f"{key}: {pattern} matches the whole name of no layer.")
        return
    if pattern.startswith("^"):
        hint = " A regular expression has to match the whole name."
    elif re.search(r"\.\*|[\\|($]", pattern) and not pattern.startswith("*"):
        hint = " If it is a regular expression, it has to begin with ^."
    else:
        endings = [name.rpartition(".")[2] for name in names]
        hint = did_you_mean(pattern, [*endings, ALL_LINEAR] if key == "lora.targets" else endings)
    raise BadInput(f"{key}: {pattern} matches no linear layer of the model.{hint} {_layer_names(names)}")


def _layer_names(layers: Collection[str]) -> str:
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    return f"Its layers end in {join_names(kinds, 20)}; a whole name is {next(iter(layers), 'missing')}."


def _unfit(model: Model, names: Sequence[str], stacks: Sequence[str]) -> set[str]:
    """Those that do not compute one product, such as some routers, and the kinds that peft refuses."""
    unfit = {name for name in names if not _is_a_product(model.get_submodule(name))}
    examples = {name.rpartition(".")[2]: name for name in names if name not in unfit}

    def is_refused(*targets: str) -> bool:
        return isinstance(inject(copy.deepcopy(model), LoraConfig(target_modules=list(targets))), ValueError)

    # Experts one above the other are cut apart by the module around them, which peft's wrapper hides them from.
    unfit |= {name for name in stacks if model.get_parameter(name).ndim == 2}
    if stacks and isinstance(
        inject(copy.deepcopy(model), LoraConfig(target_modules=[], target_parameters=stacks)), ValueError
    ):
        unfit |= set(stacks)
    if examples and is_refused(*examples.values()):
        refused = {ending for ending, name in examples.items() if is_refused(name)}
        unfit |= {name for name in names if name.rpartition(".")[2] in refused}
    return unfit


def _lost_on_loading(model: Model, names: Collection[str]) -> set[str]:
    """peft runs an adapter's keys through the model's table of old names, which may also match a new one."""
    if not private_transformers.renames_keys(model) or not names:
        return set()
    keys = {f"base_model.model.{name}.lora_A": name for name in names}
    try:
        with warnings.catch_warnings(action="ignore"):
            config = LoraConfig(r=1, target_modules=list(names))
            adapted = get_peft_model(copy.deepcopy(model), config, low_cpu_mem_usage=True)
            state = {f"{key}.weight": adapted.get_parameter(f"{key}.default.weight").detach() for key in keys}
            missing = set_peft_model_state_dict(adapted, state, low_cpu_mem_usage=True).missing_keys
    except (ValueError, AttributeError):  # `add_adapters` says why it refuses them
        return set()
    return {name for key, name in keys.items() if f"{key}.default.weight" in missing}


def _short(name: str, others: Collection[str]) -> str:
    """Its last word, or two if some of the others end alike."""
    words = name.split(".")
    return ".".join(words[-2:] if any(other.endswith(f".{words[-1]}") for other in others) else words[-1:])


def _is_a_product(layer: Any) -> bool:
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    try:
        return layer(layer.weight.new_zeros(1, 3, layer.weight.shape[1])).shape == (1, 3, len(layer.weight))
    except Exception as error:
        private_torch.reraise_if_fatal(error)
        return False
