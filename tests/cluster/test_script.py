"""`truetune submit --dry-run`, which needs no Slurm."""

import subprocess

import pytest
from typer.testing import CliRunner

from truetune.cli import main


def submit(tokens, *words):
    return CliRunner().invoke(main.app, ["submit", "--model.name", "m", "--data.train", str(tokens), *words])


def test_a_dry_run_prints_the_script_and_writes_nothing(tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "very_private")
    slurm = "{nodes: 4, gpus_per_node: 8, time: 4:00:00, account: lab, partition: gpu, directives: [--mem=0]}"
    done = submit(tokens, "--dry-run", "--slurm", slurm, "--slurm.setup", "module load cuda", "--env.A_TOKEN=${MINE}")
    assert done.exit_code == 0, done.output
    lines = done.stdout.splitlines()
    options = "nodes=4 gpus-per-node=8 time=4:00:00 account=lab partition=gpu mem=0 requeue signal=B:USR1@300"
    assert {f"#SBATCH --{option}" for option in options.split()} | {"module load cuda"} <= set(lines)
    assert "very_private" not in done.stdout
    assert subprocess.run(["bash", "-n"], input=done.stdout, text=True).returncode == 0
    assert list(tmp_path.iterdir()) == [tokens]


def test_what_only_the_job_knows_is_left_to_it(tokens):
    slurm = "{directives: [--gres=gpu:8], setup: ['export A_TOKEN=$(cat token)']}"
    done = submit(tokens, "--dry-run", "--accept-changes", "--slurm", slurm, "--env.CACHE=/tmp/${SLURM_JOB_ID}")
    assert (done.exit_code, "The job needs it" in done.stderr) == (0, False), done.output
    assert "#SBATCH --cpus-per-gpu=4\n" in done.stdout
    assert "-m truetune train --accept-changes " in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dry-run", "--slurm.gpus_per_node=6", "--parallel.tensor=4"], "needs a multiple of 4 ranks"),
        ([], "sbatch is not on the PATH"),
    ],
)
def test_a_job_that_cannot_run_is_refused(tokens, monkeypatch, words, message):
    monkeypatch.setenv("PATH", "")
    done = submit(tokens, *words)
    assert (done.exit_code, message in done.stderr) == (2, True), done.output
