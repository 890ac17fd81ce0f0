"""When a checkpoint is saved, what it contains, and how it is restored.

Tensor names in a checkpoint do not depend on the parallel layout. The sample order, the learning rate and dropout's
seed are functions of the step, so they need no saved state.

A checkpoint is "checked" if it also records the model's outputs on a few samples, which a resume and an export must
reproduce.
"""

import math
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from truetune.checkpoint import timing
from truetune.checkpoint.manifest import Checkpoint, Manifest
from truetune.checkpoint.run import BASE
from truetune.checkpoint.saver import Saver
from truetune.checkpoint.standing import Standing
from truetune.checkpoint.tensors import Reader
from truetune.checkpoint.timing import Timing
from truetune.errors import BadInput, RunFailed, Stopped, join_names
from truetune.export.model_files import tokenizer_digests
from truetune.model import structure
from truetune.model.loading import audit
from truetune.model.loading.load import load_pretrained
from truetune.model.loading.source import locate
from truetune.model.loading.stored import open_weights
from truetune.model.loading.weights import WeightMap
from truetune.model.spec import ModelSpec
from truetune.monitor.terminal import Terminal, duration
from truetune.parallel.gathered import GatheredTensors
from truetune.signals import StopRequest
from truetune.training import memory
from truetune.training.build import Trainer
from truetune.training.job import Job, how_to_go_on_in_fp32
from truetune.training.optimizer import allocate_state, optimizer_state
from truetune.training.resume import Start
from truetune.training.save_clock import SaveClock, job_end
from truetune.training.validation import Validator
from truetune.verification.recording import (
    RecordedOutputs,
    add_reference_outputs,
    check_rebuilt,
    read_recorded_outputs,
    record_training_losses,
)
from truetune.waiting import waiting_for


