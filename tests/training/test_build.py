"""Building the trainer: slow disks, unusual models and models that are refused."""

import os
import time
from unittest import mock

import pytest

from tests.support import live
from tests.support.files import weights
from tests.support.ranks import on_ranks
from truetune import BadInput, Run, RunFailed
from truetune.files import durable
from truetune.model.forward.mixed import MixedDtypes
from truetune.model.loading import info, load


def with_a_slow_disk(recipe):
    """Train while rank 1 loads slowly and rank 0 writes slowly."""

    def slowed(module, name, rank):
        function = getattr(module, name)

        def slow(*args):
            time.sleep(4 if os.environ["RANK"] == rank else 0)
            return function(*args)

        return mock.patch.object(module, name, slow)

    with slowed(load, "load_pretrained", "1"), slowed(durable, "publish", "0"):
        return live.train(recipe)


@pytest.mark.long
def test_loading_saving_and_exporting_do_not_count_against_the_timeout(saved, tokens, tmp_path):
    recipe = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"), parallel__timeout_seconds=3)
    on_ranks(2, with_a_slow_disk, recipe)


def test_layers_of_different_head_sizes_train(saved, tokens):
    assert live.train(live.recipe(saved("gemma4_text"), tokens)).metrics[0]["flops"] > 0


def test_a_model_that_fails_in_bf16_is_refused_before_the_first_step(saved, tokens, monkeypatch):
    monkeypatch.setattr(MixedDtypes, "cover", lambda *_: None)
    with pytest.raises(BadInput, match=r"fails in a trial pass.*Try model\.precision fp32"):
        live.train(live.recipe(saved("xglm"), tokens, model__precision="bf16"))


def refusal(recipe):
    with pytest.raises(BadInput) as caught:
        live.train(recipe)
    return str(caught.value)


def test_ranks_that_would_skip_different_layers_are_refused(saved, tokens, tmp_path):
    recipe = live.recipe(saved("xglm", layerdrop=0.3), tokens, output=str(tmp_path / "run"))
    assert all("sets layerdrop" in message for message in on_ranks(2, refusal, recipe))


def test_a_weight_that_the_model_freezes_is_exported_unrounded(saved, tokens, monkeypatch):
    meta_model = info.meta_model

    def with_a_frozen_norm(config, _):
        model = meta_model(config)
        model.model.norm.weight.requires_grad = False
        return model

    monkeypatch.setattr(info, "meta_model", with_a_frozen_norm)
    run = live.train(live.recipe(saved("llama"), tokens, model__precision="bf16"))
    assert weights(run.export)["model.norm.weight"].equal(weights(saved("llama"))["model.norm.weight"])


def test_a_last_update_that_overflows_is_not_saved(saved, tokens):
    with pytest.raises(RunFailed, match="After step 1 the model's loss is not finite"):
        live.train(live.recipe(saved("llama"), tokens, output="out", optimizer__lr=1e38))
    assert not Run("out").export.exists()


@pytest.mark.long
def test_a_model_that_rewrites_its_weights_to_evaluate_is_refused(saved, tokens):
    assert "rewrites rwkv.blocks." in refusal(live.recipe(saved("rwkv"), tokens))
    live.train(live.recipe(saved("rwkv", rescale_every=0), tokens))
