"""A part of the matrix, with every axis and every model. `make layouts` runs all of it."""

from itertools import combinations

import pytest

from tests.layouts import matrix
from tests.layouts.matrix import Case

CASES = [
    Case(2, "tensor=2", "deepseek_v3"),
    Case(4, "tensor=2 sequence=1 context=2", "mixtral", balance=0.5),
    Case(2, "pipeline=2 virtual_stages=3", "granite", lora=True, recompute=True),
    Case(3, "context=3", "gemma2", reshard=True),
    Case(3, "pipeline=3", "llama"),
    Case(4, "tensor=2", "qwen3", lora=True),
    Case(4, "expert=2", "gpt_oss", recompute=True, reshard=True),
    Case(4, "tensor=2 expert=2", "mixtral", lora=True),
    Case(4, "pipeline=2 virtual_stages=2 replicas=2", "qwen3_moe", balance=0.5),
    Case(8, "tensor=2 pipeline=2 context=2", "llama"),
]


@pytest.mark.cases(
    usual=["2 tensor=2 deepseek_v3"],
    slow=["4 tensor=2 sequence=1 context=2 mixtral balance", "2 pipeline=2 virtual_stages=3 granite lora recompute"],
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gradients_are_the_reference_loops(case, tmp_path):
    matrix.check(case, tmp_path)


def test_the_matrix_has_every_pair_of_axes_and_every_model():
    cases = matrix.cases()
    axes = ["tensor", "sequence", "pipeline", "virtual", "context", "expert"]
    assert len({(case.ranks, case.layout) for case in cases}) >= 30
    assert {case.kind for case in cases} == {*matrix.DENSE, *matrix.MIXTURES}
    for together in (*combinations(axes, 2), ("tensor", "pipeline", "context")):
        assert any(all(axis in case.layout for axis in together) for case in cases), together
