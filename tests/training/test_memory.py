"""Settings that fit, and what a user is told when nothing does."""

import pytest
import torch

from tests.parallel.test_gradients import assert_plain
from tests.support import live
from truetune import RunFailed
from truetune.estimate import planner
from truetune.training import build, loop, memory


def test_a_tight_device_gets_the_smallest_settings_a_warning_and_the_same_gradients(saved, tokens, rows, monkeypatch):
    with live.assembled(live.recipe(saved("llama"), tokens)) as (_, roomy, notes):
        assert (roomy.recipe.train.activation_checkpointing, notes) == (False, [])
    monkeypatch.setattr(memory, "available", lambda _: 10**6)
    with live.assembled(live.recipe(saved("llama"), tokens)) as (job, tight, notes):
        step = live.step_of(job, tight, notes)
    assert (tight.recipe.train.activation_checkpointing, tight.recipe.train.micro_batch_tokens) == (True, 47)
    assert notes[0].startswith("A rank will need about")
    assert_plain(step, saved("llama"), rows)


def test_given_settings_are_kept_however_tight(saved, tokens, monkeypatch):
    monkeypatch.setattr(planner, "AUTO_SHARE", 1e-9)
    recipe = live.recipe(saved("llama"), tokens, train__activation_checkpointing=False, train__micro_batch_tokens=99)
    with live.assembled(recipe) as (_, trainer, _):
        assert (trainer.recipe.train.activation_checkpointing, trainer.engine.batcher.micro_batch_tokens) == (False, 99)


@pytest.mark.parametrize(("owner", "name"), [(loop, "take_step"), (build, "build_engine")], ids=["step", "start"])
def test_running_out_names_the_smallest_change_that_saves_enough(saved, tokens, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    keys = {"train__micro_batch_tokens": 200, "train__activation_checkpointing": True, "lora__rank": 4}
    with pytest.raises(RunFailed, match=r"Rank 0 ran out of memory.*\n  --train.micro_batch_tokens \d\d ") as raised:
        live.train(live.recipe(saved("llama"), tokens, **keys))
    assert "activation_checkpointing" not in str(raised.value)
    assert "--lora" not in str(raised.value)
