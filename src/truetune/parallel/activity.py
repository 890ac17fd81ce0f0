"""What a rank is doing, for those who have to tell slow work from a hang."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Their length grows with the model and the disk, so no timeout applies to a rank that is at work in one.
SLOW_PHASES = ("loading", "saving", "exporting", "verifying")
_KEPT_CHANGES = 2000


class Activity:
    """Only the training thread changes it."""

    def __init__(self) -> None:
        self.step, self.phase = 0, "loading"
        self.changes = 0  # the same on ranks that have come equally far, pipeline stages aside
        self.on_change: Callable[[], None] | None = None
        self._history: deque[tuple[float, int, str]] = deque([(0.0, self.step, self.phase)], _KEPT_CHANGES)

    def enter(self, phase: str, step: int | None = None) -> None:
        self.step, self.phase = self.step if step is None else step, phase
        self.changes += 1
        self._history.append((time.time(), self.step, self.phase))
        if self.on_change:
            self.on_change()

    def at(self, moment: float) -> tuple[int, str]:
        """The step and the phase at that time, or the earliest that are still known."""
        history = self._history.copy()
        return next((entry for entry in reversed(history) if entry[0] <= moment), history[0])[1:]

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """After an exception it stays in that phase, for the diagnosis."""
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)
