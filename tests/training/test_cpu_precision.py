"""`precision: auto` on a CPU. The instructions and the times are given, so no result depends on this machine."""

import json
import os
import shlex
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import pytest
import torch

from tests.parallel.test_gradients import METHODS
from tests.stages.test_rounded_start import shrink
from tests.support import live, plain, stages, tiny
from tests.support.ranks import on_ranks
from truetune.checkpoint.folder import require_run
from truetune.checkpoint.run import Run
from truetune.errors import BadInput
from truetune.model import structure
from truetune.parallel.mesh import Mesh, join, world
from truetune.rehearsal.stages import on_each_rank
from truetune.training import cpu_precision, memory_plan, step_timing
from truetune.training.forecast import forecast
from truetune.training.job import how_to_go_on_in_fp32, prepare_job

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TRUETUNE_CHECK_ANEW", raising=False)


@contextmanager
def machine(speedup=2.0, has_bf16=True, **limits):
    """Pretend to be such a CPU, on which even a tiny run is worth timing. Yield the mock that gives the times."""
    with ExitStack() as stack:
        limits = {"_LEAST_PARAMETERS": 0, "_LEAST_FLOPS": 0, "_LEAST_STEP_MULTIPLE": 0} | limits
        stack.enter_context(mock.patch.multiple(cpu_precision, **limits))
        stack.enter_context(mock.patch.object(cpu_precision, "bf16_instructions", lambda: ["amx_bf16"] * has_bf16))
        yield stack.enter_context(mock.patch.object(step_timing, "step_seconds", return_value=[speedup, 1.0]))


def automatic(model, data, **keys):
    return live.recipe(model, data, **{"model__precision": "auto"} | keys)


def decide(recipe):
    """Return a new run's precision, and the notes."""
    terminal = live.Notes()
    job = prepare_job(recipe, CPU, live.Notes())
    with join(recipe.parallel, CPU) as mesh:
        chosen = cpu_precision.faster_job(job, recipe, mesh, terminal)
    assert chosen.run.path == job.run.path
    return chosen.recipe.model.precision, terminal.notes


@pytest.mark.parametrize(("speedup", "expected"), [(1.29, "fp32"), (1.3, "bf16")])
def test_bf16_must_be_clearly_faster_and_is_timed_once(saved, tokens, speedup, expected):
    with machine(speedup) as timing:
        precision, notes = decide(automatic(saved("llama"), tokens))
        assert precision == expected
        assert [note for note in notes if f"{speedup:.2f} times as fast" in note] == notes != []
        timing.return_value = [1.0, 1.0] if expected == "bf16" else [9.0, 1.0]
        assert decide(automatic(saved("llama"), tokens))[0] == expected
        assert timing.call_count == 1


def test_only_settings_that_change_the_work_of_a_step_are_timed_again(saved, tokens):
    same_work = {"seed": 5, "lora__alpha": 3, "optimizer__lr": 0.1, "parallel__timeout_seconds": 77}
    same_work |= {"train__micro_batch_tokens": 64, "train__activation_checkpointing": True, "train__steps": 7}
    with machine() as timing:
        for keys, timings in [({}, 1), (same_work, 1), ({"lora__rank": 2}, 2), ({"train__batch_size": 1}, 3)]:
            decide(automatic(saved("llama"), tokens, **{"lora__rank": 4} | keys))
            assert timing.call_count == timings


@pytest.mark.parametrize("limit", ["has_bf16", "_LEAST_PARAMETERS", "_LEAST_FLOPS", "_LEAST_STEP_MULTIPLE", "given"])
def test_nothing_is_timed_where_it_cannot_pay(saved, tokens, limit):
    real = {"has_bf16": False} if limit == "has_bf16" else {}
    if limit.startswith("_"):
        real = {limit: getattr(cpu_precision, limit)}
    keys = {"model__precision": "fp32"} if limit == "given" else {}
    with machine(**real) as timing:
        assert decide(automatic(saved("llama"), tokens, **keys)) == ("fp32", [])
    timing.assert_not_called()


def test_the_instructions_are_torchs_own_names():
    capabilities = getattr(torch.cpu, "get_capabilities", dict)()
    if capabilities.get("architecture") != "x86_64":
        pytest.skip("needs an x86 CPU, and a torch that lists its instructions")
    assert {"avx512_bf16", "amx_bf16"} <= capabilities.keys()
    with mock.patch.object(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True, "amx_bf16": False}):
        assert cpu_precision.bf16_instructions.__wrapped__() == ("avx512_bf16",)


