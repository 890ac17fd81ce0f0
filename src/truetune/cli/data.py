"""`truetune data`."""

from pathlib import Path

from truetune.data.read.sources import require_sources
from truetune.errors import BadInput
from truetune.recipe.schema import Recipe


def show_data(recipe: Recipe, samples: int, jsonl: Path | None) -> None:
    sources = require_sources(recipe.data)
    if jsonl and any(jsonl.resolve() == Path(origin.path).resolve() for origin in sources):
        raise BadInput(f"--jsonl would overwrite the data in {jsonl}.")

    from truetune.data.prepare import Contents
    from truetune.model.source import locate
    from truetune.observe import preview
    from truetune.observe.terminal import Terminal
    from truetune.training.inputs import Described, load_data, resolve_data

    terminal, model = Terminal(), Described.of(locate(recipe.model.name), recipe)
    data, plan = load_data(resolve_data(recipe, model.config), Contents.of(recipe.data), model, terminal)
    preview.show(data, plan, model.tokenizer, samples, terminal)
    if jsonl:
        preview.write_jsonl(data.train, jsonl)
