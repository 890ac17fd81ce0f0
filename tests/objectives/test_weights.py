"""Per-target weights and log-probabilities agree with plain transformers, and a two-pass objective trains by them."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import live, plain, tiny
from tests.support.ranks import on_ranks
from tests.support.stored_samples import through_the_cache
from truetune.data.samples import WEIGHT, Sample
from truetune.model.forward import head
from truetune.model.loading import load
from truetune.objectives.protocol import Weighting
from truetune.parallel import batcher
from truetune.parallel.gathered import GatheredTensors
from truetune.training import loop
from truetune.training.validation import validate

LIMIT = 1e-4
DIVISOR = 3
BETA = 0.5
LORA = {"lora__rank": 4}


@pytest.fixture
def rows():
    return tiny.related_rows([23, 2, 47, 9, 31, 14, 5, 19])


def recipe_of(model, data, **keys):
    return live.recipe(model, data, train__micro_batch_tokens=60, data__shuffle=False, **keys)


def signed_weights(counts):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(int(count), generator=generator) for count in counts]


def trained_parameters(trainer):
    return {name: parameter for name, parameter in live.parameters(trainer).items() if parameter.requires_grad}


def gathered(trainer, tensors):
    return {name: value.to("cpu", copy=True) for name, value in GatheredTensors(tensors, trainer.engine.mesh).items()}


def randomise_adapters(trainer):
    """Randomise the adapters and return their values. A new adapter changes nothing, whether it is on or off."""
    trained = trained_parameters(trainer)
    adapters = {name: parameter for name, parameter in trained.items() if "lora_" in name or "token_adapter" in name}
    for name, parameter in adapters.items():
        generator = torch.Generator().manual_seed(sum(name.encode()))
        load.fill(parameter, 0.1 * torch.randn(parameter.shape, generator=generator))
    return gathered(trainer, adapters)


def gradients_of(trainer):
    """Return the gradients. Within an update, they are divided as its kernel divides them."""
    divisor = float(getattr(trainer.optimizer, "grad_scale", 1))
    return gathered(trainer, {name: p.grad / divisor for name, p in trained_parameters(trainer).items()})


def plain_logprobs(model, rows):
    logprobs = []
    for row in rows:
        labels = torch.tensor(row["labels"][1:])
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        logprobs.append(-functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    return logprobs


def assert_same_gradients(found, model):
    errors = plain.floored_errors(found, plain.gradients(model))
    assert {name: error for name, error in errors.items() if not error <= LIMIT} == {}


@dataclass
class Outcome:
    logprobs: list
    base_logprobs: list | None
    loss: float
    gradients: dict
    adapters: dict
    adapter_config: object
    paths: set


def run_weighted(*recipes):
    """Return each recipe's log-probabilities, and its loss and gradients under random signed weights."""
    outcomes = []
    for recipe in recipes:
        with live.assembled(recipe) as (job, trainer, _):
            engine = trainer.engine
            samples = job.data.train
            adapters = randomise_adapters(trainer)
            # In two chunks. The base model goes first, so that adapters left switched off would show.
            with mock.patch.object(batcher, "_CHUNK", 5):
                base_logprobs = engine.logprobs(samples, adapters=False) if recipe.lora else None
                logprobs = engine.logprobs(samples)
            share = engine.batcher.rank_batches(samples)
            loss, _ = engine.forward_backward(share.weighted(signed_weights(samples.targets)), DIVISOR).tolist()
            paths = {engine.sharded_model.paths.batching, "chunked" if engine.sharded_model.paths.head else "unchunked"}
            if share.prefix_lengths.any():
                paths.add("shared")
            gradients = gradients_of(trainer)
            outcomes.append(Outcome(logprobs, base_logprobs, loss, gradients, adapters, trainer.adapter_config, paths))
    return outcomes


