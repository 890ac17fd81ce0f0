"""Faults planted on one of several real ranks. No launcher helps: the ranks have to end the job themselves."""

import ctypes
import html
import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typer
from typer.testing import CliRunner

from tests.support import live
from tests.support.ranks import each_to_its_end, on_ranks
from truetune import Run
from truetune.checkpoint.saver import Saver
from truetune.cli import main
from truetune.export import verdict
from truetune.monitor.terminal import Terminal
from truetune.monitor.watchdog import snapshot
from truetune.monitor.watchdog.diagnosis import diagnose
from truetune.monitor.watchdog.evidence import Evidence, Heartbeat, Process, heartbeat_line
from truetune.training import finish, loop, runner

TIMEOUT = 3
STEP = 3


@dataclass
class Ending:
    codes: list
    errors: str
    seconds: float  # from the fault

    @property
    def verdict(self):
        (line,) = [line for line in self.errors.splitlines() if line.startswith("error: ") and "SIGINT" not in line]
        return line.removeprefix("error: ")


def in_backward(act):
    """Return a fault that calls `act` in the culprit's backward pass."""

    def plant(trainer, is_culprit):
        if is_culprit:
            layer = trainer.engine.sharded_model.model.model.layers[-1]
            layer.register_forward_hook(lambda _, __, output: output.register_hook(lambda _: act()) and None)

    return plant


def with_one_more_collective(call):
    """Return a fault that calls `call` on every rank after each update."""

    def plant(trainer, is_culprit):
        trainer.optimizer.register_step_post_hook(lambda *_: call(trainer.engine.mesh, is_culprit))

    return plant


def wait_for_ever():
    threading.Event().wait()


def hold_the_lock():
    ctypes.PyDLL(None).sleep(1000)


def fail():
    raise ValueError("a planted fault")


def interrupt():
    raise KeyboardInterrupt


def skip(_, is_culprit):
    if not is_culprit:
        dist.all_reduce(torch.ones(5))


def resize(_, is_culprit):
    dist.all_reduce(torch.ones(7 if is_culprit else 5))


def skip_among_tensor_ranks(mesh, is_culprit):
    if mesh.rank >= 2 and not is_culprit:
        dist.all_reduce(torch.ones(5), group=mesh.tensor.group)


FAULTS = {
    "frozen": in_backward(lambda: signal.raise_signal(signal.SIGSTOP)),
    "killed": in_backward(lambda: signal.raise_signal(signal.SIGKILL)),
    "crashed": in_backward(lambda: ctypes.string_at(0)),
    "stuck": in_backward(wait_for_ever),
    "locked": in_backward(hold_the_lock),
    "exception": in_backward(fail),
    "exit": in_backward(lambda: sys.exit("enough")),
    "interrupt": in_backward(interrupt),
    "skip": with_one_more_collective(skip),
    "resize": with_one_more_collective(resize),
    "skip in a sub-group": with_one_more_collective(skip_among_tensor_ranks),
}


def train_with(fault, culprit, recipe, folder, machines):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    take_step = loop.take_step
    own = Process.own()
    process = Process(own.host, f"machine {dist.get_rank() % machines}", own.pid, own.started)

    def planted(job, trainer, step):
        if step == STEP:
            (folder / "planted").touch()
            FAULTS[fault](trainer, trainer.engine.mesh.rank == culprit)
        return take_step(job, trainer, step)

    with mock.patch.object(loop, "take_step", planted), mock.patch.object(Process, "own", lambda: process):
        try:
            with main._exit_codes():
                live.train(recipe)
        except typer.Exit as end:
            os._exit(end.exit_code)


@pytest.fixture
def end_of(saved, tokens, tmp_path):
    """Return a function that trains with a fault on one rank, and returns how the job ended."""

    def run(fault, ranks=3, culprit=2, machines=1, **keys):
        keys |= {"output": str(tmp_path / "run"), "parallel__timeout_seconds": TIMEOUT, "train__steps": 20}
        recipe = live.recipe(saved("llama"), tokens, **keys)
        codes = each_to_its_end(ranks, train_with, fault, culprit, recipe, tmp_path, machines)
        ending = Ending(codes, (tmp_path / "errors").read_text(), time.time() - (tmp_path / "planted").stat().st_mtime)
        assert ending.seconds < TIMEOUT + 30
        assert diagnosed(tmp_path / "run").splitlines()[0] == ending.verdict
        page = html.unescape((tmp_path / "run/report.html").read_text())
        assert ending.verdict in page
        return ending

    return run


