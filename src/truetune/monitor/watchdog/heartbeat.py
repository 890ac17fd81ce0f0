"""This rank's pulse file, and the words that a dying process leaves in it."""

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetune.files.durable import writing
from truetune.monitor.watchdog.evidence import PULSE_BYTES, Heartbeat, Process, pulse_line
from truetune.parallel.activity import Activity


class PulseFile:
    """It is written in place and stays open, so that a change of phase costs microseconds on any file system."""

    def __init__(self, path: Path, activity: Activity) -> None:
        self._activity, self._process, self._beats = activity, Process.own(), 0
        with writing(path):
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            os.write(self._file, self._line(True))
            os.fsync(self._file)

    def write(self, is_busy: bool = True) -> None:
        with suppress(OSError):  # a disk that fails is reported by whatever has to be kept on it
            os.pwrite(self._file, self._line(is_busy), 0)

    def beat(self, is_busy: bool, flush: bool) -> None:
        self._beats += 1
        self.write(is_busy)
        with suppress(OSError):
            if os.pread(self._file, 7, PULSE_BYTES) == b"Timeout":  # the lock was only held for long
                os.ftruncate(self._file, os.lseek(self._file, PULSE_BYTES, os.SEEK_SET))
            if flush:
                os.fsync(self._file)

    def has_crashed(self) -> bool:
        with suppress(OSError):
            return os.pread(self._file, 5, PULSE_BYTES) == b"Fatal"
        return False

    def expect_beat(self, seconds: float) -> None:
        """Otherwise faulthandler's own thread, which needs no lock of Python's, writes the stacks."""
        faulthandler.dump_traceback_later(seconds, file=self._file)

    @contextmanager
    def taking_last_words(self) -> Iterator[None]:
        """Stacks on a crash and on SIGTERM.

        gloo aborts the process when it receives more than it expects, and the flight recorder would go with it. So the
        C library's `sleep` handles SIGABRT. It is called with the signal's number, and holds the aborting thread for
        six seconds, in which the watchdog writes its report.
        """
        was_enabled, libc = faulthandler.is_enabled(), ctypes.CDLL(None)
        faulthandler.disable()
        libc.signal.restype, libc.signal.argtypes = ctypes.c_void_p, (ctypes.c_int, ctypes.c_void_p)
        earlier = libc.signal(signal.SIGABRT, ctypes.cast(libc.sleep, ctypes.c_void_p))
        faulthandler.enable(self._file)  # it passes a signal on to the handler that it finds
        faulthandler.register(signal.SIGTERM, self._file, chain=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.disable()
            libc.signal(signal.SIGABRT, earlier)
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)

    def outlast_sigterm(self) -> None:
        """For the rest of `taking_last_words`. torchrun signals the survivors of a dead rank before they can report."""
        faulthandler.register(signal.SIGTERM, self._file, chain=False)

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._file)

    def _line(self, is_busy: bool) -> bytes:
        return pulse_line(Heartbeat(self._process, self._activity.step, self._activity.phase, self._beats, is_busy))
