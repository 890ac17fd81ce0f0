"""What a rank is doing, for those who have to tell slow work from a hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Their length grows with the model and the disk, so no timeout applies to a rank that is at work in one.
SLOW_PHASES = ("loading", "saving", "exporting", "verifying")


class Activity:
    """Only the training thread changes it."""

    def __init__(self) -> None:
        self.step, self.phase = 0, "loading"
        self.changes = 0  # the same on ranks that have come equally far, pipeline stages aside
        self.on_change: Callable[[], None] | None = None

    def enter(self, phase: str, step: int | None = None) -> None:
        self.step, self.phase = self.step if step is None else step, phase
        self.changes += 1
        if self.on_change:
            self.on_change()

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """After an exception it stays in that phase, for the diagnosis."""
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)
