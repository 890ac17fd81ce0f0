"""One type against the plain loop: gradients, then training, the export and its verdict."""

import contextlib
import io
import math
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support import live, plain, tiny
from tests.support.ranks import on_ranks
from tests.zoo import models
from truetune import BadInput

LIMIT = 1e-4
LENGTHS = [23, 2, 37, 9, 21, 14, 10]  # past every window and chunk of a tiny model
BALANCE = 0.5
PASS, REFUSED, FAILED = "yes", "refused", "FAILED"


@dataclass
class Result:
    kind: str
    cells: dict = field(default_factory=dict)
    reasons: list = field(default_factory=list)
    worst: float = 0.0


def check_apart(kind):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return check(kind, Path(folder))
        except Exception:
            return Result(kind, {"full": FAILED}, [traceback.format_exc()])


def check(kind, folder, is_brief=False):
    """`is_brief` keeps only the comparison on two ranks of the full fine-tune, and runs bf16 on one."""
    result, rows = Result(kind), tiny.token_rows(LENGTHS)
    data = tiny.write_jsonl(folder / "rows.jsonl", rows)

    def recipe(name, **keys):
        common = {"train__micro_batch_tokens": 48, "train__steps": 2, "optimizer__lr": 1e-3, "data__shuffle": False}
        return live.recipe(folder / kind, data, output=str(folder / name), **common, **keys)

    def attempt(column, work, *args):
        try:
            result.cells[column] = work(*args) or PASS
        except BadInput as error:
            reason = str(error).replace(str(folder / kind), kind)
            result.cells[column] = REFUSED
            result.reasons += [reason] * (reason not in result.reasons)
        except Exception:
            result.cells[column] = FAILED
            result.reasons.append(f"{column}: {traceback.format_exc()}")

    def compare(outcome, recipe):
        if isinstance(outcome, BadInput):
            raise outcome
        step, run = outcome
        assert run.verification["passed"]
        if recipe.model.precision == "fp32":
            result.worst = max(result.worst, _against_plain(step, run, recipe, rows))
        if not recipe.lora and recipe.model.precision == "fp32":
            result.cells["batches"] = step.paths.batching
            result.cells["chunked loss"] = "yes" if step.paths.head else "no"

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        is_mixture = models.save(kind, folder / kind)
        alone = {"full": {}, "LoRA": {"lora__rank": 4}}
        shared = {"FSDP2": {"train__activation_checkpointing": True, "parallel__reshard_after_forward": True}}
        (alone if is_brief else shared)["bf16"] = {"model__precision": "bf16"}
        if is_mixture and not is_brief:
            shared["balancing"] = {"lora__rank": 4, "train__balancing_loss": BALANCE}
        for column in list(alone)[is_brief:]:
            attempt(column, lambda own: compare(_outcomes([own])[0], own), recipe(column, **alone[column]))
        if PASS not in result.cells.values():
            return result
        recipes = {column: recipe(column, **keys) for column, keys in shared.items()}
        outcomes = {}
        attempt(
            "FSDP2",
            lambda: outcomes.update(
                zip(recipes, on_ranks(2, _outcomes, [*recipes.values()], detail=False)[0], strict=True)
            ),
        )
        for column, outcome in outcomes.items():
            attempt(column, compare, outcome, recipes[column])
    return result


def _outcomes(recipes):
    outcomes = []
    for recipe in recipes:
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                outcomes.append(live.first_step_and_run(recipe))
        except BadInput as error:
            outcomes.append(error)
    return outcomes


def _against_plain(step, run, recipe, rows):
    """Returns the worst error."""
    model = plain.load_adapter(run.export, step.adapters) if recipe.lora else plain.load(recipe.model.name)
    if not recipe.lora:  # loading unfreezes what a constructor froze
        with torch.device("meta"):
            built = type(model)(model.config)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = built.get_parameter(name).requires_grad
    loss = plain.loss(model, rows, recipe.train.balancing_loss)
    assert math.isclose(step.loss + recipe.train.balancing_loss * step.balancing, loss, rel_tol=1e-5)
    errors = plain.floored_errors(step.gradients, plain.gradients(model))
    assert not (wrong := {name: error for name, error in errors.items() if not error <= LIMIT}), wrong
    return max(errors.values())