def assert_plain(outcome, folder, rows):
    model = plain.load(folder)
    if outcome.adapter_config:
        with torch.no_grad():
            torch.testing.assert_close(outcome.base_logprobs, plain_logprobs(model, rows), rtol=0, atol=2e-5)
        assert (torch.cat(outcome.logprobs) - torch.cat(outcome.base_logprobs)).abs().max() > 1e-2
        model = plain.adapted(model, outcome.adapter_config, outcome.adapters)
    logprobs = plain_logprobs(model, rows)
    torch.testing.assert_close(outcome.logprobs, logprobs, rtol=0, atol=2e-5)
    loss = -torch.cat(signed_weights(map(len, logprobs))) @ torch.cat(logprobs) / DIVISOR
    loss.backward()
    assert outcome.loss == pytest.approx(loss.item(), rel=LIMIT)
    assert_same_gradients(outcome.gradients, model)


ONE_RANK = {
    "shared prompts and a soft cap": ("gemma2", {}, {"packed", "shared", "chunked"}),
    "padded with a bias": ("phi", {"data__packing": False}, {"padded", "chunked"}),
    "lora": ("llama", LORA, {"packed", "shared", "chunked"}),
    "unchunked": ("llama", {**LORA, "lora__targets": ["lm_head", "q_proj"]}, {"packed", "shared", "unchunked"}),
}


@pytest.mark.parametrize("case", ONE_RANK)
def test_signed_weights_and_logprobs_on_one_rank(saved, tokens, rows, case, monkeypatch):
    kind, keys, paths = ONE_RANK[case]
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    (outcome,) = run_weighted(recipe_of(saved(kind), tokens, **keys))
    assert outcome.paths == paths
    assert_plain(outcome, saved(kind), rows)


AXES = {
    "data": {},
    "tensor": {"parallel__tensor": 2},
    "sequence": {"parallel__tensor": 2, "parallel__sequence": True},
    "pipeline": {"parallel__pipeline": 2},
    "context": {"parallel__context": 2},
    "expert": {"parallel__expert": 2},
}


@pytest.mark.cases(slow=["expert", "sequence"])
@pytest.mark.parametrize("axis", AXES)
def test_signed_weights_and_logprobs_on_two_ranks(saved, tokens, rows, axis):
    folder = saved("mixtral", num_local_experts=4) if axis == "expert" else saved("llama")
    recipes = [recipe_of(folder, tokens, **AXES[axis], **method) for method in ({}, LORA)]
    for first, second in zip(*on_ranks(2, run_weighted, *recipes, detail=True), strict=True):
        assert torch.cat(first.logprobs).equal(torch.cat(second.logprobs))
        assert_plain(first, folder, rows)


@pytest.mark.gpu
def test_signed_weights_and_logprobs_on_a_gpu(saved, tokens, rows):
    (outcome,) = run_weighted(recipe_of(saved("llama"), tokens, **LORA))
    assert_plain(outcome, saved("llama"), rows)


def test_values_of_any_shape_pass_through_the_token_cache():
    ids = np.arange(5, dtype=np.int32)
    labels = np.array([-100, 1, -100, 3, 4], np.int32)
    values = {WEIGHT: np.array([0.5, -2, 0], np.float32), "top": np.arange(6, dtype=np.int32).reshape(2, 3).T}
    first, second, third = through_the_cache(
        "shapes", [Sample(ids, labels, values=own) for own in (values, {}, values)]
    )
    np.testing.assert_equal([first.values, second.values, third.values], [values, {}, values])
    assert first.head(4).values["top"].tolist() == [[0, 3], [1, 4]]
    with pytest.raises(ValueError, match="4 targets, but 3 values of 'weight'"):
        Sample(ids, ids, values=values)


