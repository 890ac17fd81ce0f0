"""What became of each entry, as a table and as JUnit XML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from truetune.checkpoint.seal import sealed
from truetune.errors import BadInput, CheckFailed, RunFailed
from truetune.monitor.terminal import Terminal, printable
from truetune.suite.entries import Entry

TIMED_OUT = 124
_KEPT_BYTES = 1 << 16  # of a log's end
_OUTCOMES = {0: "pass", BadInput.exit_code: "bad input", CheckFailed.exit_code: "check failed", TIMED_OUT: "timed out"}


@dataclass(frozen=True)
class Result:
    entry: Entry
    code: int | None  # None if it did not run to any end
    seconds: float
    summary: str
    output: str = ""

    @property
    def outcome(self) -> str:
        return "not run" if self.code is None else _OUTCOMES.get(self.code, "failed")

    @staticmethod
    def refused(entry: Entry, error: BadInput) -> "Result":
        return Result(entry, error.exit_code, 0, str(error).partition("\n")[0], str(error))

    @staticmethod
    def of(entry: Entry, code: int, seconds: float, log: Path) -> "Result":
        output = _end_of(log)
        # srun may put a rank's label before a line, and a terminal's colours may surround it.
        said = re.findall(r"Rehearsed: (\d+ checks? passed[^\x1b\n]*)" if code == 0 else r"(?m)^error: (.*)", output)
        if code == 0 and not said:  # a model's own code or a wrapper of the cluster's can exit with 0 at any point
            return Result(entry, RunFailed.exit_code, seconds, "It exited with 0 before its checks were done.", output)
        if code == TIMED_OUT:
            said = [f"It was ended after its {entry.seconds} seconds."]
        elif code == CheckFailed.exit_code:
            said = [*re.findall(r"^FAIL +(.*?)  ", output, re.MULTILINE), *said]
        return Result(entry, code, seconds, said[0] if said else f"It ended with status {code}.", output)


def show(results: Sequence[Result], terminal: Terminal) -> None:
    width = max(len("Recipe"), *(len(result.entry.name) for result in results))
    terminal.say(f"\n{'Recipe':<{width}}  {'Result':<12}  {'Seconds':>7}", "bold")
    for result in results:
        line = f"{result.entry.name:<{width}}  {result.outcome:<12}  {result.seconds:>7.0f}  {result.summary}"
        terminal.say(line, None if result.code == 0 else "red")


def as_junit(name: str, results: Sequence[Result]) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_legal(name), tests=str(len(results)))
    for result in results:
        names = {"name": result.entry.name, "classname": _legal(name), "file": _legal(result.entry.recipe)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if result.code != 0:
            kind = "error" if result.code is None else "failure"
            ElementTree.SubElement(case, kind, type=result.outcome, message=_legal(result.summary))
        ElementTree.SubElement(case, "system-out").text = _legal(result.output)
    suite.attrib |= {f"{kind}s": str(len(suite.findall(f"*/{kind}"))) for kind in ("failure", "error")}
    suite.attrib |= {"skipped": "0", "time": f"{sum(result.seconds for result in results):.3f}"}
    ElementTree.indent(root)
    return sealed(f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def _legal(text: str) -> str:
    """XML has no way to hold most control characters."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _KEPT_BYTES))
            return file.read().decode(errors="replace")
    except OSError as error:
        return f"error: Its log {log} cannot be read: {error.strerror}."
