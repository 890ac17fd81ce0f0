"""What a checkpoint holds, when one is saved, and how it is restored.

Names in a checkpoint hold no trace of the layout.
The sample order, the learning rate and dropout's seed are functions of the step, so they need no state.
"""

import math
import os
import signal
import time
from collections.abc import Callable
from functools import partial

import torch

from truetune.checkpoint.manifest import Checkpoint, Manifest
from truetune.checkpoint.run import BASE
from truetune.checkpoint.saver import Saver
from truetune.checkpoint.tensors import Reader
from truetune.errors import BadInput, RunFailed, Stopped, join_names
from truetune.export.model_files import tokenizer_digests
from truetune.model import structure
from truetune.model.loading import audit
from truetune.model.loading.load import load_pretrained
from truetune.model.loading.source import locate
from truetune.model.loading.stored import open_weights
from truetune.model.loading.weights import WeightMap
from truetune.model.spec import ModelSpec
from truetune.monitor.terminal import Terminal
from truetune.parallel.gathered import Gathered
from truetune.signals import StopRequest
from truetune.training import memory
from truetune.training.build import Trainer
from truetune.training.job import Job
from truetune.training.optimizer import allocate_state, optimizer_state
from truetune.verification.recording import (
    RecordedOutputs,
    check_rebuilt,
    live_pass,
    read_recorded_outputs,
    with_reference,
)

EVERY_SECONDS = 600  # where the recipe gives no number of steps


