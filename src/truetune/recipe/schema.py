"""The recipe's keys, types, ranges, defaults and descriptions."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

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

from truetune.recipe.scalars import alternatives, unquoted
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

T = TypeVar("T")
_OPERATIONAL = "operational"
# Marks a key or a section that does not affect the trained weights, and so may change when a run is resumed.
Operational = Annotated[T, _OPERATIONAL]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _without_quotes(cls, value: object, info: ValidationInfo) -> object:
        return unquoted(value, cls.model_fields[str(info.field_name)].annotation)


class Model(Section):
    name: Place = Field(description="A hub id or a folder")
    trust_remote_code: bool = Field(default=False, description="Whether the model's own code may run")
    init: Literal["pretrained", "random"] = Field(
        default="pretrained",
        description="`random` builds the model from its config alone. Otherwise a missing tensor is an error.",
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto",
        description="The compute type. `auto` is bf16 on a GPU that has it. Trained weights and optimizer state are "
        "always fp32.",
    )
    keep_fp32: Patterns = Field(default=[], description="Patterns for more tensors that are never rounded")
    config: dict[str, JsonValue] = Field(
        default={},
        description="Values that replace those in the model's `config.json`, such as `{rope_theta: 1e6}`. The export "
        "has them, and an adapter gets its own `base/`. A key that the config lacks is an error.",
    )
    tokenizer: Place | None = Field(
        default=None, description="Another hub id or folder, whose tokenizer and chat template are used and exported"
    )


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
    """An entry of `data.train` or `data.validation` that needs more than its path.

    A validation source takes training's `columns`, `prompt_template`, `system_prompt` and `tokenise_apart` where it
    has none.
    """

    path: Place | Annotated[list[Place], Field(min_length=1)] = Field(
        description="A file, a glob, a folder or a hub id, or a list"
    )
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")] | None = Field(
        default=None,
        description="Of a validation source. Beside the loss over all, the metrics then have `validation_loss/NAME`.",
    )
    format: Literal["text", "jsonl", "csv"] | None = Field(
        default=None, description="Reads files of any ending in that format"
    )
    subset: Text | None = Field(default=None, description="Of a data set, or a workbook's sheet")
    split: Text | None = Field(
        default=None,
        description="Of a data set, by default `train` or `validation`. It may have a slice, such as `train[:1000]`.",
    )
    shuffle_seed: Natural | None = Field(
        default=None,
        description="`datasets` shuffles the split before its slice is taken. Rows are then numbered in that order.",
    )
    limit: Count | None = Field(default=None, description="Only the first so many rows are read")
    columns: dict[Role, Text] = Field(default={}, description="In the place of `data.columns`")
    prompt_template: Text | None = Field(default=None, description="In the place of `data.prompt_template`")
    system_prompt: str | None = Field(
        default=None, description="For chats that have none. An empty one keeps a template from writing its own."
    )
    tokenise_apart: bool = Field(
        default=False,
        description="Without a template, a prompt and its completion are tokenised each by itself, with nothing "
        "between them",
    )
    encoding: Text | None = Field(default=None, description="In the place of `data.encoding`")


Sources = Place | DataSource | Annotated[list[Place | DataSource], Field(min_length=1)]


class Data(Section):
    train: Sources = Field(
        description="A file, a glob, a data set's folder or hub id, a source as a mapping, or a list of these"
    )
    validation: Sources | Fraction | None = Field(
        default=None, description="The same, or the fraction of the training rows to hold out"
    )
    columns: dict[Role, Text] = Field(
        default={},
        description="Your column for each role, such as `{prompt: question, completion: answer}`. Detected when empty.",
    )
    # If this key or `allow_omissions` changes the samples, their digest shows it.
    ignore_columns: Operational[list[Text]] = Field(
        default=[],
        description="Columns that are never read. Name one here if it only looks like a flag, a verdict or a reply.",
    )
    prompt_template: Text | None = Field(
        default=None, description="Builds the prompt from columns in braces. `{{` and `}}` are literal braces."
    )
    encoding: Text | None = Field(
        default=None, description="Of text files that are not UTF-8 or UTF-16, such as `cp1252`"
    )
    chat_template: Place | None = Field(
        default=None,
        description="Jinja text, a Jinja file, `plain` or `none`, in the place of the model's. The export carries it.",
    )
    template_args: dict[str, JsonValue] = Field(
        default={}, description="Variables for the template, such as `enable_thinking`. It has to use each."
    )
    train_on: Literal["replies", "last", "all"] = Field(
        default="replies", description="Every reply, only a chat's last, or every token"
    )
    max_length: Annotated[Count, Field(ge=2)] | None = Field(
        default=None,
        description="Tokens in a sample, by default the model's context. Above the context it is an error, unless "
        "`overlong` drops or cuts: then the context is the limit.",
    )
    overlong: Literal["error", "drop", "truncate"] = Field(
        default="error", description="What becomes of a longer sample. One that keeps no target is a faulty row."
    )
    invalid: Literal["error", "drop", "drop_empty"] = Field(
        default="error",
        description="What becomes of a faulty row, such as a broken line or an unknown role. `drop_empty` drops only "
        "those with nothing to train on.",
    )
    allow_omissions: Operational[bool] = Field(
        default=False,
        description="Trains a chat although the template leaves out its tools, a message or a trained reply's "
        "reasoning. Otherwise that is a faulty row.",
    )
    shuffle: bool = Field(default=True, description="A new order in each epoch. `false` is file order.")
    packing: Operational[Auto | bool] = Field(
        default="auto",
        description="Samples run end to end where a probe shows that to be exact, and else in padded batches. `true` "
        "makes the latter an error.",
    )
    date: Date | None = Field(
        default=None, description="For templates that print today's date. By default the day of the first start."
    )


class Lora(Section):
    rank: Annotated[Count, Field(le=16384)] = Field(default=16, description="At most 16,384")
    alpha: Positive | None = Field(default=None, description="By default twice the rank")
    dropout: BelowOne = Field(default=0.0, description="The share that is dropped")
    dropout_on: Literal["input", "output"] = Field(
        default="input", description="The adapter's input, as in peft, or its output"
    )
    targets: Annotated[LayerPatterns, Field(min_length=1)] = Field(
        default=[ALL_LINEAR],
        description="`all-linear` is every linear layer and routed expert that peft can adapt, except the output "
        "layer. Or patterns: a list, or text with commas.",
    )
    exclude: LayerPatterns = Field(default=[], description="Patterns to leave out")
    optional: Operational[Patterns] = Field(
        default=[],
        description="Those patterns of `targets` and `exclude` that may match nothing, in a recipe for several models",
    )
    init: Literal["kaiming", "xavier"] = Field(
        default="kaiming", description="How A is drawn: as in peft, or Xavier normal. B starts at zero."
    )
    expert_rank: Literal["same", "divided"] = Field(
        default="same",
        description="`divided` gives routed experts the rank divided by the number of experts that a token uses",
    )


Treatment = Literal["auto", "frozen", "adapted", "trained"]


class Vision(Section):
    tower: Treatment = Field(
        default="frozen",
        description="`adapted` is LoRA, and `trained` is in full. `auto` is the first if there is a `lora` section, "
        "and else the second.",
    )
    projector: Treatment = Field(
        default="auto",
        description="The same. `auto` leaves it frozen if the data has no image, or if `lora.targets` reaches no "
        "layer of it.",
    )
    language: Treatment = Field(default="auto", description="The same")
    processor: dict[str, JsonValue] = Field(
        default={},
        description="Settings of the image processor, such as `{size: {longest_edge: 1024}}`. The export has them. "
        "An unknown key is an error.",
    )
    fetch: Operational[bool] = Field(default=False, description="Whether images may be downloaded from their URLs")

    @property
    def treatments(self) -> set[str]:
        return {self.tower, self.projector, self.language}


class Train(Section):
    epochs: Count = Field(default=1, description="Passes over the data")
    step_limit: Count | None = Field(default=None, description="Ends the run before its epochs do")
    steps: Count | None = Field(
        default=None, description="Instead of both: exactly this many steps, over as many epochs as that takes"
    )
    batch_size: Count | None = Field(
        default=DEFAULT_BATCH_SIZE,
        description="Samples in a step, over all ranks. An epoch's short last batch is a step.",
    )
    batch_tokens: Count | None = Field(
        default=None, description="Instead of `batch_size`: samples are taken in order while they fit"
    )
    pack_tokens: Count | None = Field(
        default=None,
        description="Divides `batch_tokens` into packs of this size. A sample that does not fit begins the next pack.",
    )
    balancing_loss: Rate | None = Field(
        default=None,
        description="The weight of a mixture of experts' balancing loss. By default the model's own, if its config "
        "switches that loss on.",
    )
    micro_batch_tokens: Operational[Auto | Count] = Field(
        default="auto",
        description="Tokens in one forward pass. It changes memory and speed only. A longer sample goes alone.",
    )
    validate_every: Operational[Count | None] = Field(
        default=None, description="Steps. With validation data, the start and the end are always validated."
    )
    activation_checkpointing: Operational[Auto | bool] = Field(
        default="auto", description="Whether blocks are computed again in the backward pass, to save their activations"
    )
    compile: Operational[Auto | bool] = Field(
        default="auto",
        description="Whether `torch.compile` runs on each block. It stays off, with a note, if it fails or changes a "
        "gradient. On several ranks, a model that breaks a working compiler ends the run before its "
        "first step.",
    )
    peak_tflops: Operational[Positive | None] = Field(
        default=None,
        description="One rank's peak in the compute type, for `mfu` in the metrics. By default the GPU's, if known.",
    )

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
    name: Literal["adamw", "adam"] = Field(default="adamw", description="`adam` adds the weight decay to the gradient")
    lr: Rate | None = Field(
        default=None,
        description="The peak learning rate. By default `2e-5`, or `2e-4` with LoRA unless a tower or language model "
        "is trained in full beside it.",
    )
    betas: tuple[BelowOne, BelowOne] = Field(default=(0.9, 0.999), description="Adam's")
    eps: Positive = Field(default=1e-8, description="Adam's")
    weight_decay: Rate = Field(default=0.0, description="Of every trained parameter")
    clip_norm: Positive | None = Field(default=1.0, description="Of the whole gradient. `null` never clips.")
    schedule: Literal["cosine", "linear", "constant", "wsd", "inverse_sqrt"] = Field(
        default="cosine", description="`wsd` is constant, and then linear"
    )
    warmup_steps: Auto | Natural = Field(default="auto", description="`auto` is a twentieth of the steps, at most 100")
    warmup_fraction: Fraction | None = Field(
        default=None, description="Of the steps, rounded down. A number in `warmup_steps` is then its limit."
    )
    start_lr: Rate | None = Field(
        default=None, description="The rate of step 1. Warm-up then reaches `lr` in the step after it."
    )
    min_lr: Rate = Field(default=0.0, description="The floor of the decay")
    decay_steps: Count | None = Field(
        default=None, description="After so many steps, warm-up included, the rate is at its floor. By default all."
    )
    cooldown_steps: Count | None = Field(
        default=None, description="The linear part of `wsd`. By default a fifth of the steps after warm-up."
    )

    @field_validator("betas", mode="before")
    @classmethod
    def _pair(cls, value: object) -> object:
        return tuple(value) if isinstance(value, list) else value


class ParallelAxes(Section):
    """The keys of `parallel` that decide how the ranks are arranged."""

    replicas: Count = Field(default=1, description="Copies of the sharded model (HSDP)")
    tensor: Count = Field(default=1, description="Ranks that divide each matrix")
    sequence: bool = Field(default=False, description="Whether the tensor ranks also divide the tokens between layers")
    pipeline: Count = Field(default=1, description="Ranks that divide the layers")
    virtual_stages: Count = Field(default=1, description="Stages on each pipeline rank")
    context: Count = Field(default=1, description="Ranks that divide each row of tokens")
    expert: Count = Field(default=1, description="Ranks that divide the experts, out of the data ranks")


class Parallel(ParallelAxes):
    reshard_after_forward: Auto | bool = Field(
        default="auto",
        description="Whether a block's weights are freed after the forward pass and gathered again for the backward "
        "pass",
    )
    timeout_seconds: Annotated[Positive, Field(le=1e7)] = Field(
        default=600,
        description="How long all ranks may stand still before the job counts as hung. Slow work, such as loading or "
        "saving, does not count.",
    )


class Checkpoint(Section):
    every: Count | None = Field(
        default=None,
        description="Steps between checkpoints. By default there is one every 10 minutes. The last step is always "
        "saved.",
    )
    keep: Count = Field(default=2, description="How many of the newest are kept")


class Export(Section):
    dtype: Literal["auto", "source", "fp32", "bf16", "fp16"] = Field(
        default="auto",
        description="`source` is each tensor's type in the base model. `auto` is that type, or a wider one if "
        "rounding would [lose the training](verification.md#the-exports-type). Adapters are always fp32.",
    )


class Rehearsal(Section):
    reload_tensor: Count | None = Field(
        default=None, description="The checkpoint is also reloaded under tensor parallelism on so many ranks"
    )


class Report(Section):
    answers: Annotated[Natural, Field(le=100)] = Field(
        default=3, description="How many validation prompts are answered before and after training"
    )


class TensorBoard(Section):
    folder: Place | None = Field(
        default=None,
        description="A folder for several runs, in which each gets one of its own name. By default the curves are in "
        "`tensorboard/` in the run folder",
    )


class WandB(Section):
    project: Line = Field(default="truetune", description="The project")
    entity: Line | None = Field(default=None, description="The user or team")
    name: Line | None = Field(default=None, description="By default the run folder's")
    group: Line | None = Field(default=None, description="A group of runs")
    tags: Patterns = Field(default=[], description="A list, or text with commas")
    mode: Literal["online", "offline"] | None = Field(
        default=None, description="By default as `WANDB_MODE` says, or else online"
    )


class MLflow(Section):
    uri: Line | None = Field(
        default=None, description="By default `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the run folder"
    )
    experiment: Line = Field(default="truetune", description="It is made if it is new")
    name: Line | None = Field(default=None, description="By default the run folder's")


class Trackers(Section):
    tensorboard: Annotated[TensorBoard | None, BeforeValidator(switched, TensorBoard | bool | None)] = Field(
        default=None, description="TensorBoard"
    )
    wandb: Annotated[WandB | None, BeforeValidator(switched, WandB | bool | None)] = Field(
        default=None, description="Weights & Biases"
    )
    mlflow: Annotated[MLflow | None, BeforeValidator(switched, MLflow | bool | None)] = Field(
        default=None, description="MLflow"
    )


class Slurm(Section):
    nodes: Count = Field(default=1, description="Asked of Slurm")
    gpus_per_node: Count | None = Field(default=None, description="Asked of Slurm")
    ranks_per_node: Count | None = Field(default=None, description="By default one for each GPU, or 1")
    cpus_per_node: Count | None = Field(
        default=None,
        description="By default 4 for each GPU, or 1 for each rank. Left to Slurm if a directive asks for CPUs or "
        "whole nodes.",
    )
    time: SlurmTime | None = Field(
        default=None,
        description="In any of Slurm's forms, such as `90`, `4:00:00` or `2-12`. By default the partition's.",
    )
    account: Line | None = Field(default=None, description="Slurm's")
    partition: Line | None = Field(default=None, description="Slurm's")
    job_name: Line | None = Field(default=None, description="By default the run folder's name")
    directives: Annotated[list[Option], Listed] = Field(
        default=[],
        description="More options for sbatch, such as `--qos=high`. They come last, and so win. One for memory or "
        "whole nodes replaces the planned memory. The limit belongs in `time`.",
    )
    setup: Annotated[list[Text], Listed] = Field(
        default=[],
        description="Shell lines that run first. One that fails ends the job. No other value is ever run by the shell.",
    )
    srun_options: Annotated[list[Line], Listed] = Field(
        default=[], description="More arguments for srun, such as a container's"
    )
    python: Line | None = Field(
        default=None, description="The interpreter on the nodes. By default the one that submits."
    )
    save_seconds: Annotated[Count, Field(le=65535)] | None = Field(
        default=None,
        description="How long before the time limit the job is told to stop. A step and a checkpoint have to fit in "
        "it. By default 300, or a quarter of `time` if that is less.",
    )
    restarts: Annotated[Natural, Field(le=1000)] = Field(
        default=3, description="How many failures the job survives, over all its requeues"
    )


class Recipe(Section):
    """Everything that defines a run. Build one from nested dictionaries, as a recipe file would spell it."""

    output: Operational[Place | None] = Field(
        default=None,
        description="The run folder. By default `runs/<model>-<hash>`, where the hash covers the data and the maths.",
    )
    seed: Natural = Field(
        default=0, description="Of the sample order, the validation split, initial values and dropout"
    )
    model: Model = Field(description="The base model")
    data: Data = Field(description="What is trained on")
    lora: Lora | None = Field(
        default=None,
        description="Without this section the whole model is trained. `lora: {}` or any of its keys selects LoRA.",
    )
    vision: Vision = Field(default_factory=Vision, description="For image-text models")
    train: Train = Field(default_factory=Train, description="The steps")
    optimizer: Optimizer = Field(default_factory=Optimizer, description="The update")
    parallel: Operational[Parallel] = Field(
        default_factory=Parallel, description="The layout. Data parallelism (FSDP2) takes the ranks that are left."
    )
    checkpoint: Operational[Checkpoint] = Field(default_factory=Checkpoint, description="Saving")
    export: Export = Field(default_factory=Export, description="The result")
    report: Operational[Report] = Field(default_factory=Report, description="The run's `report.html`")
    trackers: Operational[Trackers] = Field(
        default_factory=Trackers,
        description="Where metrics go beside `metrics.jsonl`. Each is off unless it is `true` or has a key.",
    )
    rehearsal: Operational[Rehearsal] = Field(default_factory=Rehearsal, description="For `truetune rehearse`")
    env: Operational[Variables] = Field(
        default={},
        description="Variables that each rank has before it imports torch. `${NAME}` reads the environment, and "
        "`null` unsets.",
    )
    slurm: Operational[Slurm] = Field(default_factory=Slurm, description="For `truetune submit`")


def exports_an_adapter(recipe: Recipe) -> bool:
    """Beside a part that is trained in full, adapters are merged."""
    return recipe.lora is not None and "trained" not in recipe.vision.treatments


def is_operational(key: str) -> bool:
    """Return whether a dotted key from `flatten`, or its section, is marked as `Operational`."""
    outer_name, _, inner_name = key.partition(".")
    outer = Recipe.model_fields[outer_name]
    if _OPERATIONAL in outer.metadata:
        return True
    for kind in alternatives(outer.annotation):
        if inner_name in getattr(kind, "model_fields", {}):
            return _OPERATIONAL in kind.model_fields[inner_name].metadata
    return False


def fewest_ranks(parallel: ParallelAxes) -> int:
    """Return the fewest ranks that the layout runs on. Every other valid number of ranks is a multiple of it."""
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
