"""The one procedure that exports a model, at the end of a run and in `truetune export`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from truetune.export import writers
from truetune.export.tensor_files import Types
from truetune.export.trained import TrainedModel
from truetune.model.checks.reference_model import Mirror
from truetune.parallel.mesh import Mesh
from truetune.verification import reference
from truetune.verification.checks import Check
from truetune.verification.recording import check_rebuilt, check_training

# Yields an empty folder on rank 0 and None on the others. It puts the folder in its place when the block ends.
Destination = AbstractContextManager[Path | None]
# Returns the validation loss of a model whose tensors are rounded to those dtypes, or None without validation data.
LossOf = Callable[[Mirror, Types], float | None]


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
    mesh.wait()

    witness = model.witness
    with model.mirror.unchanged(), probes as folder:
        checks = [*checks, check_training(witness, model.mirror, model.blueprint.dtype)]
        if merge:
            checks.append(check_rebuilt(witness, final.mirror, "merge"))
        exported = replace(exported, validation_loss=loss_of(final.mirror, exported.types))
        reference.record(folder, final.mirror, witness.inputs, exported, checks)
