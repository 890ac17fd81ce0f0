"""sbatch, squeue and scancel."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from truetune.errors import BadInput, RunFailed
from truetune.files.durable import write_atomically, writing


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise BadInput("sbatch is not on the PATH. Run this on a machine that can submit to Slurm.")


def submit(script: str, folder: Path) -> str:
    """The job's id. Its script is kept in `folder`, beside its log."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    done = _run("sbatch", "--parsable", text=script)
    if done.returncode or not (found := re.search(r"^(\d+)(;.*)?$", done.stdout, re.MULTILINE)):
        raise BadInput(f"Slurm refused the job. Look at the recipe's slurm section.\n{done.stderr.strip()}")
    write_atomically(file_of(folder, found[1], "sbatch"), script)
    return found[1]


def would_accept(script: str) -> bool:
    """Ask Slurm whether it would take the job, without submitting it."""
    return _run("sbatch", "--test-only", text=script).returncode == 0


def file_of(folder: Path, job: str, kind: str) -> Path:
    return folder / f"job-{job}.{kind}"


def unfinished() -> set[str]:
    """The user's jobs that wait or run."""
    done = _run("squeue", "--noheader", "--all", "--user", getpass.getuser(), "--format", "%A")
    if done.returncode:
        raise RunFailed(f"Slurm does not answer: {done.stderr.strip()}")
    return set(done.stdout.split())


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        _run("scancel", *jobs)


def _run(*words: str, text: str = "") -> subprocess.CompletedProcess[str]:
    # A user's defaults for squeue would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return subprocess.run(words, input=text, capture_output=True, text=True, errors="surrogateescape", env=environment)
