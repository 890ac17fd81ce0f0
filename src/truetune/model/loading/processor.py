"""An image-text model's processor, with the recipe's options written into its files."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from truetune.data.images.files import silence_pillow
from truetune.data.images.vision_processor import VisionProcessor
from truetune.errors import BadInput, did_you_mean, one_line
from truetune.model.loading.altered import merged
from truetune.model.loading.remote.staging import stage
from truetune.model.loading.source import Source
from truetune.recipe.schema import Vision

Loader = Callable[[Path], Any]
_WHOLE, _IMAGES = "processor_config.json", "preprocessor_config.json"


def takes_images(source: Source, config: Any) -> bool:
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return is_known and hasattr(config, "vision_config") and any(source.file(name) for name in (_WHOLE, _IMAGES))


def with_vision_processor(
    source: Source, config: Any, tokenizer: Any, options: Vision, loader: Loader
) -> tuple[Source, VisionProcessor]:
    """The source then has the options, and so has the export."""
    if options.processor:
        edited = _edited(source, _load(loader, _folder(source, tokenizer)), options.processor)
        files = stage({name: json.dumps(content, indent=2).encode() for name, content in edited.items()}).files
        source = replace(source, overlay={**source.overlay, **files})
        _require_effective(_load(loader, _folder(source, tokenizer)), options.processor)
    folder = _folder(source, tokenizer)
    template = source.read_json("chat_template.json").get("chat_template")
    return source, VisionProcessor(partial(_load, loader, folder), folder, config, template, options.fetch)


def _folder(source: Source, tokenizer: Any) -> Path:
    files = source.companions(tokenizer) | {"config.json": source.file("config.json")}
    return stage({name: path.read_bytes() for name, path in files.items() if path}).folder


def _load(loader: Loader, folder: Path) -> Any:
    if find_spec("PIL") is None:
        raise BadInput("Images need Pillow. Install it with `pip install 'truetune[vision]'`, or `pip install pillow`.")
    silence_pillow()
    try:
        return loader(folder)
    except Exception as error:
        raise BadInput(f"Cannot load the model's processor: {one_line(error)}") from None


def _edited(source: Source, processor: Any, changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A key belongs to the image processor, or else to the processor around it."""
    inner = {
        *processor.image_processor.to_dict(),
        *getattr(processor.image_processor.valid_kwargs, "__annotations__", ()),
    }
    outer = {key for key, value in processor.to_dict().items() if not isinstance(value, dict)}
    known = sorted(key for key in inner | outer if not key.endswith(("_type", "_class")) and key[0] != "_")
    for key in (key for key in changes if key not in known):
        hint = did_you_mean(key, known) or f" It has {', '.join(known)}."
        raise BadInput(f"vision.processor: the processor of {source.name} has no {key}.{hint}")
    of_images = {key: value for key, value in changes.items() if key in inner}
    if "size" in of_images:  # an older spelling, which would win
        of_images = {key: None for key in ("min_pixels", "max_pixels") if key in inner} | of_images
    whole = merged(source.read_json(_WHOLE), {key: value for key, value in changes.items() if key in outer})
    if isinstance(whole.get("image_processor"), dict):
        whole = merged(whole, {"image_processor": of_images})
    images = source.read_json(_IMAGES) and merged(source.read_json(_IMAGES), of_images)
    return {name: content for name, content in {_WHOLE: whole, _IMAGES: images}.items() if content}


def _require_effective(processor: Any, changes: dict[str, Any]) -> None:
    """Some processors overrule their files in every call. A setting that is given in the call as well shows that."""
    from PIL import Image

    image, settings = Image.linear_gradient("L").resize((1500, 600)).convert("RGB"), processor.image_processor.to_dict()
    call = partial(processor, text=[str(getattr(processor, "image_token", ""))], images=[[image]], return_tensors="pt")
    stated = {key: settings[key] for key in changes if key in settings}
    try:
        usual, told = call(), call(**stated)
    except Exception as error:
        raise BadInput(f"vision.processor: with these settings the processor fails: {one_line(error)}") from None
    if not all(key in usual and usual[key].equal(value) for key, value in told.items()):
        raise BadInput(
            f"vision.processor: this processor overrules its files for some of {', '.join(stated)}, so the export "
            "would not see images as training did. Remove that."
        )
