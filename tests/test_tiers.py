"""The `cases` marker chooses cases by name."""

import pytest

from tests.support import tiers

SOURCE = """
import pytest

{markers}
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3"])
def test_it(kind):
    pass
"""


@pytest.fixture
def collect(pytester, monkeypatch):
    """Return a function that collects SOURCE under some markers, and returns each case's tier and the errors."""

    def run(markers, selection=""):
        pytester.makeini("[pytest]\nmarkers =\n  cases\n  slow\n  long")
        path = pytester.makepyfile(SOURCE.format(markers=markers))
        recorder = pytester.inline_run("--collect-only", f"{path}{selection}", plugins=[tiers])
        items = [call.item for call in recorder.getcalls("pytest_itemcollected")]
        errors = "".join(str(report.longrepr) for report in recorder.getfailedcollections())
        return {item.callspec.id: tier_of(item) for item in items}, errors

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return run


def tier_of(item):
    return next((tier for tier in ("slow", "long") if item.get_closest_marker(tier)), "usual")


@pytest.mark.slow
def test_a_case_gets_the_first_tier_that_names_it_even_when_selected_alone(collect):
    markers = '@pytest.mark.cases(usual=["llama", "qwen3"], slow=["qwen*"])'
    assert collect(markers) == ({"gpt2": "long", "llama": "usual", "qwen2": "slow", "qwen3": "usual"}, "")
    assert collect(markers, "::test_it[gpt2]") == ({"gpt2": "long"}, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ('@pytest.mark.cases(slow=["lama"])', "test_it has no case 'lama'"),
        ('@pytest.mark.long\n@pytest.mark.cases(slow=["llama"])', "remove its `slow` or `long` marker"),
    ],
)
def test_a_marker_that_would_leave_a_named_case_out_is_an_error(collect, markers, message):
    assert message in collect(markers)[1]
