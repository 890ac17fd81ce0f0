"""Every preference objective gives the reference loop's loss, metrics and per-parameter gradients on every layout.

Building a trainer takes longer than a step, so one trainer takes a step of each objective in turn.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest

from tests.support import live, plain, plain_preference, preference, tiny, vision
from tests.support.ranks import on_ranks
from truetune.model.forward import head
from truetune.objectives.choice import objective_of
from truetune.objectives.sft import Sft
from truetune.parallel.gathered import GatheredTensors
from truetune.recipe.schema import updated
from truetune.training import loop, reference_pass
from truetune.training.job import objective_defaults, prepare_job

LIMIT = 1e-4
METHODS = {"full": {}, "lora": {"lora__rank": 4}}
WHOLE = 1000  # a micro-batch with room for all pairs
SMALL = 70  # it has room for some pairs, but not for others


@dataclass(frozen=True)
class Case:
    """One step of one objective."""

    name: str
    keys: dict = field(default_factory=dict)
    micro_batch_tokens: int = SMALL
    rows: tuple | None = None  # the indices of the step's rows, by default all


KTO = Case("kto", {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7, "sft_weight": 0.3})
DPO = Case("dpo", {"beta": 0.3, "label_smoothing": 0.1, "sft_weight": 0.5})
CASES = [
    DPO,
    Case("ipo", micro_batch_tokens=WHOLE),
    Case("simpo", {"label_smoothing": 0.2, "margin": 0.5}),
    Case("orpo", {"beta": 4.0}),  # so that the supervised term does not hide the odds
    KTO,
]
# Steps of one row. Some ranks get no sample, or half of a pair.
FEW_ROWS = [Case("dpo", rows=(2,)), Case("dpo", rows=(3,)), replace(KTO, rows=(1,))]


@dataclass
class Step:
    line: dict
    gradients: dict
    has_split_pairs: bool


@dataclass
class Outcome:
    weights: dict  # the trained parameters in all steps
    adapter_config: object
    paths: set
    steps: list


def gathered(trainer, value_of):
    tensors = {name: value_of(p) for name, p in live.parameters(trainer).items() if p.requires_grad}
    return {name: value.to("cpu", copy=True) for name, value in GatheredTensors(tensors, trainer.engine.mesh).items()}


def move_away(trainer, samples):
    """Make all answers likelier with a supervised step, so that no reward is zero and KTO's estimate is positive."""
    loop.forward_backward(trainer.engine, Sft(), samples)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.02 if trainer.recipe.lora else 0.002
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()


def take(case, job, trainer):
    engine = trainer.engine
    recipe = updated(job.recipe, {"objective": {"name": case.name, **case.keys}})
    objective = objective_of(updated(recipe, objective_defaults(recipe)), job.reference_logprobs)
    engine.batcher.group_size = recipe.objective.group_size
    engine.batcher.micro_batch_tokens = case.micro_batch_tokens
    samples = job.data.train
    if case.rows:
        samples = samples.select(
            np.arange(len(samples)).reshape(-1, engine.batcher.group_size)[list(case.rows)].ravel()
        )
    loss, balancing, metrics, _ = loop.forward_backward(engine, objective, samples)
    line = {"loss": loss, **metrics} | ({"balancing_loss": balancing} if recipe.train.balancing_loss else {})
    step = Step(line, gathered(trainer, lambda p: p.grad), len(engine.batcher.rank_batches(samples).split) > 0)
    engine.clear_gradients()
    return step


def run_cases(pairs_recipe, kto_recipe, cases):
    """Do both recipes' reference passes, change the policy, and then compute each case's gradients."""
    with live.prepared(pairs_recipe) as (pairs_job, trainer):
        engine = trainer.engine
        terminal = live.Notes()
        kto_job = prepare_job(kto_recipe, engine.mesh.device, terminal)
        engine.batcher.group_size = 1
        missing = reference_pass.load_stored(kto_job, engine.mesh, 0, terminal.note)
        reference_pass.compute_missing(kto_job, missing, engine, terminal)
        move_away(trainer, kto_job.data.train)
        steps = [take(case, kto_job if case.name == "kto" else pairs_job, trainer) for case in cases]
        paths = engine.sharded_model.paths
        names = {paths.batching, "chunked" if paths.head else "unchunked"} | ({"shared"} if paths.shared else set())
        return Outcome(gathered(trainer, lambda p: p.detach()), trainer.adapter_config, names, steps)


