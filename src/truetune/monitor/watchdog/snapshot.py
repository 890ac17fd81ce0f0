"""This rank's stacks and collectives, read by any of its threads."""

import socket
import threading
import time
import traceback
from typing import Any

from truetune.errors import TruetuneError, one_line
from truetune.monitor.watchdog.evidence import Collective, Failure, Report
from truetune.parallel.activity import Activity
from truetune.parallel.mesh import BACKGROUND, Mesh
from truetune.private import recorder

_KEPT_COLLECTIVES = 200
_KEPT_CALLERS = 6
_OF_ONE_SHAPE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def stack(thread: int) -> list[traceback.FrameSummary]:
    frame = recorder.frames().get(thread)
    return list(traceback.extract_stack(frame)) if frame else []


def is_waiting(mesh: Mesh, frames: list[traceback.FrameSummary]) -> bool:
    """For other ranks."""
    if frames and recorder.waits_for_peers(frames[-1].filename, frames[-1].name):
        return True
    return any(not recorder.is_done(entry) for entry in _of_training(recorder.entries(mesh.device)))


def report(mesh: Mesh, thread: int, error: BaseException | None = None) -> Report:
    """`thread` is the one that trains."""
    failure, activity = _failure(error) if error else None, mesh.activity
    frames = list(traceback.extract_tb(error.__traceback__)) if error else stack(thread)
    names = {other.ident: other.name for other in threading.enumerate()}
    stacks = {"training": _lines(frames)}
    for other in recorder.frames().keys() - {thread, threading.get_ident()}:
        stacks[f"{names.get(other, 'native')} ({other})"] = _lines(stack(other))
    entries = [] if mesh.size == 1 or (failure and failure.is_told) else recorder.entries(mesh.device, True)
    collectives = [_collective(entry, activity) for entry in _of_training(entries)]
    counts = {collective.group: collective.number for collective in collectives if collective.number}
    is_own_fault = failure and not failure.is_from_peer
    waits_in = None if is_own_fault else _awaited(collectives, frames, bool(failure), activity)
    groups = recorder.groups()
    place = (socket.gethostname(), time.time(), activity.step, activity.phase, activity.changes)
    return Report(*place, failure, stacks, waits_in, collectives[-_KEPT_COLLECTIVES:], counts, groups)


def _awaited(
    collectives: list[Collective], frames: list[traceback.FrameSummary], is_broken: bool, activity: Activity
) -> Collective | None:
    pending = [collective for collective in collectives if not collective.is_done]
    if pending:
        # A host runs ahead of its GPU, so the rank waits in what the GPU has started, if there is any such.
        return next((collective for collective in pending if collective.gpu_state == "started"), pending[0])
    callers = _callers([(frame.filename, frame.lineno or 0, frame.name) for frame in reversed(frames)])
    if is_broken and collectives and collectives[-1].callers[:1] == callers[:1]:
        return collectives[-1]  # one that fails counts as done
    if is_broken or (frames and recorder.waits_for_peers(frames[-1].filename, frames[-1].name)):
        is_send = any(recorder.is_of_pipeline(frame.filename) for frame in frames[-1:])
        name = "send/recv" if is_send or not frames else frames[-1].name  # gloo's recorder has no entry for those
        return Collective("", 0, name, "", callers, False, time.time(), activity.step, activity.phase)
    return None


def _failure(error: BaseException) -> Failure:
    if isinstance(error, TruetuneError):
        return Failure(str(error).partition("\n")[0], str(error), False, True)
    details = "".join(traceback.format_exception(error)).rstrip()
    return Failure(one_line(error), details, recorder.is_from_peer(error), False)


def _of_training(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [entry for entry in entries if entry["process_group"][1] != BACKGROUND]


def _collective(entry: dict[str, Any], activity: Activity) -> Collective:
    name, moment = recorder.operation(entry), entry["time_created_ns"] / 1e9
    step, phase = activity.at(moment)
    tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=False) if name in _OF_ONE_SHAPE else ()
    return Collective(
        group=entry["process_group"][0],
        number=0 if entry["is_p2p"] else entry["collective_seq_id"],
        name=name,
        tensors=", ".join(f"{kind.lower()}{list(shape)}" for kind, shape in tensors),
        callers=_callers([(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())]),
        is_done=recorder.is_done(entry),
        time=moment,
        step=step,
        phase=phase,
        gpu_state=recorder.gpu_state(entry),
    )


def _callers(frames: list[tuple[str, int, str]]) -> list[str]:
    own = [frame for frame in frames if not recorder.is_of_torch(frame[0])]
    return [f"{file}:{line} in {name}" for file, line, name in own[:_KEPT_CALLERS]]


def _lines(frames: list[traceback.FrameSummary]) -> list[str]:
    return [f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}".removesuffix(": ") for frame in frames]
