"""The signals that ask a run to save and stop. Imports nothing heavy."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from truetune.errors import RunFailed

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SAME_KEY_PRESS_SECONDS = 1  # a launcher passes on a signal that its ranks may have got as well


class StopRequest:
    """A handler that only takes note, so that the loop can stop between two steps. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._time = 0.0

    def __call__(self, received: signal.Signals) -> None:
        if self.name is None:
            self.name, self._time = received.name, time.monotonic()
        elif received == signal.SIGINT and time.monotonic() - self._time > _SAME_KEY_PRESS_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def handled(handler: Callable[[signal.Signals], None], *others: signal.Signals) -> Iterator[None]:
    """Only the main thread gets signals."""

    def receive(number: int, _: FrameType | None) -> None:
        handler(signal.Signals(number))

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, receive) for number in (*STOP_SIGNALS, *others) if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


class _Signalled(BaseException):
    """Nothing on its way may take it for a failure of its own."""


@contextmanager
def interrupting() -> Iterator[None]:
    """For work that has nothing to save, but has to clean up. A closed terminal stops it too, except under nohup."""

    def stop(received: signal.Signals) -> None:
        raise _Signalled(received.name)

    others = [number for number in (signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(number) != signal.SIG_IGN]
    try:
        with handled(stop, *others):
            yield
    except _Signalled as error:
        raise RunFailed(f"Stopped by {error}.") from None
