"""An impossible layout is refused before weights load, with others that work."""

import re
from pathlib import Path
from unittest import mock

import pytest

from tests.layouts.matrix import layout_keys
from tests.support import live, tiny, uneven
from tests.support.ranks import on_ranks
from truetune import BadInput
from truetune.model.loading import load
from truetune.parallel.axes import pipeline
from truetune.parallel.layout import Layout, check_layout
from truetune.recipe import read, syntax


@pytest.mark.parametrize(
    ("kind", "layout", "cause"),
    [
        ("llama", Layout(6, tensor=2, pipeline=2), "tensor 2 x parallel.pipeline 2 does not divide 6 ranks"),
        ("llama", Layout(3, tensor=3), "4 attention heads"),
        ("llama", Layout(4, tensor=4, sequence=True), "2 key-value heads"),
        ("llama", Layout(8, tensor=2, context=4), "2 attention heads on each rank"),
        ("llama", Layout(2, pipeline=2, virtual_stages=2), "4 stages, but the model has 2 layers"),
        ("llama", Layout(2, expert=2), "no experts"),
        ("mixtral", Layout(10, expert=2), "5 experts"),
        ("qwen3_moe", Layout(4, tensor=2, expert=4), "the 2 ranks left"),
    ],
)
def test_what_does_not_divide_is_named_and_every_suggestion_works(kind, layout, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        model = tiny.build(kind)
        check_layout(layout, model)
    suggestions = re.findall(r"^  (--.*)  \(", str(refusal.value), re.MULTILINE)
    assert suggestions
    given = {key: value for key, value in vars(layout).items() if key != "ranks"}
    Path("r.yaml").write_text(syntax.dump({"model": {"name": "m"}, "data": {"train": "d"}, "parallel": given}))
    for flags in suggestions:
        recipe = read.from_arguments(["r.yaml", *flags.split()])
        check_layout(Layout.of(recipe.parallel, layout.ranks), model)


def test_too_few_ranks_are_told_how_many_it_takes():
    with pytest.raises(BadInput, match="same layout on a multiple of 4 ranks"):
        check_layout(Layout(1, tensor=2, pipeline=2), tiny.build("llama"))


@pytest.mark.parametrize(
    "keys",
    [{"parallel__sequence": True}, {"parallel__virtual_stages": 2}, {"parallel__context": 2, "data__packing": False}],
)
def test_keys_that_need_another_are_refused(keys):
    with pytest.raises(BadInput, match=next(iter(keys)).replace("__", ".")):
        live.recipe("m", "d", **keys)


def refusal_without_loading(recipe):
    """Return the message that refuses the recipe, and fail if weights are allocated first."""
    with mock.patch.object(load, "allocate", side_effect=AssertionError), pytest.raises(BadInput) as refusal:
        live.first_step(recipe)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "changes", "axis", "cause"),
    [
        ("lfm2", {}, "context", "mixes positions"),
        ("gemma4_text", {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 331}, "pipeline", "between"),
    ],
)
def test_a_model_that_fails_the_plan_check_is_refused(saved, tokens, kind, changes, axis, cause):
    recipe = live.recipe(saved(kind, **changes), tokens, **layout_keys(f"{axis}=2"))
    first, second = on_ranks(2, refusal_without_loading, recipe)
    assert first == second
    assert re.match(rf"parallel.{axis} does not work with this model: .*{cause}.*\n  --parallel.{axis} 1", first)


def test_stages_are_balanced_with_the_output_layers_cost():
    model = tiny.build("llama", num_hidden_layers=8, vocab_size=1100)  # an output layer as large as four others
    assert pipeline.balance(model, 2, target_share=0.0) == [range(4), range(4, 8)]
    assert pipeline.balance(model, 2, target_share=1.0) == [range(6), range(6, 8)]
    assert pipeline.balance(model, 8, target_share=1.0) == [range(n, n + 1) for n in range(8)]


def test_a_plan_that_fails_on_one_rank_strands_no_other(tmp_path, tokens):
    """This model's layers have the rows in their second dimension, so a rank's part of the "tokens" may be empty."""
    code = uneven.CODE.replace("x = layer(x)[0]", "x = layer(x[None])[0][0]")
    code = code.replace(
        "        if self.has_attention:",
        "        hidden_states.max(); hidden_states = hidden_states[0]\n        if self.has_attention:",
    )
    code = code.replace("return (hidden_states + ", "return (hidden_states[None] + ")
    keys = {"model__trust_remote_code": True, **layout_keys("tensor=3 sequence=1")}
    sizes = uneven.TINY | {"num_attention_heads": 6, "block_configs": [[3, 24]]}
    recipe = live.recipe(uneven.describe(tmp_path / "model", sizes, code), tokens, model__init="random", **keys)
    assert all("parallel.sequence does not work" in text for text in on_ranks(3, refusal_without_loading, recipe))


def test_padding_past_the_context_is_refused(saved, tokens):
    recipe = live.recipe(
        saved("gpt2", n_positions=47), tokens, data__packing=False, **layout_keys("tensor=2 sequence=1")
    )
    assert "past the model's context" in on_ranks(2, refusal_without_loading, recipe)[0]
