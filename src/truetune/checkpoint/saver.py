"""Saving a checkpoint while training goes on: written aside, synced, published, and only then are old ones pruned."""

import json
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truetune.checkpoint import manifest, owned
from truetune.checkpoint.manifest import Checkpoint, Manifest
from truetune.checkpoint.run import METRICS, Run
from truetune.checkpoint.tensors import METADATA, State, Writer
from truetune.errors import RunFailed, one_line
from truetune.files import durable
from truetune.parallel.mesh import Mesh


class Saver:
    """Every rank makes the same calls. One save runs at a time."""

    def __init__(self, run: Run, mesh: Mesh) -> None:
        self._run, self._mesh = run, mesh.for_background()
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, state: State, description: Manifest, recorded: dict[str, Any] | None, copies: bool) -> None:
        """Return once this rank's slices are copied to the host. Without `copies`, they must stay as they are.

        A checkpoint without a witness is unchecked. Its model may have diverged, so it takes the place of no other.
        """
        self.wait()
        folder = manifest.place(self._run, description.step)
        writer = Writer(durable.aside(folder))
        staged = writer.stage(dict(state)) if copies else state

        def save() -> None:
            try:
                self._save(folder, writer, staged, description, recorded)
            except Exception as error:
                if self._mesh.is_rank_zero:
                    shutil.rmtree(durable.aside(folder), ignore_errors=True)
                cause = str(error).removesuffix(".") if isinstance(error, RunFailed) else one_line(error)
                self._failure = f"Cannot save {folder}: {cause}."

        self._thread = threading.Thread(target=save, name="checkpoint", daemon=True)
        self._thread.start()

    def settle(self) -> None:
        """Let the save that is running come to its end."""
        if self._thread:
            with self._mesh.activity.during("saving"):
                self._thread.join()

    def wait(self) -> None:
        """Raises on every rank if the last save failed."""
        self.settle()
        if self._failure:
            kept = manifest.saved_steps(self._run)
            fate = f"The checkpoint of step {kept[0]} is kept" if kept else "There is no earlier checkpoint"
            raise RunFailed(f"{self._failure} {fate}.")

    def add_recorded_outputs(self, step: int, recorded: dict[str, Any]) -> None:
        """Make the checkpoint of that step a checked one, if it exists and is unchecked."""

        def add(checkpoint: Checkpoint) -> None:
            durable.write_atomically(checkpoint.path / manifest.RECORDED_OUTPUTS, json.dumps(recorded))
            files = checkpoint.files | manifest.describe_files(checkpoint.path, [manifest.RECORDED_OUTPUTS])
            manifest.write(checkpoint.path, checkpoint.manifest, files)
            self._prune(checkpoint.manifest)

        self._change_unchecked(step, add)

    def remove_unchecked(self, step: int) -> None:
        """Remove the checkpoint of that step, if it exists and is unchecked."""
        self._change_unchecked(step, lambda checkpoint: owned.remove_checkpoint(checkpoint.path))

    def _change_unchecked(self, step: int, change: Callable[[Checkpoint], None]) -> None:
        """Once no save is running, have the leader apply `change` to that step's checkpoint if it is unchecked."""

        def apply() -> None:
            if step not in manifest.saved_steps(self._run):
                return
            checkpoint = manifest.read(self._run, step)
            if not checkpoint.is_checked:
                with durable.writing(checkpoint.path):
                    change(checkpoint)

        self.settle()
        self._mesh.on_rank_zero(apply)

    def _prune(self, newest: Manifest) -> None:
        for step in manifest.saved_steps(self._run)[newest.recipe.checkpoint.keep :]:
            owned.remove_checkpoint(manifest.place(self._run, step))

    def _save(self, folder: Path, writer: Writer, staged: State, description: Manifest, recorded: Any) -> None:
        mesh, partial = self._mesh, durable.aside(folder)
        mesh.on_rank_zero(lambda: self._begin(folder, sum(tensor.nbytes for tensor in staged.values())))
        writer.save(staged, mesh)
        own: dict[str, Any] | str
        try:
            own = manifest.describe_files(partial, writer.files)
        except OSError as error:
            own = f"rank {mesh.rank}: {error.strerror}"
        files: dict[str, Any] = {}
        for share in mesh.all_gather_object(own):
            if isinstance(share, str):
                raise RunFailed(share)
            files |= share
        mesh.on_rank_zero(lambda: self._publish(folder, description, recorded, files))

    def _begin(self, folder: Path, size: int) -> None:
        try:
            if size > (free := shutil.disk_usage(durable.begin_folder(folder)).free):
                raise RunFailed(f"it needs {size / 1e9:.3g} GB, and the disk has {free / 1e9:.3g} GB free")
        except OSError as error:
            raise RunFailed(error.strerror) from None

    def _publish(self, folder: Path, description: Manifest, recorded: Any, files: dict[str, Any]) -> None:
        partial = durable.aside(folder)
        try:
            if unseen := [name for name in files if not (partial / name).exists()]:
                raise RunFailed(f"rank 0 cannot see {unseen[0]}. The output has to be on a shared file system")
            if recorded:
                (partial / manifest.RECORDED_OUTPUTS).write_text(json.dumps(recorded))
            files |= manifest.describe_files(partial, [METADATA, manifest.RECORDED_OUTPUTS] if recorded else [METADATA])
            manifest.write(partial, description, files)
            durable.sync(self._run.path / METRICS)  # a resumed run does not write these steps' lines again
            durable.publish(folder)
            if recorded:
                self._prune(description)
        except OSError as error:
            raise RunFailed(error.strerror) from None
