"""Detects a rank that the others keep waiting for.

All ranks take equally long for a step, since they meet in collectives. The slow one is the one that does not wait.
"""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from truetune.monitor.watchdog.evidence import Process
from truetune.parallel.activity import SLOW_PHASES
from truetune.parallel.mesh import Mesh
from truetune.private import recorder

_SAMPLE_SECONDS = 0.025
_MIN_WINDOW_STEPS = 3
_MIN_WINDOW_SECONDS = 1.0
_MAX_WINDOW_SECONDS = 60.0
_MIN_EXCESS = 0.1  # how much longer than expected a rank must work to be slow, as a share of the step


class Load(NamedTuple):
    """How busy one rank was during one window of steps."""

    working: float  # the share of the time in which it waited for nobody
    samples: int  # the number of measurements behind `working`
    tokens: int
    stage: int
    host: str


def slow_ranks(loads: Sequence[Load]) -> dict[int, float]:
    """Return the slow ranks, each with the share of the time that its peers work.

    A rank is compared with the others of its pipeline stage, or with all if it is alone there. A rank with more tokens
    may work proportionally longer.
    """
    medians = {}
    for stage in {load.stage for load in loads}:
        in_stage = [load for load in loads if load.stage == stage]
        peers = in_stage if len(in_stage) > 1 else loads
        medians[stage] = (
            statistics.median_low(peer.working for peer in peers),
            statistics.median_low(peer.tokens for peer in peers),
        )
    slow = {}
    for rank, load in enumerate(loads):
        working, tokens = medians[load.stage]
        expected = working * max(1, load.tokens / max(tokens, 1))
        if load.working - expected > _MIN_EXCESS + 1 / math.sqrt(load.samples or 1):
            slow[rank] = working
    return slow


@contextmanager
def stragglers(mesh: Mesh, note: Callable[[str], None]) -> Iterator[Callable[[int], None]]:
    """Yield a function that every rank must call after each step, with the number of tokens that it computed."""
    if mesh.size == 1:
        yield lambda _: None
        return
    meter = _Meter(mesh, note)
    if mesh.device.type == "cpu":
        threading.Thread(target=meter.sample, args=(threading.get_ident(),), name="stragglers", daemon=True).start()
    try:
        yield meter.after_step
    finally:
        meter.done.set()


class _Meter:
    """Measures this rank's load over windows of steps, and reports a rank that is slow in two windows in a row."""

    def __init__(self, mesh: Mesh, note: Callable[[str], None]) -> None:
        self.done = threading.Event()
        self._mesh = mesh
        self._note = note
        self._host = Process.own().host
        self._start = time.monotonic()
        self._window_start = self._start
        self._window_steps = 1  # the first step is a window of its own, and is not judged
        self._steps_left = 1
        self._samples = 0
        self._waits = 0
        self._tokens = 0
        self._suspects: set[int] = set()
        self._reported: set[int] = set()

    def sample(self, training_thread: int) -> None:
        """Count how often the training thread is found waiting for other ranks.

        gloo's flight recorder has no timings, but under gloo the training thread itself blocks in a collective.
        """
        while not self.done.wait(_SAMPLE_SECONDS):
            if self._mesh.activity.phase in SLOW_PHASES:
                continue
            if frame := recorder.frames().get(training_thread):
                self._samples += 1
                if recorder.waits_for_peers(frame.f_code.co_filename, frame.f_code.co_name):
                    self._waits += 1
            frame = None  # it would keep that frame's tensors alive

    def after_step(self, tokens: int) -> None:
        """Count a step, and compare the ranks' loads at the end of a window. Every rank must call this."""
        self._tokens += tokens
        self._steps_left -= 1
        if self._steps_left:
            return
        now = time.monotonic()
        # A window lasts a tenth of the run so far, within limits.
        seconds = min(max(_MIN_WINDOW_SECONDS, (now - self._start) / 10), _MAX_WINDOW_SECONDS)
        next_steps = max(_MIN_WINDOW_STEPS, math.ceil(seconds * self._window_steps / (now - self._window_start)))
        load = Load(*self._working_share(now - self._window_start), self._tokens, self._mesh.pipeline.rank, self._host)
        loads, proposed_steps = zip(*self._mesh.all_gather_object((load, next_steps)), strict=True)
        slow = slow_ranks(loads) if self._window_steps > 1 else {}
        for rank in sorted(slow.keys() & (self._suspects - self._reported)):
            self._reported.add(rank)
            self._note(
                f"rank {rank} on {loads[rank].host} is persistently slower than the others: it works for "
                f"{loads[rank].working:.0%} of a step, and they work for {slow[rank]:.0%} and wait for the rest."
            )
        self._suspects = set(slow)
        self._window_start = time.monotonic()
        self._window_steps = proposed_steps[0]  # all ranks follow rank 0
        self._steps_left = self._window_steps
        self._samples = 0
        self._waits = 0
        self._tokens = 0

    def _working_share(self, window: float) -> tuple[float, int]:
        """Return the share of the last `window` seconds not spent waiting, and the number of measurements."""
        if self._mesh.device.type == "cpu":
            return 1 - self._waits / max(self._samples, 1), self._samples
        # An NCCL kernel runs until the last rank has joined it.
        since = time.time_ns() - window * 1e9
        timed = [
            entry
            for entry in recorder.entries(self._mesh.device)
            if "duration_ms" in entry and entry["time_created_ns"] > since
        ]
        span_ms = (time.time_ns() - timed[0]["time_created_ns"]) / 1e6 if timed else 1
        return max(0, 1 - sum(entry["duration_ms"] for entry in timed) / span_ms), len(timed)
