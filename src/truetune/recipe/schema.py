"""The recipe's keys, types, ranges and defaults."""

import datetime
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

DEFAULT_BATCH_SIZE = 16
ALL_LINEAR = "all-linear"


def _path_as_text(value: object) -> object:
    if isinstance(value, str) and "\0" in value:
        raise PydanticCustomError("unusable", "holds a NUL character")
    return str(value) if isinstance(value, Path) else value


def _known_home(value: str) -> str:
    if os.path.expanduser(value).startswith("~"):  # noqa: PTH111
        raise PydanticCustomError("unusable", "begins with the home folder of an unknown user")
    return value


def _whole(value: object) -> object:
    """Accept 1e3 for 1000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _patterns(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, tuple) else value


def _date(value: object) -> object:
    return datetime.date.fromisoformat(value) if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Place = Annotated[Text, AfterValidator(_known_home)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[list[Text], BeforeValidator(_patterns)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Model(Section):
    name: Place
    trust_remote_code: bool = False
    init: Literal["pretrained", "random"] = "pretrained"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    keep_fp32: Patterns = []


Role = Literal[
    "messages", "prompt", "completion", "context", "system", "reasoning", "tools", "text", "input_ids", "labels"
]


class DataSource(Section):
    """A source that needs more than its path. What it leaves out, the `data` section decides."""

    path: Place
    subset: Text | None = None
    split: Text | None = None
    columns: dict[Role, Text] = {}
    prompt_template: Text | None = None
    encoding: Text | None = None


Sources = Place | DataSource | Annotated[list[Place | DataSource], Field(min_length=1)]


class Data(Section):
    train: Sources
    validation: Sources | Fraction | None = None
    columns: dict[Role, Text] = {}
    prompt_template: Text | None = None
    encoding: Text | None = None
    chat_template: Place | None = None
    template_args: dict[str, JsonValue] = {}
    train_on: Literal["replies", "last", "all"] = "replies"
    max_length: Annotated[Count, Field(ge=2)] | None = None
    overlong: Literal["error", "drop", "truncate"] = "error"
    invalid: Literal["error", "drop"] = "error"
    shuffle: bool = True
    packing: Auto | bool = "auto"
    date: Annotated[datetime.date, BeforeValidator(_date)] | None = None


class Lora(Section):
    rank: Annotated[Count, Field(le=16384)] = 16
    alpha: Positive | None = None
    dropout: BelowOne = 0.0
    targets: Annotated[Patterns, Field(min_length=1)] = [ALL_LINEAR]
    exclude: Patterns = []


class Train(Section):
    epochs: Count = 1
    steps: Count | None = None
    batch_size: Count | None = DEFAULT_BATCH_SIZE
    batch_tokens: Count | None = None
    balancing_loss: Annotated[float, Field(ge=0)] = 0.0
    micro_batch_tokens: Auto | Count = "auto"
    validate_every: Count | None = None
    activation_checkpointing: Auto | bool = "auto"
    compile: Auto | bool = "auto"
    peak_tflops: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_batch_measure(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or values.get("batch_size") is not None:
            return values
        return {**values, "batch_size": DEFAULT_BATCH_SIZE if values.get("batch_tokens") is None else None}

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise ValueError("train.batch_size and train.batch_tokens are both set. Set one of them to null.")
        return self


class Optimizer(Section):
    lr: Annotated[float, Field(ge=0)] | None = None
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    clip_norm: Positive | None = 1.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Auto | Natural = "auto"

    @field_validator("betas", mode="before")
    @classmethod
    def _pair(cls, value: object) -> object:
        return tuple(value) if isinstance(value, list) else value


class Parallel(Section):
    replicas: Count = 1
    tensor: Count = 1
    sequence: bool = False
    pipeline: Count = 1
    virtual_stages: Count = 1
    context: Count = 1
    expert: Count = 1
    reshard_after_forward: Auto | bool = "auto"
    timeout_seconds: Annotated[Positive, Field(le=1e7)] = 600


class Checkpoint(Section):
    every: Count | None = None
    keep: Count = 2


class Export(Section):
    dtype: Literal["source", "fp32", "bf16", "fp16"] = "source"


class Recipe(Section):
    """Everything that defines a run. Build one from nested dictionaries, as a recipe file would spell it."""

    output: Place | None = None
    seed: Natural = 0
    model: Model
    data: Data
    lora: Lora | None = None
    train: Train = Field(default_factory=Train)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    parallel: Parallel = Field(default_factory=Parallel)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    export: Export = Field(default_factory=Export)
    env: dict[str, Any] = {}
    slurm: dict[str, Any] = {}


def flatten(recipe: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value as JSON would hold it."""
    values = recipe.model_dump(mode="json")
    for name, value in recipe:
        if isinstance(value, Section) and not prefix:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", values[name]


def updated(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """A copy with the given dotted keys replaced."""
    tree = recipe.model_dump()
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    return Recipe.model_validate(tree)
