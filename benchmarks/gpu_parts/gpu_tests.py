"""The part that runs the `gpu` tests. It reports each test as it ends, since pytest's summary may never come."""

import argparse
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_parts.findings import Findings

_MARKERS = "gpu and not slow and not long"
_MOST_WORKERS = 8


class Tally:
    """A pytest plugin. Under xdist it runs in the process that hears from all workers."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._selected = 0
        self._running: set[str] = set()
        self._outcomes: dict[str, str] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._selected = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._report_failure(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running.add(nodeid)
        self._report_progress()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome
            self._running.discard(report.nodeid)
            self._report_progress()
        if report.failed:
            self._report_failure(report)

    def conclude(self) -> None:
        text, counts = self._counts()
        self._findings.add("result", text, **counts)
        if not counts["passed"]:
            self._findings.add("failure", "No test passed.")

    def _counts(self) -> tuple[str, dict[str, int]]:
        outcomes = Counter(self._outcomes.values())
        counts = {outcome: outcomes[outcome] for outcome in ("passed", "failed", "skipped")}
        text = "Of {selected} tests, {passed} passed, {failed} failed and {skipped} were skipped."
        counts["selected"] = self._selected
        return text.format(**counts), counts

    def _report_progress(self) -> None:
        text, counts = self._counts()
        if self._running:
            text += f" These were still running: {', '.join(sorted(self._running))}."
        self._findings.add("progress", text, **counts)

    def _report_failure(self, report: Any) -> None:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message.partition("\n")[0] if crash else report.longreprtext.rpartition("\n")[2]
        self._findings.add("failure", f"{report.nodeid} failed: {cause[:200]}")


def _worker_options(wanted: int | None) -> list[str]:
    """Return xdist's options. By default a worker gets two cores, since its tests compile and start processes."""
    workers = wanted or min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // 2)
    if workers < 2 or not importlib.util.find_spec("xdist"):
        return []
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a process for every core
    return ["-n", str(workers), "--dist", "worksteal"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keyword", default="")
    parser.add_argument("--workers", type=int)
    parser.add_argument("files", nargs="+")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    arguments = [*options.files, "-m", _MARKERS, "-k", options.keyword, *_worker_options(options.workers)]
    arguments += ["-v", "-rs", "--tb=short", "--durations=20", "--continue-on-collection-errors"]
    arguments += ["-p", "no:cacheprovider", f"--basetemp={options.folder / 'tests'}"]
    tally = Tally(Findings(options.folder))
    code = pytest.main(arguments, plugins=[tally])
    tally.conclude()
    return code


if __name__ == "__main__":
    sys.exit(main())
