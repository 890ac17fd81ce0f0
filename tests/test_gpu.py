"""What only a GPU can show. Needs no download."""

import pytest
import torch

import truetune
from tests.parallel.test_gradients import METHODS, assert_plain
from tests.support import live
from truetune.model import varlen

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mistral", "lfm2"])
def test_fp32_gradients_are_the_plain_loops(saved, tokens, rows, kind, method):
    assert_plain(live.first_step(live.recipe(saved(kind), tokens, **METHODS[method])), saved(kind), rows)


@pytest.mark.parametrize("size", [64, 128])
def test_the_varlen_kernel_passes_its_probe(size):
    assert varlen.fault(torch.device("cuda"), size) is None


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_bf16_with_the_varlen_kernel(saved, tokens, rows, kind, method):
    step = live.first_step(live.recipe(saved(kind), tokens, model__precision="auto", **METHODS[method]))
    assert step.paths.varlen
    assert_plain(step, saved(kind), rows, limit=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_on_every_gpu_ends_verified(saved, chats, method):
    run = truetune.train(live.recipe(saved("llama"), chats, model__precision="auto", **METHODS[method]))
    assert run.recipe.model.precision == "bf16"
    assert run.verification["passed"]