def test_a_model_that_fails_in_the_timing_stays_in_fp32(saved, tokens):
    with machine() as timing:
        timing.side_effect = RuntimeError("no such kernel")
        precision, (note,) = decide(automatic(saved("llama"), tokens))
        assert precision == "fp32"
        assert "no such kernel" in note
        timing.side_effect = None
        assert decide(automatic(saved("llama"), tokens))[0] == "bf16"


def test_a_timing_that_would_not_fit_into_memory_is_not_begun(saved, tokens):
    job = prepare_job(automatic(saved("llama"), tokens), CPU, live.Notes())
    one_model = 16 * job.spec.base.num_parameters()
    with mock.patch.object(step_timing.host, "free_memory", lambda: one_model), pytest.raises(MemoryError, match="GB"):
        step_timing.step_seconds(job.spec, *step_timing.samples_to_time(job, 1), ["fp32", "bf16"])


def test_it_stays_in_fp32_if_only_that_fits(saved, tokens):
    planned_bytes = memory_plan.planned_bytes

    def with_large_copies(job, mesh, available):
        return planned_bytes(job, mesh, available) + available * (job.spec.dtype == torch.bfloat16)

    with machine(), mock.patch.object(memory_plan, "planned_bytes", with_large_copies):
        precision, (note,) = decide(automatic(saved("llama"), tokens))
    assert precision == "fp32"
    assert "memory" in note


def test_a_later_stage_stays_in_fp32_instead_of_being_refused(saved, tokens, tmp_path):
    stages.peft_adapter(saved("llama", torch.bfloat16), tmp_path / "adapter")
    shrink(tmp_path / "adapter")
    with machine():
        precision, (note,) = decide(automatic("adapter", tokens, lora__rank=4))
    assert precision == "fp32"
    assert "earlier training" in note


def decide_on_unlike_ranks(recipe, cache):
    """Only rank 0 finds bf16 faster. In the first decision, rank 1 also lacks the instructions."""
    os.environ.update(TRUETUNE_CACHE=cache, TRUETUNE_CHECK_ANEW="0")  # A rank has the variables of its fork server.
    is_first = world()[0] == 0
    job = prepare_job(recipe, CPU, live.Notes())
    found = []
    with join(recipe.parallel, CPU) as mesh:
        for has_bf16 in (is_first, True):
            with machine(2.0 if is_first else 0.5, has_bf16):
                found.append(cpu_precision.faster_job(job, recipe, mesh, live.Notes()).recipe.model.precision)
    return found


@pytest.mark.slow
def test_all_ranks_decide_alike(saved, tokens, tmp_path):
    recipe = automatic(saved("llama"), tokens)
    assert on_ranks(2, decide_on_unlike_ranks, recipe, str(tmp_path / "cache")) == [["fp32", "bf16"]] * 2
    with machine(0.5) as timing:  # One rank takes the timing of two.
        assert decide(recipe)[0] == "bf16"
    timing.assert_not_called()


