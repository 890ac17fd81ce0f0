"""These tests run the real command, in real processes."""

import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support import live
from tests.support.files import edit_json
from truetune import Run


def losses(run):
    return [line["loss"] for line in run.metrics if "loss" in line]


def test_flags_alone_train_export_and_verify(saved, chats, tmp_path, capsys):
    done = live.command("train", "--model.name", saved("llama"), "--data.train", "chats.jsonl", "--lora.rank=2")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Verified: the export is the trained model" in done.stdout
    (run,) = map(Run, (tmp_path / "runs").iterdir())
    assert run.verification["passed"]

    edit_json(shutil.copytree(run.export, tmp_path / "copy") / "adapter_config.json", lambda c: c.update(lora_alpha=99))
    assert live.invoke("verify", run.path, "--export", "copy")[0] == 3
    assert "is NOT the trained model" in capsys.readouterr().err


@pytest.mark.slow
def test_nproc_prints_once_and_gives_the_same_losses(saved, chats, tmp_path):
    alone = live.train(live.recipe(saved("llama"), chats, train__batch_size=5, optimizer__lr=0.01))
    done = live.command("train", alone.path / "recipe.yaml", "--output", "two", "--nproc", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("on 2 ranks") == done.stdout.count("Verified") == 1
    assert losses(Run(tmp_path / "two")) == pytest.approx(losses(alone), rel=1e-5)


@pytest.mark.cases(slow=["bad input"])
@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        pytest.param(["--lora.targets", "absent"], 2, "absent matches no linear layer", id="bad input"),
        pytest.param(["--optimizer.lr", "1e30", "--train.steps", "5"], 1, "stops before its update", id="failed run"),
    ],
)
def test_exit_codes_hold_under_nproc(saved, chats, words, code, message):
    done = live.command("train", "--model.name", saved("llama"), "--data.train", chats, "--nproc", 2, *words)
    assert done.returncode == code
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.long
def test_two_nodes_under_plain_torchrun(saved, chats, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(rank):
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        )
        words = ["--model.name", saved("llama"), "--data.train", chats, "--output", "out", "--parallel.replicas", 2]
        return live.command("train", *words, launcher=torchrun.split())

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(node, range(2)))
    assert results[0].returncode == 0, results[0].stderr
    assert (results[1].returncode, results[1].stdout) == (0, "")
    assert Run(tmp_path / "out").verification["passed"]


def test_users_text_cannot_steer_the_terminal():
    done = live.command("train", "--model.name", "m", "--data.train", "[red]\x1b[2Jx.csv")
    assert done.returncode == 2
    assert "[red]\\x1b[2Jx" in done.stderr
    assert "\x1b" not in done.stderr


def wait_for_a_step(process, run):
    while not ((run.path / "metrics.jsonl").exists() and run.metrics):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


@pytest.mark.cases(slow=["SIGINT"])
@pytest.mark.parametrize(
    ("number", "ranks"),
    [pytest.param(signal.SIGINT, 1, id="SIGINT"), pytest.param(signal.SIGUSR1, 2, id="SIGUSR1 on two ranks")],
)
def test_a_signal_saves_and_exits_75_and_any_checkpoint_can_be_exported(saved, chats, number, ranks):
    words = ["--model.name", saved("llama"), "--data.train", chats, "--output", "out", "--train.steps", 10**6]
    with live.start("train", *words, "--nproc", ranks) as process:
        run = Run("out")
        wait_for_a_step(process, run)
        if number == signal.SIGINT:
            process.stdout.close()  # as when the same Ctrl-C ends a `tee`
        process.send_signal(number)
        errors = process.communicate()[1]
    step = run.metrics[-1]["step"]
    assert process.returncode == 75
    assert errors == f"stopped: {number.name} came, and step {step} is saved. Run the same command to go on.\n"
    done = live.command("export", "out", "--out", "model", "--step", step, "--dtype", "bf16")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Verified" in done.stdout


@pytest.mark.long
def test_ranks_do_not_outlive_their_launcher(saved, chats):
    words = ["--model.name", saved("llama"), "--data.train", chats, "--output", "out", "--train.steps", 10**6]
    with live.start("train", *words, "--nproc", 2) as process:
        wait_for_a_step(process, Run("out"))
        ranks = psutil.Process(process.pid).children()
        process.kill()
        try:
            process.communicate(timeout=60)  # the ranks hold the pipes open for as long as they live
        finally:
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
    assert len(ranks) == 2


@pytest.mark.long
def test_ranks_save_and_stop_when_torchrun_dies(saved, chats):
    words = ["--model.name", saved("llama"), "--data.train", chats, "--output", "out", "--train.steps", 10**6]
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    with live.start("train", *words, launcher=torchrun.split()) as process:
        run = Run("out")
        wait_for_a_step(process, run)
        process.send_signal(signal.SIGUSR1)
        errors = process.communicate()[1]
    assert f"step {run.metrics[-1]['step']} is saved" in errors


@pytest.mark.long
def test_a_rehearsal_prints_one_table_and_leaves_nothing_behind(saved, chats, tmp_path):
    done = live.command("rehearse", "--model.name", saved("gpt2"), "--data.train", chats, "--lora.dropout", 0.1)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("\npass ") == 6
    assert "saved on 1 rank, read by 2" in done.stdout
    assert list(tmp_path.iterdir()) == [chats]