def test_cached_weights_reach_the_loss_and_default_to_one(saved, tokens, rows):
    with live.assembled(recipe_of(saved("llama"), tokens)) as (job, trainer, _):
        samples = list(job.data.train)
        weights = signed_weights(job.data.train.targets)
        for number, sample in enumerate(samples):
            if number % 2:
                weights[number] = torch.ones(sample.targets)
            else:
                samples[number] = replace(sample, values={WEIGHT: weights[number].numpy()})
        trainer.engine.forward_backward(
            trainer.engine.batcher.rank_batches(through_the_cache("weights", samples)).batches, 1
        )
        gradients = gradients_of(trainer)
        with pytest.raises(ValueError, match="no LoRA adapters"):
            trainer.engine.logprobs(samples, adapters=False)
    model = plain.load(saved("llama"))
    (-torch.cat(weights) @ torch.cat(plain_logprobs(model, rows))).backward()
    assert_same_gradients(gradients, model)


def dpo_margins(policy, reference):
    """Return one margin for each pair. Samples 0 and 1 are the first pair's chosen and rejected answers."""
    ratios = torch.stack([ours.sum() - base.sum() for ours, base in zip(policy, reference, strict=True)])
    return BETA * (ratios[0::2] - ratios[1::2])


class Dpo:
    """The DPO objective serves as an example of one that needs two passes."""

    allows_dropout = False

    def weigh(self, samples, logprobs):
        policy = [own.clone().requires_grad_() for own in logprobs(samples)]
        margins = dpo_margins(policy, logprobs(samples, adapters=False))
        total = -functional.logsigmoid(margins).sum()
        weights = [-gradient for gradient in torch.autograd.grad(total, policy)]
        return Weighting(len(margins), weights, total.item() / len(margins), {"margin": margins.mean().item()})


def run_dpo(recipe):
    """Validate and take one DPO step. Return the metrics, the gradients, the adapters and their config."""
    with live.assembled(recipe) as (job, supervised, _):
        trainer = replace(supervised, objective=Dpo())
        adapters = randomise_adapters(trainer)
        sets = {"one pair": job.data.train.select(np.arange(2)), "others": job.data.train.select(np.arange(2, 8))}
        line = validate(trainer.engine, trainer.objective, sets)
        gradients = {}
        trainer.optimizer.register_step_pre_hook(lambda *_: gradients.update(gradients_of(trainer)))
        line |= loop.take_step(job, trainer, 1)
        return line, gradients, adapters, trainer.adapter_config


@pytest.mark.parametrize(
    ("ranks", "kind", "keys"),
    [
        pytest.param(1, "llama", {"lora__dropout": 0.5}, id="dropout"),
        pytest.param(1, "mixtral", {"train__balancing_loss": 0.5}, id="balancing loss"),
        pytest.param(2, "llama", {"parallel__pipeline": 2}, id="pipeline", marks=pytest.mark.slow),
    ],
)
def test_a_two_pass_objective_steps_and_validates_by_its_formula(saved, tokens, rows, ranks, kind, keys):
    recipe = recipe_of(saved(kind), tokens, optimizer__clip_norm=None, **LORA, **keys)
    line, gradients, adapters, config = on_ranks(ranks, run_dpo, recipe)[0]

    model = plain.load(saved(kind))
    with torch.no_grad():
        reference = plain_logprobs(model, rows)
    model = plain.adapted(model, config, adapters).eval()
    margins = dpo_margins(plain_logprobs(model, rows), reference)
    losses = -functional.logsigmoid(margins)
    losses.mean().backward()
    expected = {
        "loss": losses.mean(),
        "margin": margins.mean(),
        "validation_loss": losses.mean(),
        "validation_margin": margins.mean(),
        "validation_loss/one pair": losses[0],
        "validation_margin/others": margins[1:].mean(),
    }
    if recipe.train.balancing_loss:  # it stays a mean over targets, although the objective counts pairs
        outputs = [model(input_ids=torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
        counts = torch.tensor([float(len(own)) for own in reference])
        expected["balancing_loss"] = torch.stack([output.aux_loss for output in outputs]) @ counts / counts.sum()
        (recipe.train.balancing_loss * expected["balancing_loss"]).backward()
    assert {key: line[key] for key in expected} == {
        key: pytest.approx(value.item(), abs=LIMIT) for key, value in expected.items()
    }
    assert_same_gradients(gradients, model)
