"""A step on a GPU takes the kernel that it should, and gives the reference loop's gradients."""

import importlib.util

import pytest
import torch

from tests.parallel.test_gradients import METHODS, assert_plain
from tests.support import live, plain, tiny
from truetune.model.forward.kernels.choice import FLASH3, FLEX, VARLEN

pytestmark = pytest.mark.gpu


def has_flash():
    return torch.cuda.get_device_capability() >= (8, 0)


def fastest(kernel):
    """Return the kernel that replaces `kernel` for a 16-bit layer without sinks, if FlashAttention 3 is installed."""
    is_installed = importlib.util.find_spec("flash_attn_interface") is not None
    return FLASH3 if is_installed and torch.cuda.get_device_capability() == (9, 0) else kernel


def has_grouped_kernel():
    return torch.cuda.get_device_capability()[0] in (9, 10)


@pytest.fixture
def rows():
    return tiny.related_rows([23, 2, 47, 9, 31, 14, 5])


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("llama", "lora"),
        ("mistral", "full"),  # a window
        ("gemma2", "lora"),  # soft caps
        ("gpt_oss", "full"),  # sinks
        ("llama4_text", "full"),  # chunks
        ("deepseek_v3", "full"),  # unequal head sizes
        ("mixtral", "full"),
    ],
)
def test_fp32_gradients_with_shared_prompts_are_the_reference_loops(saved, tokens, rows, kind, method):
    step = live.first_step(live.recipe(saved(kind), tokens, **METHODS[method]))
    assert (step.kernels, step.notes, step.shared_tokens > 0) == ({FLEX}, [], True)
    assert_plain(step, saved(kind), rows)


@pytest.mark.parametrize(("kind", "keys"), [("lfm2", {}), ("gemma2", {"data__packing": False})])
def test_a_padded_batch_gets_our_kernels_too(saved, tmp_path, kind, keys):
    rows = tiny.token_rows([30, 28, 31, 9])
    step = live.first_step(live.recipe(saved(kind), tiny.write_jsonl(tmp_path / "d.jsonl", rows), **keys))
    assert (step.paths.batching, step.kernels, step.micro_batches) == ("padded", {FLEX}, 2)
    assert_plain(step, saved(kind), rows)


@pytest.mark.parametrize(
    ("kind", "method", "kernel"),
    [("llama", "full", VARLEN), ("mistral", "lora", VARLEN), ("phi", "full", VARLEN), ("gemma2", "full", FLEX)],
)
@pytest.mark.t4
def test_bf16_gradients_agree_to_their_own_rounding(saved, tokens, rows, kind, method, kernel):
    keys = {"model__precision": "bf16", "train__activation_checkpointing": True, **METHODS[method]}
    step = live.first_step(live.recipe(saved(kind), tokens, **keys))
    if has_flash():
        assert (step.kernels, step.notes) == ({fastest(kernel)}, [])
    model = plain.load(saved(kind), step.adapters)
    assert step.loss == pytest.approx(plain.loss(model, rows), rel=0.05)
    assert max(plain.floored_errors(step.gradients, plain.gradients(model)).values()) < 0.05


@pytest.mark.parametrize(("longest", "kernels"), [(10, {VARLEN}), (30, {VARLEN, FLEX})])
def test_chunks_take_flex_attention_only_where_the_data_reaches_them(saved, tmp_path, longest, kernels):
    if not has_flash():
        pytest.skip("this card has no flash attention")
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.token_rows([5, longest]))
    step = live.first_step(live.recipe(saved("llama4_text"), data, model__precision="bf16"))
    assert step.kernels == {fastest(VARLEN) if kernel == VARLEN else kernel for kernel in kernels}


def test_adapters_on_experts_get_the_reference_loops_gradients(saved, tokens, rows):
    with live.assembled(live.recipe(saved("gpt_oss"), tokens, lora__rank=4)) as (job, trainer, notes):
        step = live.step_of(job, trainer, notes)
    model = plain.adapted(plain.load(saved("gpt_oss")), trainer.adapter_config, step.adapters)
    assert step.loss == pytest.approx(plain.loss(model, rows), rel=1e-4)
    assert any("experts" in name for name in step.gradients)
    assert max(plain.relative_errors(step.gradients, plain.gradients(model)).values()) < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
@pytest.mark.t4
@pytest.mark.rtx4090
def test_a_pass_waits_for_the_device_only_to_read_the_experts_rows(saved, tokens, kind, method, request):
    recipe = live.recipe(saved(kind), tokens, model__precision="auto", **METHODS[method])
    with live.assembled(recipe) as (job, trainer, _):
        engine = trainer.engine
        (batch,) = engine.batcher.rank_batches(job.data.train).batches
        if kind == "mixtral" and not has_grouped_kernel():
            simulator = request.getfixturevalue("simulator")
            before = simulator.syncs
            engine.forward_backward([batch], 1)
            assert simulator.syncs - before == job.spec.base.config.num_hidden_layers
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.forward_backward([batch], 1)
            with pytest.raises(RuntimeError, match="synchronizing"):  # so a wait would have been noticed
                engine.gradient_norm().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert batch.segments.keys is not None


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2"])
@pytest.mark.rtx4090
def test_launches_do_not_grow_with_the_samples_in_a_row(saved, tmp_path, simulator, kind):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.token_rows([12] * 20))
    folder = saved(kind, **{"gpt2": {"attn_pdrop": 0.1}, "gpt_oss": {"num_experts_per_tok": 3}}.get(kind, {}))
    with live.assembled(live.recipe(folder, data, model__precision="auto")) as (job, trainer, _):
        launches = []
        for samples in (4, 4, 20):  # the first pass also makes the gradients
            batches = trainer.engine.batcher.rank_batches(job.data.train.select(list(range(samples)))).batches
            before = simulator.launches
            trainer.engine.forward_backward(batches, 1)
            launches.append(simulator.launches - before)
    assert launches[1] == launches[2]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"lora__rank": 4}),
        pytest.param(
            "llama", {"model__keep_fp32": ["q_proj"], "model__precision": "bf16"}, id="casts", marks=pytest.mark.slow
        ),
        pytest.param("gpt_oss", {"model__precision": "bf16"}, id="fp32-sinks", marks=pytest.mark.long),
    ],
)
def test_compiled_blocks_serve_every_length(saved, tokens, rows, kind, keys):
    keys = {"model__precision": "auto", "train__compile": True, "train__micro_batch_tokens": 30} | keys
    folder = saved(kind, num_experts_per_tok=3) if kind == "gpt_oss" else saved(kind)  # so that no routing can tip
    torch.compiler.reset()
    with live.assembled(live.recipe(folder, tokens, **keys)) as (job, trainer, notes):
        step = live.step_of(job, trainer, notes)
        engine = trainer.engine
        with torch.compiler.set_stance("fail_on_recompile"):
            for engine.batcher.micro_batch_tokens in (21, 200):
                engine.forward_backward(engine.batcher.rank_batches(job.data.train).batches, 1)
    assert (trainer.recipe.train.compile, [note for note in notes if "Compil" in note]) == (True, [])
    assert_plain(step, folder, rows, limit=0.05)
