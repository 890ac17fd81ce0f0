"""When to save and when to stop: one decision on all ranks, after each step."""

import math
import os
import signal
import time

from truetune.checkpoint.manifest import Manifest
from truetune.checkpoint.saver import Saver
from truetune.errors import RunFailed, Stopped
from truetune.observe.terminal import Terminal
from truetune.training.assemble import Trainer
from truetune.training.job import Job
from truetune.training.signals import StopRequest
from truetune.training.state import state
from truetune.verification.witness import Witness, observe

EVERY_SECONDS = 600  # where the recipe gives no number of steps


class Checkpointer:
    def __init__(self, job: Job, trainer: Trainer, request: StopRequest, terminal: Terminal) -> None:
        self.saver = Saver(job.run, trainer.engine.mesh)
        self._job, self._trainer, self._request, self._terminal = job, trainer, request, terminal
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
            self.save(step, self.observe(step))
        if must_stop:
            self.saver.wait()
            raise stopped(str(mesh.agree(self._request.name)), step)

    def observe(self, step: int) -> Witness:
        """A model that has diverged must not take the place of a good checkpoint."""
        witness = observe(self._trainer.engine, self._trainer.mirror, self._job.data.train)
        if self._trainer.engine.mesh.any(not all(map(math.isfinite, witness.losses)))[0]:
            self.saver.settle()
            raise RunFailed(
                f"After step {step} the model's loss is not finite, so it is not saved. Lower optimizer.lr."
            )
        return witness

    def save(self, step: int, witness: Witness) -> None:
        job, trainer = self._job, self._trainer
        ranks, template, stop_ids = trainer.engine.mesh.size, job.data.template, list(job.data.stop_ids)
        manifest = Manifest(
            step, job.plan.steps, ranks, trainer.recipe, job.identity, template, stop_ids, job.data.habits
        )
        tensors, on_cpu = state(job.model, trainer), trainer.engine.mesh.device.type == "cpu"
        if on_cpu:  # a copy would nearly double its memory, so the next update waits for the save instead
            buffers = {id(buffer) for buffer in trainer.engine.objective.buffers()}
            tensors = {name: own.clone() if id(own) in buffers else own for name, own in tensors.items()}
        self.saver.start(tensors, manifest, witness.as_json(), copies=not on_cpu)
        self._is_lent = on_cpu
        trainer.engine.mesh.wait()
        self._last = time.monotonic()

    def _before_update(self, *_: object) -> None:
        if self._is_lent:
            self.saver.settle()
            self._trainer.engine.mesh.wait()
        self._is_lent = False


def stopped(signal_name: str, step: int) -> Stopped:
    return Stopped(f"{signal_name} came, and step {step} is saved. Run the same command to go on.")
