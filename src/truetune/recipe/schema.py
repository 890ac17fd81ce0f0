"""The recipe's keys, types, ranges and defaults."""

import datetime
import math
import os
import re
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
        return [value] if value.startswith("^") else [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, tuple) else value


def _layer_patterns(patterns: list[str]) -> list[str]:
    for pattern in (pattern for pattern in patterns if pattern.startswith("^")):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise PydanticCustomError("unusable", "holds no regular expression: {why}", {"why": str(error)}) from None
    return patterns


def _date(value: object) -> object:
    return datetime.date.fromisoformat(value) if isinstance(value, str) else value


def _as_written(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Path) else value


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise PydanticCustomError("unusable", "holds a line break or a control character")
    return value


def _option(value: str) -> str:
    if not value.startswith("-"):
        raise PydanticCustomError("unusable", "takes options such as --qos=high, without #SBATCH")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def _slurm_time(value: str) -> str:
    if not re.fullmatch(r"([0-9]{1,4}-)?[0-9]{1,7}(:[0-9]{1,7}){0,2}", value):
        raise PydanticCustomError("unusable", "is not a time of Slurm's, such as 90, 4:00:00 or 2-00:00:00")
    return value


def slurm_seconds(time: str) -> int:
    """Slurm reads M, M:S and H:M:S, and after the days D-H, D-H:M and D-H:M:S."""
    days, _, rest = time.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Place = Annotated[Text, AfterValidator(_known_home)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[list[Text], BeforeValidator(_patterns)]
LayerPatterns = Annotated[Patterns, AfterValidator(_layer_patterns)]
Rate = Annotated[float, Field(ge=0)]
Auto = Literal["auto"]
Line = Annotated[Text, AfterValidator(_one_line), BeforeValidator(_as_written)]
Variables = dict[str, Annotated[str | None, BeforeValidator(_as_written)]]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Model(Section):
    name: Place
    trust_remote_code: bool = False
    init: Literal["pretrained", "random"] = "pretrained"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    keep_fp32: Patterns = []
    config: dict[str, JsonValue] = {}
    tokenizer: Place | None = None


Role = Literal[
    "messages",
    "prompt",
    "completion",
    "context",
    "system",
    "reasoning",
    "tools",
    "text",
    "input_ids",
    "labels",
    "images",
]


class DataSource(Section):
    """A source that needs more than its path. What it leaves out, the `data` section decides."""

    path: Place | Annotated[list[Place], Field(min_length=1)]
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")] | None = None
    subset: Text | None = None
    split: Text | None = None
    shuffle_seed: Natural | None = None
    limit: Count | None = None
    columns: dict[Role, Text] = {}
    prompt_template: Text | None = None
    system_prompt: str | None = None
    tokenise_apart: bool = False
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
    invalid: Literal["error", "drop", "drop_empty"] = "error"
    shuffle: bool = True
    packing: Auto | bool = "auto"
    date: Annotated[datetime.date, BeforeValidator(_date)] | None = None


class Lora(Section):
    rank: Annotated[Count, Field(le=16384)] = 16
    alpha: Positive | None = None
    dropout: BelowOne = 0.0
    dropout_on: Literal["input", "output"] = "input"
    targets: Annotated[LayerPatterns, Field(min_length=1)] = [ALL_LINEAR]
    exclude: LayerPatterns = []
    init: Literal["kaiming", "xavier"] = "kaiming"
    expert_rank: Literal["same", "divided"] = "same"


Treatment = Literal["auto", "frozen", "adapted", "trained"]


class Vision(Section):
    tower: Treatment = "frozen"
    projector: Treatment = "auto"
    language: Treatment = "auto"
    processor: dict[str, JsonValue] = {}
    fetch: bool = False

    @property
    def treatments(self) -> set[str]:
        return {self.tower, self.projector, self.language}


class Train(Section):
    epochs: Count = 1
    step_limit: Count | None = None
    steps: Count | None = None
    batch_size: Count | None = DEFAULT_BATCH_SIZE
    batch_tokens: Count | None = None
    pack_tokens: Count | None = None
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
    name: Literal["adamw", "adam"] = "adamw"
    lr: Rate | None = None
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    clip_norm: Positive | None = 1.0
    schedule: Literal["cosine", "linear", "constant", "wsd", "inverse_sqrt"] = "cosine"
    warmup_steps: Auto | Natural = "auto"
    warmup_fraction: Fraction | None = None
    start_lr: Rate | None = None
    min_lr: Rate = 0.0
    decay_steps: Count | None = None
    cooldown_steps: Count | None = None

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


class Rehearsal(Section):
    reload_tensor: Count | None = None


class Slurm(Section):
    nodes: Count = 1
    gpus_per_node: Count | None = None
    ranks_per_node: Count | None = None
    cpus_per_node: Count | None = None
    time: Annotated[Line, AfterValidator(_slurm_time)] | None = None
    account: Line | None = None
    partition: Line | None = None
    job_name: Line | None = None
    directives: Annotated[list[Annotated[Line, AfterValidator(_option)]], BeforeValidator(_listed)] = []
    setup: Annotated[list[Text], BeforeValidator(_listed)] = []
    srun_options: Annotated[list[Line], BeforeValidator(_listed)] = []
    python: Line | None = None
    save_seconds: Annotated[Count, Field(le=65535)] | None = None
    restarts: Annotated[Natural, Field(le=1000)] = 3


class Recipe(Section):
    """Everything that defines a run. Build one from nested dictionaries, as a recipe file would spell it."""

    output: Place | None = None
    seed: Natural = 0
    model: Model
    data: Data
    lora: Lora | None = None
    vision: Vision = Field(default_factory=Vision)
    train: Train = Field(default_factory=Train)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    parallel: Parallel = Field(default_factory=Parallel)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    export: Export = Field(default_factory=Export)
    rehearsal: Rehearsal = Field(default_factory=Rehearsal)
    env: Variables = {}
    slurm: Slurm = Field(default_factory=Slurm)


def exports_an_adapter(recipe: Recipe) -> bool:
    """Beside a part that is trained in full, adapters are merged."""
    return recipe.lora is not None and "trained" not in recipe.vision.treatments


def fewest_ranks(parallel: Parallel) -> int:
    """Any number of ranks that the layout runs on is a multiple of it."""
    return math.lcm(parallel.context, parallel.expert) * parallel.tensor * parallel.pipeline * parallel.replicas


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
