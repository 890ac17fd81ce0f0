"""Compiled blocks. Tracing is real here; generating code takes minutes, so the GPU tests do that."""

import copy
import os

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from tests.parallel.test_gradients import LIMIT, assert_plain
from tests.support import live, plain
from tests.support.ranks import on_ranks
from truetune.parallel.mesh import Mesh
from truetune.training import compiling, validation


class Backend:
    """Replaces torch's compiler backend and counts graphs. `change` alters a backward graph's results."""

    def __init__(self, monkeypatch, change=lambda results: results):
        self.graphs = 0

        def forward(graph, _):
            self.graphs += 1
            return make_boxed_func(graph)

        def backward(graph, _):
            return make_boxed_func(lambda *inputs: change(graph(*inputs)))

        compile_ = torch.compile
        traced = aot_autograd(fw_compiler=forward, bw_compiler=backward)
        monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=traced, **options))
        torch.compiler.reset()


@pytest.mark.cases(slow=["llama-*"])
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {}),
        ("mixtral", {"lora__rank": 4, "train__activation_checkpointing": True}),
    ],
)
def test_the_plain_gradients_and_no_new_graph_for_a_length_or_a_block(saved, tokens, rows, monkeypatch, kind, keys):
    folder = saved(kind, num_hidden_layers=4)
    backend = Backend(monkeypatch)
    recipe = live.recipe(folder, tokens, train__compile=True, train__micro_batch_tokens=30, **keys)
    with live.assembled(recipe) as (job, trainer, notes):
        step = live.step_of(job, trainer, notes)
        graphs = backend.graphs
        for budget in (21, 200):
            trainer.engine.batcher.micro_batch_tokens = budget
            trainer.engine.forward_backward(trainer.engine.batcher.rank_batches(job.data.train).batches, 1)
        validation.validate(trainer.engine, trainer.objective, {None: job.data.train})
    assert (trainer.recipe.train.compile, notes, step.micro_batches > 3) == (True, [], True)
    assert 1 < graphs == backend.graphs < 1 + 4 * 3  # one tries the compiler, and a block has four
    model = plain.load(folder)
    if recipe.lora:
        model = plain.adapted(model, copy.deepcopy(trainer.adapter_config), step.adapters)
    plain.loss(model, rows)
    assert max(plain.relative_errors(step.gradients, plain.gradients(model)).values()) < LIMIT


@pytest.mark.slow
def test_a_wrong_gradient_shows_though_a_new_adapter_makes_it_zero(saved, tokens, rows, monkeypatch):
    def spoil_the_first_halves(results):
        return [1.1 * own if isinstance(own, torch.Tensor) and own.shape[:1] == (4,) else own for own in results]

    Backend(monkeypatch, spoil_the_first_halves)
    folder = saved("gpt2", num_hidden_layers=1)
    with live.assembled(live.recipe(folder, tokens, train__compile=True, lora__rank=4)) as (job, trainer, notes):
        assert {p.any().item() for name, p in live.parameters(trainer).items() if "lora_B" in name} == {False}
        step = live.step_of(job, trainer, notes)
    assert step.notes[0].startswith("Compilation is off: a gradient differs by")
    assert_plain(step, folder, rows)


def step_with_a_compiler_that_fails(recipe, ranks, on_small_graphs):
    def fail(results):
        if int(os.environ.get("RANK", 0)) in ranks and (on_small_graphs or len(results) > 1):
            raise RuntimeError("no kernel")
        return results

    with pytest.MonkeyPatch.context() as patch:
        Backend(patch, fail)
        return live.first_step(recipe)


@pytest.mark.long
@pytest.mark.parametrize(("size", "on_small_graphs"), [(1, False), (2, True)])
def test_a_failure_on_the_last_rank_leaves_the_plain_step(saved, tokens, rows, size, on_small_graphs):
    folder = saved("gpt2", num_hidden_layers=1)
    recipe = live.recipe(folder, tokens, train__compile=True)
    step = on_ranks(size, step_with_a_compiler_that_fails, recipe, {size - 1}, on_small_graphs)[0]
    assert "Compilation is off: it fails with RuntimeError: no kernel." in step.notes
    assert_plain(step, folder, rows)


@pytest.mark.long
def test_a_failure_within_a_sharded_pass_ends_the_run(saved, tokens):
    recipe = live.recipe(saved("gpt2", num_hidden_layers=1), tokens, train__compile=True)
    with pytest.raises(AssertionError, match=r"RunFailed: Rank . cannot compile this model.*--train.compile false"):
        on_ranks(2, step_with_a_compiler_that_fails, recipe, {0, 1}, False)


def test_auto_compiles_only_long_runs_on_a_gpu():
    gpu = Mesh(torch.device("cuda"))
    cpu = Mesh(torch.device("cpu"))
    assert [compiling.may_pay(10**n, mesh) for n, mesh in ((19, gpu), (15, gpu), (19, cpu))] == [True, False, False]
