"""No check is what kills a run, and a run that is short of GPU memory saves some and goes on."""

import pytest
import torch

from tests.parallel.test_gradients import assert_plain
from tests.support import live, tiny
from tests.support.attention import peak_during
from tests.support.files import figures
from truetune import Run, RunFailed
from truetune.checkpoint import manifest
from truetune.model.checks import lazy_upcast
from truetune.model.checks.fast_paths import FastPathChecks
from truetune.model.checks.reference_model import ReferenceModel
from truetune.model.noise import noisy
from truetune.parallel.engine import Engine
from truetune.private import torch as private_torch
from truetune.rehearsal import truncated_model
from truetune.standalone import loading, stock_attention
from truetune.training import compiling, export_loss, loop, memory, saving
from truetune.verification import recording

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")  # a real request would first fill a card that others share


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_the_reference_pass_builds_no_matrix_of_scores(saved, tmp_path, monkeypatch, kind):
    """Llama's own attention is SDPA with grouped heads, and that of gpt-oss is eager."""
    monkeypatch.setattr(stock_attention, "MAX_SCORES", 1 << 18)
    folder = saved(kind, max_position_embeddings=1024, num_attention_heads=20, intermediate_size=8)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.token_rows([1000]))
    with live.assembled(live.recipe(folder, data)) as (job, trainer, _):
        seen = recording.record_outputs(trainer.engine, trainer.reference_model, job.data.train)
        checks = []
        peak = peak_during(
            lambda: checks.append(recording.check_training(seen, trainer.reference_model, torch.float32))
        )
    assert checks[0].passed
    assert peak < 20 * 1000**2 * 4 / 2


def test_the_reference_pass_holds_no_fp32_copy_of_the_embedding(saved, tokens, monkeypatch):
    monkeypatch.setattr(lazy_upcast, "PART_ELEMENTS", 1 << 16)
    folder = saved("qwen3", torch.bfloat16, vocab_size=10_000, hidden_size=256)
    with live.assembled(live.recipe(folder, tokens, model__precision="bf16", lora__rank=4)) as (job, trainer, _):
        inputs = recording.record_outputs(trainer.engine, trainer.reference_model, job.data.train).inputs[1:]
        assert peak_during(lambda: recording.logits_of(trainer.reference_model, inputs)) < 10_000 * 256 * 4 / 2


def test_the_exports_validation_loss_builds_no_full_logits(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(export_loss.CHUNK_LOGITS, "cuda", 1 << 19)
    folder = saved("llama", max_position_embeddings=256, vocab_size=10_000)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.token_rows([250]))
    with live.assembled(live.recipe(folder, data, data__validation=str(data))) as (job, trainer, _):
        dtypes = {"lm_head.weight": torch.float16}
        peak = peak_during(lambda: export_loss.export_loss(job, trainer.engine, 1, trainer.reference_model, dtypes))
        assert peak < int(job.data.validation.targets.sum()) * 10_000 * 4


def test_measuring_the_noise_keeps_nothing_for_the_backward_pass(saved, tokens):
    with live.assembled(live.recipe(saved("llama", num_hidden_layers=12), tokens)) as (job, trainer, _):
        engine = trainer.engine
        batches = engine.batcher.rank_batches(job.data.train).batches
        plain = [peak_during(lambda: engine.forward_backward(batches, 1)) for _ in range(2)][-1]
        with noisy(engine.sharded_model, torch.float32, GPU):
            assert peak_during(lambda: engine.forward_backward(batches, 1)) < 1.1 * plain


def test_a_shortage_in_the_check_before_compiling_switches_only_that_off(saved, tokens, rows, monkeypatch):
    monkeypatch.setattr(compiling, "noisy", run_out)
    step = live.first_step(live.recipe(saved("llama"), tokens, train__compile=True, lora__rank=4))
    assert step.notes == ["Compilation is off: the GPU has no room for it."]
    assert_plain(step, saved("llama"), rows)


def test_a_shortage_in_a_fast_path_check_switches_only_its_path_off(saved, tokens, rows, monkeypatch):
    check = FastPathChecks._check_batching
    monkeypatch.setattr(FastPathChecks, "_check_batching", lambda *args: run_out() if args[1].packed else check(*args))
    step = live.first_step(live.recipe(saved("llama"), tokens))
    assert (step.paths.batching, step.notes[0].endswith("the GPU has no room to check it.")) == ("padded", True)
    assert_plain(step, saved("llama"), rows)


def test_a_pass_that_runs_out_between_merged_products_leaves_no_activation_behind(saved, tokens):
    """Qwen 3 normalises its queries before it computes its keys."""
    with live.assembled(live.recipe(saved("qwen3"), tokens, lora__rank=4)) as (job, trainer, _):
        engine = trainer.engine
        *_, last_norm = (module for name, module in engine.sharded_model.named_modules() if name.endswith("q_norm"))
        allocated = []

        def run_out_once(*_):
            if len(allocated) == 1:
                run_out()

        def work():
            allocated.append(torch.cuda.memory_allocated())
            engine.forward_backward(engine.batcher.rank_batches(job.data.train).batches, 1)

        last_norm.register_forward_hook(run_out_once)
        memory.release()
        trainer.oom_recovery.run(work)
    first, repeated = allocated
    assert repeated <= first


