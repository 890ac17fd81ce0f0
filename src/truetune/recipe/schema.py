"""The recipe's keys, types, ranges and defaults."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from truetune.recipe.scalars import unquoted
from truetune.recipe.values import (
    Auto,
    BelowOne,
    Count,
    Date,
    Fraction,
    LayerPatterns,
    Line,
    Listed,
    Natural,
    Option,
    Patterns,
    Place,
    Positive,
    Rate,
    SlurmTime,
    Text,
    Variables,
    switched,
)

DEFAULT_BATCH_SIZE = 16
ALL_LINEAR = "all-linear"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _without_quotes(cls, value: object, info: ValidationInfo) -> object:
        return unquoted(value, cls.model_fields[str(info.field_name)].annotation)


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
    format: Literal["text", "jsonl", "csv"] | None = None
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
    ignore_columns: list[Text] = []
    prompt_template: Text | None = None
    encoding: Text | None = None
    chat_template: Place | None = None
    template_args: dict[str, JsonValue] = {}
    train_on: Literal["replies", "last", "all"] = "replies"
    max_length: Annotated[Count, Field(ge=2)] | None = None
    overlong: Literal["error", "drop", "truncate"] = "error"
    invalid: Literal["error", "drop", "drop_empty"] = "error"
    allow_omissions: bool = False
    shuffle: bool = True
    packing: Auto | bool = "auto"
    date: Date | None = None


class Lora(Section):
    rank: Annotated[Count, Field(le=16384)] = 16
    alpha: Positive | None = None
    dropout: BelowOne = 0.0
    dropout_on: Literal["input", "output"] = "input"
    targets: Annotated[LayerPatterns, Field(min_length=1)] = [ALL_LINEAR]
    exclude: LayerPatterns = []
    optional: Patterns = []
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
    balancing_loss: Rate | None = None
    micro_batch_tokens: Auto | Count = "auto"
    validate_every: Count | None = None
    activation_checkpointing: Auto | bool = "auto"
    compile: Auto | bool = "auto"
    peak_tflops: Positive | None = None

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
    weight_decay: Rate = 0.0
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
    dtype: Literal["auto", "source", "fp32", "bf16", "fp16"] = "auto"


class Rehearsal(Section):
    reload_tensor: Count | None = None


class Report(Section):
    answers: Annotated[Natural, Field(le=100)] = 3


class TensorBoard(Section):
    folder: Place | None = None


class WandB(Section):
    project: Line = "truetune"
    entity: Line | None = None
    name: Line | None = None
    group: Line | None = None
    tags: Patterns = []
    mode: Literal["online", "offline"] | None = None


class MLflow(Section):
    uri: Line | None = None
    experiment: Line = "truetune"
    name: Line | None = None


class Trackers(Section):
    tensorboard: Annotated[TensorBoard | None, BeforeValidator(switched, TensorBoard | bool | None)] = None
    wandb: Annotated[WandB | None, BeforeValidator(switched, WandB | bool | None)] = None
    mlflow: Annotated[MLflow | None, BeforeValidator(switched, MLflow | bool | None)] = None


class Slurm(Section):
    nodes: Count = 1
    gpus_per_node: Count | None = None
    ranks_per_node: Count | None = None
    cpus_per_node: Count | None = None
    time: SlurmTime | None = None
    account: Line | None = None
    partition: Line | None = None
    job_name: Line | None = None
    directives: Annotated[list[Option], Listed] = []
    setup: Annotated[list[Text], Listed] = []
    srun_options: Annotated[list[Line], Listed] = []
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
    report: Report = Field(default_factory=Report)
    trackers: Trackers = Field(default_factory=Trackers)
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


def as_written(resolved: Recipe) -> dict[str, Any]:
    """For people to read. A text model leaves the vision section unresolved, so it goes without."""
    return resolved.model_dump(mode="json", exclude={"vision"} if resolved.vision == Vision() else None)


def updated(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """A copy with the given dotted keys replaced."""
    tree = recipe.model_dump()
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    return Recipe.model_validate(tree)
