"""Preparing the data for a model. That is all of `truetune data`, and the start of every run."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from truetune.data.order import StepPlan
from truetune.data.prepare import Contents, Dataset, prepare
from truetune.data.render import Renderer
from truetune.errors import BadInput
from truetune.model.info import Described
from truetune.model.source import context_length, vocabulary
from truetune.observe.terminal import Terminal
from truetune.recipe.schema import Recipe


def data_settings(recipe: Recipe, config: Any, earlier: Recipe | None = None) -> dict[str, Any]:
    """Return the values of data.max_length and data.date. A run keeps the date of its `earlier` start."""
    context = context_length(config)
    limit = recipe.data.max_length
    if context and limit and limit > context and recipe.data.overlong == "error":
        raise BadInput(f"data.max_length is {limit}, but the model's context holds {context} tokens.")
    return {
        "data.max_length": min(filter(None, (limit, context)), default=None),
        "data.date": recipe.data.date or (earlier.data.date if earlier else datetime.date.today()),
    }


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
