"""The files through which the ranks watch each other. This module does not import torch.

Each start of a run gets a new folder: `watch/0001`, `watch/0002` and so on. It contains:

rank-N.pulse    the rank's heartbeat, kept up to date, so that its step and phase are known even after it dies
rank-N.json     the rank's report, with its stacks and recent collectives, written once something has gone wrong
alarm           empty until any rank knows that something has gone wrong
speaker         created by the one rank that writes the diagnosis
diagnosis.json  the diagnosis
"""

import hashlib
import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import TypeAdapter, ValidationError

from truetune.checkpoint.run import WATCH, Run, read_versioned
from truetune.errors import BadInput
from truetune.files.durable import write_json, writing

FORMAT = 1
HEARTBEAT_BYTES = 1024  # the length of the padded JSON line. faulthandler writes its stacks after it.
_ALARM = "alarm"
_SPEAKER = "speaker"
_DIAGNOSIS = "diagnosis.json"

# What happened to a rank that wrote no report. A rank on another machine can only be known to be "silent".
Fate = Literal["gone", "frozen", "silent"]


@dataclass(frozen=True)
class Process:
    """Identifies a rank's process, even if its pid is reused later."""

    host: str
    machine: str  # a hash that is equal for processes in the same pid namespace
    pid: int
    started: float  # seconds since boot

    @staticmethod
    def own() -> "Process":
        """Return the current process."""
        host = socket.gethostname()
        identity = host
        with suppress(OSError):
            identity += Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
        machine = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return Process(host, machine, os.getpid(), _start_time(os.getpid()))

    def state(self) -> Literal["gone", "frozen", "running"] | None:
        """Return the process's state, or None if it is on another machine."""
        if self.machine != Process.own().machine:
            return None
        try:
            status = psutil.Process(self.pid).status()
            if status == psutil.STATUS_ZOMBIE or abs(_start_time(self.pid) - self.started) > 1:
                return "gone"
        except psutil.NoSuchProcess:
            return "gone"
        return "frozen" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else "running"


def _start_time(pid: int) -> float:
    """Return when a process started, in seconds since boot, so that setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


@dataclass(frozen=True)
class Heartbeat:
    """The content of a rank's `.pulse` file."""

    process: Process
    step: int
    phase: str
    beats: int  # how often the rank's watchdog thread has woken up
    is_busy: bool  # it has made progress within the timeout, or is doing work that has no timeout
    last_words: str = ""  # what faulthandler wrote after a crash, a SIGTERM or a timeout


@dataclass(frozen=True)
class Collective:
    """One collective call of one rank."""

    group: str
    number: int  # its sequence number within the group, or 0 for a send or receive
    name: str
    tensors: str  # dtypes and shapes, for operations in which all ranks must pass the same
    callers: list[str]  # outside torch, the innermost first
    is_done: bool
    time: float
    step: int  # when it was called
    phase: str
    gpu_state: str | None = None  # under NCCL: scheduled by the host, started by the GPU, or completed


@dataclass(frozen=True)
class Failure:
    """An exception that a rank raised."""

    summary: str
    details: str
    is_from_peer: bool  # a collective failed, so the cause is on another rank
    is_told: bool  # a TruetuneError, which the rank prints itself


@dataclass(frozen=True)
class Report:
    """A snapshot of one rank after something has gone wrong."""

    host: str
    time: float
    step: int
    phase: str
    changes: int  # how often the rank has changed its phase, which measures its progress
    failure: Failure | None
    stacks: dict[str, list[str]]  # by thread, the innermost frame last. The training thread comes first.
    waits_in: Collective | None
    collectives: list[Collective]
    counts: dict[str, int]  # how many collectives it has started in each group
    groups: dict[str, list[int]]  # the ranks in each process group


_HEARTBEAT = TypeAdapter(Heartbeat)
_REPORT = TypeAdapter(Report)


