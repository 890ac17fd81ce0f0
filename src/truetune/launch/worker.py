"""A rank that `launch` started. It prints no error: it leaves it in the mailbox, and the launcher shows the first."""

import faulthandler
import math
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import psutil

from truetune.errors import RunFailed, TruetuneError
from truetune.files.durable import write_atomically
from truetune.launch.quiet import quiet_libraries
from truetune.launch.ranks import Interrupted
from truetune.monitor.watchdog.ending import last_words

_GRACE_SECONDS = 25  # for the watchdogs to reach a diagnosis


def main(mailbox: Path) -> None:
    faulthandler.enable()  # a crash in native code leaves no report, only these stacks
    rank = int(os.environ["RANK"])
    try:
        _post(mailbox / f"{rank}.pid", os.getpid())
        threading.Thread(target=_end_with_the_others, args=(mailbox, os.getppid()), daemon=True).start()
        quiet_libraries()
        last_words.set(lambda error: _post(mailbox / f"{rank}.error", (time.time(), error)))
        _post(mailbox / f"{rank}.result", pickle.loads((mailbox / "work").read_bytes())())
        failure = None
    except TruetuneError as error:
        failure = error
    except KeyboardInterrupt:
        failure = Interrupted("Stopped by SIGINT, without saving.")
    except (Exception, SystemExit):  # a model's own code may exit, even with 0
        failure = RunFailed(f"Rank {rank} failed.\n{traceback.format_exc().rstrip()}")
    if failure:
        _post(mailbox / f"{rank}.error", (time.time(), failure))
    sys.stdout.flush()
    os._exit(failure.exit_code if failure else 0)  # an orderly exit may wait for collectives that will never finish


def posted(mailbox: Path, kind: str) -> dict[int, Any]:
    """What each rank has left under that ending. The mailbox is a private folder of the launcher."""
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in mailbox.glob(f"[0-9]*.{kind}")}


def _post(path: Path, value: object) -> None:
    """Leave a pickled value in the mailbox, so that the launcher never reads part of one."""
    write_atomically(path, pickle.dumps(value))


def _end_with_the_others(mailbox: Path, launcher: int) -> None:
    """A rank takes SIGTERM as a request to save, which it cannot do once a peer has died. Nor may it outlive the
    launcher, and keep the run folder locked."""
    deadline = math.inf
    while os.getppid() == launcher and time.monotonic() < deadline:
        gone = [rank for rank, pid in posted(mailbox, "pid").items() if not psutil.pid_exists(pid)]
        if any(not (mailbox / f"{rank}.result").exists() for rank in gone):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
