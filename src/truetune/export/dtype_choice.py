"""Choosing a whole model's type by how much of the training is left after rounding to it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from truetune.export.tensor_files import Types, export_types, usual_type
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.spec import ModelSpec
from truetune.model.values import DTYPES
from truetune.monitor.rounding import ENOUGH
from truetune.parallel.mesh import Mesh
from truetune.standalone import measure
from truetune.verification.checks import divergence
from truetune.verification.recording import CheckSample, Inputs
from truetune.verification.reference import Rounding, type_name

_POSITIONS = 64  # so many are spread over a sample, and so many more are at its end, where a reply is
_FP16_ROOM = torch.finfo(torch.float16).max / 2  # other samples may have larger activations than the measured ones


@dataclass(frozen=True)
class ExportType:
    name: str  # a value of `export.dtype` other than auto
    types: Types  # of each tensor
    rounding: Rounding


def choose(spec: ModelSpec, reference_model: ReferenceModel, inputs: Inputs, mesh: Mesh) -> ExportType:
    """Return the recipe's type, or for `auto` the first of the source's, fp16 and fp32 that keeps enough.

    Every rank calls. The mirror has no adapters.
    """
    asked = spec.recipe.export.dtype
    outputs = _Outputs(spec, reference_model, inputs, mesh)
    shares: dict[str, float] = {}

    def tried(name: str) -> ExportType:
        types = export_types(spec.base, spec.weights, name, spec.fp32)
        usual = type_name(usual_type(spec.base, types))
        share = outputs.share_kept(types)
        shares.setdefault(usual, share)
        return ExportType(name, types, Rounding(usual, share))

    first = tried("source" if asked == "auto" else asked)
    if asked != "auto" or first.rounding.survives >= ENOUGH:
        return first
    if "bfloat16" not in shares:  # the type that most servers compute in
        tried("bf16")
    overflows = "float16" not in shares and not outputs.fits_fp16()
    chosen = first if "float16" in shares or overflows else tried("fp16")
    if chosen.rounding.survives < ENOUGH:
        chosen = tried("fp32")
    rejected = {name: share for name, share in shares.items() if name != chosen.rounding.dtype}
    return replace(chosen, rounding=replace(chosen.rounding, rejected=rejected, overflows_fp16=overflows))


def share_kept(before: torch.Tensor, trained: torch.Tensor, rounded: torch.Tensor) -> float:
    """Return how much of the change from `before` to `trained` the `rounded` model has, from 0 to 1.

    Each is logits [positions, vocabulary]. Rounding can undo a change, and it can bury one in noise.
    The first shortens the change along its own direction, and the second adds divergence. The worse one counts.
    """
    whole = along = changed = lost = 0.0
    for rows in zip(*(logits.split(16) for logits in (before, trained, rounded)), strict=True):
        old, new, kept = (row.double().log_softmax(-1).clamp(min=-1e4) for row in rows)
        direction = new.exp() - old.exp()
        whole += (direction * (new - old)).sum().item()
        along += (direction * (kept - old)).sum().item()
        changed += divergence(new, old).sum().item()
        lost += divergence(new, kept).sum().item()
    if lost == 0:
        return 1.0
    if not (math.isfinite(lost) and whole > 0 and changed > 0):
        return 0.0
    return max(0.0, min(along / whole, 1 - lost / changed))


class _Outputs:
    """The model's logits on real samples before and after training. Each pass runs only once it is needed."""

    def __init__(self, spec: ModelSpec, reference_model: ReferenceModel, inputs: Inputs, mesh: Mesh) -> None:
        self._spec, self._reference_model, self._mesh = spec, reference_model, mesh
        self._inputs = [_with_more_positions(probe) for probe in inputs]
        self._before = self._trained = torch.empty(0)
        self._largest_activation = 0.0

    def share_kept(self, types: Types) -> float:
        """Return the share of the learned change that is left with those types. All ranks get the leader's."""
        if all(dtype == DTYPES["fp32"] for dtype in types.values()):
            return 1.0
        if not len(self._trained):
            self._run_references()
        rounded = self._logits(self._reference_model, types)
        return self._mesh.on_rank_zero(lambda: share_kept(self._before, self._trained, rounded))

    def fits_fp16(self) -> bool:
        """Return whether the activations stay in fp16's range. Loaders compute in the type that a config names."""
        return self._mesh.on_rank_zero(lambda: self._largest_activation <= _FP16_ROOM)

    def _run_references(self) -> None:
        with _largest_values(self._reference_model.model) as largest:
            self._trained = self._logits(self._reference_model, {})
        self._largest_activation = torch.stack(largest).max().item()
        if self._spec.recipe.model.init == "random":  # such a model starts with no preference for any token
            self._before = torch.zeros_like(self._trained)
        elif self._mesh.is_rank_zero:  # the base model comes from its files, so no other rank takes part
            base = ReferenceModel(self._spec.base, self._spec.base_values(), self._reference_model.device)
            self._before = self._logits(base, {})
        self._mesh.barrier()

    def _logits(self, reference_model: ReferenceModel, types: Types) -> torch.Tensor:
        with reference_model.running(types) as model:
            return torch.cat(
                [measure.logits_at(model, [probe], reference_model.device).cpu() for probe in self._inputs]
            )


def _with_more_positions(probe: CheckSample) -> CheckSample:
    first, last = int(probe.positions[0]), int(probe.positions[-1])
    spread = torch.linspace(first, last, _POSITIONS).round().long()
    at_the_end = torch.arange(max(first, last - _POSITIONS + 1), last + 1)
    return probe._replace(positions=torch.cat([spread, at_the_end]).unique())


@contextmanager
def _largest_values(model: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collect the largest finite magnitude in the first input and the output of each module that has weights."""
    largest = []

    def note(_: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for tensor in (*args[:1], output):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                largest.append(torch.stack(tensor.aminmax()).abs().nan_to_num(0, 0, 0).max())

    with ExitStack() as stack:
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(note))
        yield largest
