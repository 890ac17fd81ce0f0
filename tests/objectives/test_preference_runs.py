"""Preference runs: their first loss, their passes, their steps against the reference loop, and their resumes."""

import math
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.support import live, plain, plain_preference, preference
from tests.support.files import figures, flip_a_bit, weight_bytes, weights
from tests.support.ranks import on_ranks
from truetune import BadInput, Stopped
from truetune.checkpoint.run import REFERENCE_LOGPROBS
from truetune.objectives.reference import ReferenceLogprobs
from truetune.training import loop, reference_pass

METHODS = {"full": {"optimizer__lr": 1e-3}, "lora": {"lora__rank": 4, "optimizer__lr": 0.01}}
FIRST_LOSSES = {"dpo": math.log(2), "ipo": 25, "kto": 0.5}
OTHER_KEYS = ("step", "grad_norm", "lr", "tokens", "target_tokens", "flops")


@pytest.fixture
def recipe(saved, tmp_path):
    """Return a recipe factory. An epoch has three steps, of which the last is short."""

    def make(name="dpo", output="out", rows=None, model=None, **keys):
        defaults = {
            "data__validation": str(preference.write(tmp_path, preference.rows_for(name, seed=1), "held.jsonl")),
            "train__steps": 5,
            "train__batch_size": 3 if name == "kto" else 2,
            "optimizer": {"eps": 1e-4, "schedule": "constant", "warmup_steps": 0},
        }
        path = preference.write(tmp_path, rows or preference.rows_for(name))
        keys = {"objective__name": name, "output": str(tmp_path / output), **defaults, **keys}
        return live.recipe(model or saved("llama"), path, **keys)

    return make


def assert_first_losses(line, name):
    """Assert that the policy's log-probabilities equal the reference's exactly, in step 1 and the validation before."""
    for prefix in ("", "validation_"):
        assert line[f"{prefix}loss"] == pytest.approx(FIRST_LOSSES[name], rel=1e-12)
        assert (line[f"{prefix}chosen_reward"], line[f"{prefix}rejected_reward"]) == (0, 0)
    assert line["grad_norm"] > 0


