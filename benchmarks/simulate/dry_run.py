"""Runs one case through `run_rank`, in a process that has a dry simulated GPU, and writes its measurements as JSON.

    python -m benchmarks.simulate.dry_run CASE OUT EXTENT [KEY=VALUE ...]

CASE is a `Case` as a JSON list. EXTENT is `run`, or `step` to end after the first step and count it by operation.
Large kernels are skipped, so values mean nothing. What only the host would do with them is left out.
The card's memory is not enforced: no fallback hides an excess, and the excess has a size.
"""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import simulated_bitsandbytes
import simulated_cuda
import torch
import yaml

from benchmarks.simulate import inputs
from benchmarks.simulate.cases import Case
from benchmarks.simulate.operations import COUNTERS, ByOperation
from truetune.checkpoint import owned, tensors
from truetune.estimate.footprint import MemorySettings
from truetune.export import dtype_choice, procedure, tensor_files, verdict, writers
from truetune.generation import answers
from truetune.model import spec
from truetune.model.checks.fast_paths import FastPathChecks
from truetune.model.forward import mlps
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.fused import fusion
from truetune.model.forward.fused.gpu import binding
from truetune.model.forward.kernels import check
from truetune.model.loading import four_bit_readers
from truetune.monitor.terminal import Terminal
from truetune.parallel.loss_scale import LossScale
from truetune.recipe.schema import flatten
from truetune.standalone import host, measure, verifier
from truetune.training import (
    build_engine,
    compiling,
    disk,
    finish,
    fp16,
    loop,
    offloaded_adam,
    runner,
    saving,
    summary,
    validation,
)
from truetune.training.check_cache import CHECK_ANEW
from truetune.training.early_verifier import EarlyVerifier
from truetune.verification import comparison, recording, reference
from truetune.verification.checks import Check

state = simulated_cuda.state
_ALL = 1 << 62


class _EnoughMeasured(BaseException):
    """Ends a run after its first step."""


