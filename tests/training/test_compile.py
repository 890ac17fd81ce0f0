"""Compiled blocks. Tracing is real here; generating code takes minutes, so the GPU tests do that."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from tests.parallel.test_gradients import assert_plain
from tests.support import live
from truetune.parallel.mesh import Mesh
from truetune.training import compiling, loop


@pytest.fixture
def backend(monkeypatch):
    """Set `change` to spoil the backward graph's results."""

    class Backend:
        graphs = 0
        change = staticmethod(lambda results: results)

    def forward(graph, _):
        Backend.graphs += 1
        return make_boxed_func(graph)

    def backward(graph, _):
        return make_boxed_func(lambda *inputs: Backend.change(graph(*inputs)))

    compile_, traced = torch.compile, aot_autograd(fw_compiler=forward, bw_compiler=backward)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=traced, **options))
    torch.compiler.reset()
    return Backend


@pytest.mark.parametrize(
    ("kind", "keys"), [("llama", {}), ("mixtral", {"lora__rank": 4, "train__activation_checkpointing": True})]
)
def test_the_plain_gradients_and_no_new_graph_for_a_length_or_a_block(saved, tokens, rows, backend, kind, keys):
    folder = saved(kind, num_hidden_layers=4)
    recipe = live.recipe(folder, tokens, train__compile=True, train__micro_batch_tokens=30, **keys)
    with live.assembled(recipe) as (job, trainer, notes):
        step, graphs = live.step_of(job, trainer, notes), backend.graphs
        for trainer.engine.micro_batch_tokens in (21, 200):
            trainer.engine.forward_backward(trainer.engine.share(job.data.train).batches, 1)
        loop.validate(trainer.engine, job.data.train)
    assert (trainer.recipe.train.compile, notes, step.micro_batches > 3) == (True, [], True)
    assert 0 < graphs == backend.graphs < 4 * 3  # a block has four graphs
    assert_plain(step, folder, rows)


def test_a_compiler_that_changes_gradients_is_not_used(saved, tokens, rows, backend):
    backend.change = lambda results: [1.01 * own if isinstance(own, torch.Tensor) else own for own in results]
    step = live.first_step(live.recipe(saved("gpt2"), tokens, train__compile=True))
    assert step.notes[0].startswith("Compilation is off: a gradient is off by")
    assert_plain(step, saved("gpt2"), rows)


def test_auto_compiles_only_long_runs_on_a_gpu():
    gpu, cpu = Mesh(torch.device("cuda")), Mesh(torch.device("cpu"))
    assert [compiling.may_pay(10**n, mesh) for n, mesh in ((19, gpu), (15, gpu), (19, cpu))] == [True, False, False]
