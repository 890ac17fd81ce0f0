"""Building a model without its weights."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from truetune.errors import BadInput, join_names, one_line
from truetune.model import structure
from truetune.model.loading.remote.shipped.modeling_compat import drop_weights, weightless
from truetune.model.structure import Model
from truetune.private import transformers as private_transformers
from truetune.standalone.loading import keep_soft_cap, without_hub_kernels

_MARKED_ELEMENTS = 1 << 20  # anything larger is a weight, whose memory should stay untouched
_HUGE_ELEMENTS = 1 << 30  # a stack of experts can be larger than all the memory that a machine would promise
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)


def meta_model(config: Any, model_class: Any = None) -> Model:
    """The model in fp32 with its parameters on the meta device. `model_class` is for one with images or its own code.

    Buffers stay real. Most are in no checkpoint, so what the constructor computes is their only source.
    """
    model, has_drawn = _build(config, model_class, seed=0)
    constants = structure.constants(model)
    if blank := [name for name, value in constants.items() if value.is_meta or value.isnan().any()]:
        raise BadInput(
            f"No checkpoint holds {join_names(blank)}, and the model's constructor leaves them unwritten or takes them "
            "from weights that are not loaded yet. truetune does not train on values of unknown origin."
        )
    if has_drawn and constants:
        again = structure.constants(_build(config, model_class, seed=1)[0])
        if drawn := [name for name, value in constants.items() if not value.equal(again[name])]:
            raise BadInput(
                f"No checkpoint holds {join_names(drawn)}, and the model's constructor draws them at random. "
                "Every load would give another model."
            )
    return model


def _build(config: Any, model_class: Any, seed: int) -> tuple[Model, bool]:
    """Also whether the constructor drew random numbers."""
    config = copy.deepcopy(config)
    with torch.random.fork_rng([]):
        before = torch.default_generator.manual_seed(seed).get_state()
        try:
            with weightless(), _Marked(), without_hub_kernels():
                if model_class:
                    model = private_transformers.from_config(model_class, config)
                else:
                    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        except Exception as error:
            cause = one_line(error).partition(" Model type should be")[0]
            raise BadInput(f"Cannot build a causal language model of type {config.model_type}: {cause}") from error
        has_drawn = not torch.get_rng_state().equal(before)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # so that a constant which shares its memory is noticed
            parameter.detach().fill_(math.nan)
    drop_weights(model)
    keep_soft_cap(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # a constructor may ask for the config's type
            parameter.data = parameter.data.float()
    return model, has_drawn


class _Marked(TorchFunctionMode):
    """Fresh memory holds NaN, so that what nobody writes is noticed."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES and (bare := function(*args, **kwargs | {"device": "meta"})).numel() > _HUGE_ELEMENTS:
            return bare
        result = function(*args, **kwargs)
        is_fresh = function in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and not result.is_meta
        if is_fresh and result.is_floating_point() and result.numel() <= _MARKED_ELEMENTS:
            result.detach().fill_(math.nan)
        return result
