"""`truetune report`."""

import os
from collections.abc import Sequence
from pathlib import Path

from truetune.checkpoint import seal
from truetune.checkpoint.run import METRICS, REPORT, Run
from truetune.cli.outputs import Output
from truetune.errors import BadInput
from truetune.files.durable import writing
from truetune.monitor.report import page
from truetune.monitor.report.contents import ReportData, differences
from truetune.monitor.terminal import Terminal

MOST_RUNS = 12


def write_report(paths: Sequence[Path], out: Path | None) -> None:
    if len(paths) > MOST_RUNS:
        raise BadInput(f"A report compares up to {MOST_RUNS} runs, not {len(paths)}.")
    runs = [Run(path.expanduser().resolve()) for path in paths]
    common = os.path.commonpath([run.path.parent for run in runs])
    found = [ReportData.of(run, str(run.path.relative_to(common))) for run in runs]
    own = runs[0].path / REPORT if len(runs) == 1 else None
    output = Output("--out", out.expanduser() if out else own or Path("comparison.html"), seal.is_unedited)
    terminal, text = Terminal(to_stderr=output.is_stdout), page.render(found)
    output.require_no_input(run.path / METRICS for run in runs)  # the one input that may be empty
    with writing(output.path):
        if output.target == own and _is_report_without_seal(own):
            page.keep_edits(own, terminal.note)
    output.require_free()
    output.write(text)
    if len(found) > 1:
        differing = differences(found)
        terminal.say(f"{' | '.join(run.name for run in found)}: the recipes {'differ' if differing else 'are equal'}")
        for key, values in differing.items():
            terminal.say(f"  {key}: {' | '.join(values)}")
    terminal.say(f"Wrote {output.path}")


def _is_report_without_seal(path: Path) -> bool:
    """Tell whether the file is a report of which nobody can know if it was edited."""
    if not path.is_file() or seal.has_seal(path):
        return False
    with path.open("rb") as file:
        return page.SIGNATURE.encode() in file.read(1000)
