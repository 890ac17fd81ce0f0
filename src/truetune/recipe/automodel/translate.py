"""From a whole Automodel recipe, with overrides in its spelling, to the keys of ours."""

from collections.abc import Iterator, Mapping
from typing import Any

from truetune.errors import BadInput
from truetune.recipe import secrets
from truetune.recipe.automodel import cluster, reasons, steps
from truetune.recipe.automodel.cluster import ROBUSTNESS
from truetune.recipe.automodel.data import translate_data
from truetune.recipe.automodel.ledger import Keys, Ledger
from truetune.recipe.automodel.model import NAME, translate_model, translate_peft
from truetune.recipe.automodel.optimizer import translate_optimizer
from truetune.recipe.automodel.targets import kind_of
from truetune.recipe.keys import annotations

_PROGRAM = "TrainFinetuneRecipeForNextTokenPrediction"
_IN_BOTH = (
    *("seed", "model", "model.trust_remote_code", "model.config", "checkpoint", "optimizer"),
    *("optimizer.lr", "optimizer.betas", "optimizer.eps", "optimizer.weight_decay"),
)
_LACKING = {
    "fp8": "FP8 training",
    "qat": "quantisation-aware training",
    "quantization": "training on quantised weights",
    "neftune": "noise on the embeddings",
    "embedding_row_repair": "rewriting rows of the embedding",
    "freeze_config": "freezing parts of the model",
    "teacher_model": "distillation",
    "moe_overrides": "another routing than the model's",
}
_OFF_BY_DEFAULT = ("fp8", "qat")
_UNUSED = {"rng": "rng", "parallelizer": "parallelizer", "autopipeline": "autopipeline", "tokenizer": "tokenizer"}
_UNUSED |= {"distributed_config": "distributed"}


def is_automodel(tree: Mapping[str, Any]) -> bool:
    """One stray key of theirs in a recipe of ours is a mistake in ours."""
    model = tree.get("model")
    is_their_model = isinstance(model, dict) and bool(model.keys() & {"_target_", NAME})
    return "data" not in tree and (is_their_model or bool(tree.keys() & {"recipe", "step_scheduler", "dist_env"}))


def is_ours(key: str) -> bool:
    """Whether an override is one of truetune's, to be applied after the translation."""
    known, section = annotations(), key.partition(".")[0]
    return key not in _IN_BOTH and (key in known or (section in known and section not in _IN_BOTH))


def translate(tree: Mapping[str, Any], overrides: Mapping[str, Any], is_rehearsal: bool) -> Ledger:
    """`overrides` are in their spelling. They win over those of the recipe's check, which a rehearsal applies."""
    ledger = Ledger()
    top = Keys(_overridden(tree, overrides, is_rehearsal, ledger), ledger)
    program = top.section("recipe").take("_target_", str) if top.is_section("recipe") else top.take("recipe", str)
    if program and program.rpartition(".")[2] != _PROGRAM:
        ledger.faults.append(f"recipe is {program}, and truetune translates only {_PROGRAM}.")
        return ledger
    top.put("seed", top.count("seed", 42, least=0), "seed")
    translate_model(top.section("model"), has_adapter=bool(top.section("peft")))
    translate_peft(top.section("peft"))
    has_validation = translate_data(top, pack=steps.translate_batch(top))
    is_saving = cluster.translate_checkpoint(top.section("checkpoint"))
    steps.translate_length(top.section("step_scheduler"), has_validation, is_saving)
    translate_optimizer(top)
    cluster.translate_layout(top)
    cluster.translate_ci(top.section("ci"))
    has_experts = "parallel.expert" in ledger.values or top.section("model").section("backend").has("dispatcher")
    if has_experts and "train.balancing_loss" not in ledger.values:
        ledger.differ(
            "Experts get the balancing loss of the model's config only if that sets output_router_logits. "
            "For one in any case, give model.router_aux_loss_coef."
        )
    _trackers(top)
    _other_sections(top, overrides)
    ledger.faults += top.unknown()
    return ledger


def notes(ledger: Ledger) -> list[str]:
    idle = [f"No effect on the result ({reason}): {', '.join(keys)}" for reason, keys in ledger.idle.items()]
    return [*ledger.differences, *idle]


