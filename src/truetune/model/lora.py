"""LoRA through peft: which layers get an adapter, and what it starts as."""

import copy
import math
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from truetune.data.order import derive_seed
from truetune.errors import BadInput, brief, did_you_mean, some
from truetune.model import structure
from truetune.model.structure import Model
from truetune.model.substitute import Slot, substituted
from truetune.model.values import Values
from truetune.private import transformers as private_transformers
from truetune.recipe.schema import ALL_LINEAR, Lora


def choose_layers(
    model: Model, lora: Lora, note: Callable[[str], None] = lambda _: None, may_adapt: Callable[[str], bool] = bool
) -> list[str]:
    """The names of the linear layers and of the stacks of experts to adapt, among those that `may_adapt` allows."""
    everything, stacks = structure.linear_layers(model), list(filter(may_adapt, structure.expert_stacks(model)))
    layers = {name: layer for name, layer in everything.items() if may_adapt(name)}
    explicit, broad = set[str](), set[str]()
    for pattern in lora.targets:
        if pattern == ALL_LINEAR:
            broad |= {*stacks, *(name for name, layer in layers.items() if layer is not model.get_output_embeddings())}
        else:
            # Experts multiply the cost, so `down_proj` alone does not mean theirs.
            reached = stacks if "experts" in pattern or pattern.startswith("^") else ()
            found = _matching("lora.targets", pattern, layers, reached, note)
            (broad if pattern[0] in "*^" else explicit).update(found)
    if not explicit | broad:
        raise BadInput(f"lora.targets selects no layer. {_layer_names(layers)}")
    unfit = _unfit(model, [n for n in layers if n in broad], [n for n in stacks if n in broad]) if broad else set()
    # Excluding the head from `all-linear` is a common precaution: it changes nothing, and is no mistake.
    excluded = set().union(*(_matching("lora.exclude", pattern, everything, stacks, note) for pattern in lora.exclude))
    if not explicit | broad - unfit:
        raise BadInput(
            f"lora.targets selects only layers that peft cannot adapt in this model: {some(sorted(unfit), 3)}."
        )
    if not (chosen := (explicit | broad - unfit) - excluded):
        raise BadInput("lora.exclude removes every layer that lora.targets selects.")
    if lost := _lost_on_loading(model, chosen - set(stacks)):
        if named := sorted(lost & explicit):
            raise BadInput(f"lora.targets: peft would rename and then drop the saved adapters of {some(named, 3)}.")
        chosen, unfit = chosen - lost, unfit | lost
    if left_out := sorted({_short(name, chosen) for name in unfit - chosen - excluded}):
        subject = ALL_LINEAR if ALL_LINEAR in lora.targets else "LoRA"
        note(f"{subject} leaves out {some(left_out)}, which peft cannot adapt in this model.")
    if lora.dropout and chosen <= set(stacks):
        raise BadInput("lora.dropout must be 0 when only routed experts are adapted: peft has no dropout for them.")
    if lora.dropout and chosen & set(stacks):
        note("lora.dropout leaves out the adapters of the routed experts: peft has no dropout for them.")
    return [name for name in (*layers, *stacks) if name in chosen]


def add_adapters(model: Model, lora: Lora, layers: Sequence[str]) -> Any:
    """Adapt `layers` in place and freeze everything else. Returns the peft config that does the same."""
    stacks = structure.expert_stacks(model)
    linear = [name for name in layers if name not in stacks]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha and float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout * (lora.dropout_on == "input" and len(linear) == len(layers)),  # or peft refuses it
        target_modules=_shortest_names(model, linear),
        target_parameters=[name for name in layers if name in stacks] or None,
        rank_pattern=_expert_ranks(model, lora, [name for name in layers if name in stacks]),
        fan_in_fan_out=len(linear) == len(layers)
        and all(isinstance(model.get_submodule(name), Conv1D) for name in linear),
    )
    # peft takes a short name such as `up_proj` to mean the routed experts too.
    if stacks and _inject(copy.deepcopy(model), config) != set(layers):
        config.target_modules = set(linear)
    if isinstance(adapted := _inject(model, config), ValueError):
        raise BadInput(f"peft cannot adapt these layers; see lora.targets and lora.exclude. {brief(adapted)}")
    if differing := sorted(adapted ^ set(layers)):
        raise BadInput(f"peft reads lora.targets differently for {some(differing)}. Choose other layers.")
    for layer in adapted_layers(model).values() if lora.dropout else ():
        if not isinstance(layer, ParamWrapper) and lora.dropout_on == "input":
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
        elif not isinstance(layer, ParamWrapper):
            layer.lora_B["default"].dropout = nn.Dropout(lora.dropout)
            layer.lora_B["default"].register_forward_hook(lambda up, _, output: up.dropout(output))
    return config


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def weight_name(name: str, layer: Any) -> str:
    """The plain name of the tensor that an adapted layer updates."""
    return structure.plain_name(f"{name}.{layer.parameter_name if isinstance(layer, ParamWrapper) else 'weight'}")


