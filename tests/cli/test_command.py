"""The real command, in real processes."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoint.test_export import edit_json
from tests.support import live
from truetune import Run


def losses(run):
    return [line["loss"] for line in run.metrics if "loss" in line]


def test_flags_alone_train_export_and_verify(saved, chats, tmp_path):
    done = live.command("train", "--model.name", saved("llama"), "--data.train", "chats.jsonl", "--lora.rank=2")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Verified: the export is the trained model" in done.stdout
    (run,) = map(Run, (tmp_path / "runs").iterdir())
    assert run.verification["passed"]

    edit_json(shutil.copytree(run.export, tmp_path / "copy") / "adapter_config.json", lambda c: c.update(lora_alpha=99))
    done = live.command("verify", run.path, "--export", "copy")
    assert done.returncode == 3
    assert "is NOT the trained model" in done.stderr


def test_nproc_gives_one_voice_and_the_same_losses(saved, chats, tmp_path):
    alone = live.train(live.recipe(saved("llama"), chats, train__batch_size=5, optimizer__lr=0.01))
    done = live.command("train", alone.path / "recipe.yaml", "--output", "two", "--nproc", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("on 2 ranks") == done.stdout.count("Verified") == 1
    assert losses(Run(tmp_path / "two")) == pytest.approx(losses(alone), rel=1e-5)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--lora.targets", "absent"], 2, "absent matches no linear layer"),
        (["--optimizer.lr", "1e30", "--train.steps", "5"], 1, "stops before its update"),
    ],
)
def test_exit_codes_hold_under_nproc(saved, chats, words, code, message):
    done = live.command("train", "--model.name", saved("llama"), "--data.train", chats, "--nproc", 2, *words)
    assert done.returncode == code
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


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
