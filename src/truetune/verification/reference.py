"""What an export is meant to be and to compute, stored so that any copy of it can be judged."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load, save

from truetune.checkpoint import upgrade
from truetune.checkpoint.run import is_intact, read_versioned, sealed
from truetune.data.images.vision_processor import VisionProcessor
from truetune.errors import BadInput
from truetune.model import structure
from truetune.model.checks.reference_model import ReferenceModel
from truetune.standalone import images, measure
from truetune.standalone.router_ties import RouterTies
from truetune.verification.checks import Check, divergence
from truetune.verification.recording import Inputs, logits_of

FORMAT = 1
LIKELIEST = 255  # tokens kept apart at one position


@dataclass(frozen=True)
class Rounding:
    """What the type of a whole model costs."""

    dtype: str  # that of most of its values
    survives: float  # the share of the change that training made in the outputs
    rejected: dict[str, float] = field(default_factory=dict)  # that share for each narrower type that `auto` tried
    overflows_fp16: bool = False  # whether `auto` passed over fp16 for the size of the activations


@dataclass(frozen=True)
class Exported:
    """How the export differs from the values that it is made of, and what comes with it."""

    types: Mapping[str, torch.dtype] = field(default_factory=dict)  # of the tensors that are rounded on the way out
    config: Mapping[str, Any] = field(default_factory=dict)  # the config.json of a whole model
    base_dtype: torch.dtype | None = None  # to which the weights that it refers to were rounded for training
    adapter_config: Any = None
    base: str | None = None  # an adapter's
    rounding: Rounding | None = None  # of a whole model
    validation_loss: float | None = None  # the export's own
    tokenizer: Any = None
    stop_ids: Sequence[int] = ()
    fp32: Sequence[str] = ()  # the tensors that are never rounded
    stored_fp32: Sequence[str] = ()  # their names in a whole model's files
    code: Mapping[str, str] = field(default_factory=dict)  # the digest of each of the model's own modules, if they run
    vision_processor: VisionProcessor | None = None
    template: str | None = None  # the chat template, if it is not the model's own
    has_processor: bool = True  # or else the stranger takes the one of training


def record(
    folder: Path | None, reference_model: ReferenceModel, inputs: Inputs, exported: Exported, checks: Sequence[Check]
) -> None:
    """Every rank calls; `folder` is None on all but the leader. `checks` have been made already, and are kept."""

    def run(close_calls: Any = None) -> tuple[torch.Tensor, dict[str, torch.Tensor], Any]:
        with (
            reference_model.running(exported.types) as model,
            measure.watched(model) as sketches,
            RouterTies(close_calls) as calls,
        ):
            return measure.logits_at(model, inputs, reference_model.device), sketches, calls.seen

    logits, sketches, close_calls = run()
    with reference_model.noisy(torch.float32):
        disturbed, disturbed_sketches, _ = run(close_calls)
    is_rounded = any(kind != torch.float32 for kind in exported.types.values())
    trained = logits_of(reference_model, inputs) if is_rounded else logits
    tensors = _describe_tensors(reference_model, exported, folder is not None)
    if folder is None:
        return

    tokens = logits.topk(min(LIKELIEST, logits.shape[-1] - 1)).indices.cpu()
    expected = measure.describe_logits(logits, tokens)
    arrays = {
        "tokens": tokens,
        "log_probabilities": expected,
        "noise": divergence(expected, measure.describe_logits(disturbed, tokens)),
        "rounding": divergence(measure.describe_logits(trained, tokens), expected),
    }
    for number, probe in enumerate(inputs):
        arrays |= {f"input_ids.{number}": probe.input_ids, f"positions.{number}": probe.positions}
        shown = probe.pictures.images() if probe.pictures else ()
        arrays |= {f"image.{number}.{n}": _as_png(image) for n, image in enumerate(shown)}
    (folder / "probes.safetensors").write_bytes(stored := save(arrays))

    tokenizer, adapter = exported.tokenizer, exported.adapter_config
    texts = [] if tokenizer is None else [tokenizer.decode(probe.input_ids[-512:]) for probe in inputs]
    description = {
        "format": FORMAT,
        "samples": len(inputs),
        "parameters": sum(parameter.numel() for parameter in reference_model.model.parameters()),
        "vocabulary": logits.shape[-1],
        "transformers": transformers.__version__,
        "base_dtype": exported.base_dtype and type_name(exported.base_dtype),
        "declared_type": exported.config.get("dtype") or exported.config.get("torch_dtype"),
        "architectures": exported.config.get("architectures"),
        "base": exported.base,
        "fp32": list(exported.fp32),
        "stored_fp32": list(exported.stored_fp32),
        "code": dict(exported.code),
        "arrays": hashlib.sha256(stored).hexdigest(),
        "own_stop_ids": measure.stop_ids(reference_model.model.config.get_text_config(), tokenizer),
        "checks": [asdict(check) for check in checks],
        "close_calls": close_calls,
        "modules": {
            name: {"sketch": value.tolist(), "noise": (disturbed_sketches.get(name, value) - value).norm().item()}
            for name, value in sketches.items()
        },
        "config": measure.describe_settings(reference_model.model.config.to_dict()),
        "adapter": measure.describe_settings(adapter.to_dict()) if adapter else {},
        "ties": structure.ties(reference_model.model),
        "stop_ids": list(exported.stop_ids),
        "sees": exported.vision_processor is not None,
        "processor": _describe_processor(inputs, exported),
        "texts": texts,
        "validation_loss": exported.validation_loss,
        **(asdict(exported.rounding) if exported.rounding else {"survives": None}),
        "tokenizer": None if tokenizer is None else measure.describe_tokenizer(tokenizer, texts),
    }
    (folder / "probes.json").write_text(json.dumps(sealed(description | tensors)))


def read(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the description and the tensors that `record` wrote. Raises BadInput if either file is damaged."""
    description = read_versioned(folder / "probes.json", FORMAT)
    arrays = folder / "probes.safetensors"
    stored = arrays.read_bytes() if arrays.is_file() else b""
    if not is_intact(description) or hashlib.sha256(stored).hexdigest() != description["arrays"]:
        raise BadInput(f"{folder} is damaged. Remove it and run the training command, which exports again.")
    return upgrade.reference(description), load(stored)