def state(spec: ModelSpec, trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the live tensors that a checkpoint stores, not copies. With LoRA, the frozen weights are left out."""
    model = trainer.engine.sharded_model.model
    if broken := audit.broken_ties(model, spec.base):
        raise RunFailed(f"The tie of {join_names(broken)} broke during training, so this model is not saved.")
    names: dict[torch.Tensor, str] = {
        parameter: structure.plain_name(name) for name, parameter in model.named_parameters()
    }
    found = {}
    for parameter, name in names.items():
        if parameter.requires_grad or not spec.recipe.lora:
            found[f"model.{name}"] = parameter.detach()
    found |= optimizer_state(trainer.optimizer, names)
    if not spec.recipe.lora:
        found |= {f"model.{name}": buffer for name, buffer in model.named_buffers() if name in spec.weights}
    return found


def restore(spec: ModelSpec, trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into the live model and the optimizer. Every rank must call this."""
    allocate_state(trainer.optimizer, checkpoint.manifest.step)
    if spec.recipe.lora and spec.recipe.model.init == "random":  # another device would draw other values
        base = locate(str(checkpoint.path.parents[1] / BASE))
        weights = WeightMap(spec.base, open_weights(base.weight_files()), base.name)
        load_pretrained(trainer.engine.sharded_model.model, weights)
    reader = Reader(checkpoint)
    live = state(spec, trainer)
    reader.require_fit(Gathered(live, trainer.engine.mesh).shapes)
    reader.fill(live)


def require_same_model(
    spec: ModelSpec, trainer: Trainer, checkpoint: Checkpoint, accept_changes: bool, note: Callable[[str], None]
) -> None:
    """The same tensors make another model if the code under them has changed. `accept_changes` only notes that."""
    mesh, recorded = trainer.engine.mesh, read_recorded_outputs(checkpoint, spec.info.vision_processor)
    if recorded is None:
        note(f"{checkpoint.path} was saved without a record of its outputs, so only its checksums are checked.")
        return
    check = memory.on_host_if_short(
        lambda own: check_rebuilt(recorded, own, "checkpoint"), trainer.reference_model, mesh, note
    )
    own = f"a KL of {check.value:.2g}, where rounding explains {check.limit:.2g}"
    if figures := mesh.first_error(None if check.passed else own):
        fault = f"The model in {checkpoint.path} no longer computes what it did when it was saved ({figures})."
        if not accept_changes:
            raise BadInput(f"{fault} Has transformers changed? To go on all the same, give --accept-changes.")
        note(fault)


class Checkpointer:
    def __init__(self, job: Job, trainer: Trainer, request: StopRequest, terminal: Terminal, saves_last: bool) -> None:
        self._saves_last = saves_last
        self.saver = Saver(job.run, trainer.engine.mesh)
        self._job, self._trainer, self._request, self._terminal = job, trainer, request, terminal
        self._tokenizer_files = tokenizer_digests(job.model.info.source, job.files)
        self._agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._last, self._is_lent = time.monotonic(), False
        trainer.optimizer.register_step_pre_hook(self._before_update)

    def after(self, step: int) -> None:
        """Raises Stopped, or RunFailed if a save in the background has failed."""
        every, mesh = self._job.recipe.checkpoint.every, self._trainer.engine.mesh
        is_due = step % every == 0 if every else time.monotonic() - self._last >= EVERY_SECONDS
        if self._agent and os.getppid() != self._agent:  # torchrun has died, as it does of SIGUSR1
            self._request(signal.SIGHUP)
        is_due, must_stop, has_failed = mesh.any(is_due, bool(self._request.name), self.saver.has_failed)
        if has_failed:
            self.saver.wait()
        if must_stop:
            self._terminal.say(f"Saving step {step} before stopping")
        if is_due or must_stop:
            mesh.activity.enter("saving")
            try:
                recorded = self._observe(step)
            except torch.OutOfMemoryError:
                if not memory.can_recover(mesh):
                    raise
                recorded = None
                self._terminal.note(f"Step {step} is saved unchecked, since the GPU has no room for the check.")
            # On a CPU a copy would nearly double the memory, so the next update waits for the save instead.
            self._save(step, recorded, copies=mesh.device.type != "cpu")
        if must_stop:
            self.saver.wait()
            raise stopped(str(mesh.first_error(self._request.name)), step)

    def save_last(self, step: int) -> None:
        """Save the last step, unchecked, and wait for the disk. If a save has failed, `saver.wait` says so later."""
        self.saver.settle()
        if self._saves_last and not self.saver.has_failed:
            with self._trainer.engine.mesh.activity.during("saving"):
                self._save(step, None, copies=False)
                self.saver.settle()
                self._trainer.engine.mesh.barrier()

    def check_last(self, step: int) -> RecordedOutputs:
        """Return what the model computes, and add that to the last step's checkpoint."""
        recorded = self._observe(step)
        self.saver.add_recorded_outputs(step, recorded.as_json())
        return recorded

    def _observe(self, step: int) -> RecordedOutputs:
        """A model that has diverged must not take the place of a good checkpoint."""
        trainer, mesh = self._trainer, self._trainer.engine.mesh
        live = trainer.savings.retried(lambda: live_pass(trainer.engine, self._job.data.train))
        if mesh.any(not all(map(math.isfinite, live.losses)))[0]:
            self.saver.remove_unchecked(step)
            raise RunFailed(
                f"After step {step} the model's loss is not finite, so it is not saved. Lower optimizer.lr."
            )
        return memory.on_host_if_short(
            partial(with_reference, live), trainer.reference_model, mesh, self._terminal.note
        )

    def _save(self, step: int, recorded: RecordedOutputs | None, copies: bool) -> None:
        """With `copies`, the tensors are copied to the host first, so that training can change them meanwhile."""
        job, trainer = self._job, self._trainer
        manifest = Manifest(
            step=step,
            steps=job.plan.steps,
            ranks=trainer.engine.mesh.size,
            recipe=trainer.recipe,
            identity=job.identity,
            template=job.data.template,
            stop_ids=list(job.data.stop_ids),
            habits=job.data.habits,
            tokenizer_files=self._tokenizer_files,
        )
        tensors = state(job.model, trainer)
        if not copies:  # a forward pass may change a buffer
            buffers = {id(buffer) for buffer in trainer.engine.sharded_model.buffers()}
            tensors = {name: own.clone() if id(own) in buffers else own for name, own in tensors.items()}
        self.saver.start(tensors, manifest, recorded.as_json() if recorded else None, copies)
        self._is_lent = not copies
        trainer.engine.mesh.barrier()
        self._last = time.monotonic()

    def _before_update(self, *_: object) -> None:
        if self._is_lent:
            self.saver.settle()
            self._trainer.engine.mesh.barrier()
        self._is_lent = False


def stopped(signal_name: str, step: int) -> Stopped:
    return Stopped(f"{signal_name} came, and step {step} is saved. Run the same command to go on.")
