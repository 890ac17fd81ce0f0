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

_MAX_NAN_FILL_ELEMENTS = 1 << 20  # anything larger is a weight, whose memory should stay untouched
_HUGE_ELEMENTS = 1 << 30  # anything larger is made on the meta device: a stack of experts may not even be allocatable
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)


def meta_model(config: Any, model_class: Any = None) -> Model:
    """Build the model in fp32 with its parameters on the meta device.

    `model_class` is for a model with images or remote code. Buffers stay real: most are in no checkpoint, so the
    constructor is their only source.
    """
    model, used_rng = _build(config, model_class, seed=0)
    constants = structure.constants(model)
    if unset := [name for name, value in constants.items() if value.is_meta or value.isnan().any()]:
        raise BadInput(
            f"No checkpoint contains {join_names(unset)}, and the model's constructor leaves them unwritten or takes "
            "them from weights that are not loaded yet. truetune does not train on values of unknown origin."
        )
    if used_rng and constants:
        with_other_seed = structure.constants(_build(config, model_class, seed=1)[0])
        if random_names := [name for name, value in constants.items() if not value.equal(with_other_seed[name])]:
            raise BadInput(
                f"No checkpoint contains {join_names(random_names)}, and the model's constructor draws them at random. "
                "Every load would give another model."
            )
    return model


def _build(config: Any, model_class: Any, seed: int) -> tuple[Model, bool]:
    """Return a meta model that was built under `seed`, and whether its constructor drew random numbers."""
    config = copy.deepcopy(config)
    with torch.random.fork_rng([]):
        rng_state = torch.default_generator.manual_seed(seed).get_state()
        try:
            with weightless(), _FillEmptyWithNaN(), without_hub_kernels():
                if model_class:
                    model = private_transformers.from_config(model_class, config)
                else:
                    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        except Exception as error:
            cause = one_line(error).partition(" Model type should be")[0]
            raise BadInput(f"Cannot build a causal language model of type {config.model_type}: {cause}") from error
        used_rng = not torch.get_rng_state().equal(rng_state)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # so that a constant which shares its memory is noticed
            parameter.detach().fill_(math.nan)
    drop_weights(model)
    keep_soft_cap(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # a constructor may ask for the config's dtype
            parameter.data = parameter.data.float()
    return model, used_rng


class _FillEmptyWithNaN(TorchFunctionMode):
    """Fills small uninitialised tensors with NaN, so that one which is never written is noticed."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:
            on_meta = function(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() > _HUGE_ELEMENTS:
                return on_meta
        result = function(*args, **kwargs)
        is_uninitialised = function in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and not result.is_meta
        if is_uninitialised and result.is_floating_point() and result.numel() <= _MAX_NAN_FILL_ELEMENTS:
            result.detach().fill_(math.nan)
        return result
