"""`truetune diagnose`."""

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
    evidence, run_info = Evidence.newest(run), RunInfo.of(run)
    if not (evidence or run_info):
        raise BadInput(f"{run.path} is not a run folder, or its job ended before the ranks had met.")
    steps = manifest.saved_steps(run)
    state = f"its newest checkpoint is of step {steps[0]}" if steps else "it has no checkpoint"
    state = "training has finished" if run_info and run_info.finished else state
    if evidence is None:
        text = f"no hang or failure is recorded for this run; {state}"
    elif stored := evidence.diagnosis():
        text = f"{stored[0]}\nNow {state}."
    elif any(_is_alive(evidence, rank, pulse) for rank, pulse in evidence.pulses().items()):
        text = _of_a_live_run(evidence)
    else:
        text = f"{diagnosis.diagnose(evidence, {})}\nNow {state}."
    Terminal().say(text)


def _is_alive(evidence: Evidence, rank: int, pulse: Heartbeat) -> bool:
    if state := pulse.process.state():
        return state != "gone" and not evidence.is_alarmed()
    return time.time() - evidence.pulse_file(rank).stat().st_mtime < _FRESH_SECONDS and not evidence.is_alarmed()


def _of_a_live_run(evidence: Evidence) -> str:
    pulses = evidence.pulses()
    if evidence.reporters() and not any(pulse.is_busy for pulse in pulses.values()):
        return f"{diagnosis.diagnose(evidence, {})}\nThe run is still going."
    return "\n".join(["the run is still going\n", *diagnosis.places({}, pulses)])
