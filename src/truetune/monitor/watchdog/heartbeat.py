"""Writes this rank's heartbeat file, in which faulthandler also leaves the stacks of a dying process."""

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetune.files.durable import writing
from truetune.monitor.watchdog.evidence import HEARTBEAT_BYTES, Heartbeat, Process, heartbeat_line
from truetune.parallel.activity import Activity


class HeartbeatFile:
    """This rank's `.pulse` file.

    It stays open and is written in place, so that a change of phase costs microseconds on any file system.
    """

    def __init__(self, path: Path, activity: Activity) -> None:
        self._activity = activity
        self._process = Process.own()
        self._beats = 0
        with writing(path):
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            os.write(self._file, self._line(True))
            os.fsync(self._file)

    def write(self, is_busy: bool = True) -> None:
        """Write the rank's current step and phase."""
        with suppress(OSError):  # a failing disk is reported by the writes that matter, such as checkpoints
            os.pwrite(self._file, self._line(is_busy), 0)

    def beat(self, is_busy: bool, flush: bool) -> None:
        """Count one heartbeat and write it. With `flush`, also sync the file, so that other machines see it."""
        self._beats += 1
        self.write(is_busy)
        with suppress(OSError):
            # A dump after a timeout is out of date now: the GIL was held for long, but has been released.
            if os.pread(self._file, 7, HEARTBEAT_BYTES) == b"Timeout":
                os.ftruncate(self._file, os.lseek(self._file, HEARTBEAT_BYTES, os.SEEK_SET))
            if flush:
                os.fsync(self._file)

    def has_crashed(self) -> bool:
        """Return whether faulthandler has reported a fatal error in this process."""
        with suppress(OSError):
            return os.pread(self._file, 5, HEARTBEAT_BYTES) == b"Fatal"
        return False

    def expect_beat(self, seconds: float) -> None:
        """Dump the stacks unless this is called again within `seconds`. faulthandler's thread needs no GIL for that."""
        faulthandler.dump_traceback_later(seconds, file=self._file)

    @contextmanager
    def dumping_stacks(self) -> Iterator[None]:
        """Dump the stacks to the file on a crash and on SIGTERM.

        gloo aborts the process when it receives more than it expects, and the flight recorder would go with it. So the
        C library's `sleep` handles SIGABRT. It is called with the signal's number, and holds the aborting thread for
        six seconds, in which the watchdog writes its report.
        """
        was_enabled = faulthandler.is_enabled()
        libc = ctypes.CDLL(None)
        faulthandler.disable()
        libc.signal.restype = ctypes.c_void_p
        libc.signal.argtypes = (ctypes.c_int, ctypes.c_void_p)
        previous_handler = libc.signal(signal.SIGABRT, ctypes.cast(libc.sleep, ctypes.c_void_p))
        faulthandler.enable(self._file)  # it passes a signal on to the handler that it finds
        faulthandler.register(signal.SIGTERM, self._file, chain=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.disable()
            libc.signal(signal.SIGABRT, previous_handler)
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)

    def survive_sigterm(self) -> None:
        """Ignore SIGTERM, apart from dumping the stacks, until `dumping_stacks` ends.

        When a rank dies, torchrun signals the others before they can write their reports.
        """
        faulthandler.register(signal.SIGTERM, self._file, chain=False)

    def close(self) -> None:
        """Close the file."""
        with suppress(OSError):
            os.close(self._file)

    def _line(self, is_busy: bool) -> bytes:
        return heartbeat_line(Heartbeat(self._process, self._activity.step, self._activity.phase, self._beats, is_busy))
