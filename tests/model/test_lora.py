import pytest

from tests.support import live, tiny
from truetune import BadInput
from truetune.model.lora import choose_layers
from truetune.recipe.schema import Lora


def chosen(**keys):
    return [name.removeprefix("model.layers.") for name in choose_layers(tiny.build("llama"), Lora(**keys))]


def test_all_linear_leaves_out_the_head():
    assert len(chosen()) == 14
    assert chosen(exclude=["lm_head"]) == chosen()


def test_patterns_match_endings_and_globs():
    assert chosen(targets=["q_proj"]) == ["0.self_attn.q_proj", "1.self_attn.q_proj"]
    assert chosen(targets=["layers.1.*"], exclude=["self_attn.*", "*gate*"]) == ["1.mlp.up_proj", "1.mlp.down_proj"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"targets": ["q_proj", "vproj"]}, r"lora.targets: vproj matches no linear layer.*Did you mean v_proj\?"),
        ({"targets": ["proj"]}, "proj matches no linear layer"),
        ({"exclude": ["fc1"]}, "lora.exclude: fc1 matches no"),
        ({"targets": ["q_proj"], "exclude": ["*"]}, "removes every layer"),
    ],
)
def test_any_pattern_that_matches_nothing_is_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        chosen(**keys)


def test_dropout_acts_in_training_only_and_follows_the_seed(saved, tokens):
    def run(output, dropout):
        keys = {"lora__dropout": dropout, "train__steps": 2, "optimizer__lr": 0.05, "data__validation": str(tokens)}
        return live.train(live.recipe(saved("llama"), tokens, output=output, **keys)).metrics

    first, again, without = run("a", 0.5), run("b", 0.5), run("c", 0.0)
    assert first[2]["loss"] == again[2]["loss"] != without[2]["loss"]
    assert first[0] == without[0]