def diagnosed(run):
    done = CliRunner().invoke(main.app, ["diagnose", str(run)])
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.long
def test_a_frozen_rank_is_named_and_killed(end_of):
    ending = end_of("frozen")
    assert ending.verdict.startswith("rank 2 stopped at step 3 in backward; ranks 0, 1 wait in ")
    assert "frozen" in ending.errors
    assert ending.codes == [1, 1, -signal.SIGKILL]


@pytest.mark.parametrize(
    ("culprit", "machines"), [pytest.param(1, 1, marks=pytest.mark.slow), pytest.param(0, 3, marks=pytest.mark.long)]
)
def test_a_killed_rank_is_named(end_of, culprit, machines):
    ending = end_of("killed", culprit=culprit, machines=machines)
    assert ending.verdict.startswith(f"rank {culprit} {'was killed' if machines == 1 else 'stopped'} at step 3 in back")
    assert sorted(ending.codes) == [-signal.SIGKILL, 1, 1]


@pytest.mark.long
def test_a_crash_in_native_code_is_shown_with_its_stack(end_of):
    ending = end_of("crashed")
    assert ending.verdict.startswith("rank 2 crashed at step 3 in backward")
    assert "Segmentation fault" in ending.errors
    assert "in string_at" in ending.errors


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param({"parallel__pipeline": 2}, marks=pytest.mark.long),
        pytest.param({"parallel__tensor": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_rank_stuck_in_python_is_named_with_its_line(end_of, keys):
    ending = end_of("stuck", ranks=4, culprit=3, **keys)
    assert ending.verdict.startswith("rank 3 stopped at step 3 in backward; ")
    assert "in wait_for_ever: threading.Event().wait()" in ending.errors
    assert ending.codes == [1] * 4


@pytest.mark.long
def test_a_rank_whose_watchdog_cannot_run_is_named_with_its_stack(end_of):
    ending = end_of("locked", culprit=0)
    assert ending.verdict.startswith("rank 0 stopped at step 3 in backward; ranks 1, 2 wait in ")
    assert "in hold_the_lock" in ending.errors


def test_an_exception_on_one_rank_is_shown_once(end_of):
    ending = end_of("exception", culprit=1)
    assert ending.verdict.startswith("rank 1 failed at step 3 in backward: ValueError: a planted fault")
    assert ending.errors.count("Traceback") == 1
    assert "gloo" not in ending.errors
    assert ending.codes == [1] * 3


@pytest.mark.long
@pytest.mark.parametrize(("fault", "words"), [("exit", "failed at step 3 in backward"), ("interrupt", "left the job")])
def test_a_rank_that_walks_out_is_named(end_of, fault, words):
    ending = end_of(fault, culprit=1)
    assert ending.verdict.startswith(f"rank 1 {words}")
    assert ending.codes == [1] * 3


def train_with_an_early_sigterm(phase, recipe, folder):
    """Train and kill rank 1. The survivors get torchrun's signal before they have reported."""
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    report = snapshot.report

    def signalled(*args):
        signal.raise_signal(signal.SIGTERM)
        return report(*args)

    def die(*_):
        dist.barrier()
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGKILL)
        dist.barrier()

    with mock.patch.object(snapshot, "report", signalled), mock.patch.object(runner, phase, die), main._exit_codes():
        live.train(recipe)


@pytest.mark.long
@pytest.mark.parametrize("phase", ["prepare", "train"])
def test_survivors_report_although_their_launcher_tells_them_to_end(saved, tokens, tmp_path, phase):
    recipe = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"))
    assert each_to_its_end(3, train_with_an_early_sigterm, phase, recipe, tmp_path) == [1, -signal.SIGKILL, 1]
    assert (tmp_path / "errors").read_text().count("error: rank 1 was killed ") == 1


def test_ranks_that_a_far_launcher_ended_are_not_blamed_with_the_killed_one(tmp_path):
    evidence = Evidence.begin(Run(tmp_path))
    for number, words in enumerate([b"Current thread 0x1 (most recent call first):", b""]):
        heartbeat = Heartbeat(Process("far", "far", 1, 0), 0, "loading", 1, True)
        evidence.heartbeat_path(number).write_bytes(heartbeat_line(heartbeat) + words)
    assert diagnose(evidence, {0: "silent", 1: "silent"}).startswith("rank 1 stopped in loading")


@pytest.mark.slow
def test_a_skipped_collective_is_named(end_of):
    ending = end_of("skip", culprit=1)
    assert re.match(r"rank 1 skipped (all_reduce|or added a collective) at step 3 in update", ending.verdict)
    assert " in skip" in ending.errors
    assert all(ending.codes)


@pytest.mark.long
def test_a_collective_skipped_in_a_sub_group_is_named(end_of):
    ending = end_of("skip in a sub-group", ranks=4, culprit=3, parallel__tensor=2)
    assert ending.verdict.startswith("rank 3 skipped ")
    assert " in skip_among_tensor_ranks" in ending.errors


@pytest.mark.long
def test_unequal_sizes_are_named_with_the_calling_line(end_of):
    ending = end_of("resize", culprit=0)
    assert all(ending.codes)
    line = ending.verdict
    assert line.startswith("rank 0 gave all_reduce float[7] at step 3 in update; ranks 1, 2 gave it float[5]; ")
    assert line.endswith(f"{__file__}:{resize.__code__.co_firstlineno + 1} in resize")


def notes_with_a_delay(recipe, seconds):
    take_step = loop.take_step
    notes = []

    def delayed(job, trainer, step):
        time.sleep(seconds if dist.get_rank() == 1 else 0)
        return take_step(job, trainer, step)

    with mock.patch.object(loop, "take_step", delayed), mock.patch.object(Terminal, "note", notes.append):
        live.train(recipe)
    return [note for note in notes if "slower" in note]


@pytest.mark.long
def test_a_slow_rank_is_reported_once_and_ends_nothing(saved, tokens, tmp_path):
    recipe = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"), train__steps=20)
    (note,) = on_ranks(3, notes_with_a_delay, recipe, 0.5)[0]
    assert note.startswith("rank 1 on ")
    assert not Path(tmp_path / "run/watch").exists()
    assert diagnosed(tmp_path / "run") == "no hang or failure is recorded for this run; training has finished\n"


def train_with_slow_work(recipe):
    """Train while each stage takes one rank much longer than the timeout, and the other waits."""

    def slowly(module, name, slow_rank):
        function = getattr(module, name)

        def slow(*args, **keys):
            time.sleep(4 if dist.get_rank() == slow_rank else 0)
            return function(*args, **keys)

        return mock.patch.object(module, name, slow)

    with (
        slowly(runner, "prepare_job", 1),
        slowly(runner, "build_trainer", 0),
        slowly(Saver, "wait", 1),
        slowly(finish, "export_and_record", 0),
        slowly(verdict, "verify", 0),
    ):
        return live.train(recipe)


@pytest.mark.long
def test_slow_but_healthy_work_trips_nothing(saved, tokens, tmp_path):
    recipe = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"), parallel__timeout_seconds=1)
    on_ranks(2, train_with_slow_work, recipe)


def train_with_the_lock_held(recipe):
    build_trainer = runner.build_trainer

    def slow(*args):
        ctypes.PyDLL(None).sleep(14 * dist.get_rank())
        return build_trainer(*args)

    with mock.patch.object(runner, "build_trainer", slow):
        return live.train(recipe)


@pytest.mark.long
def test_loading_that_holds_python_s_lock_trips_nothing(saved, tokens, tmp_path):
    recipe = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"), parallel__timeout_seconds=1)
    on_ranks(2, train_with_the_lock_held, recipe)
