"""Rehearsing the entries: one after the other on this machine, or all at once on Slurm."""

import os
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from truetune.errors import BadInput, RunFailed
from truetune.files.durable import write_atomically, writing
from truetune.launch.slurm import commands, script
from truetune.monitor.terminal import Terminal
from truetune.recipe import syntax
from truetune.recipe.read import Note
from truetune.recipe.schema import updated
from truetune.suite.entries import Entry
from truetune.suite.results import TIMED_OUT, Result

_GRACE_SECONDS = 10  # for a rehearsal to remove its files
_MARK = "TRUETUNE_SUITE_ENTRY"  # every process of an entry inherits it, whatever becomes of its parent
_LONGEST_POLL_SECONDS = 30
_LONGEST_SILENCE_SECONDS = 1800  # of Slurm


def locally(entries: Sequence[Entry], out: Path, terminal: Terminal) -> Generator[Result, None, None]:
    for number, entry in enumerate(entries, 1):
        terminal.say(f"Rehearsing {entry.name} ({number} of {len(entries)})")
        try:
            yield _rehearse(entry, out / f"{entry.name}.yaml", out / f"{entry.name}.log", terminal.note)
        except BadInput as error:
            yield Result.refused(entry, error)


def _rehearse(entry: Entry, recipe: Path, log: Path, note: Note) -> Result:
    write_atomically(recipe, syntax.dump(entry.load(note).model_dump(mode="json", exclude_defaults=True)))
    words = [sys.executable, "-P", "-m", "truetune", "rehearse", str(recipe)]
    words += ["--nproc", str(entry.nproc)] if entry.nproc else []
    mark, started = uuid.uuid4().hex, time.monotonic()
    with writing(log), log.open("wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(words, env=os.environ | {_MARK: mark}, start_new_session=True, **streams)  # type: ignore[call-overload]
    try:
        code = process.wait(entry.seconds)
    except subprocess.TimeoutExpired:
        code = TIMED_OUT
    finally:
        _end(process, mark)
    return Result.of(entry, code, time.monotonic() - started, log)


def _end(process: subprocess.Popen[bytes], mark: str) -> None:
    """Ranks have sessions of their own, and one that is left would keep its GPU from the next entry."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill()
    process.wait()
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.environ().get(_MARK) == mark:
                other.kill()


def on_slurm(entries: Sequence[Entry], out: Path, terminal: Terminal) -> Generator[Result, None, None]:
    """Time in the queue does not count. Jobs are cancelled if this ends early."""
    jobs: dict[str, Entry] = {}
    try:
        for entry in entries:
            try:
                jobs[job := _submit(entry, out / entry.name, terminal.note)] = entry
                terminal.say(f"Submitted {entry.name} as job {job}")
            except BadInput as error:
                yield Result.refused(entry, error)
        started = answered = time.monotonic()
        while jobs:
            time.sleep(min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - started) / 20))
            try:
                unfinished, answered = commands.unfinished(), time.monotonic()
            except RunFailed:
                if time.monotonic() - answered > _LONGEST_SILENCE_SECONDS:
                    raise
                continue
            for job in sorted(jobs.keys() - unfinished):
                entry = jobs.pop(job)
                yield _result(entry, out / entry.name, job)
    finally:
        commands.cancel(jobs)


def _submit(entry: Entry, folder: Path, note: Note) -> str:
    recipe = entry.load(note)
    recipe = updated(recipe, {"slurm.ranks_per_node": entry.nproc or recipe.slurm.ranks_per_node})
    return commands.submit(script.for_rehearsal(recipe, entry.name, folder, entry.seconds), folder)


def _result(entry: Entry, folder: Path, job: str) -> Result:
    log = commands.file_of(folder, job, "log")
    with suppress(OSError, ValueError):
        list(folder.iterdir())  # a network file system then looks for new files
        code, seconds = map(int, commands.file_of(folder, job, "result").read_text().split())
        return Result.of(entry, code, seconds, log)
    summary = f"Job {job} left no result: it was cancelled, lost a node, or failed in slurm.setup."
    return Result(entry, RunFailed.exit_code, 0, summary, Result.of(entry, RunFailed.exit_code, 0, log).output)
