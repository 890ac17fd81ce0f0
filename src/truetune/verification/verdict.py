"""Sends the stranger to an export, and compares its findings with what the live model recorded."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from truetune.checkpoint import run as layout
from truetune.checkpoint.run import Run, read_versioned, write_json
from truetune.errors import BadInput, CheckFailed, RunFailed, some
from truetune.model.probes import NOISE_FACTOR
from truetune.observe.terminal import Terminal
from truetune.verification import reference, stranger
from truetune.verification.checks import Check, divergence

# Under these variables transformers would take the stranger for a rank.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def verify(run: Run, terminal: Terminal, copy: Path | None = None) -> dict[str, Any]:
    """Check the run's export and store the verdict, or check `copy` and store nothing. Raises if a check fails."""
    export, probes = copy or run.export, run.path / layout.PROBES
    if not (run.path / layout.MARKER).is_file():
        raise BadInput(f"{run.path} is not a run folder.")
    if not export.is_dir():
        raise BadInput(f"There is no export at {export}.")
    if not probes.is_dir():
        raise BadInput(f"{run.path} ended before it recorded its probes, so its export cannot be verified.")
    expected = read_versioned(probes / "probes.json", reference.FORMAT)
    recorded = load_file(probes / "probes.safetensors")
    terminal.say("Verifying the export in a fresh process that knows nothing of truetune")
    checks = [Check(**expected["live"]), *_stranger_checks(export, probes, expected, recorded)]
    cost = recorded["rounding"].nan_to_num(torch.finfo(torch.float32).max, posinf=torch.finfo(torch.float32).max)
    report = {
        "format": layout.FORMAT,
        "passed": all(check.passed for check in checks),
        "checks": [check.as_json() for check in checks],
        "rounding": {"mean_kl": cost.mean().item(), "max_kl": cost.max().item()},
    }
    if copy is None:
        write_json(run.path / layout.VERIFICATION, report)
    announce(report, export, terminal)
    return report


def announce(report: dict[str, Any], export: Path, terminal: Terminal) -> None:
    for check in report["checks"]:
        value, limit = ("not finite" if check[key] is None else f"{check[key]:.2g}" for key in ("value", "limit"))
        line = f"  {'pass' if check['passed'] else 'FAIL'}  {check['name']:<17} {value:>8}  (limit {limit})"
        terminal.say(line, None if check["passed"] else "red")
    if not report["passed"]:
        causes = "".join(f"\n  {check['name']}: {check['detail']}" for check in report["checks"] if not check["passed"])
        raise CheckFailed(f"The export at {export} is NOT the trained model.{causes}")
    if cost := report["rounding"]["mean_kl"]:
        terminal.say(f"  Rounding to the export's type moves predictions by a mean KL of {cost:.2g} nats.")
    terminal.say(f"Verified: the export is the trained model. It is in {export}", "bold green")


def _stranger_checks(
    export: Path, probes: Path, expected: dict[str, Any], recorded: dict[str, torch.Tensor]
) -> list[Check]:
    with tempfile.TemporaryDirectory() as scratch:
        if failure := run_stranger(export, probes, Path(scratch)):
            return [Check("loads", 1, 0, f"plain transformers fails on it: {failure}")]
        found = json.loads((Path(scratch) / "found.json").read_text())
        observed = load_file(Path(scratch) / "found.safetensors")["log_probabilities"].clone()

    names = {**expected["tensors"], **found["tensors"]}
    changed = [name for name in names if expected["tensors"].get(name) != found["tensors"].get(name)]
    lost_stops = [token for token in expected["stop_ids"] if token not in found["stop_ids"]]
    # KL grows with the square of an error.
    kl, limits = divergence(recorded["log_probabilities"], observed), NOISE_FACTOR**2 * recorded["noise"]
    where = f"KL from the trained model in nats, over {len(kl)} positions of real samples"
    checks = [
        _none_of("loads", found["problems"], "plain transformers loads every tensor", "{}"),
        _none_of("tensors", changed, f"all {len(names)} hold the trained values, bit for bit", "these differ: {}"),
        Check("logits (max KL)", kl.max().item(), limits.max().item(), f"largest {where}"),
        Check("logits (mean KL)", kl.mean().item(), limits.mean().item(), f"mean {where}"),
        _none_of("stop ids", lost_stops, f"generation stops at {found['stop_ids']}", "generation runs past token {}"),
    ]
    if expected["tokenizer"]:
        for name, aspects in (
            ("tokenizer", ("vocabulary", "encodings")),
            ("chat template", ("text", "special tokens")),
        ):
            differing = [key for key in aspects if found["tokenizer"][key] != expected["tokenizer"][key]]
            checks.append(_none_of(name, differing, "as in training", "differs from training in its {}"))
    return checks


def run_stranger(export: Path, probes: Path, out: Path) -> str | None:
    """Its last words if it failed."""
    environment = {key: value for key, value in os.environ.items() if key not in _LAUNCHER_VARIABLES}
    environment |= {"HF_MODULES_CACHE": str(out / "modules"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # -P keeps the script's own folder off the import path.
    command = [sys.executable, "-P", stranger.__file__, str(export.absolute()), str(probes), str(out)]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode < 0:
        raise RunFailed(
            f"The verifier was killed by signal {-done.returncode}, perhaps for want of memory: it loads the model in "
            f"fp32. The export is kept, unverified. Run `truetune verify {probes.parent}` where there is room."
        )
    return (done.stderr.strip().splitlines() or ["no message"])[-1] if done.returncode else None


def _none_of(name: str, faults: list[Any], if_none: str, otherwise: str) -> Check:
    return Check(name, len(faults), 0, otherwise.format(some(faults)) if faults else if_none)