class Checkpointer:
    """Decides when to save, and keeps training from changing tensors that are being saved.

    Every rank must make the same calls.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        start: Start,
        validator: Validator,
        stop_request: StopRequest,
        terminal: Terminal,
        saves_last: bool,
    ) -> None:
        self.saver = Saver(job.run, trainer.engine.mesh)
        self._job = job
        self._trainer = trainer
        self._start = start
        self._validator = validator
        self._saved_step = start.done  # of the newest checkpoint
        self._mesh = trainer.engine.mesh
        self._stop_request = stop_request
        self._terminal = terminal
        self._saves_last = saves_last  # if False, `save_last` saves nothing
        self._tokenizer_files = tokenizer_digests(job.spec.info.source, job.files)
        self._torchrun_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._clock = SaveClock(Timing.of(job.run), job_end())
        self._is_saving_live_tensors = False  # whether a save reads the model's own tensors instead of copies
        self._has_told_interval = False
        trainer.optimizer.register_step_pre_hook(self._before_update)

    @property
    def standing(self) -> Standing | None:
        """Return the result of the validations so far, which each checkpoint stores."""
        return self._validator.standing

    def update_resumed(self) -> None:
        """Store the standing in the checkpoint that the run has resumed from, if that has another best step."""
        if self._start.checkpoint and self.standing:
            stored = self._start.checkpoint.manifest.standing
            if stored is None or (stored.key, stored.best_step) != (self.standing.key, self.standing.best_step):
                self.record_last_outputs(self._start.done)

    def after(self, step: int, seconds: float, wants_end: bool = False) -> bool:
        """Start a save in the background if one is due, if this step is the best, or if the run has to stop.

        It has to stop after a signal, and if its job's time limit leaves no room for another step like this one,
        which took `seconds`.

        Returns whether any rank `wants_end`. Then nothing is saved, since the step is the last.
        Raises Stopped once the save before a stop is complete, and RunFailed if an earlier save has failed.
        """
        mesh = self._mesh
        self._clock.count_step(seconds, self._validator.longest_seconds)
        self._count_ended_save()
        every = self._job.recipe.checkpoint.every
        is_due = step % every == 0 if every else self._clock.is_save_due()
        is_best = bool(self.standing and self.standing.best_step == step)
        # The last step is saved before it is validated.
        validates_next = step + 1 < self._job.sampler.steps and self._validator.is_due(step + 1)
        is_late = self._clock.is_last_chance(is_due or is_best, validates_next)
        if self._torchrun_pid and os.getppid() != self._torchrun_pid:  # torchrun has died, as it does on SIGUSR1
            self._stop_request(signal.SIGHUP)
        flags = (is_due, is_late or bool(self._stop_request.name), self.saver.has_failed, wants_end)
        is_due, must_stop, has_failed, must_end = mesh.any(*flags)
        if has_failed:
            self.saver.wait()  # raises
        if must_end:
            return True
        if must_stop:
            self._terminal.say(f"Saving step {step} before stopping")
        if is_due or must_stop or is_best:
            mesh.activity.enter("saving")
            self._save_checked(step, is_extra=not (is_due or must_stop))
        if must_stop:
            self.saver.wait()
            self._count_ended_save()
            signal_name = mesh.first_error(self._stop_request.name)  # the signal may have reached only another rank
            raise stopped_error(signal_name, step)
        return False

    def _save_checked(self, step: int, is_extra: bool) -> None:
        """Record the model's outputs and start a save, once the previous one has ended."""
        self.saver.wait()
        self._count_ended_save()
        self._clock.begin_save()
        with self._clock.pause():
            try:
                recorded = self.record_outputs(step)
            except torch.OutOfMemoryError:
                if not memory.can_recover(self._mesh):
                    raise
                recorded = None
                self._terminal.note(f"Step {step} is saved unchecked, since the GPU has no room for the check.")
            # On a CPU a copy would nearly double the memory, so the next update waits for the save instead.
            self._save(step, recorded, copy_to_host=self._mesh.device.type != "cpu", is_extra=is_extra)

    def _count_ended_save(self) -> None:
        """Measure the newest save if it has just ended, and keep the times for the next job."""
        ended = self.saver.ended_at
        if ended is None or not self._clock.end_save(ended):
            return
        measured = self._clock.timing
        assert measured
        if self._mesh.is_rank_zero:
            with suppress(RunFailed):  # a failing disk is reported by the next save, on every rank
                measured.store(self._job.run)
        is_rarer = measured.interval > timing.MIN_INTERVAL and not self._job.recipe.checkpoint.every
        if is_rarer and not self._has_told_interval:
            self._has_told_interval = True
            self._terminal.note(
                f"A save took {duration(measured.save_seconds)}, and training waited "
                f"{duration(measured.pause_seconds)} for it. So the run saves every {duration(measured.interval)}."
            )

    def save_last(self, step: int) -> None:
        """Save the last step, unchecked, and wait until it is written. A step that is saved already stays as it is.

        A failed save does not raise here, but in the next call of `saver.wait`.
        """
        self.saver.join()
        if self._saves_last and step != self._saved_step and not self.saver.has_failed:
            with self._mesh.activity.during("saving"):
                self._save(step, None, copy_to_host=False)
                self.saver.join()
                self._mesh.barrier()

    def record_last_outputs(self, step: int) -> RecordedOutputs:
        """Record the model's outputs, add them and the standing to the newest step's checkpoint, and return them."""
        recorded = self.record_outputs(step)
        self.saver.complete(step, recorded.as_json(), self.standing)
        return recorded

    @waiting_for("Recording the model's outputs for the checkpoint")
    def record_outputs(self, step: int) -> RecordedOutputs:
        """Return the model's outputs on a few training samples.

        Raises if its loss is not finite, since a model that has diverged must not replace a good checkpoint.
        """
        trainer = self._trainer
        live = trainer.oom_recovery.run(lambda: record_training_losses(trainer.engine, self._job.data.train))
        is_finite = all(math.isfinite(loss) for loss in live.losses)
        (has_diverged,) = self._mesh.any(not is_finite)
        if has_diverged:
            self.saver.remove_unchecked(step)
            problem = f"After step {step} the model's loss is not finite, so it is not saved. Lower optimizer.lr."
            if trainer.engine.loss_scale:
                problem += f" Or it has outgrown fp16. {how_to_go_on_in_fp32(self._job)}"
            raise RunFailed(problem)
        return memory.with_cpu_fallback(
            partial(add_reference_outputs, live), trainer.reference_model, self._mesh, self._terminal.note
        )

    def _save(self, step: int, recorded: RecordedOutputs | None, copy_to_host: bool, is_extra: bool = False) -> None:
        """Start a save. Without `copy_to_host` it reads the live tensors, and the next update waits for it."""
        job = self._job
        trainer = self._trainer
        manifest = Manifest(
            step=step,
            steps=job.sampler.steps,
            ranks=trainer.engine.mesh.size,
            recipe=trainer.recipe,
            identity=job.identity,
            template=job.data.template,
            stop_ids=list(job.data.stop_ids),
            tokens=job.spec.info.tokens,
            prompt_stats=job.data.prompt_stats,
            tokenizer_files=self._tokenizer_files,
            loss_scale=replace(scale) if (scale := trainer.engine.loss_scale) else None,
            standing=self.standing,
            is_extra=is_extra,
        )
        tensors = state(job.spec, trainer)
        if not copy_to_host:  # a forward pass may change a buffer
            buffers = {id(buffer) for buffer in trainer.engine.sharded_model.buffers()}
            tensors = {name: tensor.clone() if id(tensor) in buffers else tensor for name, tensor in tensors.items()}
        self.saver.start(tensors, manifest, recorded.as_json() if recorded else None, copy_to_host)
        self._is_saving_live_tensors = not copy_to_host
        self._saved_step = step
        self._mesh.barrier()
        if not is_extra:  # or a run that keeps improving would have only one checkpoint
            self._clock.restart_interval()

    def _before_update(self, *_: object) -> None:
        """Hold back the optimizer's step until no rank's save is reading the live tensors."""
        if self._is_saving_live_tensors:
            with self._clock.pause():
                self.saver.join()
                self._mesh.barrier()
        self._is_saving_live_tensors = False


