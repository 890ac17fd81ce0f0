"""Where an export first departs from the trained model, and why. Reads the reference and the stranger's findings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from truetune.errors import join_names
from truetune.model.noise import NOISE_FACTOR

Findings = Mapping[str, Any]

_ROUNDED = 0.02  # a relative change that rounding to a 16-bit type stays below


def diagnose(expected: Findings, found: Findings) -> dict[str, Any]:
    """The first module whose output differs, if any does, and the causes with the likeliest first."""
    module = _first_difference(expected["modules"], found["modules"])
    causes = [{"kind": kind, "detail": detail} for kind, detail in _causes(expected, found)]
    if module is not None and not causes:
        versions = f"transformers {found['transformers']} here, {expected['transformers']} in training"
        causes = [{"kind": "code", "detail": f"tensors and config agree, so the model's code differs ({versions})"}]
    return {"module": module, "causes": causes}


def differing_tensors(expected: Findings, found: Findings) -> list[str]:
    held = found["buffers"] | found["tensors"]
    names = {**expected["tensors"], **found["tensors"]}
    return [name for name in names if _digest(expected["tensors"].get(name)) != _digest(held.get(name))]


def differing_settings(found: Findings, matters: bool) -> list[str]:
    """Name the changed fields of the configs with both values: those that can change an output, or the others."""
    return [
        f"{change['key']} in {change['file']} is {change['found'] or 'unset'}, not {change['trained'] or 'unset'}"
        for change in found["config_changes"]
        if change["matters"] == matters
    ]


def declares_a_narrower_type(expected: Findings, found: Findings) -> bool:
    """transformers loads a model in the type that its config declares."""
    needed = {tensor["type"] for tensor in expected["tensors"].values()}
    return found["type"] not in (None, "float32", "float64", expected["declared_type"]) and needed != {found["type"]}


def processor_faults(expected: Findings, found: Findings) -> list[str]:
    """With the settings that may explain them."""
    if not (before := expected.get("processor")):
        return []
    now, faults = found["processor"], []
    for number, inputs in before["inputs"].items():
        if number not in now["inputs"]:
            faults.append("an image becomes other tokens")
            continue
        for key in {**inputs, **now["inputs"][number]}:
            old, new = inputs.get(key), now["inputs"][number].get(key)
            is_alike = old and new and old["shape"] == new["shape"]
            limit = NOISE_FACTOR * torch.finfo(torch.float32).eps
            if not (is_alike and math.dist(old["sketch"], new["sketch"]) <= limit * math.hypot(*old["sketch"])):
                faults.append(f"an image gives other {key}")
    changed = {key: value for key, value in before["settings"].items() if now["settings"].get(key, value) != value}
    causes = [f"{key} is {now['settings'][key]}, not {value}" for key, value in changed.items() if faults]
    return [*dict.fromkeys(faults), *causes, *["its chat template differs"] * (before["template"] != now["template"])]


def _first_difference(expected: Findings, found: Findings) -> str | None:
    for name, module in expected.items():
        size = math.hypot(*module["sketch"])
        limit = NOISE_FACTOR * max(module["noise"], torch.finfo(torch.float32).eps * size)
        if math.isfinite(limit) and not (name in found and math.dist(module["sketch"], found[name]) <= limit):
            return name or "the model itself, after its last module"
    return None


def _causes(expected: Findings, found: Findings) -> Iterator[tuple[str, str]]:
    held, settings = found["buffers"] | found["tensors"], differing_settings(found, matters=True)
    differing = differing_tensors(expected, found)
    unexplained = [name for name in differing if name in held and name in expected["tensors"]]
    is_other_shape = len(unexplained) < len(differing)
    if faults := processor_faults(expected, found):
        yield "processor", join_names(faults)
    if is_other_shape:  # an adapter's choice of layers shows only here
        settings += differing_settings(found, matters=False)
    if settings and is_other_shape:
        yield "config", join_names(settings, 3)

    before, now = ({frozenset(group) for group in side["ties"]} for side in (expected, found))
    for group in (group for group in before ^ now if group & set(differing)):
        state = "share one tensor in the trained model, but not" if group in before else "are apart, but are tied"
        yield "tie", f"{' and '.join(sorted(group))} {state} in the export"
        unexplained = [name for name in unexplained if name not in group]
    absent = found["missing"] or [name for name in differing if name not in held]
    if absent or found["unbound"]:
        parts = [f"the export lacks {join_names(absent, 3)}"] * bool(absent)
        parts += [f"no layer takes {join_names(found['unbound'], 3)}"] * bool(found["unbound"])
        yield "missing tensor", "; ".join(parts)
        unexplained = [name for name in unexplained if not any(key.endswith(name) for key in absent)]

    narrowed = [name for name in unexplained if _is_rounded(expected["tensors"][name], held[name])]
    if narrowed:
        yield "type", f"rounded to {held[narrowed[0]]['type']}: {join_names(narrowed, 3)}"
    elif declares_a_narrower_type(expected, found):
        yield "type", f"config.json declares {found['type']}, so loading it would round the weights"
    unexplained = [name for name in unexplained if name not in set(narrowed)] if len(narrowed) < len(differing) else []
    if changed := [name for name in unexplained if name not in found["buffers"]]:
        yield "changed tensor", join_names(changed, 3)
    if settings and not is_other_shape:
        yield "config", join_names(settings, 3)
    buffers = [name for name in unexplained if name in found["buffers"]]
    buffers += [name for name, own in expected["buffers"].items() if name in held and _gap(own, held[name]) > 1e-6]
    if buffers:
        yield "buffer", f"other values than in training in {join_names(buffers, 3)}"


def _is_rounded(expected: Findings, found: Findings) -> bool:
    return found["type"] not in ("float32", expected["type"]) and _gap(expected, found) < _ROUNDED


def _gap(expected: Findings, found: Findings) -> float:
    distance = math.dist(expected["sketch"], found["sketch"])
    if expected["digest"] == found["digest"]:
        return 0.0
    return distance / (math.hypot(*expected["sketch"]) or 1.0) if math.isfinite(distance) else math.inf


def _digest(tensor: Findings | None) -> str | None:
    return tensor["digest"] if tensor else None