@pytest.mark.cases(usual=["bf16"], slow=["fp32"])
@pytest.mark.parametrize("began_in", ["bf16", "fp32"])
def test_a_resumed_run_keeps_its_precision_and_its_folder(saved, tokens, began_in, capsys):
    recipe = automatic(saved("llama"), tokens, train__steps=2, train__batch_size=3)
    folder = prepare_job(recipe, CPU, live.Notes()).run.path
    with machine(has_bf16=began_in == "bf16"):
        live.train_until(recipe, 1)
    assert require_run(Run(folder)).recipe.model.precision == began_in
    assert forecast(recipe, 1, "cpu", live.Notes())["precision"] == began_in
    with machine(has_bf16=began_in != "bf16") as timing:
        run = live.train(recipe)
    timing.assert_not_called()
    assert run.path == folder
    assert require_run(run).recipe.model.precision == began_in
    assert [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert ("This run keeps bf16" in "".join(capsys.readouterr())) == (began_in == "bf16")


def test_a_plan_keeps_bf16_only_for_a_run_with_steps_left(saved, tokens):
    def recipe(steps):
        return automatic(saved("llama"), tokens, output="run", train__steps=steps, train__batch_size=3)

    with machine():
        live.train(recipe(1))
    assert forecast(recipe(1), 1, "t4", live.Notes())["precision"] == "fp16"
    assert forecast(recipe(2), 1, "cpu", live.Notes())["precision"] == "bf16"
    with pytest.raises(BadInput, match=r"has begun in bf16 .* no bf16\. Set model\.precision to fp16 or fp32"):
        forecast(recipe(2), 1, "t4", live.Notes())


def test_the_advice_to_go_on_in_fp32_resumes_a_run_in_its_default_folder(saved, tokens, capsys):
    keys = {"train__steps": 2, "train__batch_size": 3}
    recipe = automatic(saved("llama"), tokens, **keys)
    assert recipe.output is None
    with machine():
        live.train_until(recipe, 1)
    *_, flag, output = shlex.split(how_to_go_on_in_fp32(prepare_job(recipe, CPU, live.Notes())).split("`")[1])
    assert flag == "--output"
    for given, first_step in [({"output": output}, 2), ({}, 1)]:
        capsys.readouterr()
        live.train(automatic(saved("llama"), tokens, model__precision="fp32", **keys, **given), accept_changes=True)
        said = " ".join("".join(capsys.readouterr()).split())
        assert ("step 1/2" in said) == ("--accept-changes has no effect" in said) == (first_step == 1)


@pytest.mark.long
def test_a_rehearsal_chooses_as_the_run_would(saved, tokens, tmp_path):
    with machine(), live.verifier_in_process():
        findings = on_each_rank(automatic(saved("llama"), tokens, train__batch_size=2), tmp_path / "scratch")
    assert findings.checkpoint.manifest.recipe.model.precision == "bf16"
    assert [row.passed for row in (findings.gradients, findings.reload, findings.resume)] == [True] * 3


@pytest.mark.gpu
def test_a_gpu_is_not_timed(saved, tokens):
    recipe = automatic(saved("llama"), tokens)
    job = prepare_job(recipe, torch.device("cuda"), live.Notes())
    with machine() as timing:
        assert cpu_precision.faster_job(job, recipe, Mesh(torch.device("cuda")), live.Notes()) is job
    timing.assert_not_called()


KEYS = METHODS | {"qlora": {"lora__rank": 4, "model__quantize": "nf4"}}


@pytest.mark.cases(usual=["llama-full"], slow=["llama-qlora", "mixtral-lora"])
@pytest.mark.parametrize("method", KEYS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral", "lfm2"])
def test_the_scale_model_trains_in_both_precisions(saved, tokens, kind, method):
    depth = {} if kind == "lfm2" else {"num_hidden_layers": 4}
    job = prepare_job(automatic(saved(kind, **depth), tokens, **KEYS[method]), CPU, live.Notes())
    small, whole = step_timing.scale_model(job.spec).base, job.spec.base
    if depth:
        assert [len(structure.blocks(model)) for model in (small, whole)] == [2, 4]
        assert len(small.get_output_embeddings().weight) == -(-len(whole.get_output_embeddings().weight) // 2)

    with mock.patch.object(step_timing, "TOKENS", 50):
        samples, step_tokens = step_timing.samples_to_time(job, 1)
    assert 49 <= sum(map(len, samples)) <= 50 < step_tokens
    norms = []
    gradient_norm = step_timing.Engine.gradient_norm
    state = torch.get_rng_state()
    with (
        mock.patch.object(step_timing, "time", mock.Mock(perf_counter=count().__next__)),
        mock.patch.object(step_timing.Engine, "gradient_norm", lambda self: norms.append(gradient_norm(self).item())),
    ):
        seconds = step_timing.step_seconds(job.spec, samples, step_tokens, ["fp32", "bf16"])
    assert seconds == pytest.approx([step_tokens / sum(map(len, samples)) + 1] * 2)  # the passes, and one update
    assert norms[1] != norms[0] > 0
    assert norms[1] == pytest.approx(norms[0], rel=0.1)
    assert torch.get_rng_state().equal(state)


@pytest.mark.cases(usual=["full"], slow=["lora"])
@pytest.mark.parametrize("method", METHODS)
def test_bf16_is_as_close_to_the_plain_loop_as_stock_bf16(saved, tmp_path, method):
    rows = tiny.token_rows([23, 47, 9, 31, 14, 28])
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    folder = saved("llama", torch.bfloat16)
    keys = {"model__precision": "bf16", "train__micro_batch_tokens": 50, **METHODS[method]}
    step = live.first_step(live.recipe(folder, data, **keys))
    assert step.micro_batches > 1
    exact, rounded = plain.load(folder, step.adapters), plain.load(folder, step.adapters).bfloat16()
    assert step.loss == pytest.approx(plain.loss(exact, rows), rel=1e-2)
    plain.loss(rounded, rows)
    expected = plain.gradients(exact)
    noise = plain.relative_errors({name: value.float() for name, value in plain.gradients(rounded).items()}, expected)
    errors = plain.relative_errors(step.gradients, expected)
    assert {name: error for name, error in errors.items() if not 0 < error <= 3 * noise[name]} == {}