def adapted_stacks(model: nn.Module) -> list[Any]:
    """The adapters of routed experts."""
    return [layer for layer in adapted_layers(model).values() if isinstance(layer, ParamWrapper)]


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def merged_values(model: Model, values: Values) -> Values:
    """The values of a model without adapters that computes the same: each update is added to its weight in fp32."""
    layers = {weight_name(name, layer): (name, layer) for name, layer in adapted_layers(model).items()}

    def value(wanted: str) -> torch.Tensor:
        if wanted not in layers:
            return values(wanted)
        name, layer = layers[wanted]
        slots = [
            Slot(f"{name}.{side}.weight", getattr(layer, side)["default"], "weight") for side in ("lora_A", "lora_B")
        ]
        if isinstance(layer, ParamWrapper):
            with substituted(slots, lambda key, _: values(key)):
                left, right, scaling = layer.get_delta_factors("default")
            return torch.baddbmm(values(wanted).float(), left.float(), right.float(), alpha=scaling)
        down, up = (values(slot.name).float() for slot in slots)
        left, right = (down.T, up.T) if isinstance(layer.get_base_layer(), Conv1D) else (up, down)
        return torch.addmm(values(wanted).float(), left, right, alpha=layer.scaling["default"])

    return value


def initial_value(name: str, shape: torch.Size, seed: int, init: str = "kaiming", experts: int = 1) -> torch.Tensor:
    """Drawn from a generator of the tensor's own, so that no layout can change it. `kaiming` is what peft does."""
    if name.endswith(".lora_B.weight"):
        return torch.zeros(shape)
    generator, (rows, width) = torch.Generator().manual_seed(derive_seed(seed, "lora", name)), shape
    if init == "xavier":  # as torch counts the fans of [rank, width], or of [experts, width, rank]
        fans = rows + width * (rows // experts if experts > 1 else 1)
        return torch.empty(shape).normal_(0, math.sqrt(2 / fans), generator=generator)
    bound = 1 / math.sqrt(width)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _expert_ranks(model: Model, lora: Lora, stacks: Sequence[str]) -> dict[str, int]:
    """By the ends of their names, as peft's `rank_pattern`."""
    if lora.expert_rank == "same" or not stacks:
        return {}
    if not (chosen := structure.experts_per_token(model.config)) or lora.rank < chosen:
        raise BadInput(
            f"lora.expert_rank divides lora.rank of {lora.rank} by the experts that a token uses, and this model's "
            f"config names {chosen or 'none'}."
        )
    return {re.escape(".".join(name.split(".")[-2:])): lora.rank // chosen for name in stacks}


def _inject(model: Model, config: Any) -> set[str] | ValueError:
    """What peft has adapted, or why it refuses. It gets a copy of the config, since it rewrites that."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about merging and tying, which training does not do
            inject_adapter_in_model(copy.deepcopy(config), model, low_cpu_mem_usage=True)
    except ValueError as error:
        return error
    found = adapted_layers(model).items()
    return {
        weight_name(name, layer) if isinstance(layer, ParamWrapper) else structure.plain_name(name)
        for name, layer in found
    }


def _unfit(model: Model, names: Sequence[str], stacks: Sequence[str]) -> set[str]:
    """Those that do not compute one product, such as some routers, and the kinds that peft refuses."""
    unfit = {name for name in names if not _is_a_product(model.get_submodule(name))}
    examples = {name.rpartition(".")[2]: name for name in names if name not in unfit}

    def is_refused(*targets: str) -> bool:
        return isinstance(_inject(copy.deepcopy(model), LoraConfig(target_modules=list(targets))), ValueError)

    # Experts one above the other are cut apart by the module around them, which peft's wrapper hides them from.
    unfit |= {name for name in stacks if model.get_parameter(name).ndim == 2}
    if stacks and isinstance(
        _inject(copy.deepcopy(model), LoraConfig(target_modules=[], target_parameters=stacks)), ValueError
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
    except Exception:
        return False


def _matching(
    key: str, pattern: str, layers: Collection[str], stacks: Collection[str], note: Callable[[str], None]
) -> set[str]:
    """A glob is for the whole name, or for its end from a dot onwards, and has to match.

    A regular expression is for the whole name of a layer, or of the module that holds a stack.
    """
    if pattern.startswith("^"):
        modules = {name: name for name in layers} | {name: name.rpartition(".")[0] for name in stacks}
        if not (found := {name for name, module in modules.items() if re.fullmatch(pattern, module)}):
            note(f"{key}: {pattern} matches the whole name of no layer.")
        return found
    names = [*layers, *stacks]
    if found := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}:
        return found
    hint = did_you_mean(pattern, [*(name.rpartition(".")[2] for name in names), ALL_LINEAR])
    raise BadInput(f"{key}: {pattern} matches no linear layer of the model.{hint} {_layer_names(names)}")


def _layer_names(layers: Collection[str]) -> str:
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    return f"Its layers end in {some(kinds, 20)}; a whole name is {next(iter(layers), 'missing')}."


def _shortest_names(model: Model, layers: Sequence[str]) -> list[str]:
    """`q_proj` where that means the same as listing them all, since serving tools expect the short form."""
    by_ending: dict[str, set[str]] = {}
    for name, _ in model.named_modules():
        by_ending.setdefault(name.rpartition(".")[2], set()).add(name)
    chosen = set(layers)
    return sorted({ending if by_ending[ending := name.rpartition(".")[2]] <= chosen else name for name in layers})
