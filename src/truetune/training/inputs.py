"""The model's description and the data made for it: all that `truetune data` needs, and the start of every run."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from truetune.data.images.sight import Sight
from truetune.data.order import StepPlan
from truetune.data.prepare import Contents, Dataset, prepare
from truetune.data.render import Renderer
from truetune.errors import BadInput
from truetune.model.altered import altered
from truetune.model.processor import takes_images, with_sight
from truetune.model.remote.repair import Code, import_code
from truetune.model.skeleton import skeleton
from truetune.model.source import Source, context_length, vocabulary
from truetune.model.structure import Model
from truetune.observe.terminal import Terminal
from truetune.recipe.schema import Recipe, Vision, updated
from truetune.standalone.loading import load_processor


@dataclass(frozen=True)
class Described:
    """A model without its weights."""

    source: Source
    config: Any
    tokenizer: Any  # None if it has none
    code: Code | None = None  # if any of its own is used
    sight: Sight | None = None  # if it takes images

    @staticmethod
    def of(source: Source, recipe: Recipe) -> "Described":
        source = altered(source, recipe.model)
        source.quantisation()  # refuses most kinds, before any code runs
        if recipe.model.trust_remote_code and (code := import_code(source)):
            found = Described(code.source, code.config, code.source.tokenizer(code.config, code.tokenizer_class), code)
        else:
            found = Described(source, config := source.config(), source.tokenizer(config))
        if not found.code and takes_images(source, found.config):
            source, sight = with_sight(source, found.config, found.tokenizer, recipe.vision, load_processor)
            return replace(found, source=source, sight=sight)
        if recipe.vision != Vision():
            raise BadInput(
                f"The recipe has a vision section, but {source.name} is no image-text model of transformers' own with "
                "a processor."
            )
        return found

    def skeleton(self) -> Model:
        if self.sight:
            return skeleton(self.config, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)])
        return skeleton(self.config, self.code and self.code.model_class)


def resolve_data(recipe: Recipe, config: Any, earlier: Recipe | None = None) -> Recipe:
    """The date is that of the run's first start."""
    context, limit = context_length(config), recipe.data.max_length
    if context and limit and limit > context and recipe.data.overlong == "error":
        raise BadInput(f"data.max_length is {limit}, but the model's context holds {context} tokens.")
    date = recipe.data.date or (earlier.data.date if earlier else datetime.date.today())
    return updated(recipe, {"data.max_length": min(filter(None, (limit, context)), default=None), "data.date": date})


def load_data(recipe: Recipe, contents: Contents, model: Described, terminal: Terminal) -> tuple[Dataset, StepPlan]:
    """Tells the user how the data was understood. A template that is not the model's own becomes the tokenizer's."""

    @contextmanager
    def progress(label: str) -> Iterator[Callable[[int], None]]:
        with terminal.progress(label, None) as update:
            yield lambda rows: update(rows, "rows")

    renderer = Renderer(recipe.data, model.tokenizer, model.source.stop_ids(model.config), model.sight)
    data = prepare(recipe, contents, renderer, vocabulary(model.config), progress)
    for line in data.readings():
        terminal.say(f"Read   {line}")
    for line in data.remarks():
        terminal.note(line)
    if data.template:
        if recipe.data.chat_template is None:
            terminal.note("The model has no chat template, so a plain one is used. The export carries it.")
        model.tokenizer.chat_template = data.template
    return data, StepPlan(data.train.lengths, recipe)
