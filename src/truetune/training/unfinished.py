"""The message for a run that fails after its last step: where the training is, and which command finishes the job."""

import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.checkpoint import manifest
from truetune.checkpoint.folder import Marker
from truetune.checkpoint.run import PROBES, RECIPE
from truetune.errors import BadInput, RunFailed, TruetuneError
from truetune.parallel.footprint import Knobs
from truetune.parallel.mesh import Mesh
from truetune.private import recorder
from truetune.recipe.schema import flatten
from truetune.training.job import Job


@contextmanager
def naming_the_command(job: Job, mesh: Mesh) -> Iterator[None]:
    """Add that to any failure, once the checkpoint of the last step exists."""
    run, steps = job.run, job.plan.steps
    try:
        yield
    except Exception as error:
        # A verdict, a stop and a diagnosis are complete as they are, and a peer's failure is the peer's to tell.
        is_told = isinstance(error, TruetuneError) and type(error) not in (RunFailed, BadInput)
        if is_told or recorder.is_from_peer(error) or steps not in manifest.saved_steps(run):
            raise
        cause = str(error) if isinstance(error, TruetuneError) else traceback.format_exc().rstrip()
        saved = f"The training is saved in {manifest.place(run, steps)}."
        kind = BadInput if isinstance(error, BadInput) else RunFailed
        raise kind(f"{cause}\n{saved} {_how_to_finish(job, mesh)}") from error


def _how_to_finish(job: Job, mesh: Mesh) -> str:
    run = job.run
    marker, folder = Marker.of(run), shlex.quote(str(run.path))
    if marker and marker.finished and (run.path / PROBES).is_dir():
        return f"The export is written. To finish the job, run:\n  truetune verify {folder}"
    command = ["truetune", "train", str(run.path / RECIPE)]
    if mesh.device.type == "cuda":  # the stored recipe has the first choices, which may have been too large
        given = dict(flatten(job.recipe))
        command += [f"--{key}=auto" for key in Knobs.KEYS if given[key] == "auto"]
    where = f" on {mesh.size} ranks, as before" if mesh.size > 1 else ""
    lines = [f"To finish the job, run this{where}:", f"  {shlex.join(command)}"]
    if manifest.read(run, job.plan.steps).is_checked:
        out = shlex.quote(f"{run.path}-export")
        lines += ["Or export it in one process, a layer at a time:", f"  truetune export {folder} --out {out}"]
    return "\n".join(lines)