@pytest.fixture
def recipe(saved, tokens):
    def make(output="out", **keys):
        keys = {"train__steps": 3, "optimizer__lr": 0.01, "data__validation": str(tokens)} | keys
        return live.recipe(saved("llama"), tokens, output=output, **keys)

    return make


def test_a_step_that_runs_out_is_repeated_in_smaller_pieces(recipe, monkeypatch, capsys):
    roomy = live.train(recipe("roomy"))
    run = Engine._run_in_turn

    def tight(engine, batches, goal):
        found = run(engine, batches, goal)  # so that there are gradients to forget
        if engine.mesh.activity.step >= 2 and max(batch.input_ids.numel() for batch in batches) > 50:
            run_out()
        return found

    monkeypatch.setattr(Engine, "_run_in_turn", tight)
    assert figures(live.train(recipe())) == [pytest.approx(line, rel=1e-4) for line in figures(roomy)]
    output = capsys.readouterr().out
    # That is half of the 124 tokens that failed. Half of the budget would have changed nothing.
    assert "The GPU ran out of memory, so micro-batches hold up to 62 tokens from here on." in output


def test_settings_that_the_user_chose_are_kept_and_the_failure_says_what_to_try(recipe, monkeypatch):
    take_step = loop.take_step

    def tight(*args):
        monkeypatch.setattr(Engine, "_run_in_turn", run_out)
        return take_step(*args)

    monkeypatch.setattr(loop, "take_step", tight)
    with pytest.raises(
        RunFailed, match=r"ran out of memory. Each of these fits, .*\n  --train.micro_batch_tokens \d\d "
    ):
        live.train(recipe(train__micro_batch_tokens=200, train__activation_checkpointing=False))


def test_reference_passes_without_room_run_on_the_cpu_and_the_run_ends_verified(recipe, monkeypatch, capsys):
    take_step = loop.take_step
    running = ReferenceModel.running

    def tight(*args):
        monkeypatch.setattr(
            ReferenceModel, "running", lambda own, *a: running(own, *a) if own.device != GPU else run_out()
        )
        return take_step(*args)

    monkeypatch.setattr(loop, "take_step", tight)
    live.train(recipe(checkpoint__every=2, lora__rank=4))
    output = capsys.readouterr().out
    assert (output.count("so that runs on the CPU"), "Verified" in output) == (3, True)


def test_a_checkpoint_whose_check_has_no_room_is_saved_and_training_goes_on(recipe, monkeypatch, capsys):
    own_pass = saving.record_training_losses

    def tight(engine, data):
        return run_out() if engine.mesh.activity.step == 2 else own_pass(engine, data)

    monkeypatch.setattr(saving, "record_training_losses", tight)
    live.train(recipe(checkpoint__every=2))
    assert "Step 2 is saved unchecked" in capsys.readouterr().out
    assert [manifest.read(Run("out"), step).is_checked for step in (2, 3)] == [False, True]


def test_start_up_checks_without_any_room_run_on_the_cpu(saved, tokens, rows, monkeypatch):
    running = ReferenceModel.running
    monkeypatch.setattr(ReferenceModel, "running", lambda own, *a: running(own, *a) if own.device != GPU else run_out())
    step = live.first_step(live.recipe(saved("llama"), tokens))
    assert (step.paths.shared, len(step.notes), "runs on the CPU" in step.notes[0]) == (True, 1, True)
    assert_plain(step, saved("llama"), rows)


def test_evaluation_copies_no_expert_for_each_token(saved, tokens):
    with live.assembled(live.recipe(saved("mixtral", intermediate_size=512), tokens)) as (job, trainer, _):
        engine = trainer.engine
        batches = engine.batcher.rank_batches(job.data.train).batches
        training = [peak_during(lambda: engine.forward_backward(batches, 1)) for _ in range(2)][-1]
        assert peak_during(lambda: engine.total_loss(batches)) < training


def test_plans_count_only_the_memory_that_is_free(simulator):
    whole = memory.available(GPU)
    most = truncated_model.room(GPU)
    simulator.capacity -= whole - 10**9
    assert memory.available(GPU) == 10**9
    assert truncated_model.room(GPU) < min(most, 10**9 / 12)


@pytest.mark.parametrize("room", [0, 100_000])
def test_the_verifier_keeps_to_the_room_that_training_had(recipe, monkeypatch, room):
    placement = loading.placement
    chosen = []
    monkeypatch.setattr("truetune.estimate.checks.verifier_room", lambda *_: room)
    monkeypatch.setattr("truetune.standalone.verifier.placement", lambda *a: chosen.append(placement(*a)) or chosen[-1])
    live.train(recipe(lora__rank=4))
    assert chosen[0]["max_memory"][0] == room
    assert live.invoke("verify", "out")[0] == 0
    assert chosen[1] == {"device_map": {"": 0}}  # a later check may be on a larger card


@pytest.mark.parametrize(("own", "expected"), [(None, ["expandable_segments:True"]), ("max_split_size_mb:512", [])])
def test_segments_expand_unless_the_user_has_set_the_allocator(monkeypatch, own, expected):
    applied = []
    configure = private_torch.configure_allocator
    monkeypatch.setattr(private_torch, "configure_allocator", lambda text: applied.append(text) or configure(text))
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
    memory.expand_segments(GPU)
    assert applied[:1] == expected
