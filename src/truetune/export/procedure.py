"""The one procedure that exports a model, at the end of a run and in `truetune export`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from truetune.export import writers
from truetune.export.tensor_files import Types
from truetune.export.trained import TrainedModel
from truetune.model.checks.reference_model import ReferenceModel
from truetune.parallel.mesh import Mesh
from truetune.verification import reference
from truetune.verification.checks import Check
from truetune.verification.recording import check_rebuilt, check_training

# Yields an empty folder on rank 0 and None on the others. It puts the folder in its place when the block ends.
Destination = AbstractContextManager[Path | None]
# Returns the validation loss of a model whose tensors are rounded to those dtypes, or None without validation data.
LossOf = Callable[[ReferenceModel, Types], float | None]


def export_model(
    model: TrainedModel,
    mesh: Mesh,
    out: Destination,
    probes: Destination,
    merge: bool,
    checks: Sequence[Check] = (),
    loss_of: LossOf = lambda *_: None,
) -> None:
    """Write the export to `out`, and then to `probes` what the verifier will compare it with.

    `checks` have been made already, and become part of the verdict. Every rank must call this.
    The export is complete before any check runs, so a failure in one does not lose it.
    """
    final = model.merged() if merge else model
    write: writers.Writer = writers.write_adapter if final.adapter_config else writers.write_model
    with out as folder:
        exported = write(folder, final, mesh)
    mesh.barrier()

    recorded = model.recorded
    with model.reference_model.unchanged(), probes as folder:
        checks = [*checks, check_training(recorded, model.reference_model, model.spec.dtype)]
        if merge:
            checks.append(check_rebuilt(recorded, final.reference_model, "merge"))
        exported = replace(exported, validation_loss=loss_of(final.reference_model, exported.types))
        reference.record(folder, final.reference_model, recorded.inputs, exported, checks)
