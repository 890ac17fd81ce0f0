"""A run never leaves a GPU idle without saying so."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import cards, live
from truetune.parallel import gpus


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_an_old_driver_is_refused_and_the_named_way_to_the_cpu_works(saved, chats):
    def train(**variables):
        words = ["train", "--model.name", saved("llama"), "--data.train", chats, "--output", "out"]
        environment = os.environ | cards.variables("old-driver") | variables
        return subprocess.run(
            [sys.executable, "-m", "truetune", *words], env=environment, capture_output=True, text=True
        )

    refused = train()
    assert refused.returncode == 2
    assert all(part in refused.stderr for part in ("NVIDIA driver", "11040", 'CUDA_VISIBLE_DEVICES=""'))
    assert not Path("out").exists()
    on_cpu = train(CUDA_VISIBLE_DEVICES="")
    assert (on_cpu.returncode, "(cpu)" in on_cpu.stdout) == (0, True), on_cpu.stderr


def test_a_mac_is_told_that_it_trains_on_its_cpu(saved, chats, monkeypatch, capsys):
    why_unused = gpus.why_unused

    def on_a_mac():
        with monkeypatch.context() as patch:
            patch.setattr(torch.backends.mps, "is_available", lambda: True)
            return why_unused()

    monkeypatch.setattr(gpus, "why_unused", on_a_mac)
    live.train(live.recipe(saved("llama"), chats))
    assert "does not use Apple's GPU, so this run trains on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(("visible", "is_told"), [("0", True), ("", False)])
def test_a_cpu_build_of_torch_beside_a_driver_is_named(tmp_path, monkeypatch, visible, is_told):
    monkeypatch.setattr(gpus, "DRIVER_FILE", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ("built without CUDA" in (gpus.why_unused() or "")) == is_told
