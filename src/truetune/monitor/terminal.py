"""Everything a run prints: a live display on a terminal, plain lines in a log."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_EVERY_SECONDS = 10


def printable(text: str) -> str:
    """Spells out control characters, so that users' text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def show_error(message: str, kind: str = "error") -> None:
    try:
        print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)
    except BrokenPipeError:
        _discard_output(sys.stderr)


def leave_exit_code(code: int) -> None:
    """For a batch script, from which torchrun hides it."""
    if path := os.environ.get("TRUETUNE_EXIT_FILE"):
        with suppress(OSError), Path(path).open("a") as file:
            file.write(f"{code}\n")


def _discard_output(stream: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that a run writes to, and the run still has to save. rich would exit."""
        self.quiet = True
        _discard_output(self.file)


class Terminal:
    def __init__(self, quiet: bool = False, to_stderr: bool = False) -> None:
        self._console = _Console(
            quiet=quiet, stderr=to_stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def write(self, text: str) -> None:
        """A piece of a line, at once."""
        self._console.out(printable(text), end="")

    def say_marked(self, stretches: Iterable[tuple[str, bool]], style: str) -> None:
        self._console.print(Text.assemble(*((printable(text), style if marked else "") for text, marked in stretches)))

    def note(self, text: str) -> None:
        """Something that the user may not expect."""
        self.say(f"note: {text}", "yellow")

    @contextmanager
    def progress(self, label: str, total: int | None, start: int = 0) -> Iterator[Callable[[int, str], None]]:
        """Yields `update(done, details)`. Work of unknown size leaves no trace unless it takes long."""
        if self._console.is_terminal:
            columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.fields[details]}", markup=False))
            bar = Progress(label, *columns, TimeRemainingColumn(elapsed_when_finished=True), console=self._console,
                           speed_estimate_period=600, refresh_per_second=2, transient=total is None)  # fmt: skip
            with bar:
                task = bar.add_task(label, total=total, completed=start, details="")
                yield lambda done, details: bar.update(task, completed=done, details=printable(details))
            return
        began = time.monotonic()
        last = -float("inf") if total else began

        def log(done: int, details: str) -> None:
            nonlocal last
            if done == total or time.monotonic() - last >= _LOG_EVERY_SECONDS:
                last = time.monotonic()
                if total and start < done < total:
                    details += f"  {duration((last - began) / (done - start) * (total - done))} left"
                self.say(f"{label} {done:,}/{total:,}  {details}" if total else f"{label}: {done:,} {details}")

        yield log
