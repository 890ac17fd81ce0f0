"""The plain loop, which every layout must equal: stock transformers and peft, one sample at a time."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch.nn import functional
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from truetune.data.samples import Sample
from truetune.model import structure
from truetune.model.forward.balance import Balance
from truetune.standalone.loading import pretrained, without_progress_bars


def load(
    folder: Path,
    trust_remote_code: bool,
    takes_images: bool,
    adapter_config: Any,
    adapters: Mapping[str, torch.Tensor],
    device: torch.device,
) -> Any:
    """Load the model in `folder` with stock transformers, in eval mode.

    With an `adapter_config`, add these LoRA weights.
    """
    with without_progress_bars():
        model = pretrained(folder, trust_remote_code, takes_images=takes_images)
    if adapter_config:
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(model, copy.deepcopy(adapter_config)).get_base_model()
        for name, parameter in _trainable_parameters(model).items():
            parameter.data.copy_(adapters[name])
    return model.to(device).eval()


def gradients(model: Any, samples: Sequence[Sample], balance: Balance | None) -> dict[str, torch.Tensor]:
    """Return each trainable parameter's gradient of the mean loss per target, on the CPU."""
    model.zero_grad()
    targets = sum(sample.targets for sample in samples)
    for sample in samples:
        input_ids = torch.tensor(sample.input_ids, device=model.device).long()
        labels = torch.tensor(sample.labels, device=model.device).long()
        images = {key: value.to(model.device) for key, value in sample.image_inputs().items()}
        options = {"output_router_logits": True} if balance else {}
        output = model(input_ids=input_ids[None], use_cache=False, return_dict=True, **images, **options)
        # In fp32, the CPU's softmax over a real vocabulary is less exact than what is being checked.
        loss = functional.cross_entropy(output.logits[0, :-1].double(), labels[1:], reduction="sum")
        if balance:
            routers = tuple(logits.reshape(len(sample), -1) for logits in output.router_logits)
            balancing_loss = load_balancing_loss_func(routers, routers[0].shape[1], balance.chosen)
            loss += balance.weight * sample.targets * balancing_loss
        if loss.requires_grad:  # false if only the vision parts are trained and the sample has no image
            (loss / targets).backward()
    return {
        name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu()
        for name, p in _trainable_parameters(model).items()
    }


def _trainable_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {structure.plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
