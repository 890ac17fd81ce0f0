"""Noticing a rank that the others keep waiting for.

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
_LEAST_STEPS, _LEAST_SECONDS, _MOST_SECONDS = 3, 1.0, 60.0  # of a window
_LEAST_EXCESS = 0.1  # as a share of the step


class Load(NamedTuple):
    """Of one rank in one window."""

    working: float  # the share of the time in which it waited for nobody
    samples: int  # that this is estimated from
    tokens: int
    stage: int
    host: str


def slow_ranks(loads: Sequence[Load]) -> dict[int, float]:
    """With the share of the time that their peers work. More tokens excuse a rank, and so does another stage."""
    stages = {stage: [load for load in loads if load.stage == stage] for stage in {load.stage for load in loads}}
    usual = {}
    for stage, own in stages.items():
        peers = own if len(own) > 1 else loads
        usual[stage] = statistics.median_low(p.working for p in peers), statistics.median_low(p.tokens for p in peers)
    found = {}
    for rank, load in enumerate(loads):
        working, tokens = usual[load.stage]
        expected = working * max(1, load.tokens / max(tokens, 1))
        if load.working - expected > _LEAST_EXCESS + 1 / math.sqrt(load.samples or 1):
            found[rank] = working
    return found


@contextmanager
def stragglers(mesh: Mesh, note: Callable[[str], None]) -> Iterator[Callable[[int], None]]:
    """Yields a function for every rank to call after each step, with the tokens that the rank computed in it."""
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
    def __init__(self, mesh: Mesh, note: Callable[[str], None]) -> None:
        self.done = threading.Event()
        self._mesh, self._note, self._host = mesh, note, Process.own().host
        self._began = self._opened = time.monotonic()
        self._length = self._left = 1  # the first step is a window of its own, and is not judged
        self._samples = self._waits = self._tokens = 0
        self._suspects: set[int] = set()
        self._named: set[int] = set()

    def sample(self, trainer: int) -> None:
        """gloo's recorder times nothing, but there the training thread itself waits."""
        while not self.done.wait(_SAMPLE_SECONDS):
            if self._mesh.activity.phase not in SLOW_PHASES and (frame := recorder.frames().get(trainer)):
                self._samples += 1
                self._waits += recorder.waits_for_peers(frame.f_code.co_filename, frame.f_code.co_name)
            frame = None  # it would keep that frame's tensors alive

    def after_step(self, tokens: int) -> None:
        self._tokens, self._left = self._tokens + tokens, self._left - 1
        if self._left:
            return
        now = time.monotonic()
        seconds = min(max(_LEAST_SECONDS, (now - self._began) / 10), _MOST_SECONDS)
        length = max(_LEAST_STEPS, math.ceil(seconds * self._length / (now - self._opened)))
        own = Load(*self._working(now - self._opened), self._tokens, self._mesh.pipeline.rank, self._host)
        loads, lengths = zip(*self._mesh.all_gather_object((own, length)), strict=True)
        slow = slow_ranks(loads) if self._length > 1 else {}
        for rank in sorted(slow.keys() & self._suspects - self._named):
            self._named.add(rank)
            self._note(
                f"rank {rank} on {loads[rank].host} is persistently slower than the others: it works for "
                f"{loads[rank].working:.0%} of a step, and they work for {slow[rank]:.0%} and wait for the rest."
            )
        self._suspects, self._opened = set(slow), time.monotonic()
        self._length = self._left = lengths[0]
        self._samples = self._waits = self._tokens = 0

    def _working(self, window: float) -> tuple[float, int]:
        if self._mesh.device.type == "cpu":
            return 1 - self._waits / max(self._samples, 1), self._samples
        # An NCCL kernel runs until the last rank has joined it.
        since = time.time_ns() - window * 1e9
        timed = [e for e in recorder.entries(self._mesh.device) if "duration_ms" in e and e["time_created_ns"] > since]
        span = (time.time_ns() - timed[0]["time_created_ns"]) / 1e6 if timed else 1
        return max(0, 1 - sum(entry["duration_ms"] for entry in timed) / span), len(timed)
