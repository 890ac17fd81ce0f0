"""No file of a model is run without the user's permission."""

import shutil
from pathlib import Path

import pytest

import truetune
from tests.support import live, remote
from truetune import BadInput, CheckFailed
from truetune.cli.data import show_data

# Code that leaves a file behind if it is run.
TRIPWIRE = "\nopen('ran', 'w').close()\n"


def append(path, text):
    path.write_text(path.read_text() + text)


def test_without_the_key_nothing_runs(tmp_path, tokens):
    folder = tmp_path / "model"
    remote.save(folder)
    for path in folder.glob("*.py"):
        append(path, TRIPWIRE)
    for command in (live.train, lambda recipe: show_data(recipe, 1, None)):
        with pytest.raises(BadInput, match=r"needs the model's own code.*model\.trust_remote_code"):
            command(live.recipe(folder, tokens))
    assert not Path("ran").exists()
    show_data(live.recipe(folder, tokens, model__trust_remote_code=True), 1, None)
    assert Path("ran").exists()


@pytest.mark.cases(slow=["full"])
@pytest.mark.parametrize("method", [pytest.param({}, id="full"), pytest.param({"lora__rank": 2}, id="lora")])
def test_a_run_from_another_machine_needs_permission_again(tmp_path, tokens, monkeypatch, method):
    remote.save(tmp_path / "model", "rotary buffer")
    run = live.train(live.recipe(tmp_path / "model", tokens, model__trust_remote_code=True, **method))
    with live.verifier_in_process():
        truetune.verify(run)
        for number, command in enumerate(
            (lambda **k: truetune.verify(run, trust_remote_code=bool(k)), lambda **k: live.export(run, "out", **k))
        ):
            monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / f"machine {number}"))
            with pytest.raises(BadInput, match=r"would run .*modeling_old\.py.*--trust-remote-code"):
                command()
            command(trust_code=True)


def test_changed_code_fails_in_a_copy_without_running_and_stops_a_resume(tmp_path, tokens):
    folder = tmp_path / "model"
    remote.save(folder)
    recipe = live.recipe(folder, tokens, model__trust_remote_code=True, output="run", train__steps=2)
    live.train_until(recipe, 1)
    before = (folder / "modeling_old.py").read_text()
    append(folder / "modeling_old.py", "# a remark\n")
    with pytest.raises(BadInput, match=r"base model has changed \(modeling_old\.py"):
        live.train(recipe)
    (folder / "modeling_old.py").write_text(before)
    copy = shutil.copytree(live.train(recipe).export, tmp_path / "copy")
    append(copy / "modeling_old.py", TRIPWIRE * 2)
    with live.verifier_in_process(), pytest.raises(CheckFailed, match=r"code: not run.*modeling_old\.py"):
        truetune.verify("run", export=copy)
    assert not Path("ran").exists()
