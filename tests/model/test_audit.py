"""A tensor without a known source stops the run, whichever rank holds it."""

import os
import shutil
from unittest import mock

import pytest
import torch

from tests.support import live
from tests.support.files import edit_tensors
from tests.support.ranks import on_ranks
from tests.zoo import models
from truetune import BadInput, TruetuneError
from truetune.model.loading import load
from truetune.model.values import local


def lose_a_row(model):
    local(model.model.layers[1].mlp.up_proj.weight)[-1] = torch.nan  # as allocated


def spoil_a_buffer(model):
    model.model.rotary_emb.inv_freq = torch.zeros_like(model.model.rotary_emb.inv_freq)


def break_the_tie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())


def failures(recipe, faults):
    """Plant each fault on rank 1 after loading, and return the error messages of this rank."""
    load_pretrained = load.load_pretrained
    messages = []
    for fault in faults:

        def load_with_fault(model, weights, fault=fault):
            load_pretrained(model, weights)
            with torch.no_grad():
                if os.environ["RANK"] == "1":
                    fault(model)

        with mock.patch.object(load, "load_pretrained", load_with_fault), pytest.raises(TruetuneError) as caught:
            live.first_step(recipe)
        messages.append(str(caught.value))
    return messages


def test_a_fault_on_one_rank_is_named_on_all(saved, tokens):
    first, second = on_ranks(
        2, failures, live.recipe(saved("llama"), tokens), [lose_a_row, spoil_a_buffer, break_the_tie]
    )
    unknown = "The load audit failed on rank 1: no checkpoint, tie or constructor gave their values to"
    assert first == second
    assert first == [
        f"{unknown} model.layers.1.mlp.up_proj.weight.",
        f"{unknown} model.rotary_emb.inv_freq.",
        "The load audit failed on rank 1: the tie of model.embed_tokens.weight, lm_head.weight is broken.",
    ]


def test_a_tensor_that_the_loader_skips_is_found(saved, tokens, monkeypatch):
    monkeypatch.setattr(load, "load_pretrained", lambda *_: None)
    with pytest.raises(TruetuneError, match=r"gave their values to model\.embed_tokens\.weight"):
        live.first_step(live.recipe(saved("llama"), tokens))


def test_the_run_says_where_its_tensors_come_from(saved, tokens, capsys):
    live.train(live.recipe(saved("llama"), tokens))
    assert "23 tensors: 20 from the checkpoint, 1 tied, 2 computed by its constructor" in capsys.readouterr().out


def test_nan_in_the_checkpoint_is_named(saved, tokens, tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][3].fill_(torch.nan))
    with pytest.raises(BadInput, match=r"model\.norm\.weight contains NaN"):
        live.first_step(live.recipe(folder, tokens))


def test_a_model_whose_loader_overwrites_weights_is_refused(tokens, tmp_path):
    models.save("youtu", tmp_path / "model")
    with pytest.raises(BadInput, match=r"overwrites the stored values of model\.embed_tokens\.weight"):
        live.first_step(live.recipe(tmp_path / "model", tokens))
