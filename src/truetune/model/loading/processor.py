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
from truetune.model.loading.overrides import merged
from truetune.model.loading.remote.staging import stage
from truetune.model.loading.source import Source
from truetune.recipe.schema import Vision

Loader = Callable[[Path], Any]
_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"


def takes_images(source: Source, config: Any) -> bool:
    """Return whether this is a decoder-only image-text model that is built into transformers and has a processor."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    if not hasattr(config, "vision_config"):
        return False
    return any(source.file(name) for name in (_PROCESSOR_CONFIG, _IMAGE_PROCESSOR_CONFIG))


def with_vision_processor(
    source: Source, config: Any, tokenizer: Any, options: Vision, loader: Loader
) -> tuple[Source, VisionProcessor]:
    """Return the source with vision.processor written into its files, and the processor for it.

    The export copies those files, so it processes images as training did.
    """
    if options.processor:
        edited = _edited_files(source, _load(loader, _stage_files(source, tokenizer)), options.processor)
        files = stage({name: json.dumps(content, indent=2).encode() for name, content in edited.items()}).files
        source = replace(source, overlay={**source.overlay, **files})
        _require_effective(_load(loader, _stage_files(source, tokenizer)), options.processor)
    folder = _stage_files(source, tokenizer)
    template = source.read_json("chat_template.json").get("chat_template")
    return source, VisionProcessor(partial(_load, loader, folder), folder, config, template, options.fetch)


def _stage_files(source: Source, tokenizer: Any) -> Path:
    """Return a cache folder with copies of all files that the processor reads."""
    files = source.auxiliary_files(tokenizer) | {"config.json": source.file("config.json")}
    return stage({name: path.read_bytes() for name, path in files.items() if path}).folder


def _load(loader: Loader, folder: Path) -> Any:
    if find_spec("PIL") is None:
        raise BadInput("Images need Pillow. Install it with `pip install 'truetune[vision]'`, or `pip install pillow`.")
    silence_pillow()
    try:
        return loader(folder)
    except Exception as error:
        raise BadInput(f"Cannot load the model's processor: {one_line(error)}") from None


def _edited_files(source: Source, processor: Any, changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the content of the processor's JSON files with `changes` applied, by file name.

    A key goes to the image processor, to the processor around it, or to both, whichever has it.
    """
    image_keys = {
        *processor.image_processor.to_dict(),
        *getattr(processor.image_processor.valid_kwargs, "__annotations__", ()),
    }
    processor_keys = {key for key, value in processor.to_dict().items() if not isinstance(value, dict)}
    known = sorted(
        key for key in image_keys | processor_keys if not key.endswith(("_type", "_class")) and key[0] != "_"
    )
    for key in changes:
        if key not in known:
            hint = did_you_mean(key, known) or f" It has {', '.join(known)}."
            raise BadInput(f"vision.processor: the processor of {source.name} has no {key}.{hint}")

    image_changes = {key: value for key, value in changes.items() if key in image_keys}
    if "size" in image_changes:  # min_pixels and max_pixels are its older spelling, and would override it
        image_changes = {key: None for key in ("min_pixels", "max_pixels") if key in image_keys} | image_changes
    processor_changes = {key: value for key, value in changes.items() if key in processor_keys}

    files = {}
    processor_config = merged(source.read_json(_PROCESSOR_CONFIG), processor_changes)
    if isinstance(processor_config.get("image_processor"), dict):
        processor_config = merged(processor_config, {"image_processor": image_changes})
    if processor_config:
        files[_PROCESSOR_CONFIG] = processor_config
    if image_config := source.read_json(_IMAGE_PROCESSOR_CONFIG):
        files[_IMAGE_PROCESSOR_CONFIG] = merged(image_config, image_changes)
    return files


def _require_effective(processor: Any, changes: dict[str, Any]) -> None:
    """Refuse `changes` if the processor ignores them in its files, as some do on every call.

    This shows as a different result when the same settings are also passed as arguments.
    """
    from PIL import Image

    image = Image.linear_gradient("L").resize((1500, 600)).convert("RGB")
    settings = processor.image_processor.to_dict()
    call = partial(processor, text=[str(getattr(processor, "image_token", ""))], images=[[image]], return_tensors="pt")
    arguments = {key: settings[key] for key in changes if key in settings}
    try:
        from_files = call()
        from_arguments = call(**arguments)
    except Exception as error:
        raise BadInput(f"vision.processor: with these settings the processor fails: {one_line(error)}") from None
    if not all(key in from_files and from_files[key].equal(value) for key, value in from_arguments.items()):
        raise BadInput(
            f"vision.processor: this processor overrules its files for some of {', '.join(arguments)}, so the export "
            "would not process images as training did. Remove those keys."
        )
