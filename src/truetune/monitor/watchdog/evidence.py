"""What the ranks of one start leave in the run folder, in `watch/0001` and so on. Imports no torch.

rank-N.pulse    where the rank is, kept up to date, so that it is known of a rank that can no longer speak
rank-N.json     its stacks and recent collectives, once something has gone wrong
alarm           not empty once any rank knows that
diagnosis.json  the conclusion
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
PULSE_BYTES = 1024  # a line of JSON. After it comes what faulthandler wrote.
_ALARM, _SPEAKER, _DIAGNOSIS = "alarm", "speaker", "diagnosis.json"

Fate = Literal["gone", "frozen", "silent"]  # of a rank without a report. Of one on another machine no more is known.


@dataclass(frozen=True)
class Process:
    host: str
    machine: str  # equal where process ids mean the same
    pid: int
    started: float

    @staticmethod
    def own() -> "Process":
        host = identity = socket.gethostname()
        with suppress(OSError):
            identity += Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
        return Process(host, hashlib.sha256(identity.encode()).hexdigest()[:16], os.getpid(), _start_of(os.getpid()))

    def state(self) -> Literal["gone", "frozen", "running"] | None:
        """None if it is on another machine."""
        if self.machine != Process.own().machine:
            return None
        try:
            status = psutil.Process(self.pid).status()
            if status == psutil.STATUS_ZOMBIE or abs(_start_of(self.pid) - self.started) > 1:
                return "gone"
        except psutil.NoSuchProcess:
            return "gone"
        return "frozen" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else "running"


def _start_of(pid: int) -> float:
    """Since the boot, so that setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


@dataclass(frozen=True)
class Heartbeat:
    process: Process
    step: int
    phase: str
    beats: int  # of its watchdog
    is_busy: bool  # it has made progress within the timeout, or does work that has none
    last_words: str = ""


@dataclass(frozen=True)
class Collective:
    group: str
    number: int  # within its group
    name: str
    tensors: str  # shapes and types, where all ranks have to give the same
    callers: list[str]  # outside torch, the innermost first
    is_done: bool
    time: float
    step: int  # when it was called
    phase: str
    gpu_state: str | None = None  # under NCCL: scheduled by the host, started by the GPU, or completed


@dataclass(frozen=True)
class Failure:
    summary: str
    details: str
    is_from_peer: bool  # a collective broke
    is_told: bool  # the rank prints it itself


@dataclass(frozen=True)
class Report:
    host: str
    time: float
    step: int
    phase: str
    changes: int
    failure: Failure | None
    stacks: dict[str, list[str]]  # by thread, the innermost frame last. The training thread comes first.
    waits_in: Collective | None
    collectives: list[Collective]
    counts: dict[str, int]  # of the collectives that it has begun, in each group
    groups: dict[str, list[int]]


_PULSE, _REPORT = TypeAdapter(Heartbeat), TypeAdapter(Report)


@dataclass(frozen=True)
class Evidence:
    path: Path

    @staticmethod
    def newest(run: Run) -> "Evidence | None":
        starts = [path for path in (run.path / WATCH).glob("[0-9]" * 4 + "*") if path.name.isdecimal()]
        return Evidence(max(starts, key=lambda path: int(path.name))) if starts else None

    @staticmethod
    def begin(run: Run) -> "Evidence":
        earlier = Evidence.newest(run)
        path = run.path / WATCH / f"{int(earlier.path.name) + 1 if earlier else 1:04}"
        with writing(path):
            path.mkdir(parents=True)
            (path / _ALARM).touch()  # network file systems are slow to show a new file, and quick with new content
        return Evidence(path)

    def pulse_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pulse"

    def pulse(self, rank: int) -> Heartbeat | None:
        """None once the rank has finished."""
        for _ in range(3):  # it may be read in the middle of a write
            with suppress(OSError, ValueError, TypeError):
                content = self.pulse_file(rank).read_bytes()
                words = content[PULSE_BYTES:].decode(errors="replace")
                return _PULSE.validate_python({**json.loads(content[:PULSE_BYTES]), "last_words": words})
        return None

    def pulses(self) -> dict[int, Heartbeat]:
        return {rank: pulse for rank in self._ranks("pulse") if (pulse := self.pulse(rank))}

    def reporters(self) -> list[int]:
        return self._ranks("json")

    def write_report(self, rank: int, report: Report) -> None:
        write_json(self.path / f"rank-{rank}.json", _encodable({"format": FORMAT, **asdict(report)}))

    def withdraw_report(self, rank: int) -> None:
        with suppress(OSError):
            (self.path / f"rank-{rank}.json").unlink()

    def reports(self) -> dict[int, Report]:
        found = {}
        for rank in self.reporters():
            try:
                found[rank] = _REPORT.validate_python(read_versioned(path := self.path / f"rank-{rank}.json", FORMAT))
            except ValidationError:
                raise BadInput(f"{path} is damaged, or was not written by truetune.") from None
        return found

    def raise_alarm(self) -> None:
        with suppress(OSError), (self.path / _ALARM).open("a") as file:
            file.write("!")

    def is_alarmed(self) -> bool:
        try:
            return bool((self.path / _ALARM).read_bytes())
        except OSError:
            return False

    def claim_word(self) -> bool:
        """True for one rank. Also for any that cannot write, since silence would be worse."""
        try:
            (self.path / _SPEAKER).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def write_diagnosis(self, text: str, fates: dict[int, Fate]) -> None:
        write_json(self.path / _DIAGNOSIS, _encodable({"format": FORMAT, "text": text, "fates": fates}))

    def diagnosis(self) -> tuple[str, dict[int, Fate]] | None:
        if not any(self.path.glob("diagnosis*.json")):  # a listing is fresher than a look-up on a network
            return None
        content = read_versioned(self.path / _DIAGNOSIS, FORMAT)
        try:
            return TypeAdapter(tuple[str, dict[int, Fate]]).validate_python((content.get("text"), content.get("fates")))
        except ValidationError:
            raise BadInput(f"{self.path / _DIAGNOSIS} is damaged, or was not written by truetune.") from None

    def leave(self, rank: int) -> None:
        """Without a fault. The last rank takes the folder along."""
        with suppress(OSError):
            self.pulse_file(rank).unlink()
            self.withdraw_report(rank)
            if not any(self.path.glob("rank-*")):
                (self.path / _ALARM).unlink()
                self.path.rmdir()
                self.path.parent.rmdir()

    def _ranks(self, suffix: str) -> list[int]:
        names = (path.stem.removeprefix("rank-") for path in self.path.glob(f"rank-*.{suffix}"))
        return sorted(int(name) for name in names if name.isdecimal())


def pulse_line(pulse: Heartbeat) -> bytes:
    fields = {"format": FORMAT, **vars(pulse), "process": vars(pulse.process)}
    del fields["last_words"]
    return json.dumps(fields).encode().ljust(PULSE_BYTES - 1) + b"\n"


def _encodable(content: dict[str, Any]) -> Any:
    """An error may quote a file name that is not UTF-8."""
    return json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
