"""Everything that can be known, and refused, before ranks meet and weights load."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from truetune.checkpoint import companions, folder
from truetune.checkpoint.companions import Companions
from truetune.checkpoint.export import DTYPES
from truetune.checkpoint.run import RECIPE, Run
from truetune.data.order import StepPlan
from truetune.data.prepare import Contents, Dataset
from truetune.errors import BadInput, count, some
from truetune.model import lora, structure
from truetune.model.source import Source, vocabulary
from truetune.model.stored import open_weights
from truetune.model.structure import Model
from truetune.model.untrained import untrained_tokens
from truetune.model.weights import WeightMap, untie
from truetune.observe.terminal import Terminal
from truetune.private import transformers as private_transformers
from truetune.recipe.schema import Recipe, updated
from truetune.training.inputs import Described, load_data, resolve_data
from truetune.training.schedule import default_warmup

DEFAULT_LR = {"full": 2e-5, "lora": 2e-4}


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # its maths resolved
    run: Run
    identity: dict[str, str | None]
    source: Source
    tokenizer: Any
    base: Model  # a skeleton without adapters, which stays as it is
    weights: WeightMap
    lora_layers: list[str]
    data: Dataset
    plan: StepPlan
    companions: Companions

    @property
    def dtype(self) -> torch.dtype:
        """The compute type."""
        return DTYPES[self.recipe.model.precision]


def plan_job(recipe: Recipe, device: torch.device, terminal: Terminal) -> Job:
    contents = Contents.of(recipe.data)
    recipe = updated(recipe, {"output": recipe.output or folder.default_output(recipe, contents.digest)})
    run = Run(Path(str(recipe.output)).expanduser())
    folder.require_ours(run.path)

    model = Described.of(recipe.model.name)
    source, config, tokenizer = model.source, model.config, model.tokenizer
    base = structure.skeleton(copy.deepcopy(config))
    earlier = run.recipe if run.export.is_dir() and (run.path / RECIPE).exists() else None
    recipe = _resolve(resolve_data(recipe, config, earlier), earlier, device)
    layers = lora.choose_layers(base, recipe.lora) if recipe.lora else []
    _require_precision(recipe, base)

    data, plan = load_data(recipe, contents, model, terminal)
    if recipe.optimizer.warmup_steps == "auto":
        recipe = updated(recipe, {"optimizer.warmup_steps": default_warmup(plan.steps)})
    elif recipe.optimizer.warmup_steps > plan.steps:
        terminal.note(f"The run ends at step {plan.steps}, before warm-up reaches optimizer.lr.")

    extras = companions.gather(source, config, tokenizer, data, "source" if layers else recipe.export.dtype)
    weights = _map_weights(recipe, source, config, base, terminal)
    if tokenizer is not None and recipe.model.init == "pretrained":
        _mind_untrained_tokens(base, weights, layers, data, tokenizer, terminal)
    identity = {"data": contents.digest, "base model": source.revision}
    return Job(recipe, run, identity, source, tokenizer, base, weights, layers, data, plan, extras)


def _resolve(recipe: Recipe, earlier: Recipe | None, device: torch.device) -> Recipe:
    """Fill in the defaults that affect the maths. Those that depend on the day or the machine hold for the run."""
    precision = recipe.model.precision
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = earlier.model.precision if earlier else "bf16" if has_bf16 else "fp32"
    lr = recipe.optimizer.lr
    values: dict[str, Any] = {
        "model.precision": precision,
        "optimizer.lr": DEFAULT_LR["lora" if recipe.lora else "full"] if lr is None else lr,
    }
    if recipe.lora:
        values["lora.alpha"] = recipe.lora.alpha or 2.0 * recipe.lora.rank
    return updated(recipe, values)


def _require_precision(recipe: Recipe, base: Model) -> None:
    dtype = DTYPES[recipe.model.precision]
    if delicate := [name for name, _ in base.named_parameters() if private_transformers.needs_fp32(base, name, dtype)]:
        raise BadInput(
            f"The model needs {some(delicate, 3)} in fp32, which bf16 training does not support yet. "
            "Set model.precision to fp32."
        )


def _map_weights(recipe: Recipe, source: Source, config: Any, base: Model, terminal: Terminal) -> WeightMap:
    if recipe.model.init == "random":
        weights = WeightMap.for_new(base, config.dtype or torch.float32)
    else:
        weights = WeightMap(base, open_weights(source.weight_files()), source.name)
        for kept, other in list(weights.contradicted_ties()):
            terminal.note(f"The config ties {other} to {kept}, but their stored values differ. They stay apart.")
            untie(base, other)
        if unused := weights.unused:
            fate = "" if recipe.lora else ", and they are exported unchanged"
            terminal.note(f"The model does not use {count(len(unused), 'stored tensor')}{fate}: {some(unused, 3)}.")
    if not recipe.lora or recipe.model.init == "random":
        weights.require_reversible()
    return weights


def _mind_untrained_tokens(
    base: Model, weights: WeightMap, layers: list[str], data: Dataset, tokenizer: Any, terminal: Terminal
) -> None:
    """A frozen output layer can never prefer a token to another whose row is the same."""
    added = set(tokenizer.added_tokens_decoder)
    spare = range(len(tokenizer), vocabulary(base.config))[:64]
    used = sorted(added.intersection(data.target_ids))
    if not (tokens := untrained_tokens(base, weights, used, [*added, *spare])):
        return
    names = some(tokenizer.convert_ids_to_tokens(tokens))
    head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
    if layers and head not in layers:
        raise BadInput(
            f"The base model never trained {names}: its output layer cannot tell them from other reserved tokens. "
            f"LoRA leaves that layer frozen, so the model could not learn to write them. Adapt it too "
            f"(--lora.targets all-linear,{head}), use a template without them (--data.chat_template plain), "
            "fine-tune in full, or start from the model's chat version."
        )
    terminal.note(
        f"The base model never trained {names}. This run trains the output layer, which needs some steps for it."
    )