@pytest.mark.cases(usual=["dpo-bf16-*", "dpo-fp32-lora"], slow=["kto-bf16-lora", "dpo-fp32-full"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", FIRST_LOSSES)
def test_the_first_loss_is_exact_in_every_precision(recipe, name, precision, method):
    keys = {"model__precision": precision, "train__batch_size": 5, "train__micro_batch_tokens": 70, **METHODS[method]}
    assert_first_losses(live.first_line(recipe(name, **keys)), name)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_the_first_loss_is_exact_on_a_gpu(recipe, method):
    assert_first_losses(live.first_line(recipe(model__precision="bf16", **METHODS[method])), "dpo")


@pytest.mark.cases(slow=["data"])
@pytest.mark.parametrize("axis", ["data", "tensor", "pipeline", "context"])
def test_the_first_loss_is_exact_on_two_ranks(recipe, axis):
    keys = {"model__precision": "bf16", "train__batch_size": 5, "train__micro_batch_tokens": 70}
    keys |= {} if axis == "data" else {f"parallel__{axis}": 2}
    assert_first_losses(on_ranks(2, live.first_line, recipe(**keys))[0], "dpo")


def embedded_tokens(job, trainer):
    """Take step 1, and return how many tokens went into the model without gradients and with them."""
    counts = {False: 0, True: 0}

    def count(_, inputs):
        counts[torch.is_grad_enabled()] += inputs[0].numel()

    with trainer.engine.sharded_model.model.get_input_embeddings().register_forward_pre_hook(count):
        loop.take_step(job, trainer, 1)
    return counts[False], counts[True]


def test_a_pair_that_fits_takes_one_pass_in_which_its_prompt_occurs_once(recipe):
    answers = preference.answers(preference.pairs())
    with live.prepared(recipe(train__batch_size=5)) as (job, trainer):
        without_gradients, with_gradients = embedded_tokens(job, trainer)
        assert without_gradients == 0
        targets = sum(len(answer.targets) for answer in answers)
        assert targets < with_gradients <= targets + sum(len(answer.prompt) for answer in answers[::2])

        trainer.engine.batcher.micro_batch_tokens = 85  # too few for the fourth pair alone
        without_gradients, _ = embedded_tokens(job, trainer)
        assert 0 < without_gradients <= sum(len(answer.prompt + answer.targets) for answer in answers[6:8])


def objective_metrics(line):
    return {key: value for key, value in line.items() if key not in OTHER_KEYS}


def plain_validation(policy, reference, name, max_length=None):
    with torch.no_grad():
        answers = preference.answers(preference.rows_for(name, seed=1))
        line = plain_preference.step(policy, reference, answers, name, max_length)
    return {f"validation_{key}": value for key, value in line.items()}


@pytest.mark.cases(usual=["kto"], slow=["dpo", "orpo"])
@pytest.mark.parametrize("name", plain_preference.DEFAULTS)
def test_a_whole_run_is_the_reference_loops(recipe, saved, name):
    """KTO's steps have three desirable rows, three mixed ones, and one. Some of its mismatched samples are cut."""
    rows = preference.pairs()
    if name == "kto":
        rows = preference.labelled([True, True, True, True, False, False, False])
        rows.insert(1, rows.pop(3))  # the longest answer comes just before the longest prompt
    limit = 71
    keys = {"data__shuffle": False, "data__max_length": limit, "optimizer__clip_norm": 1.0, **METHODS["full"]}
    run = live.train(recipe(name, rows=rows, optimizer__weight_decay=0.0, **keys))

    policy, reference = plain.load(saved("llama")), plain.load(saved("llama"))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, eps=1e-4, weight_decay=0)
    size = 3 if name == "kto" else 2
    expected = [plain_validation(policy, reference, name, limit)]
    for number in (0, 1, 2, 0, 1):
        answers = preference.answers(rows[size * number :][:size])
        expected.append(plain_preference.step(policy, reference, answers, name, limit))
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    expected[-1] |= plain_validation(policy, reference, name, limit)
    assert list(map(objective_metrics, figures(run))) == [pytest.approx(line, rel=1e-4, abs=1e-4) for line in expected]
    exported = dict(plain.load(run.export).named_parameters())
    assert max(plain.relative_errors(exported, dict(policy.named_parameters())).values()) < 1e-4
    if name == "kto":
        first = preference.answers(rows[:3])
        assert plain_preference.mismatched(first, limit) != plain_preference.mismatched(first)
        assert expected[4]["kl"] > 0.1


@contextmanager
def computed_references():
    """Yield a list that collects the samples whose reference log-probabilities are computed."""
    computed = []
    add = ReferenceLogprobs.add

    def watched(self, samples, logprobs):
        computed.extend(samples)
        add(self, samples, logprobs)

    with mock.patch.object(ReferenceLogprobs, "add", watched):
        yield computed


def assert_identical(resumed, whole):
    assert figures(resumed) == figures(whole)
    assert weight_bytes(resumed.export) == weight_bytes(whole.export)


@pytest.mark.cases(slow=["kto-full", "dpo-lora"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_resumed_run_is_bit_identical_and_keeps_its_reference(recipe, saved, tmp_path, name, method):
    """When the stored values are lost, the checkpoint's trained weights must not become the reference."""
    broken = recipe(name, **METHODS[method])
    live.train_until(broken, 1)
    (tmp_path / "out" / REFERENCE_LOGPROBS).unlink()
    with computed_references() as computed:
        live.train_until(broken, 2)
        assert computed
        computed.clear()
        with mock.patch.object(reference_pass, "_samples_of", side_effect=AssertionError("It read every step.")):
            resumed = live.train(broken)
        assert not computed
    assert_identical(resumed, live.train(recipe(name, "whole", **METHODS[method])))

    expected = plain_validation(plain.load(resumed.export), plain.load(saved("llama")), name)
    assert abs(expected["validation_reward_margin"]) > 0.01
    assert {key: resumed.metrics[-1][key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=2e-5)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.cases(slow=["flip_a_bit"])
@pytest.mark.parametrize("damage", [flip_a_bit, cut_short])
def test_damaged_reference_values_are_computed_again(recipe, tmp_path, damage, capsys):
    path = tmp_path / "out" / REFERENCE_LOGPROBS
    live.train_until(recipe(**METHODS["full"]), 1)
    intact = path.read_bytes()
    damage(path)
    live.train_until(recipe(**METHODS["full"]), 2)
    assert "is damaged, so the reference" in " ".join("".join(capsys.readouterr()).split())
    assert path.read_bytes() == intact


@pytest.mark.slow
def test_a_stop_during_the_reference_pass_loses_none_of_it(recipe):
    add = ReferenceLogprobs.add

    def signalled(self, samples, logprobs):
        add(self, samples, logprobs)
        if len(self) == 2 * 4:  # after the pairs of two steps
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(ReferenceLogprobs, "add", signalled), pytest.raises(Stopped, match="so far are saved"):
        live.train(recipe(**METHODS["full"]))
    with computed_references() as computed:
        resumed = live.train(recipe(**METHODS["full"]))
    assert len(computed) == 2 * (5 - 2 + 5)  # the training pairs but those of step 2, and the validation pairs
    assert_identical(resumed, live.train(recipe(output="whole", **METHODS["full"])))


@pytest.mark.cases(usual=["reference"], slow=["base"])
@pytest.mark.parametrize("change", ["precision", "init", "reference", "base"])
def test_the_values_of_another_reference_are_not_used(recipe, saved, change):
    """The first run ends before it has a checkpoint, so the second may have any recipe."""
    other = str(saved("llama", num_hidden_layers=1))
    keys = {
        "precision": {"model__precision": "bf16"},
        "init": {"model__init": "random"},
        "reference": {"objective__reference": other},
        "base": {"model": other},
    }[change]
    live.first_line(recipe())
    with computed_references() as computed:
        live.first_line(recipe(**keys))
    assert len(computed) == 2 * (5 + 5)


def test_the_first_loss_is_exact_after_a_start_with_other_micro_batches(recipe):
    keys = {"model__precision": "bf16", "train__batch_size": 4}
    live.first_line(recipe(data__packing=False, **keys))
    with computed_references() as computed:
        assert_first_losses(live.first_line(recipe(train__micro_batch_tokens=70, **keys)), "dpo")
    assert len(computed) == 2 * (4 + 5)  # the pairs of step 1, and the validation pairs


def test_kto_on_pairs_never_takes_a_prompts_own_answer_as_mismatched(recipe):
    rows = preference.pairs(3)
    answers = preference.answers(rows)
    with live.prepared(recipe("kto", rows=rows, data__validation=None)) as (job, trainer):
        train = job.data.train
        mismatched = trainer.objective.scored(train)[len(train) :]
        assert len(trainer.objective.scored(train.select([0, 1]))) == 2
    expected = [own.prompt + answers[other].targets for own, other in zip(answers, (5, 5, 1, 1, 3, 3), strict=True)]
    assert [sample.input_ids[: len(ids)].tolist() for sample, ids in zip(mismatched, expected, strict=True)] == expected


@pytest.mark.slow
def test_a_run_cannot_change_its_objective(recipe):
    live.train_until(recipe("simpo"), 1)
    with pytest.raises(BadInput, match="was trained with simpo, and cannot go on with dpo"):
        live.train(recipe("dpo"), accept_changes=True)


@pytest.mark.gpu
@pytest.mark.long
def test_the_first_loss_of_a_compiled_run_is_exact(recipe):
    with live.prepared(recipe(model__precision="bf16", train__compile=True, **METHODS["lora"])) as (job, trainer):
        first = loop.take_step(job, trainer, 1)
        assert trainer.compiled.is_on
        second = loop.take_step(job, trainer, 2)
    assert (first["chosen_reward"], first["rejected_reward"]) == (0, 0)
    assert second["chosen_reward"] != 0


@pytest.mark.long
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_an_extended_run_equals_a_longer_one(recipe, name):
    """The added steps have samples that the shorter run never used, and KTO's have new mismatched ones."""
    keys = {"train__validate_every": 2, **METHODS["full"]}
    live.train(recipe(name, train__steps=2, **keys))
    assert_identical(live.train(recipe(name, **keys)), live.train(recipe(name, "whole", **keys)))


@pytest.mark.cases(slow=["dpo"])
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_run_resumes_on_any_layout(recipe, name):
    keys = METHODS["lora"]
    on_ranks(2, live.train_until, recipe(name, **keys), 1)
    on_ranks(2, live.train_until, recipe(name, parallel__pipeline=2, **keys), 3)
    with computed_references() as computed:
        resumed = live.train(recipe(name, data__packing=False, train__micro_batch_tokens=40, **keys))
    assert not computed
    whole = live.train(recipe(name, "whole", **keys))
    expected = [pytest.approx(objective_metrics(line), rel=1e-4, abs=1e-4) for line in figures(whole)]
    assert list(map(objective_metrics, figures(resumed))) == expected
    assert max(plain.relative_errors(weights(resumed.export), weights(whole.export)).values()) < 1e-4