@dataclass(frozen=True)
class Evidence:
    """The `watch/NNNN` folder of one start."""

    path: Path

    @staticmethod
    def newest(run: Run) -> "Evidence | None":
        """Return the folder of the newest start, or None if there is none."""
        starts = [path for path in (run.path / WATCH).glob("[0-9]" * 4 + "*") if path.name.isdecimal()]
        return Evidence(max(starts, key=lambda path: int(path.name))) if starts else None

    @staticmethod
    def begin(run: Run) -> "Evidence":
        """Create the folder for a new start."""
        earlier = Evidence.newest(run)
        number = int(earlier.path.name) + 1 if earlier else 1
        path = run.path / WATCH / f"{number:04}"
        with writing(path):
            path.mkdir(parents=True)
            (path / _ALARM).touch()  # network file systems are slow to show a new file, and quick with new content
        return Evidence(path)

    def heartbeat_path(self, rank: int) -> Path:
        """Return the path of a rank's heartbeat file."""
        return self.path / f"rank-{rank}.pulse"

    def heartbeat(self, rank: int) -> Heartbeat | None:
        """Return a rank's heartbeat, or None if it cannot be read, as after the rank has finished."""
        for _ in range(3):  # it may be read in the middle of a write
            with suppress(OSError, ValueError, TypeError):
                content = self.heartbeat_path(rank).read_bytes()
                dump = content[HEARTBEAT_BYTES:].decode(errors="replace")
                return _HEARTBEAT.validate_python({**json.loads(content[:HEARTBEAT_BYTES]), "last_words": dump})
        return None

    def heartbeats(self) -> dict[int, Heartbeat]:
        """Return every readable heartbeat, by rank."""
        heartbeats = {}
        for rank in self._ranks("pulse"):
            if heartbeat := self.heartbeat(rank):
                heartbeats[rank] = heartbeat
        return heartbeats

    def reporting_ranks(self) -> list[int]:
        """Return the ranks that have written a report."""
        return self._ranks("json")

    def write_report(self, rank: int, report: Report) -> None:
        """Write a rank's report."""
        write_json(self.path / f"rank-{rank}.json", _encodable({"format": FORMAT, **asdict(report)}))

    def withdraw_report(self, rank: int) -> None:
        """Remove a rank's report, if it has one."""
        with suppress(OSError):
            (self.path / f"rank-{rank}.json").unlink()

    def reports(self) -> dict[int, Report]:
        """Return every report, by rank."""
        reports = {}
        for rank in self.reporting_ranks():
            path = self.path / f"rank-{rank}.json"
            try:
                reports[rank] = _REPORT.validate_python(read_versioned(path, FORMAT))
            except ValidationError:
                raise BadInput(f"{path} is damaged, or was not written by truetune.") from None
        return reports

    def raise_alarm(self) -> None:
        """Tell all ranks that something has gone wrong."""
        with suppress(OSError), (self.path / _ALARM).open("a") as file:
            file.write("!")

    def is_alarmed(self) -> bool:
        """Return whether any rank has raised the alarm."""
        try:
            return bool((self.path / _ALARM).read_bytes())
        except OSError:
            return False

    def claim_diagnosis(self) -> bool:
        """Return whether this rank is to write the diagnosis.

        That is true for the first caller. It is also true for any rank that cannot write to the folder, since several
        messages are better than none.
        """
        try:
            (self.path / _SPEAKER).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def write_diagnosis(self, text: str, fates: dict[int, Fate]) -> None:
        """Store the diagnosis, with the fates of the ranks that wrote no report."""
        write_json(self.path / _DIAGNOSIS, _encodable({"format": FORMAT, "text": text, "fates": fates}))

    def diagnosis(self) -> tuple[str, dict[int, Fate]] | None:
        """Return the stored diagnosis and fates, or None if there are none yet."""
        # On a network file system, a listing shows a new file sooner than a look-up by name does.
        if not any(self.path.glob("diagnosis*.json")):
            return None
        content = read_versioned(self.path / _DIAGNOSIS, FORMAT)
        try:
            return TypeAdapter(tuple[str, dict[int, Fate]]).validate_python((content.get("text"), content.get("fates")))
        except ValidationError:
            raise BadInput(f"{self.path / _DIAGNOSIS} is damaged, or was not written by truetune.") from None

    def leave(self, rank: int) -> None:
        """Remove the files of a rank that ends without an error. The last rank removes the folder."""
        with suppress(OSError):
            self.heartbeat_path(rank).unlink()
            self.withdraw_report(rank)
            if not any(self.path.glob("rank-*")):
                (self.path / _ALARM).unlink()
                self.path.rmdir()
                self.path.parent.rmdir()

    def _ranks(self, suffix: str) -> list[int]:
        names = (path.stem.removeprefix("rank-") for path in self.path.glob(f"rank-*.{suffix}"))
        return sorted(int(name) for name in names if name.isdecimal())


def heartbeat_line(heartbeat: Heartbeat) -> bytes:
    """Return a heartbeat as a JSON line, padded to a fixed length so that it can be overwritten in place."""
    fields = {"format": FORMAT, **vars(heartbeat), "process": vars(heartbeat.process)}
    del fields["last_words"]
    return json.dumps(fields).encode().ljust(HEARTBEAT_BYTES - 1) + b"\n"


def _encodable(content: dict[str, Any]) -> Any:
    """Replace characters that UTF-8 cannot encode. An error may quote a file name that contains them."""
    return json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