def assert_plain_on(ranks, folder, home, cases, keys, rows=None, load=plain.load, tokenise=preference.answers):
    """Assert that each case has the reference loop's results on that many ranks, and return rank 0's outcome."""
    rows = rows or {name: preference.rows_for(name) for name in ("dpo", "kto")}
    keys = {"data__shuffle": False, "output": str(home / "out"), **keys}
    recipes = [
        live.recipe(folder, preference.write(home, rows[name], f"{name}.jsonl"), objective__name=name, **keys)
        for name in ("dpo", "kto")
    ]
    outcome, *others = on_ranks(ranks, run_cases, *recipes, cases, detail=True)
    for other in others:
        assert [step.line for step in other.steps] == [step.line for step in outcome.steps]

    reference = load(folder)
    policy = load(folder)
    if outcome.adapter_config:
        policy = plain.adapted(policy, outcome.adapter_config, outcome.weights)
    else:
        for name, parameter in policy.named_parameters():
            parameter.requires_grad = name in outcome.weights
            parameter.data = outcome.weights.get(name, parameter.data)
    balance = keys.get("train__balancing_loss", 0.0)
    for case, step in zip(cases, outcome.steps, strict=True):
        own_rows = rows["kto" if case.name == "kto" else "dpo"]
        answers = tokenise([own_rows[number] for number in case.rows] if case.rows else own_rows)
        policy.eval().zero_grad()
        options = {"max_length": keys.get("data__max_length"), "balance": balance, **case.keys}
        line = plain_preference.step(policy, reference, answers, case.name, **options)
        assert step.line == pytest.approx(line, rel=1e-5, abs=2e-5), case
        assert case != KTO or line["kl"] > 0.1
        errors = plain.floored_errors(step.gradients, plain.gradients(policy))
        assert {name: error for name, error in errors.items() if not error <= LIMIT} == {}, case
    return outcome


@pytest.mark.parametrize("method", METHODS)
def test_every_objective_on_one_rank(saved, tmp_path, method, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 20 * tiny.VOCABULARY)
    outcome = assert_plain_on(1, saved("llama"), tmp_path, CASES + FEW_ROWS, METHODS[method])
    assert outcome.paths == {"packed", "shared", "chunked"}
    assert [step.has_split_pairs for step in outcome.steps[:4]] == [True, False, True, True]


DROPOUT = {"resid_pdrop": 0.2, "attn_pdrop": 0.1}
BALANCE = {"train__balancing_loss": 0.5}
USUAL_PATHS = {"packed", "shared", "chunked"}
# A model, the changes to its config, the recipe's keys, and the paths that it takes.
PATHS = {
    "padded with a bias": ("phi", {}, {"data__packing": False}, {"padded", "chunked"}),
    "unchunked": ("llama", {}, {"lora__targets": ["lm_head", "q_proj"]}, {"packed", "shared", "unchunked"}),
    "soft cap": ("gemma2", {}, {}, USUAL_PATHS),
    "soft cap with lora": ("gemma2", {}, {"lora__rank": 4, "train__activation_checkpointing": True}, USUAL_PATHS),
    "dropout": ("gpt2", DROPOUT, {"train__activation_checkpointing": True}, USUAL_PATHS),
    "balancing loss": ("mixtral", {}, BALANCE, USUAL_PATHS),
    "balancing loss with dropout": ("mixtral", {"attention_dropout": 0.3}, BALANCE | METHODS["lora"], USUAL_PATHS),
    "convolutions": ("lfm2", {}, {}, {"padded", "chunked"}),
}


@pytest.mark.cases(usual=["unchunked", "dropout", "balancing loss"], slow=["soft cap"])
@pytest.mark.parametrize("path", PATHS)
def test_other_models_and_paths(saved, tmp_path, path):
    kind, changes, keys, paths = PATHS[path]
    outcome = assert_plain_on(1, saved(kind, **changes), tmp_path, [DPO, KTO], keys)
    assert outcome.paths == paths


AXES = {
    "data": (2, {}),
    "tensor": (2, {"parallel__tensor": 2}),
    "sequence": (2, {"parallel__tensor": 2, "parallel__sequence": True}),
    "pipeline": (2, {"parallel__pipeline": 2}),
    "context": (2, {"parallel__context": 2}),
    "expert": (2, {"parallel__expert": 2, **BALANCE}),
    "padded data": (3, {"data__packing": False}),
    "replicas": (4, {"parallel__replicas": 2}),
    "pipeline and context": (4, {"parallel__pipeline": 2, "parallel__context": 2}),
    "tensor and data": (4, {"parallel__tensor": 2}),
}


@pytest.mark.cases(slow=["data-full", "tensor-lora", "pipeline-lora"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axis", AXES)
def test_every_objective_on_several_ranks(saved, tmp_path, axis, method):
    ranks, keys = AXES[axis]
    folder = saved("mixtral", num_local_experts=4) if axis == "expert" else saved("llama")
    outcome = assert_plain_on(ranks, folder, tmp_path, CASES + FEW_ROWS, keys | METHODS[method])
    assert {step.has_split_pairs for step in outcome.steps[:2]} == {True, False}


@pytest.mark.cases(slow=["llava-1"])
@pytest.mark.parametrize(("kind", "ranks"), [(kind, 1) for kind in vision.KINDS] + [("qwen2_5_vl", 2)])
def test_pairs_and_labelled_answers_with_images(saved, tmp_path, kind, ranks):
    """A mismatched sample has the images of its prompt, whether or not the row of its answer has any."""
    pairs = preference.with_images(preference.pairs(), tmp_path)
    rows = {"dpo": pairs, "kto": preference.labelled_from(pairs, [True, False, False, True, True])}
    processor = vision.load_processor(saved(kind), kind)
    cases = [replace(DPO, micro_batch_tokens=WHOLE), replace(DPO, micro_batch_tokens=100), KTO]
    tokenise = partial(preference.image_answers, processor=processor)
    assert_plain_on(ranks, saved(kind), tmp_path, cases, {"vision__tower": "trained"}, rows, vision.load, tokenise)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_pairs_and_labelled_answers_on_a_gpu(saved, tmp_path, method):
    assert_plain_on(1, saved("llama"), tmp_path, [DPO, KTO], METHODS[method])