def _trackers(top: Keys) -> None:
    names = {
        "wandb": {key: key for key in ("project", "entity", "name", "group", "mode")},
        "mlflow": {"tracking_uri": "uri", "experiment_name": "experiment", "run_name": "name"},
    }
    for tracker, keys in names.items():
        section = top.section(tracker)
        if not section or not section.take("enable", bool, True) or section.take("mode", str) == "disabled":
            top.ignore("switched off", tracker)
            section.abandon()
            continue
        options = {ours: value for theirs, ours in keys.items() if (value := section.take(theirs, str))}
        top.put(
            f"trackers.{tracker}", options | ({"tags": section.texts("tags")} if tracker == "wandb" else {}), tracker
        )
        section.ignore_rest(reasons.LOGGING)


def _other_sections(top: Keys, overrides: Mapping[str, Any]) -> None:
    for name, feature in _LACKING.items():
        section = top.section(name)
        switches = [key for key in ("enabled", "load_in_4bit", "load_in_8bit", "noise_alpha") if section.has(key)]
        if any(section.take(key) for key in switches) if switches else section and name not in _OFF_BY_DEFAULT:
            top.lacks(name, feature)
        else:
            top.ignore("switched off", name)
        section.abandon()
    for name, kind in _UNUSED.items():
        kind_of(section := top.section(name), kind)
        section.ignore_rest("only the top-level seed counts, as in Automodel" if name == "rng" else reasons.UNREAD)
    top.ignore(reasons.LOGGING, "comet", "nvtx", "benchmark", "tool_call_eval", "moe_metrics")
    top.ignore(reasons.KERNELS, "prewarm")
    top.ignore(reasons.ELSEWHERE, "skypilot", "nemo_run", "slurm")
    flagged = {key.partition(".")[0] for key in overrides}
    for name in top.unread():
        if name in flagged and not name.startswith("_"):
            top.refuse(name, f"is no section of Automodel's or of truetune's.{top.suggestion(name)}".removesuffix("."))
        elif hint := not name.startswith("_") and top.suggestion(name):
            top.ignore(f"{reasons.UNREAD}.{hint}", name)
        else:
            top.ignore(reasons.UNREAD, name)


def _overridden(
    tree: Mapping[str, Any], overrides: Mapping[str, Any], is_rehearsal: bool, ledger: Ledger
) -> dict[str, Any]:
    merged = _copied(tree)
    names = [_at(merged, f"model.{place}{NAME}") for place in ("", "config.")]
    for key, value in overrides.items():
        _assign(merged, key, _copied(value))
    if is_rehearsal and isinstance(check := _at(merged, f"ci.{ROBUSTNESS}"), dict):
        own = dict(_dotted({key: check.pop(key) for key in list(check) if "." in key or isinstance(check[key], dict)}))
        own = {
            key: value for key, value in own.items() if not any(f"{key}.".startswith(f"{flag}.") for flag in overrides)
        }
        for key, value in own.items():
            _assign(merged, key, value)
        if own:
            settings = [_setting(key, value) for key, value in own.items()]
            ledger.differ(f"From ci.{ROBUSTNESS}: {', '.join(settings)}")
    name = _at(merged, f"model.{NAME}")
    if names[0] and names[0] == names[1] == _at(merged, f"model.config.{NAME}") != name:
        merged["model"]["config"][NAME] = name
        ledger.differ(f"model.config follows the model, and is that of {name} too.")
    return merged


def _setting(key: str, value: Any) -> str:
    """Return the key with its value, unless that is a variable's or may be a secret."""
    is_private = "env_vars" in key or secrets.is_secret_by_name(key, str(value)) or secrets.has_secret(str(value))
    return secrets.only_the_key(key) if is_private else f"{key} {value}"


def _copied(value: Any) -> Any:
    """Return a copy whose keys are all text."""
    if isinstance(value, Mapping):
        return {str(key): _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _at(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for depth, section in enumerate(sections, 1):
        if section == "collate_fn" and isinstance(tree.get(section), str):
            tree[section] = {"_target_": tree[section]}
        if tree.get(section) is None:
            tree[section] = {}
        if not isinstance(tree := tree[section], dict):
            raise BadInput(f"Cannot set {key}: {'.'.join(sections[:depth])} is a value, not a section.")
    tree[name] = value
