"""Runs that commit aa5fa61 stored. They contain the fields that were added to format 1 after `format-1/` was written.

Their files are never changed. `aa5fa61/make.py` says what each run is.
"""

import html
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoTokenizer, GenerationMixin

from tests.support import live
from tests.support.files import contents, weights
from truetune import Run

STORED = Path(__file__).parent / "aa5fa61"
FINISHED = ["full", "experts", "own-base", "images"]
ADAPTERS = ["experts", "own-base", "images"]
STOPPED = ["full", "lora", "own-base", "images"]
SYSTEM_TURN = "<|im_start|>system\nAnswer with the sum.<|im_end|>\n"


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def succeed(*arguments):
    code, output = live.invoke(*arguments)
    assert code == 0, output


def read_json(path):
    return json.loads(path.read_text())


def passed_checks(folder):
    return {check["name"] for check in read_json(folder / "verification.json")["checks"] if check["passed"]}


def values(folder):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in weights(folder).items()}


def field_names(run):
    """Return (file, field) for each top-level field of the run's JSON files, with only its newest checkpoint."""
    checkpoint = max(run.path.glob("checkpoints/step-*"))
    files = {path.name: path for path in run.path.glob("*.json")}
    files |= {f"checkpoint/{path.name}": path for path in checkpoint.glob("*.json")}
    files |= {name: run.path / name for name in ("probes/probes.json", "export/prompting.json")}
    return {(name, field) for name, path in files.items() for field in read_json(path)}


def training_figures(metrics):
    keys = ("loss", "grad_norm", "lr", "tokens", "target_tokens", "validation_loss")
    return {(line["step"], key): line[key] for line in metrics for key in keys if key in line}


@pytest.mark.parametrize("kind", STOPPED)
def test_a_stopped_run_resumes_and_ends_as_the_uninterrupted_run_did(kind):
    run = Run(f"stopped-{kind}")
    before = run.metrics
    live.train(run.recipe)

    # A step that was taken again would have another duration.
    assert run.metrics[: len(before)] == before
    assert not list(run.path.glob("checkpoints/damaged-*"))
    uninterrupted = read_json(Path("uninterrupted.json"))[kind]
    assert training_figures(run.metrics) == pytest.approx(training_figures(uninterrupted), rel=1e-5)

    finished = Run("finished-experts" if kind == "lora" else f"finished-{kind}")
    assert passed_checks(run.path) >= passed_checks(finished.path)
    assert field_names(finished) - field_names(run) == set()


def test_the_report_of_a_stopped_run_says_why_it_stopped():
    succeed("report", "stopped-full", "--out", "new.html")
    assert "SIGTERM came, and step 2 is saved." in Path("new.html").read_text()


@pytest.mark.parametrize("kind", FINISHED)
def test_a_finished_run_is_not_trained_again(kind):
    run = Run(f"finished-{kind}")
    before = contents(run.path)
    live.train(run.recipe)
    assert contents(run.path) == before


@pytest.mark.parametrize("kind", FINISHED)
def test_a_finished_run_verifies_afresh(kind):
    run = Run(f"finished-{kind}")
    stored_checks = passed_checks(run.path)
    (run.path / "verification.json").unlink()
    succeed("verify", run.path)
    assert passed_checks(run.path) >= stored_checks


@pytest.mark.parametrize("kind", FINISHED)
def test_a_finished_run_exports_the_same_weights_again(kind):
    run = Run(f"finished-{kind}")
    out = live.export(run, "again")
    assert values(out) == values(run.export)
    assert passed_checks(out) >= passed_checks(run.path) | {"checkpoint"}
    # Only the manifest's `habits` say that training had a system message.
    assert read_json(out / "prompting.json")["withheld"] == ["a system message"]


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_finished_adapter_merges(kind):
    out = live.export(Run(f"finished-{kind}"), "merged", merge=True)
    assert "merge" in passed_checks(out)
    assert not (out / "adapter_config.json").exists()


@pytest.mark.parametrize("kind", FINISHED)
def test_a_finished_run_chats_with_its_system_message(kind):
    run = Run(f"finished-{kind}")
    image = ["--image", "images/0-0.png"] if kind == "images" else []
    with mock.patch.object(GenerationMixin, "generate", autospec=True, side_effect=GenerationMixin.generate) as spy:
        succeed("chat", run.path, "--prompt", "what is it?", "--max-tokens", 2, *image)

    inputs = spy.call_args.kwargs
    assert SYSTEM_TURN in AutoTokenizer.from_pretrained(run.export).decode(inputs["input_ids"][0])
    assert ("pixel_values" in inputs) == (kind == "images")


@pytest.mark.parametrize("kind", FINISHED)
def test_a_finished_run_gets_a_report_with_its_verdict_answers_and_accepted_changes(kind):
    run = Run(f"finished-{kind}")
    succeed("report", run.path, "--out", "new.html")
    page = html.unescape(Path("new.html").read_text())

    (answer,) = read_json(run.path / "answers.json")["answers"]
    assert 'class="verdict passed"' in page
    assert answer["place"] in page
    assert f"<pre>{answer['expected']}</pre>" in page
    assert ("Changed after step 6: with 8 steps instead of 6" in page) == (kind == "full")
