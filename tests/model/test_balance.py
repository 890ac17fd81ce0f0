"""The balancing loss is transformers' own for each sample alone, on every layout."""

import pytest
from transformers.models.mixtral import modeling_mixtral

from tests.support import live, plain
from tests.support.ranks import on_ranks
from truetune import BadInput


@pytest.mark.parametrize("ranks", [1, 3])
def test_on_any_layout_it_equals_the_plain_loops(saved, tokens, rows, ranks):
    layouts = [
        {"train__micro_batch_tokens": 200},
        {"train__micro_batch_tokens": 30, "train__activation_checkpointing": True},
        {"data__packing": False},
    ]
    recipes = [live.recipe(saved("mixtral"), tokens, train__balancing_loss=0.7, **layout) for layout in layouts]
    model = plain.load(saved("mixtral"))
    alone = plain.loss(model, rows)
    without = plain.gradients(model)["model.layers.0.mlp.gate.weight"].clone()
    model.zero_grad()
    total, expected = plain.loss(model, rows, 0.7), plain.gradients(model)
    assert (expected["model.layers.0.mlp.gate.weight"] - without).norm() > 0.01 * without.norm()
    for step in on_ranks(ranks, live.first_steps, *recipes)[0]:
        assert (step.loss, step.loss + 0.7 * step.balancing) == pytest.approx((alone, total), rel=1e-5)
        assert max(plain.relative_errors(step.gradients, expected).values()) < 1e-4


def test_it_is_recorded_apart_from_the_loss(saved, tokens):
    runs = [live.train(live.recipe(saved("mixtral"), tokens, train__balancing_loss=weight)) for weight in (0, 0.1)]
    without, with_it = (run.metrics[0] for run in runs)
    assert without["loss"] == with_it["loss"]
    assert "balancing_loss" not in without
    assert 2 < with_it["balancing_loss"] < 5


def test_it_is_refused_for_a_dense_model_and_for_another_formula(saved, tokens, monkeypatch):
    with pytest.raises(BadInput, match="no mixture of experts"):
        live.first_step(live.recipe(saved("llama"), tokens, train__balancing_loss=0.1))
    own = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *args: own(*args) / 2)
    with pytest.raises(BadInput, match="its own aux_loss has another formula"):
        live.first_step(live.recipe(saved("mixtral"), tokens, train__balancing_loss=0.1))
