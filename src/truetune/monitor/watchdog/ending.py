"""Ending a broken job on every rank, with one diagnosis."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from truetune.errors import RunFailed, TruetuneError
from truetune.monitor.terminal import leave_exit_code, show_error
from truetune.monitor.watchdog.diagnosis import diagnose
from truetune.monitor.watchdog.evidence import Evidence, Fate, Report

_REPORT_SECONDS = 10  # for the other ranks to notice the alarm and report
_POLL_SECONDS = 0.2


class Diagnosed(RunFailed):
    """Its message is the diagnosis. One rank has the word, and the others keep quiet."""

    def __init__(self, message: str, evidence: Path, has_word: bool) -> None:
        super().__init__(message, evidence, has_word)
        self.evidence, self.has_word = evidence, has_word

    def __str__(self) -> str:
        return str(self.args[0])


def say(error: Diagnosed) -> None:
    if error.has_word:
        show_error(str(error))
    leave_exit_code(error.exit_code)


# How the diagnosis gets out of a process whose training thread cannot raise it. A launcher's rank sets its own way.
last_words: ContextVar[Callable[[Diagnosed], None]] = ContextVar("last_words", default=say)


def conclude(evidence: Evidence, rank: int, report: Callable[[], Report]) -> Diagnosed:
    """Every rank that can still act calls this. It returns within half a minute, whatever the others do."""
    evidence.raise_alarm()
    own = report()
    try:
        evidence.write_report(rank, own)
        found = None if evidence.claim_word() else _awaited(evidence)
        if has_word := found is None:  # also if the rank that had it has died since
            fates = _fates(evidence)
            found = diagnose(evidence, fates), fates
            evidence.write_diagnosis(*found)
    except TruetuneError as error:
        cause = own.failure.details if own.failure else "It made no progress."
        text = f"rank {rank} gave up at step {own.step} in {own.phase}, without a diagnosis: {error}\n{cause}"
        return Diagnosed(text, evidence.path, True)
    assert found
    text, fates = found
    for other in fates:
        if (pulse := evidence.pulse(other)) and pulse.process.state() in ("frozen", "running"):
            with suppress(OSError):
                os.kill(pulse.process.pid, signal.SIGKILL)  # it would ignore its launcher, and keep its GPU
    time.sleep(0 if has_word else 1)  # a launcher ends all ranks once one has left
    return Diagnosed(text, evidence.path, has_word)


def with_signals(error: Diagnosed, signals: dict[int, str]) -> RunFailed:
    """The diagnosis again, with what only the ranks' parent knows."""
    evidence = Evidence(error.evidence)
    with suppress(TruetuneError):
        if signals and (stored := evidence.diagnosis()):
            evidence.write_diagnosis(text := diagnose(evidence, stored[1], signals), stored[1])
            return RunFailed(text)
    return RunFailed(str(error))


def _fates(evidence: Evidence) -> dict[int, Fate]:
    """Of the ranks that do not report."""
    deadline, processes = time.monotonic() + _REPORT_SECONDS, {n: p.process for n, p in evidence.pulses().items()}
    while True:
        states = {rank: processes[rank].state() for rank in processes.keys() - set(evidence.reporters())}
        if {"gone", "frozen"} >= set(states.values()) or time.monotonic() > deadline:
            return {rank: "silent" if state in (None, "running") else state for rank, state in states.items()}
        time.sleep(_POLL_SECONDS)


def _awaited(evidence: Evidence) -> tuple[str, dict[int, Fate]] | None:
    deadline = time.monotonic() + 2 * _REPORT_SECONDS
    while not (found := evidence.diagnosis()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found