class Meter:
    """Collects each phase's peak, and the counts of its last call."""

    def __init__(self, step_only: bool = False) -> None:
        self._step_only = step_only
        self.found: dict[str, Any] = {"phases": {}, "notes": []}
        self._compiled: Compiled | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[dict[str, int]]:
        """Measure the block as the phase `name`. A phase within another does not count towards the outer peak."""
        entry = self.found["phases"].setdefault(name, {"peak": 0})
        outer_peak = state.peak
        state.peak = state.allocated
        before = {counter: getattr(state, counter) for counter in COUNTERS}
        yield entry
        entry["peak"] = max(entry["peak"], state.peak)
        entry |= {counter: getattr(state, counter) - before[counter] for counter in COUNTERS}
        state.peak = outer_peak

    def watch(self, stack: ExitStack) -> None:
        """Measure the phases of any run until `stack` ends."""
        places = {
            "check for overflow": [(fp16, "checked_job")],
            "loading": [(build_engine, "_load_weights")],
            "start-up checks": [(runner, "prepare")],
            "cost of quantising": [(runner, "cost_of_quantising")],
            "validation": [(validation, "validate")],
            "checkpoint": [(saving.Checkpointer, name) for name in ("after", "save_last", "record_last_outputs")],
            "export": [(writers, "write_adapter"), (writers, "write_model")],
            "fp32 reference pass": [
                (dtype_choice, "choose"),
                (procedure, "check_training"),
                (finish, "export_loss"),
                (reference, "record"),
            ],
            "answers for the report": [(summary, "record_answers")],
        }
        for name, functions in places.items():
            for owner, attribute in functions:
                stack.enter_context(
                    mock.patch.object(owner, attribute, self._measured(name, getattr(owner, attribute)))
                )
        stack.enter_context(mock.patch.object(compiling, "switch_on", self._compile_check(compiling.switch_on)))
        stack.enter_context(mock.patch.object(loop, "take_step", self._step(loop.take_step)))
        stack.enter_context(mock.patch.object(comparison, "run_verifier", self._measured("verifier", _verify_here)))
        stack.enter_context(mock.patch.object(EarlyVerifier, "start"))
        stack.enter_context(mock.patch.dict(os.environ, {CHECK_ANEW: "1"}))  # the checks' memory is measured too
        stack.enter_context(mock.patch.object(Terminal, "note", lambda _, text: self.found["notes"].append(text)))

    def _measured(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*args: Any, **kwargs: Any) -> Any:
            with self.phase(name):
                return function(*args, **kwargs)

        return measured

    def _compile_check(self, switch_on: Callable[..., None]) -> Callable[..., None]:
        def measured(compiled: Compiled, engine: Any, batches: Any, dtype: torch.dtype, _: bool, note: Any) -> None:
            with self.phase("check before compiling"):
                switch_on(compiled, engine, batches, dtype, False, note)  # the simulator has no speed to compare
            self._compiled = compiled if compiled.is_on else None

        return measured

    def _step(self, take_step: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        def measured(name: str, job: Any, trainer: Any, step: int) -> dict[str, Any]:
            with self.phase(name) as entry:
                line = take_step(job, trainer, step)
            batches = trainer.engine.batcher.rank_batches(job.data.train.select(job.sampler.samples(step))).batches
            entry |= {"tokens": line["tokens"], "micro_batches": len(batches)}
            return line

        def step(job: Any, trainer: Any, number: int) -> dict[str, Any]:
            kernel = trainer.engine.sharded_model.paths.kernel
            train = trainer.recipe.train
            self.found |= {
                "planned": dict(trainer.planned),
                "precision": trainer.recipe.model.precision,
                "micro_batch_tokens": train.micro_batch_tokens,
                "savings": MemorySettings.of(dict(flatten(trainer.recipe))).savings(),
                "kernels": sorted(kernel.names) if kernel else [],
            }
            if self._compiled:
                self._compiled.is_on = False
            if self._step_only:
                with ByOperation() as operations:
                    measured("step", job, trainer, number)
                self.found["operations"] = operations.counts
                raise _EnoughMeasured
            line = measured("step" if number == 1 else "step, longest samples", job, trainer, number)
            if self._compiled and number > 1:
                self._compiled.is_on = True
                measured("step, longest, compiled", job, trainer, number)
            return line

        return step


def _verify_here(folder: Path, probes: Path, out: Path, gpu_room: int | None) -> None:
    """Run the verifier in this process, so that the peak includes whatever training has failed to free."""
    verifier.main(folder, probes, out, gpu_room=gpu_room)
    gc.collect()  # as the end of its own process would


def _stream_zeros(folder: Path, headers: Any, stream: Iterable[tuple[str, torch.Tensor]]) -> None:
    for _, tensor in stream:
        tensor.cpu()
    inputs.write_zeros(folder, headers)


def _untouched_on_host(shape: Sequence[int], dtype: torch.dtype, _: torch.device) -> torch.Tensor:
    """Return a host tensor whose `zero_` writes nothing. That of Adam's moments would touch every page."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.zero_ = lambda: tensor  # type: ignore[method-assign]
    return tensor


def _run_and_pass(*args: Any) -> Check:
    """Run the passes of `check_training`, whose memory counts, and ignore their values."""
    return replace(recording.check_training(*args), value=0.0, limit=1.0)


def _write_nothing(writer: tensors.Writer, *_: Any) -> None:
    (Path(writer.path) / tensors.METADATA).touch()


def _leave_out_the_host(stack: ExitStack) -> None:
    """Replace hashing, writing and comparing values. None of that touches the GPU's memory."""
    described = {"digest": "", "type": "bfloat16", "sketch": [0.0] * 4}
    is_finite = mock.Mock(isfinite=lambda _: True)
    replacements = [
        (spec, "file_digests", lambda *_: {}),
        (four_bit_readers, "mean_scale", lambda _: torch.zeros(())),
        (offloaded_adam, "on_host", _untouched_on_host),
        (tensors.Writer, "save", _write_nothing),
        (disk, "require_room", lambda *_: None),
        (owned, "_digest", lambda _: ""),
        (dtype_choice, "share_kept", lambda *_: 1.0),
        (tensor_files, "write_shards", _stream_zeros),
        (measure, "describe_tensor", lambda _: described),
        (verifier, "describe_tensor", lambda _: described),
        (loop, "math", is_finite),
        (saving, "math", is_finite),
        (LossScale, "adjust", lambda *_: False),
        (fp16, "_first_above", lambda *_: None),
        (fp16, "check_training", _run_and_pass),
        (verdict, "announce", lambda *_: None),
        (host, "free_memory", lambda: 1 << 40),
        (answers, "MOST_TOKENS", 2),
        (compiling, "_without_zeros", nullcontext),  # here every weight is zero
        (compiling, "_WORTHWHILE_FLOPS", 0),  # as in a long run
    ]
    for owner, name, value in replacements:
        stack.enter_context(mock.patch.object(owner, name, value))


def _compute_what_decides(stack: ExitStack) -> None:
    """Skip all but the smallest kernels, except in the checks whose values choose the fast paths."""

    def computing(function: Callable[..., Any], elements: int) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            before = state.large_elements
            state.large_elements = elements
            state.is_dry = elements < _ALL
            try:
                return function(*args, **kwargs)
            finally:
                state.large_elements = before
                state.is_dry = True

        return run

    state.large_elements = 1 << 17
    for owner, name, elements in [
        (fusion, "fuse", _ALL),
        (fusion, "fuse_experts", _ALL),
        (binding, "bind_kernels", _ALL),
        (mlps, "_succeeds", _ALL),
        (check, "check_kernel", _ALL),
        (FastPathChecks, "_measure_head", 1 << 22),  # the logits of a few tokens, and no weight
    ]:
        stack.enter_context(mock.patch.object(owner, name, computing(getattr(owner, name), elements)))


def main(case: str, out: str, extent: str, *keys: str) -> None:
    overrides = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in keys)}
    if extent == "step":
        overrides = {"train.compile": False} | overrides
    meter = Meter(step_only=extent == "step")
    meter.found["card"] = state.capacity
    state.capacity = sys.maxsize
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        recipe = inputs.write_recipe(Path(folder), Case(*json.loads(case)), overrides)
        _leave_out_the_host(stack)
        if recipe.model.quantize:
            stack.enter_context(simulated_bitsandbytes.kernels())
            stack.enter_context(simulated_bitsandbytes.without_host_work())
        _compute_what_decides(stack)
        meter.watch(stack)
        with meter.phase("between the phases"), suppress(_EnoughMeasured):
            run = runner.run_rank(recipe)
            meter.found["answers"] = json.loads((run.path / "answers.json").read_text())["remark"]
    # Only some runs quantise, or check for overflow.
    meter.found["phases"] = {name: phase for name, phase in meter.found["phases"].items() if phase["launches"]}
    Path(out).write_text(json.dumps(meter.found))


if __name__ == "__main__":
    main(*sys.argv[1:])
