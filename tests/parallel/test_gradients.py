"""Every layout and every fast path gives the reference loop's loss, gradient norm and per-parameter gradients."""

import pytest
import torch

from tests.support import live, plain, tiny
from tests.support.ranks import on_ranks
from truetune.model.forward import head
from truetune.private import recorder

LIMIT = 1e-4
METHODS = {"full": {}, "lora": {"lora__rank": 4}}


def assert_plain(step, folder, rows, limit=LIMIT):
    """Assert that the step has the reference loop's loss, gradient norm and gradients."""
    model = plain.load(folder, step.adapters)
    assert step.loss == pytest.approx(plain.loss(model, rows), rel=limit)
    expected = plain.gradients(model)
    assert step.norm == pytest.approx(plain.norm(expected.values()), rel=limit)
    errors = plain.relative_errors(step.gradients, expected)
    assert {name: error for name, error in errors.items() if not error <= limit} == {}


@pytest.mark.cases(usual=["llama-1", "llama-3", "qwen3-1"], slow=["gpt2-1", "gemma2-1"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma2", "granite", "lfm2"])
def test_full_and_lora_packed_and_unpacked(saved, tokens, rows, kind, ranks):
    recipes = [
        live.recipe(saved(kind), tokens, train__micro_batch_tokens=30, data__packing=packing, **method)
        for method in METHODS.values()
        for packing in ("auto", False)
    ]
    steps = on_ranks(ranks, live.first_steps, *recipes, detail=True)[0]
    for recipe, step in zip(recipes, steps, strict=True):
        assert step.paths.head is not None
        assert step.paths.packed == (recipe.data.packing == "auto" and kind != "lfm2")
        assert step.micro_batches > 1
        assert bool(step.adapters) == bool(recipe.lora)
        assert_plain(step, saved(kind), rows)


@pytest.mark.cases(usual=["mistral-1", "llama4_text-1"])
@pytest.mark.parametrize(("kind", "ranks"), [("mistral", 1), ("llama4_text", 1), ("gpt_oss", 2), ("mixtral", 3)])
def test_windows_chunks_sinks_and_experts_in_one_row(saved, tokens, rows, kind, ranks):
    step = on_ranks(ranks, live.first_step, live.recipe(saved(kind), tokens), detail=True)[0]
    assert step.paths.packed
    assert_plain(step, saved(kind), rows)


@pytest.mark.parametrize("kind", ["gemma2", "granite", "phi"])
def test_a_loss_in_many_chunks(saved, tokens, rows, kind, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    step = live.first_step(live.recipe(saved(kind), tokens))
    assert step.paths.head is not None
    assert_plain(step, saved(kind), rows)


@pytest.mark.cases(usual=["2-2"])
@pytest.mark.parametrize(("ranks", "replicas"), [(2, 2), (4, 2)])
def test_hsdp(saved, tokens, rows, ranks, replicas):
    keys = {"train__micro_batch_tokens": 14, "parallel__replicas": replicas}
    recipes = [live.recipe(saved("llama"), tokens, **keys, **method) for method in METHODS.values()]
    for step in on_ranks(ranks, live.first_steps, *recipes, detail=True)[-1]:
        assert step.micro_batches > 1
        assert_plain(step, saved("llama"), rows)


@pytest.mark.cases(slow=["llama"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fewer_samples_than_ranks(saved, tokens, rows, kind):
    keys = {"train__batch_size": 1, "data__shuffle": False}
    methods = ({}, {"lora__rank": 4, "lora__targets": "self_attn.*"})
    recipes = [live.recipe(saved(kind), tokens, **keys, **method) for method in methods]
    for step in on_ranks(3, live.first_steps, *recipes, detail=True)[-1]:
        assert_plain(step, saved(kind), rows[:1])


@pytest.mark.cases(usual=["1"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_activation_checkpointing_with_resharding(saved, tokens, rows, ranks):
    keys = {"train__activation_checkpointing": True, "parallel__reshard_after_forward": True}
    recipes = [
        live.recipe(saved(kind), tokens, train__micro_batch_tokens=40, **keys, **method)
        for kind in ("gemma2", "gpt2")
        for method in METHODS.values()
    ]
    for recipe, step in zip(recipes, on_ranks(ranks, live.first_steps, *recipes, detail=True)[0], strict=True):
        assert_plain(step, recipe.model.name, rows)


def test_an_adapter_on_the_head_takes_the_full_logits(saved, tokens, rows):
    recipe = live.recipe(saved("llama"), tokens, lora__rank=4, lora__targets=["lm_head", "q_proj"])
    step = on_ranks(2, live.first_step, recipe, detail=True)[0]
    assert step.paths.head is None
    assert step.paths.packed
    assert_plain(step, saved("llama"), rows)


@pytest.mark.cases(usual=["1"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_compute_agrees_to_its_own_rounding(saved, tokens, rows, ranks):
    recipes = [
        live.recipe(
            saved("llama"), tokens, model__precision="bf16", train__activation_checkpointing=recompute, **method
        )
        for method in METHODS.values()
        for recompute in (False, True)
    ]
    for step in on_ranks(ranks, live.first_steps, *recipes, detail=True)[0]:
        assert_plain(step, saved("llama"), rows, limit=0.05)
        with pytest.raises(AssertionError):  # so the products really were bf16
            assert_plain(step, saved("llama"), rows)


def gathers():
    """Return the number of all-gathers in the flight recorder."""
    return sum(recorder.operation(entry) == "all_gather" for entry in recorder.entries(torch.device("cpu")))


def gathers_in_two_steps(recipe):
    """Return the numbers of micro-batches and all-gathers of a step, in one micro-batch and then in several."""
    with live.assembled(recipe) as (job, trainer, _):
        engine = trainer.engine
        found = []
        for engine.batcher.micro_batch_tokens in (200, 10):
            batches = engine.batcher.rank_batches(job.data.train).batches
            before = gathers()
            engine.forward_backward(batches, 1)
            found.append((len(batches), gathers() - before))
        return found


def test_weights_that_fit_are_gathered_once_in_a_step(saved, tokens):
    recipe = live.recipe(saved("llama"), tokens, lora__rank=4)
    (one, once), (several, again) = on_ranks(2, gathers_in_two_steps, recipe)[0]
    assert (one, several > 2, once, again) == (1, True, 3, 3)
