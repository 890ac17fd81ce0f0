"""The loop that every layout has to equal: transformers and peft as they come, one sample at a time."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM, logging

from truetune.data.samples import Sample


def load(folder: Path, adapter_config: Any, adapters: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    if had_bars:
        logging.enable_progress_bar()
    if adapter_config:
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(model, copy.deepcopy(adapter_config)).get_base_model()
        for name, parameter in _trained(model).items():
            parameter.data.copy_(adapters[name])
    return model.to(device).eval()


def gradients(model: Any, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    """Of the mean loss of a target, on the host."""
    model.zero_grad()
    targets = sum(sample.targets for sample in samples)
    for sample in samples:
        input_ids, labels = (torch.tensor(ids, device=model.device).long() for ids in (sample.input_ids, sample.labels))
        logits = model(input_ids=input_ids[None], use_cache=False).logits[0]
        (functional.cross_entropy(logits[:-1].float(), labels[1:], reduction="sum") / targets).backward()
    return {name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu() for name, p in _trained(model).items()}


def _trained(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name.replace(".default.", "."): p for name, p in model.named_parameters() if p.requires_grad}
