"""The run folder: its default name, its lock, and folders that must not be changed."""

import pytest

from tests.support import live, tiny
from tests.support.files import contents
from truetune import BadInput, Run
from truetune.checkpoint import folder


@pytest.mark.parametrize("name", ["thesis.tex", "recipe.yaml", "run.json", "export/model.safetensors"])
def test_someone_elses_folder_is_left_alone(saved, tokens, tmp_path, name):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text('{"format": 1, "mine": true}')
    before = contents(tmp_path / "out")
    with pytest.raises(BadInput, match=r"holds other files|not written by truetune"):
        live.train(live.recipe(saved("llama"), tokens, output="out"))
    assert contents(tmp_path / "out") == before


def test_a_finished_run_is_never_changed(saved, tokens, rows):
    run = live.train(live.recipe(saved("llama"), tokens, output="out"))
    before = contents(run.path)
    live.train(live.recipe(saved("llama"), tokens, output="out", train__micro_batch_tokens=9))
    with pytest.raises(BadInput, match=r"optimizer\.lr: 2e-05 there, 0\.1 here"):
        live.train(live.recipe(saved("llama"), tokens, output="out", optimizer__lr=0.1))
    tiny.write_jsonl(tokens, rows[1:])
    with pytest.raises(BadInput, match="the data has changed"):
        live.train(live.recipe(saved("llama"), tokens, output="out"))
    assert contents(run.path) == before


def test_the_default_folder_follows_the_settings_and_the_data_but_not_the_layout():
    def name(digest="a", **keys):
        return folder.default_output(live.recipe("org/Some-Model", "d", **keys), digest)

    assert name().startswith("runs/Some-Model-")
    assert name() == name(parallel__replicas=2, train__micro_batch_tokens=9, data__packing=False)
    assert len({name(), name("b"), name(seed=1), name(lora={})}) == 4


def test_two_jobs_cannot_share_a_folder(saved, tokens, tmp_path):
    with folder.locked(Run(tmp_path / "out"), print), pytest.raises(BadInput, match="another job is writing"):
        live.train(live.recipe(saved("llama"), tokens, output="out"))


def test_a_folder_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="from a later truetune"):
        folder.require_ours(tmp_path)
