"""The model's own forward pass, with which the probes compare. A model that no path could train is refused here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, brief, some
from truetune.model.checks.logit_comparer import SCORED, Baseline, Gauge, excess
from truetune.model.forward.forward import Paths
from truetune.private import torch as private_torch


def of_text(gauge: Gauge, sample: Sample) -> Baseline:
    replaced: list[str] = []
    before = _changes(gauge)
    with register_module_parameter_registration_hook(partial(_note_new_value, replaced)):
        own = _own_logits(gauge, sample, f"The model's forward pass fails on {len(sample)} tokens")
    after = _changes(gauge)
    if rewritten := [name for name in before if before[name] != after[name]] + replaced:
        raise BadInput(
            f"The model's code rewrites {some(rewritten, 3)} when it evaluates, so checkpoints and the export "
            "would hold other weights. If its config has a switch for that, turn it off in a copy."
        )
    if own.isnan().any():
        raise BadInput("The model gives NaN before any training. Its weights or its config are damaged.")
    limit = gauge.limit(Paths(), sample, own)
    half, changed = len(sample) // 2, gauge.logits(Paths(), [gauge.sibling(sample)])
    _require_causal(gauge, excess(changed[:half], own[:half], limit, "later tokens change earlier logits"))
    return Baseline(sample, own, limit)


def of_images(gauge: Gauge, samples: Sequence[Sample], least_limit: float) -> list[Baseline]:
    """`samples` are real ones that have images."""
    found = []
    for sample in map(_scored_at_its_end, samples):
        own = _own_logits(gauge, sample, "The model fails on what its processor makes of an image")
        found.append(Baseline(sample, own, max(least_limit, gauge.limit(Paths(), sample, own))))
    for first in found[:1]:
        ids = np.concatenate([first.sample.input_ids[:-1], gauge.sample(1).input_ids])
        changed = gauge.logits(Paths(), [replace(first.sample, input_ids=ids)])
        _require_causal(gauge, first.excess(changed, "after an image, later tokens change earlier logits"))
    return found


def require_unchanged(gauge: Gauge, baseline: Baseline) -> None:
    """For after the long probes, which a model with a memory of its inputs would not have forgotten."""
    if fault := gauge.agree(baseline.excess(gauge.logits(Paths(), [baseline.sample]), "the same tokens give others")):
        raise BadInput(f"The model's logits depend on its earlier inputs, and so on the layout: {fault}.")


def _own_logits(gauge: Gauge, sample: Sample, failure: str) -> torch.Tensor:
    try:
        return gauge.logits(Paths(), [sample])
    except Exception as error:
        private_torch.raise_if_of_the_machine(error)
        raise BadInput(f"{failure}: {brief(error)}") from None


def _require_causal(gauge: Gauge, own_fault: str | None) -> None:
    if fault := gauge.agree(own_fault):
        raise BadInput(f"The model is not causal, so it would learn to read its targets: {fault}.")


def _changes(gauge: Gauge) -> dict[str, int]:
    return {name: private_torch.changes(parameter) for name, parameter in gauge.mirror.model.named_parameters()}


def _note_new_value(names: list[str], module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    """peft also registers parameters as it runs, but those are the ones that were there."""
    if isinstance(parameter, nn.Parameter) and getattr(module, name, parameter) is not parameter:
        names.append(f"the {name} of its {type(module).__name__}")


def _scored_at_its_end(sample: Sample) -> Sample:
    labels = sample.labels.copy()
    labels[np.flatnonzero(labels != IGNORE)[:-SCORED]] = IGNORE
    return replace(sample, labels=labels, values={})
