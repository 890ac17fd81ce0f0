"""Each rank of the large example recipes holds its share of the parameters."""

import pytest

from tests.layouts import large
from tests.support.ranks import in_process


@pytest.mark.long
@pytest.mark.parametrize(("example", "billions"), [("dense_49b", 49), ("experts_120b", 117)])
def test_a_rank_of_a_large_example_holds_its_share(example, billions, tmp_path):
    total, own = in_process(large.assemble, example, large.RANKS[example] - 1, tmp_path)
    assert total / 1e9 == pytest.approx(billions, rel=0.02)
    assert own == pytest.approx(total / large.RANKS[example], rel=0.05)
