"""`truetune report`."""

import os
from collections.abc import Sequence
from pathlib import Path

from truetune.checkpoint.durable import write_atomically
from truetune.checkpoint.run import REPORT, Run
from truetune.errors import BadInput
from truetune.observe.report import page
from truetune.observe.report.contents import Contents, differences
from truetune.observe.terminal import Terminal

MOST_RUNS = 12


def write_report(paths: Sequence[Path], out: Path | None) -> None:
    if len(paths) > MOST_RUNS:
        raise BadInput(f"A report compares up to {MOST_RUNS} runs, not {len(paths)}.")
    runs, terminal = [Run(path.expanduser().resolve()) for path in paths], Terminal()
    common = os.path.commonpath([run.path.parent for run in runs])
    found = [Contents.of(run, str(run.path.relative_to(common))) for run in runs]
    out = out.expanduser() if out else runs[0].path / REPORT if len(runs) == 1 else Path("comparison.html")
    _require_free(out)
    write_atomically(out, page.render(found), is_shared=True)
    if len(found) > 1:
        differing = differences(found)
        terminal.say(f"{' | '.join(run.name for run in found)}: the recipes {'differ' if differing else 'are equal'}")
        for key, values in differing.items():
            terminal.say(f"  {key}: {' | '.join(values)}")
    terminal.say(f"Wrote {out}")


def _require_free(out: Path) -> None:
    try:
        with out.open("rb") as file:
            if page.SIGNATURE.encode() not in file.read(1000):
                raise BadInput(f"{out} exists, and is no report of truetune's. Name another file with --out.")
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) and out.parent.is_dir()):
            raise BadInput(f"Cannot write {out}: {error.strerror}.") from None
