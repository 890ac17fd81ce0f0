"""`truetune diagnose`: says why a run hung or died, or where a live run is."""

import time

from truetune.checkpoint import manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.run import Run
from truetune.errors import BadInput
from truetune.monitor.terminal import Terminal
from truetune.monitor.watchdog import diagnosis
from truetune.monitor.watchdog.evidence import Evidence, Heartbeat

_FRESH_SECONDS = 60


def show_diagnosis(run: Run) -> None:
    """Print the diagnosis of the run's newest start."""
    evidence = Evidence.newest(run)
    run_info = RunInfo.of(run)
    if not (evidence or run_info):
        raise BadInput(f"{run.path} is not a run folder, or its job ended before the ranks had connected.")
    steps = manifest.saved_steps(run)
    if run_info and run_info.finished:
        state = "training has finished"
    elif steps:
        state = f"its newest checkpoint is of step {steps[0]}"
    else:
        state = "it has no checkpoint"
    if evidence is None:
        text = f"no hang or failure is recorded for this run; {state}"
    elif stored := evidence.diagnosis():
        text = f"{stored[0]}\nNow {state}."
    elif any(_is_alive(evidence, rank, heartbeat) for rank, heartbeat in evidence.heartbeats().items()):
        text = _describe_live_run(evidence)
    else:
        text = f"{diagnosis.diagnose(evidence, {})}\nNow {state}."
    Terminal().say(text)


def _is_alive(evidence: Evidence, rank: int, heartbeat: Heartbeat) -> bool:
    """Return whether a rank is still running without an alarm. On another machine, its heartbeat must be recent."""
    if state := heartbeat.process.state():
        return state != "gone" and not evidence.is_alarmed()
    return time.time() - evidence.heartbeat_path(rank).stat().st_mtime < _FRESH_SECONDS and not evidence.is_alarmed()


def _describe_live_run(evidence: Evidence) -> str:
    heartbeats = evidence.heartbeats()
    if evidence.reporting_ranks() and not any(heartbeat.is_busy for heartbeat in heartbeats.values()):
        return f"{diagnosis.diagnose(evidence, {})}\nThe run is still going."
    return "\n".join(["the run is still going\n", *diagnosis.describe_positions({}, heartbeats)])
