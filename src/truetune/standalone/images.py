"""The probes' images through the export's own processor."""

import io
from pathlib import Path
from typing import Any

import torch

from .loading import load_processor
from .measure import describe_image_inputs

Tensors = dict[str, torch.Tensor]


def process(export: Path, request: dict[str, Any], stored: Tensors) -> tuple[dict[int, Tensors], dict[str, Any]]:
    """The image inputs by sample, and the findings. A sample whose tokens come out differently is left out."""
    from PIL import Image

    # Resizing differs in the last bit between Pillow and torchvision.
    processor = load_processor(Path(request["folder"] or export), **({"backend": "pil"} if request["is_pil"] else {}))
    inputs, described = {}, {}
    for number, (text, count) in request["samples"].items():
        images = [Image.open(io.BytesIO(stored[f"image.{number}.{n}"].numpy().tobytes())) for n in range(count)]
        start = processor.tokenizer.bos_token
        opens = not (start and text.startswith(start))  # as `apply_chat_template` decides it
        found = dict(processor(text=[text], images=[images], add_special_tokens=opens, return_tensors="pt"))
        ids, tokens = found["input_ids"][0], stored[f"input_ids.{number}"]
        if ids[: len(tokens)].equal(tokens[: len(ids)]):
            places = torch.arange(len(tokens)).clamp(max=len(ids) - 1)
            own = {
                k: torch.as_tensor(v) for k, v in found.items() if k not in ("input_ids", "attention_mask", "labels")
            }
            maybe = own.keys() - set(processor.image_processor.model_input_names)
            inputs[int(number)] = own | {k: own[k][:, places] for k in maybe if own[k].shape[:2] == (1, len(ids))}
            described[number] = describe_image_inputs(inputs[int(number)])
    return inputs, {"inputs": described, "settings": settings(processor), "template": processor.chat_template}


def settings(processor: Any) -> dict[str, str]:
    return {key: str(value) for key, value in processor.image_processor.to_dict().items()}
