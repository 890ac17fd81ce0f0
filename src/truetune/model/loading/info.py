"""What is known of a model before it is built: its files, config, tokenizer and processor."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from truetune.data.images.vision_processor import VisionProcessor
from truetune.errors import BadInput
from truetune.model.loading.altered import altered
from truetune.model.loading.meta_model import meta_model
from truetune.model.loading.processor import takes_images, with_vision_processor
from truetune.model.loading.remote.repair import Code, import_code
from truetune.model.loading.source import Source
from truetune.model.structure import Model
from truetune.recipe.schema import Recipe, Vision
from truetune.standalone.loading import load_processor


@dataclass(frozen=True)
class ModelInfo:
    """A model without its weights."""

    source: Source
    config: Any
    tokenizer: Any  # None if it has none
    code: Code | None = None  # if any of its own is used
    vision_processor: VisionProcessor | None = None  # if it takes images

    @staticmethod
    def of(source: Source, recipe: Recipe) -> "ModelInfo":
        source = altered(source, recipe.model)
        source.quantisation()  # refuses most kinds, before any code runs
        if recipe.model.trust_remote_code and (code := import_code(source)):
            found = ModelInfo(code.source, code.config, code.source.tokenizer(code.config, code.tokenizer_class), code)
        else:
            found = ModelInfo(source, config := source.config(), source.tokenizer(config))
        if not found.code and takes_images(source, found.config):
            source, vision_processor = with_vision_processor(
                source, found.config, found.tokenizer, recipe.vision, load_processor
            )
            return replace(found, source=source, vision_processor=vision_processor)
        if recipe.vision != Vision():
            raise BadInput(
                f"The recipe has a vision section, but {source.name} is no image-text model of transformers' own with "
                "a processor."
            )
        return found

    def meta_model(self) -> Model:
        if self.vision_processor:
            return meta_model(self.config, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)])
        return meta_model(self.config, self.code and self.code.model_class)
