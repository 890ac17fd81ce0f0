"""`truetune report`: writes one run's report, or a comparison of several runs."""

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
    """Write the report to `out`. The default is the run's report.html, or comparison.html for several runs."""
    if len(paths) > MOST_RUNS:
        raise BadInput(f"A report compares up to {MOST_RUNS} runs, not {len(paths)}.")
    runs = [Run(path.expanduser().resolve()) for path in paths]
    common = os.path.commonpath([run.path.parent for run in runs])
    contents = [ReportData.of(run, str(run.path.relative_to(common))) for run in runs]
    run_report = runs[0].path / REPORT if len(runs) == 1 else None
    path = out.expanduser() if out else run_report
    output = Output("--out", path or Path("comparison.html"), seal.is_unedited)
    terminal = Terminal(to_stderr=output.is_stdout)
    text = page.render(contents)
    output.require_no_input(run.path / METRICS for run in runs)  # the one input that may be empty
    with writing(output.path):
        if output.target == run_report and _is_report_without_seal(run_report):
            page.keep_edits(run_report, terminal.note)
    output.require_free()
    output.write(text)
    if len(contents) > 1:
        differing = differences(contents)
        terminal.say(
            f"{' | '.join(run.name for run in contents)}: the recipes {'differ' if differing else 'are equal'}"
        )
        for key, values in differing.items():
            terminal.say(f"  {key}: {' | '.join(values)}")
    terminal.say(f"Wrote {output.path}")


def _is_report_without_seal(path: Path) -> bool:
    """Return whether the file is a report without a checksum, so that edits to it cannot be detected."""
    if not path.is_file() or seal.has_seal(path):
        return False
    with path.open("rb") as file:
        return page.SIGNATURE.encode() in file.read(1000)
