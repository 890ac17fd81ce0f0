"""`truetune suite`: rehearses a list of recipes, and writes a JUnit report."""

import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from truetune.checkpoint import seal
from truetune.cli.outputs import Output
from truetune.errors import BadInput, RunFailed, count
from truetune.launch.slurm.commands import require_slurm
from truetune.monitor.terminal import Terminal
from truetune.signals import interrupting
from truetune.suite import runs
from truetune.suite.entries import chosen, read_suite
from truetune.suite.results import Result, as_junit, show


def run_suite(path: Path, only: Sequence[str], on_slurm: bool, out: Path | None, junit: Path | None) -> None:
    """Rehearse the chosen entries of a suite file. Raise RunFailed unless all pass."""
    all_entries = read_suite(path)
    entries = chosen(all_entries, only)
    if on_slurm:
        require_slurm()
    if junit:
        _require_free(_junit_output(junit), [path, *(Path(entry.recipe).expanduser() for entry in all_entries)])
    out = _new_log_folder(out)
    report = _junit_output(junit or out / "junit.xml")
    terminal = Terminal(to_stderr=report.is_stdout)
    results = {entry.name: Result(entry, None, 0, "The suite ended before it did.") for entry in entries}

    def write_report(is_last: bool) -> None:
        """Write to a file after each entry, so that it is accurate even after a kill. Write to a stream only once."""
        if is_last == report.is_stream:
            report.write(as_junit(path.stem, list(results.values())))

    write_report(is_last=False)
    try:
        rehearse = runs.on_slurm if on_slurm else runs.locally
        with interrupting(), closing(rehearse(entries, out, terminal)) as ended:
            for result in ended:
                results[result.entry.name] = result
                write_report(is_last=False)
    finally:
        show(list(results.values()), terminal)
        terminal.say(f"\nThe logs are in {out}, and the JUnit report is {report.path}.")
        write_report(is_last=True)
    if failed := sum(result.code != 0 for result in results.values()):
        raise RunFailed(f"{failed} of {count(len(entries), 'recipe')} did not pass.")


def _junit_output(path: Path) -> Output:
    return Output("--junit", path.expanduser(), seal.is_unedited)


def _require_free(report: Output, inputs: Sequence[Path]) -> None:
    _make_folder(report.path.parent)
    report.require_no_input(path for path in inputs if path.is_file())
    report.require_free()


def _new_log_folder(parent: Path | None) -> Path:
    """Create a uniquely named folder for the logs, so that nothing is overwritten."""
    name = time.strftime(f"suite-%Y%m%d-%H%M%S-{uuid.uuid4().hex[:8]}")
    folder = (parent or Path("runs")).expanduser().absolute() / name
    _make_folder(folder)
    return folder


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot write to {error.filename}: {error.strerror}.") from None
