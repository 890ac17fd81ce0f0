"""`truetune suite`."""

import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from truetune.errors import BadInput, RunFailed, count
from truetune.launch.slurm.commands import require_slurm
from truetune.observe.terminal import Terminal
from truetune.suite import runs
from truetune.suite.entries import chosen, read_suite
from truetune.suite.results import Result, show, write_junit
from truetune.training.signals import interrupting


def run_suite(path: Path, only: Sequence[str], on_slurm: bool, out: Path | None, junit: Path | None) -> None:
    entries, terminal = chosen(read_suite(path), only), Terminal()
    if on_slurm:
        require_slurm()
    if junit and junit.is_dir():
        raise BadInput(f"--junit names the folder {junit}. Name a file.")
    out = _own_folder(out, junit)
    junit = junit or out / "junit.xml"
    results = {entry.name: Result(entry, None, 0, "The suite ended before it did.") for entry in entries}
    write_junit(junit, path.stem, list(results.values()))  # even a kill leaves a true report
    try:
        with interrupting(), closing((runs.on_slurm if on_slurm else runs.locally)(entries, out, terminal)) as ended:
            for result in ended:
                results[result.entry.name] = result
                write_junit(junit, path.stem, list(results.values()))
    finally:
        show(list(results.values()), terminal)
        terminal.say(f"\nThe logs are in {out}, and the JUnit report is {junit}.")
    if failed := sum(result.code != 0 for result in results.values()):
        raise RunFailed(f"{failed} of {count(len(entries), 'recipe')} did not pass.")


def _own_folder(parent: Path | None, junit: Path | None) -> Path:
    """A new one each time, so that nothing is overwritten."""
    parent = (parent or Path("runs")).absolute()
    try:
        for folder in (parent, *([junit.parent] if junit else [])):
            folder.mkdir(parents=True, exist_ok=True)
        (made := parent / time.strftime(f"suite-%Y%m%d-%H%M%S-{uuid.uuid4().hex[:8]}")).mkdir()
    except OSError as error:
        raise BadInput(f"Cannot write to {error.filename}: {error.strerror}.") from None
    return made
