"""Saving a checkpoint while training goes on: written aside, synced, published, and only then are old ones pruned."""

import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune.checkpoint import durable, manifest
from truetune.checkpoint.manifest import Manifest
from truetune.checkpoint.run import METRICS, Run
from truetune.checkpoint.tensors import METADATA, State, Writer
from truetune.errors import RunFailed, brief
from truetune.parallel.mesh import Mesh

_UNCHECKED = "unchecked"  # a file by which another rank tells the leader not to wait for the check
_LOOK_SECONDS = 1


class Saver:
    """Every rank makes the same calls. One save runs at a time.

    The tensors are written first, while the caller checks the model. So a check that fails cannot lose them.
    """

    def __init__(self, run: Run, mesh: Mesh) -> None:
        self._run, self._mesh = run, mesh.for_background()
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._folder = Path()
        self._has_folder, self._is_decided = threading.Event(), threading.Event()
        self._is_decided.set()
        self._witness: dict[str, Any] | None = None
        self._is_wanted = True

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, state: State, description: Manifest, copies: bool = True) -> None:
        """Begin to write, and return once this rank's slices are copied to the host.

        Without `copies`, they must stay as they are. Call `publish`, `publish_unchecked` or `discard` next.
        """
        self.wait()
        self._folder = folder = manifest.place(self._run, description.step)
        writer = Writer(durable.aside(folder))
        staged = writer.stage(dict(state)) if copies else state

        def save() -> None:
            try:
                self._save(folder, writer, staged, description)
            except Exception as error:
                if self._mesh.is_leader:
                    shutil.rmtree(durable.aside(folder), ignore_errors=True)
                cause = str(error).removesuffix(".") if isinstance(error, RunFailed) else brief(error)
                self._failure = f"Cannot save {folder}: {cause}."
                self._has_folder.set()

        self._witness, self._is_wanted = None, True
        self._is_decided.clear()
        self._has_folder.clear()
        self._thread = threading.Thread(target=save, name="checkpoint", daemon=True)
        self._thread.start()

    def publish(self, witness: dict[str, Any]) -> None:
        """Publish the checkpoint, with what the model computed, once it is written."""
        self._decide(witness, is_wanted=True)

    def publish_unchecked(self) -> None:
        """Publish a checkpoint that is still undecided, and prune none. One rank may call this alone."""
        if self._is_decided.is_set():
            return
        self._decide(None, is_wanted=True)
        if not self._mesh.is_leader:  # the leader's main thread may be stuck in a collective
            with suppress(OSError):
                self._has_folder.wait()
                (durable.aside(self._folder) / _UNCHECKED).touch()

    def discard(self) -> None:
        """Remove a checkpoint that is still undecided, once it is written."""
        if not self._is_decided.is_set():
            self._decide(None, is_wanted=False)

    def _decide(self, witness: dict[str, Any] | None, is_wanted: bool) -> None:
        self._witness, self._is_wanted = witness, is_wanted
        self._is_decided.set()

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

    def _save(self, folder: Path, writer: Writer, staged: State, description: Manifest) -> None:
        mesh, partial = self._mesh, durable.aside(folder)
        mesh.on_leader(lambda: self._begin(folder, sum(tensor.nbytes for tensor in staged.values())))
        self._has_folder.set()
        writer.save(staged, mesh)
        own: dict[str, Any] | str
        try:
            own = manifest.describe_files(partial, writer.files)
        except OSError as error:
            own = f"rank {mesh.rank}: {error.strerror}"
        files: dict[str, Any] = {}
        for share in mesh.collect(own):
            if isinstance(share, str):
                raise RunFailed(share)
            files |= share
        mesh.on_leader(lambda: self._publish(folder, description, files))

    def _begin(self, folder: Path, size: int) -> None:
        try:
            if size > (free := shutil.disk_usage(durable.begin_folder(folder)).free):
                raise RunFailed(f"it needs {size / 1e9:.3g} GB, and the disk has {free / 1e9:.3g} GB free")
        except OSError as error:
            raise RunFailed(error.strerror) from None

    def _publish(self, folder: Path, description: Manifest, files: dict[str, Any]) -> None:
        partial = durable.aside(folder)
        try:
            # A listing, because network file systems remember for a while that a file was absent.
            while not (self._is_decided.wait(_LOOK_SECONDS) or partial / _UNCHECKED in partial.iterdir()):
                continue
            witness = self._witness
            if not self._is_wanted:
                shutil.rmtree(partial)
                return
            if partial / _UNCHECKED in partial.iterdir():
                (partial / _UNCHECKED).unlink()
            if unseen := [name for name in files if not (partial / name).exists()]:
                raise RunFailed(f"rank 0 cannot see {unseen[0]}. The output has to be on a shared file system")
            (partial / manifest.WITNESS).write_text(json.dumps(witness))
            files |= manifest.describe_files(partial, (METADATA, manifest.WITNESS))
            manifest.write(partial, description, files)
            durable.sync(self._run.path / METRICS)  # a resumed run does not write these steps' lines again
            durable.publish(folder)
            # An unchecked model may have diverged, so it takes the place of no other.
            for step in manifest.saved_steps(self._run)[description.recipe.checkpoint.keep :] if witness else ():
                durable.discard(manifest.place(self._run, step))
        except OSError as error:
            raise RunFailed(error.strerror) from None
