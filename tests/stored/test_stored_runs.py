"""Runs that earlier releases stored. Their files are never changed: a later format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import pytest

import truetune
from tests.support import live
from tests.support.files import contents, weight_bytes
from tests.support.ranks import on_ranks
from truetune import Run
from truetune.recipe.schema import updated


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def _stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def losses(run):
    return [line["loss"] for line in run.metrics if "loss" in line]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_run_goes_on_as_it_would_have(ranks):
    before = Run("stopped-full").metrics
    run = on_ranks(ranks, live.train, Run("stopped-full").recipe)[0]
    assert run.metrics[: len(before)] == before
    assert losses(run) == pytest.approx(json.loads(Path("losses.json").read_text()), 1e-5)


def test_a_finished_run_is_recognised_verified_exported_and_extended():
    run = Run("finished-lora")
    before = contents(run.path)
    live.train(run.recipe)
    assert contents(run.path) == before

    stored_checks = {check["name"] for check in run.verification["checks"]}
    (run.path / "verification.json").unlink()
    with live.verifier_in_process():
        truetune.verify(run)
    assert {check["name"] for check in run.verification["checks"]} >= stored_checks

    assert weight_bytes(live.export(run, "again")) == weight_bytes(run.export)
    assert len(losses(live.train(updated(run.recipe, {"train.steps": 6})))) == 6
