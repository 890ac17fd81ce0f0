"""The model's own forward pass, with which the probes compare. A model that no path could train is refused here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, join_names, one_line
from truetune.model.checks.logit_comparer import SCORED, Baseline, LogitComparer, excess
from truetune.model.forward.forward import FastPaths
from truetune.private import torch as private_torch


def of_text(comparer: LogitComparer, sample: Sample) -> Baseline:
    replaced: list[str] = []
    before = _changes(comparer)
    with register_module_parameter_registration_hook(partial(_note_new_value, replaced)):
        own = _own_logits(comparer, sample, f"The model's forward pass fails on {len(sample)} tokens")
    after = _changes(comparer)
    if rewritten := [name for name in before if before[name] != after[name]] + replaced:
        raise BadInput(
            f"The model's code rewrites {join_names(rewritten, 3)} when it evaluates, so checkpoints and the export "
            "would hold other weights. If its config has a switch for that, turn it off in a copy."
        )
    if own.isnan().any():
        raise BadInput("The model gives NaN before any training. Its weights or its config are damaged.")
    limit = comparer.limit(FastPaths(), sample, own)
    half, changed = len(sample) // 2, comparer.logits(FastPaths(), [comparer.sibling(sample)])
    _require_causal(comparer, excess(changed[:half], own[:half], limit, "later tokens change earlier logits"))
    return Baseline(sample, own, limit)


def of_images(comparer: LogitComparer, samples: Sequence[Sample], least_limit: float) -> list[Baseline]:
    """`samples` are real ones that have images."""
    found = []
    for sample in map(_scored_at_its_end, samples):
        own = _own_logits(comparer, sample, "The model fails on what its processor makes of an image")
        found.append(Baseline(sample, own, max(least_limit, comparer.limit(FastPaths(), sample, own))))
    for first in found[:1]:
        ids = np.concatenate([first.sample.input_ids[:-1], comparer.sample(1).input_ids])
        changed = comparer.logits(FastPaths(), [replace(first.sample, input_ids=ids)])
        _require_causal(comparer, first.excess(changed, "after an image, later tokens change earlier logits"))
    return found


def require_unchanged(comparer: LogitComparer, baseline: Baseline) -> None:
    """For after the long probes, which a model with a memory of its inputs would not have forgotten."""
    if fault := comparer.first_error(
        baseline.excess(comparer.logits(FastPaths(), [baseline.sample]), "the same tokens give others")
    ):
        raise BadInput(f"The model's logits depend on its earlier inputs, and so on the layout: {fault}.")


def _own_logits(comparer: LogitComparer, sample: Sample, failure: str) -> torch.Tensor:
    try:
        return comparer.logits(FastPaths(), [sample])
    except Exception as error:
        private_torch.reraise_if_fatal(error)
        raise BadInput(f"{failure}: {one_line(error)}") from None


def _require_causal(comparer: LogitComparer, own_fault: str | None) -> None:
    if fault := comparer.first_error(own_fault):
        raise BadInput(f"The model is not causal, so it would learn to read its targets: {fault}.")


def _changes(comparer: LogitComparer) -> dict[str, int]:
    return {
        name: private_torch.changes(parameter) for name, parameter in comparer.reference_model.model.named_parameters()
    }


def _note_new_value(names: list[str], module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    """peft also registers parameters as it runs, but those are the ones that were there."""
    if isinstance(parameter, nn.Parameter) and getattr(module, name, parameter) is not parameter:
        names.append(f"the {name} of its {type(module).__name__}")


def _scored_at_its_end(sample: Sample) -> Sample:
    labels = sample.labels.copy()
    labels[np.flatnonzero(labels != IGNORE)[:-SCORED]] = IGNORE
    return replace(sample, labels=labels, values={})
