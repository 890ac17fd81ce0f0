"""`truetune export`: exports and verifies any checkpoint of a run."""

from pathlib import Path

from truetune.checkpoint.folder import require_run
from truetune.checkpoint.run import BASE, CHECKPOINTS, PROBES, Run
from truetune.errors import BadInput, join_names

_DTYPES = {name: name for name in ("auto", "source", "fp32", "bf16", "fp16")}
_DTYPES |= {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def export_checkpoint(run: Run, out: Path, step: int | None, merge: bool, dtype: str | None, trust_code: bool) -> None:
    """Check the options, then export the checkpoint of `step`, or the newest one, to `out`."""
    if dtype is not None and dtype not in _DTYPES:
        raise BadInput(f"--dtype must be auto, source, fp32, bf16 or fp16, not {dtype}.")
    require_run(run)
    out = out.expanduser().resolve()
    try:
        names = sorted(entry.name for entry in out.iterdir()) if out.exists() else []
        if names:
            raise BadInput(f"--out: {out} holds other files ({join_names(names, 3)}). Name a new or empty folder.")
    except OSError as error:
        raise BadInput(f"--out: cannot use {out} as a folder: {error.strerror}.") from None
    _require_outside_run_files(run, out)
    if out == Path.cwd() or out.is_mount():
        raise BadInput(f"--out: the export replaces its folder by a rename, so name a folder inside {out}.")

    from truetune.export.from_checkpoint import export_step
    from truetune.monitor.terminal import Terminal

    export_step(run, out, step, merge, _DTYPES[dtype] if dtype else None, Terminal(), trust_code)


def _require_outside_run_files(run: Run, out: Path) -> None:
    """Refuse a folder where the run would mistake the export for its own base model, checkpoint or reference."""
    for name in (BASE, CHECKPOINTS, PROBES):
        if out.is_relative_to(run.path.resolve() / name):
            raise BadInput(f"--out: {run.path / name} belongs to the run. Name another folder.")
