"""What only a GPU can show. Needs no download."""

import pytest
import torch

import truetune
from tests.parallel.test_gradients import METHODS, assert_plain
from tests.support import live, tiny
from tests.support.files import figures, weights
from truetune.cli.rehearse import rehearse_recipe
from truetune.model import varlen

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mistral", "lfm2"])
def test_fp32_gradients_are_the_plain_loops(saved, tokens, rows, kind, method):
    assert_plain(live.first_step(live.recipe(saved(kind), tokens, **METHODS[method])), saved(kind), rows)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("shared", [False, True])
def test_the_varlen_kernel_passes_its_probe(size, shared):
    assert varlen.fault(torch.device("cuda"), size, shared) is None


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


@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_run_resumes_and_exports(saved, chats, method):
    def recipe(output):
        return live.recipe(saved("mixtral"), chats, output=output, train__steps=4, **METHODS[method])

    live.train_until(recipe("resumed"), 2)
    resumed, whole = live.train(recipe("resumed")), live.train(recipe("whole"))
    assert figures(resumed) == [pytest.approx(line, rel=1e-4) for line in figures(whole)]
    assert weights(live.export(resumed, "out", merge=bool(resumed.recipe.lora), dtype="bf16"))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_rehearsal_in_bf16_passes(saved, chats, kind, capsys):
    rehearse_recipe(live.recipe(saved(kind), chats, model__precision="auto"), None)
    assert "6 checks passed" in capsys.readouterr().out


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "mixtral"])
def test_shared_prompts_in_bf16_without_a_host_sync(saved, tmp_path, kind, method):
    data = tiny.write_jsonl(tmp_path / "related.jsonl", rows := tiny.related_rows([23, 2, 47, 9, 31]))
    with live.assembled(live.recipe(saved(kind), data, model__precision="auto", **METHODS[method])) as parts:
        step, engine = live.step_of(*parts), parts[1].engine
        batches = engine.share(parts[0].data.train).batches
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.forward_backward(batches, 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert step.borrowed
    if kind != "mixtral":  # rounding may send a token to another expert
        assert_plain(step, saved(kind), rows, limit=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_compiled_blocks_serve_every_length(saved, tokens, rows, method):
    keys = {"model__precision": "auto", "train__compile": True, "train__micro_batch_tokens": 30, **METHODS[method]}
    torch.compiler.reset()
    with live.assembled(live.recipe(saved("llama"), tokens, **keys)) as (job, trainer, notes):
        step, engine = live.step_of(job, trainer, notes), trainer.engine
        with torch.compiler.set_stance("fail_on_recompile"):
            for engine.micro_batch_tokens in (21, 200):
                engine.forward_backward(engine.share(job.data.train).batches, 1)
    assert trainer.recipe.train.compile is True
    assert_plain(step, saved("llama"), rows, limit=0.05)
