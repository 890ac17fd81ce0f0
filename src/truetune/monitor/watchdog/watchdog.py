"""A thread on each rank that ends the job when it hangs.

A rank makes progress when it changes phase, or when any collective of its begins or ends. The job hangs when no rank
has made progress for the timeout and none is at slow work of its own, or when a rank's watchdog itself falls silent.
The ranks learn of each other through the run folder, which they read only while they stand still.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from traceback import FrameSummary

from truetune.checkpoint.run import Run
from truetune.errors import BadInput, CheckFailed, Stopped, TruetuneError
from truetune.monitor.watchdog import ending, snapshot
from truetune.monitor.watchdog.evidence import Evidence
from truetune.monitor.watchdog.heartbeat import PulseFile
from truetune.parallel.activity import SLOW_PHASES
from truetune.parallel.mesh import Mesh
from truetune.private import recorder

_TICK_SECONDS = 0.5
_LONGEST_TICK = 3.0  # more is a pause of the whole job, as by Ctrl-Z, and does not count
_FLUSH_TICKS = 8
_SILENCE_MARGIN = 8.0  # seconds, for a pulse to get through a network file system
_CONFIRMATIONS = 3  # the ranks' pulses are not all of the same moment

Publish = Callable[[ending.Diagnosed], None]


@contextmanager
def watched(run: Run, mesh: Mesh, timeout: float, publish: Publish = lambda _: None) -> Iterator[None]:
    """Every rank enters. On several ranks, an unforeseen exception becomes a diagnosis and ends them all.

    A hang ends the process, since its training thread cannot be interrupted. One rank alone keeps nobody waiting, and
    may just be a slow CPU, so it only leaves its stacks. One rank gives the diagnosis to `publish`.
    """
    evidence = mesh.on_rank_zero(lambda: Evidence.begin(run))
    pulse = PulseFile(evidence.pulse_file(mesh.rank), mesh.activity)
    dog, handlers, is_clean = _Watchdog(evidence, pulse, mesh, timeout, publish), ExitStack(), True
    mesh.activity.on_change = pulse.write
    try:
        if mesh.size > 1:
            handlers.enter_context(pulse.taking_last_words())
        with dog.running():
            yield
    except (Stopped, CheckFailed):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, BadInput) and mesh.size == 1:
            raise  # a refused start leaves the folder as it was, where no peer has to be told
        is_clean, report = False, partial(snapshot.report, mesh, threading.get_ident(), error)
        if mesh.size > 1 and not isinstance(error, TruetuneError):
            pulse.outlast_sigterm()
            if (diagnosed := ending.conclude(evidence, mesh.rank, report)).has_word:
                publish(diagnosed)
            raise diagnosed from None
        with suppress(TruetuneError):
            evidence.write_report(mesh.rank, report())
        evidence.raise_alarm()
        raise
    finally:
        handlers.close()
        mesh.activity.on_change = None
        pulse.close()
        if is_clean:
            evidence.leave(mesh.rank)


def _imports(frames: list[FrameSummary]) -> int:
    return sum(frame.name == "_find_and_load" for frame in frames)


class _Watchdog:
    def __init__(self, evidence: Evidence, pulse: PulseFile, mesh: Mesh, timeout: float, publish: Publish) -> None:
        self._evidence, self._pulse, self._mesh, self._timeout = evidence, pulse, mesh, timeout
        self._trainer, self._say, self._publish = threading.get_ident(), ending.last_words.get(), publish
        self._done = threading.Event()
        self._imports = _imports(snapshot.stack(self._trainer))  # the whole run may be inside one
        self._mark: object = None
        self._idle = self._neighbour_idle = 0.0
        self._neighbour_beats = self._doubts = self._busy_rank = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._expect_beat()
        (thread := threading.Thread(target=self._watch, name="watchdog", daemon=True)).start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()  # if it is ending the process, that goes first

    def _watch(self) -> None:
        last, ticks, has_reported = time.monotonic(), 0, False
        while not self._done.wait(_TICK_SECONDS):
            now, ticks = time.monotonic(), ticks + 1
            passed, last = min(now - last, _LONGEST_TICK), now
            is_busy = self._is_busy(passed)
            self._pulse.beat(is_busy, flush=ticks % _FLUSH_TICKS == 0)
            self._expect_beat()
            if self._mesh.size > 1:
                if self._pulse.has_crashed() or self._is_broken(is_busy, passed):
                    self._end()
            elif not is_busy and not has_reported:
                with suppress(TruetuneError):
                    self._evidence.write_report(0, snapshot.report(self._mesh, self._trainer))
            elif is_busy and has_reported:
                self._evidence.withdraw_report(0)
            has_reported = not is_busy

    def _expect_beat(self) -> None:
        if self._mesh.size > 1:
            self._pulse.expect_beat(self._timeout + _SILENCE_MARGIN / 2)

    def _is_busy(self, passed: float) -> bool:
        mesh = self._mesh
        mark = mesh.activity.changes, mesh.size > 1 and recorder.progress(mesh.device)
        self._idle, self._mark = self._idle + passed if mark == self._mark else 0.0, mark
        if self._idle <= self._timeout:
            return True
        frames = snapshot.stack(self._trainer)
        if _imports(frames) > self._imports or any(frame.filename in recorder.COMPILER for frame in frames):
            return True  # compiling and importing happen at first use, in any phase
        return mesh.activity.phase in SLOW_PHASES and not (mesh.size > 1 and snapshot.is_waiting(mesh, frames))

    def _is_broken(self, is_busy: bool, passed: float) -> bool:
        if not self._idle:
            self._neighbour_idle = self._doubts = 0
            return False
        if self._evidence.is_alarmed() or self._neighbour_is_silent(passed):
            return True
        self._doubts = 0 if is_busy or self._anyone_is_busy() else self._doubts + 1
        return self._doubts >= _CONFIRMATIONS

    def _neighbour_is_silent(self, passed: float) -> bool:
        """Each rank looks after the next."""
        if (pulse := self._evidence.pulse((self._mesh.rank + 1) % self._mesh.size)) is None:
            return False
        self._neighbour_idle = self._neighbour_idle + passed if pulse.beats == self._neighbour_beats else 0.0
        self._neighbour_beats = pulse.beats
        if not self._neighbour_idle:
            return False
        state = pulse.process.state()
        # Slow work may keep a watchdog from running too, by holding Python's lock or the disk.
        is_alive = state == "running" or (state is None and pulse.last_words.startswith("Timeout"))
        is_excused = is_alive and pulse.phase in SLOW_PHASES
        return state == "gone" or (not is_excused and self._neighbour_idle > self._timeout + _SILENCE_MARGIN)

    def _anyone_is_busy(self) -> bool:
        """Begins with the one that was, so that a long wait reads one file at a time."""
        for offset in range(self._mesh.size):
            rank = (self._busy_rank + offset) % self._mesh.size
            if (pulse := self._evidence.pulse(rank)) and pulse.is_busy:
                self._busy_rank = rank
                return True
        return False

    def _end(self) -> None:
        try:
            self._pulse.outlast_sigterm()
            report = partial(snapshot.report, self._mesh, self._trainer)
            self._say(diagnosed := ending.conclude(self._evidence, self._mesh.rank, report))
            sys.stdout.flush()
            if diagnosed.has_word:
                self._publish(diagnosed)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
