"""YAML's aliases work, and those that stand for too much are refused before anything is built."""

import tracemalloc
from pathlib import Path

import pytest

from truetune import BadInput
from truetune.recipe import read
from truetune.recipe.variables import resolved
from truetune.suite.entries import read_suite


def levels(first, form, count=7):
    """Return a flow mapping in which each level has nine aliases of the one before."""
    rest = [f"a{n}: &a{n} " + form % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, count)]
    return "{" + ", ".join([f"a0: &a0 {first}", *rest]) + "}"


HUGE = {
    "lists": levels("x", "[%s]"),
    "merge keys": levels("{x: y}", "{<<: [%s]}"),
    "long texts": levels("x" * 10_000, "[%s]", count=4),
    "a list in itself": "&a [*a]",
    "a mapping merged into itself": "&a {<<: *a}",
}
PLACES = {
    "recipe": lambda text: read.from_file(written(f"model: {{name: m, config: {text}}}\ndata: {{train: d}}")),
    "Automodel": lambda text: read.from_file(written(f"recipe: x\n_unused: {text}")),
    "suite": lambda text: read_suite(written(f"recipes: [{{name: a, recipe: r, overrides: {text}}}]")),
    "flag": lambda text: read.from_arguments(["--model.config", text]),
    "env": lambda text: read.from_arguments(["--env", text]),
    "Automodel's flag": lambda text: read.from_arguments([str(written("recipe: x")), "--peft", f"[{text}]"]),
}


def written(text):
    Path("r.yaml").write_text(text)
    return Path("r.yaml")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", HUGE)
def test_aliases_that_stand_for_too_much_are_refused_in_little_memory(place, kind):
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="too large"):
            PLACES[place](HUGE[kind])
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_python_values_that_share_or_hold_themselves_are_refused():
    shared = ["x"]
    endless = []
    for _ in range(7):
        shared = [shared] * 9
    endless.append(endless)
    for value in (shared, endless):
        with pytest.raises(BadInput, match="too large"):
            read.from_tree({"model": {"name": "m", "config": {"a": value}}, "data": {"train": "d"}})


def test_a_chain_of_aliases_cannot_nest_without_limit():
    chain = ", ".join(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 400))
    with pytest.raises(BadInput, match="levels deep"):
        PLACES["recipe"](f"{{a0: &a0 x, {chain}}}")


def test_references_cannot_stand_for_a_huge_variable():
    with pytest.raises(BadInput, match=r"env\.A has more than"):
        resolved({"A": "${B}" * 100}, {"B": "x" * 100_000})


def test_ordinary_anchors_work_and_an_override_changes_one_place():
    text = """
        model: {name: m, config: &numbers {A: 8.10}}
        data:
          train: [&first {path: a, split: s}, &second {<<: *first, path: b}]
          validation: {<<: *second, split: t}
        env: {<<: *numbers, B: &word c, C: *word}
        vision: {processor: *numbers}
    """
    recipe = read.from_file(written(text), {"vision.processor.A": 1})
    assert [(source.path, source.split) for source in (*recipe.data.train, recipe.data.validation)] == [
        ("a", "s"),
        ("b", "s"),
        ("b", "t"),
    ]
    assert (recipe.model.config, recipe.vision.processor) == ({"A": 8.1}, {"A": 1})
    assert recipe.env == {"A": "8.10", "B": "c", "C": "c"}