def _as_png(image: Any) -> torch.Tensor:
    image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _describe_processor(inputs: Inputs, exported: Exported) -> dict[str, Any] | None:
    if not (exported.vision_processor and any(probe.pictures for probe in inputs)):
        return None
    processor, seeing = (
        exported.vision_processor.processor,
        {n: probe for n, probe in enumerate(inputs) if probe.pictures},
    )
    return {
        "folder": None if exported.has_processor else str(exported.vision_processor.folder),
        "is_pil": type(processor.image_processor).__name__.endswith("Pil"),
        "samples": {str(n): [own.text, len(own.files)] for n, probe in seeing.items() if (own := probe.pictures)},
        "inputs": {str(n): measure.describe_image_inputs(probe.images) for n, probe in seeing.items()},
        "settings": images.settings(processor),
        "template": exported.template or processor.chat_template,
    }


def _describe_tensors(reference_model: ReferenceModel, exported: Exported, is_rank_zero: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"tensors": {}, "buffers": {}}
    buffers = {structure.plain_name(name) for name, _ in reference_model.model.named_buffers(remove_duplicate=False)}
    for name in structure.tensors(reference_model.model):
        value = reference_model.values(name)
        if not is_rank_zero:
            continue
        # The buffers that are in no file come from the model's code, and so only help to find a cause.
        kind = "buffers" if name in buffers and name not in exported.types else "tensors"
        found[kind][name] = measure.describe_tensor(value.to(exported.types.get(name, value.dtype)))
    return found


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
