"""The names of the rehearsal's checks, and the table that shows their results."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.errors import CheckFailed, TruetuneError, count, one_line
from truetune.monitor.terminal import Terminal
from truetune.verification.checks import Check

LOADED = "the loaded model equals plain transformers"
GRADIENTS = "the layout's gradients equal the plain loop's"
RELOAD = "our own reload is exact"
VERIFIER = "the stranger's reload passes"
OTHER_LAYOUT = "a reload on another layout passes"
RESUME = "a resumed run equals the continuous one"


@dataclass(frozen=True)
class NotRun:
    """A check that does not apply to this recipe, or does not fit on this machine."""

    name: str
    detail: str


Row = Check | NotRun


def crashed(name: str, part: str, error: BaseException) -> Check:
    """Return a failed check for one that ended with an exception. `part` names the part that raised it."""
    cause = str(error) if isinstance(error, TruetuneError) else one_line(error)
    return Check(name, 1, 0, f"{part} crashed: {cause}")


def show(rows: Sequence[Row], terminal: Terminal) -> None:
    """Print the table, and raise CheckFailed if a check failed."""
    terminal.say(f"\n{'':<9}{'Check':<47}{'Value':>8}  {'Limit':>8}", "bold")
    for row in rows:
        if isinstance(row, NotRun):
            terminal.say(f"{'not run':<9}{row.name}", "yellow")
        else:
            line = f"{'pass' if row.passed else 'FAIL':<9}{row.name:<47}{row.value:>8.2g}  {row.limit:>8.2g}"
            terminal.say(line, None if row.passed else "red")
        terminal.say(f"{'':<11}{row.detail.splitlines()[0]}", "dim")
    checks = [row for row in rows if isinstance(row, Check)]
    if failures := [f"{check.name}: {check.detail}" for check in checks if not check.passed]:
        raise CheckFailed("\n".join(["The rehearsal failed.", *failures]))
    skipped = f"; {len(rows) - len(checks)} could not run" if len(checks) < len(rows) else ""
    terminal.say(f"\nRehearsed: {count(len(checks), 'check')} passed{skipped}.", "yellow" if skipped else "bold green")
