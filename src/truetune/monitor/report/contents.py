"""What a report knows of one run. Every file but the marker may be missing."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.checkpoint.folder import RunInfo, require_run
from truetune.checkpoint.run import ANSWERS, DATA, ENDING, FORMAT, METRICS, VERIFICATION, Run, read_versioned
from truetune.errors import BadInput
from truetune.monitor import rounding
from truetune.monitor.report.plots import Point
from truetune.monitor.terminal import duration
from truetune.recipe.schema import flatten

Line = dict[str, float]


@dataclass(frozen=True)
class ReportData:
    name: str
    run_info: RunInfo
    metrics: list[Line]
    verdict: dict[str, Any]
    data: dict[str, Any]
    answers: dict[str, Any]
    ending: dict[str, Any]  # why it has not finished

    @staticmethod
    def of(run: Run, name: str) -> "ReportData":
        run_info = require_run(run)

        def read(file: str, is_current: bool = True) -> dict[str, Any]:
            return read_versioned(run.path / file, FORMAT) if is_current and (run.path / file).is_file() else {}

        def aside(file: str, is_current: bool = True) -> dict[str, Any]:
            """The page can do without it."""
            try:
                return read(file, is_current)
            except BadInput as error:
                return {"remark": str(error)}

        metrics = run.metrics if (run.path / METRICS).is_file() else []
        # While a run is trained further, these two are of the export that it had before.
        verdict, answers = read(VERIFICATION, run_info.finished), aside(ANSWERS, run_info.finished)
        return ReportData(name, run_info, metrics, verdict, aside(DATA), answers, aside(ENDING, not run_info.finished))

    @property
    def state(self) -> str:
        if self.verdict:
            return "passed" if self.verdict["passed"] else "failed"
        return "unverified" if self.run_info.finished else self.ending.get("state", "unfinished")

    @property
    def variables(self) -> dict[str, str]:
        """The names of `env`. A report is passed around, so it has none of their values."""
        return dict.fromkeys(self.run_info.recipe.env, "(not shown)")

    @property
    def done(self) -> int:
        return int(max((line["step"] for line in self.metrics), default=0))

    def curve(self, key: str, value: Callable[[Line], float] | None = None) -> list[Point]:
        lines = [line for line in self.metrics if line.get(key) is not None]
        points = [(line["step"], value(line) if value else line[key]) for line in lines]
        return [point for point in points if math.isfinite(point[1])]

    @property
    def about_rounding(self) -> str | None:
        return rounding.describe(self.verdict["rounding"]) if "rounding" in self.verdict else None

    @property
    def figures(self) -> dict[str, str]:
        def change(key: str) -> str | None:
            values = [value for _, value in self.curve(key)]
            return f"{values[0]:.4g} → {values[-1]:.4g}" if values else None

        seconds, tokens = (sum(value for _, value in self.curve(key)) for key in ("seconds", "tokens"))
        export_loss = self.verdict.get("validation_loss")
        found = {
            "Steps": f"{self.done:,} of {self.run_info.steps:,}",
            "Loss": change("loss"),
            "Validation loss": change("validation_loss"),
            "Export's validation loss": None if export_loss is None else f"{export_loss:.4g}",
            "Tokens per second": f"{tokens / seconds:,.0f}" if seconds else None,
            "Time in steps": duration(seconds),
        }
        return {name: text for name, text in found.items() if text}


def differences(runs: Sequence[ReportData]) -> dict[str, list[str]]:
    """For each key of the recipe on which the runs differ, each one's value. Data and models count by content too."""
    recipes = [dict(flatten(run.run_info.recipe)) for run in runs]
    for recipe, run in zip(recipes, runs, strict=True):
        identity = run.run_info.identity
        recipe["(the training samples)"] = identity.tokens[:12]
        recipe["(the base model's commit)"] = identity.revision
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key not in ("output", "lora"))
    shown = {key: [json.dumps(r[key], ensure_ascii=False) if key in r else "-" for r in recipes] for key in keys}
    found = {key: values for key, values in shown.items() if len(set(values)) > 1}
    if "env" in found:
        found["env"] = [json.dumps(run.variables) for run in runs]
    return found
