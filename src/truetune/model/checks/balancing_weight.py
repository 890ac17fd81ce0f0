"""Measure the coefficient of the load-balancing loss in a model's own training loss, with one short forward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from truetune.errors import BadInput, one_line
from truetune.model import structure
from truetune.model.checks.dummy_weights import stand_in_values
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.structure import Model
from truetune.private import torch as private_torch
from truetune.private import transformers as private_transformers


def measure_balancing_weight(base: Model, device: torch.device) -> float:
    """Return the coefficient of `aux_loss` in the loss of the meta model `base`, or 0 if it adds none.

    Each model type stores the coefficient under a different config key, and some have the key but never use it.
    So this runs the model with random weights and a cross-entropy of zero, and reads its loss.
    """
    has_router_logits = structure.returns_router_logits(base)
    has_experts = any("expert" in name for name, _ in base.named_parameters())
    if not (has_router_logits or (has_experts and private_transformers.is_remote(base))):
        return 0.0
    try:
        added, aux_loss = _added_loss(base, device)
    except Exception as error:
        private_torch.reraise_if_fatal(error)
        if has_router_logits and has_experts:
            raise _unsupported(f"the model fails to compute it: {one_line(error)}") from None
        return 0.0
    if not added:
        return 0.0
    if not aux_loss:
        raise _unsupported("the model adds it to its loss without returning it as aux_loss")
    if not structure.experts_per_token(base.config):
        raise _unsupported("the config does not say how many experts a token uses")
    weight = float(f"{added / aux_loss:.6g}")  # without the rounding errors of fp32
    if not 0 < weight < math.inf:
        raise _unsupported(f"its weight comes to {weight}")
    return weight


def _added_loss(base: Model, device: torch.device) -> tuple[float, float]:
    """Return what the model adds to the cross-entropy, and its `aux_loss`. Either is 0 where there is none."""
    reference_model = ReferenceModel(base, stand_in_values(base, device), device)
    tokens = torch.arange(3, 11, device=device)[None]
    forked_rng = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with forked_rng, reference_model.running() as model, _WithoutCrossEntropy() as mode:
        output = model.train()(input_ids=tokens, labels=tokens, use_cache=False, return_dict=True)
    loss = getattr(output, "loss", None)
    aux_loss = getattr(output, "aux_loss", None)
    if loss is not None and not mode.was_called:
        raise NotImplementedError("its loss is not torch's cross-entropy")
    return (0.0 if loss is None else float(loss)), (0.0 if aux_loss is None else float(aux_loss))


def _unsupported(cause: str) -> BadInput:
    return BadInput(
        f"The model's config switches on a balancing loss that truetune cannot train: {cause}. "
        "Set train.balancing_loss to 0 to train without it."
    )


class _WithoutCrossEntropy(TorchFunctionMode):
    """Makes `cross_entropy` return zero, and records whether it was called."""

    was_called = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not functional.cross_entropy:
            return result
        self.was_called = True
        return torch.zeros_like(result)
