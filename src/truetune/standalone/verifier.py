"""One visit to an export, from loading it to the files that hold the findings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import add_hook_to_module
from accelerate.utils import align_module_device
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from . import config_changes
from .config_reads import recorded_reads
from .images import process
from .loading import Rounding, fetch_early, input_device, load, placement, stored_types
from .measure import (
    describe_logits,
    describe_tensor,
    describe_tokenizer,
    logits_at,
    stop_ids,
    watched,
)
from .precision import full_precision
from .router_ties import RouterTies
from .stock_attention import bounded_attention


def main(export: Path, probes: Path, out: Path, room: int | None = None, gpu_room: int | None = None) -> None:
    request = json.loads((probes / "probes.json").read_text())
    stored = load_file(probes / "probes.safetensors")
    seeing = request.get("processor")
    images, processed = process(export, seeing, stored) if seeing else ({}, None)
    inputs = [
        (stored[f"input_ids.{n}"], stored[f"positions.{n}"], images.get(n, {})) for n in range(request["samples"])
    ]
    where = placement(request["parameters"], room, gpu_room, out)
    if "max_memory" in where:
        (out / "offloading").touch()
    trust = bool(request["code"])
    model, found, adapter = load(export, trust, request.get("sees", False), where, out)
    found |= describe_model(model, request["base_dtype"], set(request["fp32"])) | {"stored_types": stored_types(export)}
    device = input_device(model)
    fetch_early(model)
    with (
        full_precision(),
        bounded_attention(model),
        watched(model) as sketches,
        RouterTies(request["close_calls"]),
        recorded_reads() as read,
    ):
        logits = logits_at(model, inputs, device)
    changes = config_changes.of_adapter(adapter, request["adapter"]) if adapter and request["adapter"] else []
    changes += config_changes.of_model(model, request["config"], read)
    if logits.shape[-1] == request["vocabulary"]:
        save_file({"log_probabilities": describe_logits(logits, stored["tokens"])}, out / "found.safetensors")

    has_own = (export / "generation_config.json").exists()
    generation = (
        GenerationConfig.from_pretrained(export) if has_own else getattr(model, "generation_config", model.config)
    )
    tokenizer = request["tokenizer"] and AutoTokenizer.from_pretrained(export, trust_remote_code=trust)
    found |= {
        "modules": {name: value.tolist() for name, value in sketches.items()},
        "config_changes": changes,
        "processor": processed,
        "transformers": transformers.__version__,
        "stop_ids": stop_ids(generation),
        "other_stop_ids": stop_ids(model.config.get_text_config(), tokenizer),
        "tokenizer": request["tokenizer"] and describe_tokenizer(tokenizer, request["texts"]),
    }
    (out / "found.json").write_text(json.dumps(found))


def describe_model(model: Any, base_dtype: str | None, fp32: set[str]) -> dict[str, Any]:
    """Also rounds the weights under an adapter to `base_dtype`, except `fp32`, as they were in training."""
    found: dict[str, Any] = {"tensors": {}, "buffers": {}}
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(_plain(name))
    for prefix, module in model.named_modules(remove_duplicate=False):
        narrow = [name for name, _ in module.named_parameters(prefix, recurse=False) if _plain(name) not in fp32]
        narrow = [name.rpartition(".")[2] for name in narrow]
        rounding = base_dtype and ".lora_" not in prefix and Rounding(getattr(torch, base_dtype), narrow)
        with align_module_device(module):
            if rounding:
                rounding.pre_forward(module)
            kinds: dict[str, Callable[..., Any]] = {"tensors": module.named_parameters, "buffers": module.named_buffers}
            for kind, named in kinds.items():
                own = named(prefix, recurse=False, remove_duplicate=False)
                found[kind] |= {_plain(name): describe_tensor(tensor) for name, tensor in own}
        if rounding and any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            add_hook_to_module(module, rounding, append=True)
    return found | {"ties": [group for group in names.values() if len(group) > 1]}


def _plain(name: str) -> str:
    return name.replace(".default.weight", ".weight") if ".lora_" in name else name.replace(".base_layer", "")
