"""One type against the reference loop: gradients, then training, the export and its verdict."""

import contextlib
import io
import math
import re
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
AXES = {
    "tensor": {"parallel__tensor": 2},
    "sequence": {"parallel__tensor": 2, "parallel__sequence": True},
    "pipeline": {"parallel__pipeline": 2},
    "context": {"parallel__context": 2},
    "expert": {"parallel__expert": 2},
}
PARTS = ("training", "axes")
PASS = "yes"
IN_PART = "in part"
REFUSED = "refused"
FAILED = "FAILED"


@dataclass
class Result:
    kind: str
    cells: dict = field(default_factory=dict)
    reasons: dict = field(default_factory=dict)  # by column
    errors: dict = field(default_factory=dict)

    def take(self, later):
        """Overwrite the columns that a later result has."""
        for column in later.cells:
            self.reasons.pop(column, None)
        self.cells = self.cells | later.cells
        self.reasons = self.reasons | later.reasons
        self.errors = self.errors | later.errors


def check_apart(kind, parts):
    """Check the type in a temporary folder, and return any exception as a failed result."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return check(kind, Path(folder), parts)
        except Exception:
            return Result(kind, {"full": FAILED}, {"full": traceback.format_exc()})


def check(kind, folder, parts=PARTS, is_brief=False):
    """Return the type's result. `is_brief` compares the full fine-tune only on two ranks, and runs bf16 on one."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        trial = _Trial(kind, folder)
        if "training" in parts:
            trial.training(is_brief)
        if "axes" in parts and trial.result.cells.get("full") != REFUSED:
            trial.axes()
    return trial.result


class _Trial:
    def __init__(self, kind, folder):
        self.result = Result(kind)
        self._folder = folder
        self._rows = tiny.related_rows(LENGTHS)
        self._is_mixture = models.save(kind, folder / kind)
        tiny.write_jsonl(folder / "rows.jsonl", self._rows)

    def training(self, is_brief):
        alone = {"full": {}, "LoRA": {"lora__rank": 4}}
        shared = {"FSDP2": {"train__activation_checkpointing": True, "parallel__reshard_after_forward": True}}
        with_bf16 = alone if is_brief else shared
        with_bf16["bf16"] = {"model__precision": "bf16"}
        if self._is_mixture and not is_brief:
            shared["balancing"] = {"lora__rank": 4, "train__balancing_loss": BALANCE}
        first = 1 if is_brief else 0
        for column in list(alone)[first:]:
            self._columns(1, live.first_step_and_run, {column: alone[column]})
        if PASS in self.result.cells.values():
            self._columns(2, live.first_step_and_run, shared)

    def axes(self):
        keys = {"train__activation_checkpointing": True}
        self._columns(
            2, _first_step, {axis: keys | AXES[axis] for axis in AXES if axis != "expert" or self._is_mixture}
        )

    def _columns(self, ranks, work, columns):
        common = {"train__micro_batch_tokens": 48, "train__steps": 2, "optimizer__lr": 1e-3, "data__shuffle": False}
        common["parallel__timeout_seconds"] = 60
        model = self._folder / self.result.kind
        data = self._folder / "rows.jsonl"
        recipes = [live.recipe(model, data, output=str(self._folder / c), **common, **columns[c]) for c in columns]
        try:
            outcomes = on_ranks(ranks, _outcomes, work, recipes)[0]
        except Exception as error:
            outcomes = [error] + [RuntimeError("see the first column of this group")] * (len(recipes) - 1)
        for column, recipe, outcome in zip(columns, recipes, outcomes, strict=True):
            try:
                self.result.cells[column] = self._compare(column, recipe, outcome)
            except BadInput as error:
                reason = re.sub(r"\. On 2 ranks, try.*", ".", str(error), flags=re.DOTALL)
                self.result.cells[column] = REFUSED
                self.result.reasons[column] = reason.replace(str(model), self.result.kind)
            except Exception:
                self.result.cells[column] = FAILED
                self.result.reasons[column] = traceback.format_exc()

    def _compare(self, column, recipe, outcome):
        if isinstance(outcome, Exception):
            raise outcome
        step, run = outcome
        if recipe.model.precision == "fp32":
            self.result.errors[column] = _against_plain(step, run, recipe, self._rows)
        if column in ("full", "FSDP2"):
            self.result.cells |= {"batches": step.paths.batching, "chunked loss": "yes" if step.paths.head else "no"}
        return IN_PART if any("no exact way" in note for note in step.notes) else PASS


def _first_step(recipe):
    return live.first_step(recipe), None


def _outcomes(work, recipes):
    """Return the result of `work` for each recipe, or the `BadInput` that it raised."""
    outcomes = []
    for recipe in recipes:
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                outcomes.append(work(recipe))
        except BadInput as error:
            outcomes.append(error)
    return outcomes


def _against_plain(step, run, recipe, rows):
    """Assert that the step matches the reference loop, and return the worst relative gradient error."""
    model = plain.load_adapter(run.export, step.adapters) if recipe.lora else plain.load(recipe.model.name)
    if not recipe.lora:  # loading unfreezes what a constructor froze
        with torch.device("meta"):
            built = type(model)(model.config)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = built.get_parameter(name).requires_grad
    balance = recipe.train.balancing_loss or 0.0
    loss = plain.loss(model.train(), rows, balance)
    assert math.isclose(step.loss + balance * step.balancing, loss, rel_tol=1e-5)
    errors = plain.floored_errors(step.gradients, plain.gradients(model))
    wrong = {name: error for name, error in errors.items() if not error <= LIMIT}
    assert not wrong, wrong
    return max(errors.values())
