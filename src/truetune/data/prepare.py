"""From the recipe's data keys to training and validation samples, through the token cache."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truetune.data import cache
from truetune.data.chat.choice import chosen_templates, plain_template
from truetune.data.holdout import hold_out
from truetune.data.prompt_stats import PromptStats
from truetune.data.read.folders import as_files
from truetune.data.read.formats import content_digest
from truetune.data.read.inheritance import like_training
from truetune.data.read.sources import DataFile, origins
from truetune.data.render import Renderer
from truetune.data.samples import Sample, Samples, name_rows
from truetune.data.tokenise import SourceStats, Tokeniser
from truetune.errors import BadInput, count
from truetune.recipe.schema import Data, Recipe

# Opens a display with the given label, and yields a function that takes the number of rows done.
Progress = Callable[[str], AbstractContextManager[Callable[[int], None]]]
_SHOWN_REMARKS = 8


@dataclass(frozen=True)
class DataDigests:
    """The sources with the digest of each. Reading them is the only cost of a second start."""

    train: list[tuple[DataFile, str]]
    validation: list[tuple[DataFile, str]]
    template: str | None  # the digest of a chat template that the recipe gives

    @staticmethod
    def of(data: Data) -> "DataDigests":
        for_training = origins(data, "train")
        for_validation = [like_training(origin, for_training) for origin in origins(data, "validation")]
        train, validation = (
            [(file, content_digest(file)) for origin in sources for file in as_files(origin)]
            for sources in (for_training, for_validation)
        )
        template = None if data.chat_template in (None, "plain") else _digest(chosen_templates(data, None))
        return DataDigests(train, validation, template)

    @property
    def named(self) -> list[list[str]]:
        """The name and the digest of all that the recipe only names."""
        sources = [[origin.name, digest] for origin, digest in (*self.train, *self.validation)]
        return [*sources, ["data.chat_template", self.template]] if self.template else sources

    @property
    def digest(self) -> str:
        return _digest([digest for _, digest in self.named])


@dataclass(frozen=True)
class Dataset:
    train: Samples
    validation: Samples | None
    stop_ids: tuple[int, ...]  # the tokens that end what is trained
    target_ids: tuple[int, ...]  # every token that is a target somewhere
    template: str | None  # the chat template, if it is not the model's own
    sources: list[dict[str, Any]]  # an Account of each, with its name and purpose
    repeated: Samples | None  # the validation samples that training holds too
    habits: dict[str, Any]  # of training's prompts

    def as_json(self) -> dict[str, Any]:
        repeated = self.repeated.rows() if self.repeated else None
        return {"sources": self.sources, "validation_also_in_training": repeated}

    @property
    def longest(self) -> int:
        return max(int(samples.lengths.max()) for samples in (self.train, self.validation) if samples)

    def validation_sets(self) -> dict[str | None, Samples]:
        """By the names that the recipe gives their sources."""
        labels = [source["set"] for source in self.sources if source["purpose"] == "validation"]
        if not (self.validation and any(labels)):
            return {None: self.validation} if self.validation else {}
        own = np.array(labels, object)[self.validation.index["source"]]
        return {label: self.validation.select(own == label) for label in dict.fromkeys(own)}

    @property
    def with_images(self) -> Samples | None:
        """The training samples that have any, or else those of validation."""
        found = (samples.select(samples.has_images) for samples in (self.train, self.validation) if samples)
        return next(filter(None, found), None)

    def readings(self) -> list[str]:
        """How each source was understood."""
        lines = [
            f"{source['name']}: {count(rows, 'row')} read as {shape}"
            for source in self.sources
            for shape, rows in source["shapes"].items()
        ]
        return _shortened(lines)

    def remarks(self) -> list[str]:
        """Whatever did not reach training as it stood."""
        lines = [note for source in self.sources for note in source["notes"]]
        for source in self.sources:
            for remark, rows in source["remarks"].items():
                lines.append(f"{source['name']}, {count(len(rows), 'row')}: {remark} ({name_rows(rows, 5)})")
        lines = _shortened(lines)
        if self.repeated:
            first = self.repeated.select(np.arange(min(5, len(self.repeated)))).rows()
            lines.append(
                f"Training also holds {count(len(self.repeated), 'sample')} of the validation data, so the validation "
                f"loss flatters the model ({first}{' and more' if len(self.repeated) > 5 else ''})"
            )
        return lines


def prepare(recipe: Recipe, contents: DataDigests, renderer: Renderer, vocabulary: int, progress: Progress) -> Dataset:
    """`data.max_length` and `data.date` are resolved. `vocabulary` is the number of ids that the model knows."""
    data = recipe.data
    options = [renderer.digest(), vocabulary, data.max_length, data.overlong, data.invalid]
    summaries: list[dict[str, Any]] = []
    accounts: list[dict[str, Any]] = []

    def load(sources: Sequence[tuple[DataFile, str]]) -> Samples:
        found = [origin for origin, _ in sources]

        def produce(summary: dict[str, Any]) -> Iterator[tuple[int, int, Sample]]:
            made: list[SourceStats] = []
            is_target = np.zeros(vocabulary, bool)
            with progress(f"Tokenising data.{found[0].purpose}") as update:
                for source, row, sample in Tokeniser(data, renderer, vocabulary).run(found, made, update):
                    is_target[sample.labels[sample.labels >= 0]] = True
                    yield source, row, sample
            summary["images"] = sorted(renderer.image_paths)
            renderer.image_paths.clear()
            summary["target_ids"] = np.flatnonzero(is_target).tolist()
            summary["habits"], renderer.habits = renderer.habits.as_json(), PromptStats()
            summary["accounts"] = [vars(account) for account in made]
            summary["stop_ids"], summary["plain"] = renderer.take_stop_ids(), renderer.used_plain_template

        readings = [[vars(replace(origin, label=None)), digest] for origin, digest in sources]
        homes = [str(origin.folder.absolute()) for origin in found if renderer.vision_processor]
        arrays, summary = cache.cached(cache.key(options, readings, homes), produce)
        summaries.append(summary)
        accounts.extend(
            {"name": origin.name, "purpose": origin.purpose, "set": origin.label, **account}
            for origin, account in zip(found, summary["accounts"], strict=True)
        )
        samples = Samples(
            **arrays, sources=tuple(origin.name for origin in found), vision_processor=renderer.vision_processor
        )
        if not samples:
            remarks = Dataset(samples, None, (), (), None, accounts, None, {}).remarks()
            raise BadInput("\n".join([f"data.{found[0].purpose} has no samples left.", *remarks]))
        return samples

    train, validation = load(contents.train), None
    if isinstance(data.validation, float):
        train, validation = hold_out(train, data.validation, recipe.seed)
    elif contents.validation:
        validation = load(contents.validation)
    repeated = validation and validation.select(np.isin(validation.index["digest"], train.index["digest"]))
    template = renderer.templates.get("default") if data.chat_template else None
    if any(summary["plain"] for summary in summaries):
        template = plain_template(renderer.tokenizer)
    stop_ids, target_ids = (tuple(summaries[0][key]) for key in ("stop_ids", "target_ids"))
    return Dataset(
        train, validation, stop_ids, target_ids, template, accounts, repeated or None, summaries[0]["habits"]
    )


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _SHOWN_REMARKS:
        return lines
    return [*lines[:_SHOWN_REMARKS], f"and {len(lines) - _SHOWN_REMARKS:,} more, which a run lists in its data.json"]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
