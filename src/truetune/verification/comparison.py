"""Sends the stranger to an export, and compares its findings with the reference."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from truetune.checkpoint import run as layout
from truetune.errors import RunFailed, join_names
from truetune.model.noise import NOISE_FACTOR
from truetune.recipe.variables import LAUNCHER_VARIABLES
from truetune.verification import code, diagnosis, reference
from truetune.verification.checks import Check, divergence

_SHORTAGE = re.compile("MemoryError|out of memory|allocate memory|ALLOC_FAILED|No space left|CUDA error")
VERIFIER = Path(__file__).parents[1] / "standalone/__main__.py"
LEAST_ROOM = 1  # every weight stays on the disk until it is used


def compare_export(export: Path, probes: Path, trust_code: bool = False, gpu_room: int | None = None) -> dict[str, Any]:
    """Return the verdict, in the form of verification.json. `gpu_room` limits the bytes of weights on a GPU."""
    expected, recorded = reference.read(probes)
    checks = [Check(**check) for check in expected["checks"]]
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if expected["code"] and (foreign := code.foreign(export, expected["code"], trust_code)):
            checks.append(
                Check("code", len(foreign), 0, f"not run, since it is not what was trained: {join_names(foreign)}")
            )
        elif failure := run_verifier(export, probes, scratch, gpu_room):
            _require_fair(failure, scratch, expected["base"])
            checks.append(Check("loads", 1, 0, f"plain transformers fails on it: {failure}"))
        else:
            found, logits = json.loads((scratch / "found.json").read_text()), scratch / "found.safetensors"
            observed = load(logits.read_bytes())["log_probabilities"] if logits.exists() else torch.tensor(math.nan)
            checks += [*_model_checks(expected, found, recorded, observed), *_text_checks(expected, found)]
            if all(check.passed for check in checks):
                report["other_settings"] = diagnosis.differing_settings(found, matters=False)
            else:
                report["diagnosis"] = diagnosis.diagnose(expected, found)
    cost = recorded["rounding"].nan_to_num(torch.finfo(torch.float32).max, posinf=torch.finfo(torch.float32).max)
    return {
        "format": layout.FORMAT,
        "passed": all(check.passed for check in checks),
        "checks": [check.as_json() for check in checks],
        "rounding": {"mean_kl": cost.mean().item(), "max_kl": cost.max().item(), "survives": expected["survives"]},
        **report,
    }


def run_verifier(export: Path, probes: Path, out: Path, gpu_room: int | None = None) -> str | None:
    """Run the verifier, and return its last line of error output if it failed.

    If it runs out of memory, try again with the weights left on the disk.
    """
    # With these variables set, transformers would treat the verifier as a rank.
    environment = {key: value for key, value in os.environ.items() if key not in LAUNCHER_VARIABLES}
    environment |= {"HF_MODULES_CACHE": str(out / "modules"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # -P keeps the script's own folder off the import path.
    command = [sys.executable, "-P", str(VERIFIER), str(export.absolute()), str(probes.absolute()), str(out)]
    for limits in ({"gpu_room": gpu_room}, {"room": LEAST_ROOM}):
        done = subprocess.run(
            [*command, json.dumps(limits)],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        words = (done.stderr.strip().splitlines() or ["no message"])[-1] if done.returncode else ""
        is_short = bool(done.returncode and _SHORTAGE.search(done.stderr))
        if not (is_short or done.returncode == -signal.SIGKILL):
            break
    if is_short or done.returncode < 0:
        cause = words if is_short else f"it was killed by {signal.Signals(-done.returncode).name}"
        raise RunFailed(
            f"The verifier could not finish: {cause}. The export is kept, unverified. Run `truetune verify` where "
            "there is more memory, or more room in TMPDIR."
        )
    return words or None


def _require_fair(failure: str, scratch: Path, base: str | None) -> None:
    """Some failures say nothing about the export."""
    if (scratch / "base").exists() and (scratch / "base").read_text() == base:
        raise RunFailed(
            f"The adapter cannot be verified, because its base model {base} does not load: {failure} If that has "
            "moved, run the training command with its new place, and then `truetune export`."
        )
    if (scratch / "offloading").exists():
        raise RunFailed(
            f"The export cannot be verified here. It does not fit on one device, and offloading fails: {failure} "
            "Run `truetune verify` where there is more memory."
        )


def _model_checks(
    expected: dict[str, Any], found: dict[str, Any], recorded: dict[str, torch.Tensor], observed: torch.Tensor
) -> list[Check]:
    problems = [f"{key} is missing" for key in found["missing"]]
    problems += [f"{key} binds to no layer" for key in found["unbound"]]
    named, own = found["architectures"]
    if expected["architectures"] and named not in (expected["architectures"], own):
        problems.append(f"servers would build {named}, as config.json says, and not {expected['architectures']}")
    narrower = [found["type"]] * diagnosis.declares_a_narrower_type(expected, found)
    settings = diagnosis.differing_settings(found, matters=True)
    exact = f"all {len(expected['tensors'])} hold the trained values, bit for bit"
    # KL grows with the square of an error.
    kl, limits = divergence(recorded["log_probabilities"], observed), NOISE_FACTOR**2 * recorded["noise"]
    where = f"KL from the trained model in nats, over {len(kl)} positions of real samples"
    # An adapter's are in its base, where they may have any type that holds their values.
    rounded = [name for name in expected["stored_fp32"] if found["stored_types"].get(name, "F32") != "F32"]
    rounded = rounded or [name for name in diagnosis.differing_tensors(expected, found) if name in expected["fp32"]]
    kept = _none_of("fp32 tensors", rounded, f"all {len(expected['fp32'])} are unrounded", "rounded or changed: {}")
    return [
        _none_of("loads", problems, "plain transformers loads every tensor", "{}"),
        _none_of("tensors", diagnosis.differing_tensors(expected, found), exact, "these differ: {}"),
        *[kept] * bool(expected["fp32"]),
        _none_of("declared type", narrower, "loading keeps the weights' values", "loading rounds the weights to {}"),
        _none_of("config", settings, "every field that the model reads is as in training", "{}"),
        Check("logits (max KL)", kl.max().item(), limits.max().item(), f"largest {where}"),
        Check("logits (mean KL)", kl.mean().item(), limits.mean().item(), f"mean {where}"),
    ]


def _text_checks(expected: dict[str, Any], found: dict[str, Any]) -> list[Check]:
    stops, known = expected["stop_ids"], {*expected["stop_ids"], *expected["own_stop_ids"]}
    faults = [f"generation runs past token {token}" for token in stops if token not in found["stop_ids"]]
    faults += [f"generation stops at token {token}" for token in found["stop_ids"] if stops and token not in known]
    faults += [f"config or tokenizer end a text with {n}" for n in found["other_stop_ids"] if stops and n not in known]
    checks = [_none_of("stop ids", faults, f"generation stops at {found['stop_ids']}", "{}")]
    if expected["tokenizer"]:
        aspects = {"tokenizer": ("vocabulary", "encodings"), "chat template": ("text", "special tokens")}
        for name, keys in aspects.items():
            differing = [key for key in keys if found["tokenizer"][key] != expected["tokenizer"][key]]
            checks.append(_none_of(name, differing, "as in training", "differs from training in its {}"))
    if expected["processor"]:
        faults = diagnosis.processor_faults(expected, found)
        checks.append(_none_of("processor", faults, "it makes the same inputs of real images as in training", "{}"))
    return checks


def _none_of(name: str, faults: list[Any], if_none: str, otherwise: str) -> Check:
    return Check(name, len(faults), 0, otherwise.format(join_names(faults)) if faults else if_none)