def state(spec: ModelSpec, trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the live tensors that a checkpoint stores, not copies. With LoRA, the frozen weights are left out."""
    model = trainer.engine.sharded_model.model
    if broken := audit.broken_ties(model, spec.base):
        raise RunFailed(f"The tie of {join_names(broken)} broke during training, so this model is not saved.")
    names: dict[torch.Tensor, str] = {
        parameter: structure.plain_name(name) for name, parameter in model.named_parameters()
    }
    tensors = {}
    for parameter, name in names.items():
        if parameter.requires_grad or not spec.recipe.lora:
            tensors[f"model.{name}"] = parameter.detach()
    tensors |= optimizer_state(trainer.optimizer, names)
    if not spec.recipe.lora:
        tensors |= {f"model.{name}": buffer for name, buffer in model.named_buffers() if name in spec.weights}
    return tensors


def restore(spec: ModelSpec, trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into the live model and the optimizer. Every rank must call this."""
    allocate_state(trainer.optimizer, checkpoint.manifest.step)
    if trainer.engine.loss_scale and checkpoint.manifest.loss_scale:  # unless the run has changed its precision
        trainer.engine.loss_scale = replace(checkpoint.manifest.loss_scale)
    # A LoRA checkpoint lacks the base weights, and another device would draw other random ones.
    # So they are loaded from the run folder's `base/`.
    if spec.recipe.lora and spec.recipe.model.init == "random":
        base = locate(str(checkpoint.path.parents[1] / BASE))
        weights = WeightMap(spec.base, open_weights(base.weight_files()), base.name)
        load_pretrained(trainer.engine.sharded_model.model, weights)
    reader = Reader(checkpoint)
    live = state(spec, trainer)
    reader.require_same_shapes(GatheredTensors(live, trainer.engine.mesh).shapes)
    reader.fill(live)
    trainer.reference_model.repeated_images.clear()  # frozen weights were loaded too
    if encoder_cache := trainer.engine.sharded_model.encoder_cache:
        encoder_cache.clear()


def restore_weights(spec: ModelSpec, trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load another step of this run into the live model, and leave the optimizer alone. Every rank must call this."""
    Reader(checkpoint).fill(
        {name: tensor for name, tensor in state(spec, trainer).items() if name.startswith("model.")}
    )
    trainer.engine.mesh.barrier()


@waiting_for("Checking the resumed model")
def require_same_model(
    spec: ModelSpec, trainer: Trainer, checkpoint: Checkpoint, accept_changes: bool, note: Callable[[str], None]
) -> None:
    """Raise unless the restored model reproduces the checkpoint's recorded outputs. Every rank must call this.

    The same tensors give other outputs if the model's code has changed. With `accept_changes`, this only warns.
    """
    mesh = trainer.engine.mesh
    recorded = read_recorded_outputs(checkpoint, spec.info.vision_processor)
    if recorded is None:
        note(f"{checkpoint.path} was saved without a record of its outputs, so only its checksums are checked.")
        return
    check = memory.with_cpu_fallback(
        lambda model: check_rebuilt(recorded, model, "checkpoint"), trainer.reference_model, mesh, note
    )
    difference = f"KL divergence {check.value:.2g}, tolerance {check.limit:.2g}"
    if figures := mesh.first_error(None if check.passed else difference):
        problem = f"The model in {checkpoint.path} no longer computes what it did when it was saved ({figures})."
        if not accept_changes:
            raise BadInput(f"{problem} Has transformers changed? To go on all the same, give --accept-changes.")
        note(problem)


def stopped_error(signal_name: str | None, step: int) -> Stopped:
    """Return the exception with which a run ends after a signal or before its time limit, once that step is saved."""
    cause = f"{signal_name} came" if signal_name else "The job's time limit is near"
    return Stopped(f"{cause}, and step {step} is saved. Run the same command to go on.")
