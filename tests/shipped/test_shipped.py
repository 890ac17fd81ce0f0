"""The suite of shipped recipes covers every example."""

from pathlib import Path

from truetune.suite.entries import read_suite

HERE = Path(__file__).parent


def test_every_example_recipe_is_in_the_suite():
    named = {Path(entry.recipe).name for entry in read_suite(HERE / "suite.yaml")}
    assert named == {path.name for path in (HERE.parents[1] / "examples").glob("*.yaml")}
