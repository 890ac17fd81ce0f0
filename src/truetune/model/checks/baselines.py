"""The stock logits that the start-up checks compare with. Models that no path could train are rejected here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from truetune.data.samples import IGNORE, Sample
from truetune.errors import BadInput, join_names, one_line
from truetune.model.checks.logit_comparer import SCORED, Baseline, LogitComparer, mismatch
from truetune.model.forward.forward import FastPaths
from truetune.private import torch as private_torch


def of_text(comparer: LogitComparer, sample: Sample) -> Baseline:
    """Return the baseline of a text sample. Every rank must call this.

    Raise BadInput if the model fails, changes its own weights, returns NaN or is not causal.
    """
    replaced: list[str] = []
    before = _version_counters(comparer)
    with register_module_parameter_registration_hook(partial(_record_replacement, replaced)):
        stock = _stock_logits(comparer, sample, f"The model's forward pass fails on {len(sample)} tokens")
    after = _version_counters(comparer)
    rewritten = [name for name in before if before[name] != after[name]] + replaced
    if rewritten:
        raise BadInput(
            f"The model's code rewrites {join_names(rewritten, 3)} when it evaluates, so checkpoints and the export "
            "would hold other weights. If its config has a switch for that, turn it off in a copy."
        )
    if stock.isnan().any():
        raise BadInput("The model returns NaN before any training. Its weights or its config are damaged.")
    limit = comparer.limit(FastPaths(), sample, stock)
    half = len(sample) // 2
    changed = comparer.logits(FastPaths(), [comparer.sibling(sample)])
    _require_causal(comparer, mismatch(changed[:half], stock[:half], limit, "later tokens change earlier logits"))
    return Baseline(sample, stock, limit)


def of_images(comparer: LogitComparer, samples: Sequence[Sample], min_limit: float) -> list[Baseline]:
    """Return the baselines of real samples with images, with tolerances of at least `min_limit`.

    Raise BadInput if the model fails on an image, or is not causal after one. Every rank must call this.
    """
    baselines = []
    for sample in map(_keep_last_targets, samples):
        stock = _stock_logits(comparer, sample, "The model fails on what its processor makes of an image")
        baselines.append(Baseline(sample, stock, max(min_limit, comparer.limit(FastPaths(), sample, stock))))
    if baselines:
        first = baselines[0]
        ids = np.concatenate([first.sample.input_ids[:-1], comparer.sample(1).input_ids])
        changed = comparer.logits(FastPaths(), [replace(first.sample, input_ids=ids)])
        _require_causal(comparer, first.mismatch(changed, "after an image, later tokens change earlier logits"))
    return baselines


def require_unchanged(comparer: LogitComparer, baseline: Baseline) -> None:
    """Raise BadInput if the baseline's sample now has other logits. Every rank must call this.

    Call it after the checks with long samples, to catch a model that keeps state from one input to the next.
    """
    logits = comparer.logits(FastPaths(), [baseline.sample])
    if problem := comparer.first_error(baseline.mismatch(logits, "the same tokens now get other logits")):
        raise BadInput(f"The model's logits depend on its earlier inputs, and so on the layout: {problem}.")


def _stock_logits(comparer: LogitComparer, sample: Sample, failure: str) -> torch.Tensor:
    """Return the logits of the stock forward pass. If it fails, raise a BadInput that starts with `failure`."""
    try:
        return comparer.logits(FastPaths(), [sample])
    except Exception as error:
        private_torch.reraise_if_fatal(error)
        raise BadInput(f"{failure}: {one_line(error)}") from None


def _require_causal(comparer: LogitComparer, local_problem: str | None) -> None:
    if problem := comparer.first_error(local_problem):
        raise BadInput(f"The model is not causal, so it would learn to read its targets: {problem}.")


def _version_counters(comparer: LogitComparer) -> dict[str, int]:
    """Return how many times each parameter has been changed in place."""
    parameters = comparer.reference_model.model.named_parameters()
    return {name: private_torch.changes(parameter) for name, parameter in parameters}


def _record_replacement(names: list[str], module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    """Record a parameter that the model replaces. peft registers existing ones again as it runs, which is harmless."""
    if isinstance(parameter, nn.Parameter) and getattr(module, name, parameter) is not parameter:
        names.append(f"the {name} of its {type(module).__name__}")


def _keep_last_targets(sample: Sample) -> Sample:
    """Return the sample with only its last `SCORED` targets."""
    labels = sample.labels.copy()
    labels[np.flatnonzero(labels != IGNORE)[:-SCORED]] = IGNORE
    return replace(sample, labels=labels, values={})
