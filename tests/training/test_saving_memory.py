"""Recomputed MLPs, tiles and offloading change no result. Offloading is for GPUs, and is forced on here."""

import copy
import math

import pytest
import torch

from tests.objectives.test_weights import gradients_of
from tests.parallel.test_gradients import LIMIT, assert_plain
from tests.qlora import test_steps as qlora
from tests.support import live, plain, preference, vision
from tests.support.files import figures, weight_bytes
from tests.support.ranks import on_ranks
from tests.training.test_compile import Backend
from tests.vision import test_training as images
from truetune import BadInput, Run
from truetune.estimate import planner
from truetune.model.forward import tiles
from truetune.recipe.schema import updated
from truetune.training import loop, memory_plan, offloaded_adam

MLP = {"train__activation_checkpointing": "mlp"}
TILES = MLP | {"train__tile_tokens": 7}
OFFLOAD = {"train__offload_activations": True, "train__offload_optimizer": True}
LEAST = {"train__activation_checkpointing": True, "train__tile_tokens": 7} | OFFLOAD
WAYS = {"mlp": MLP, "tiles": TILES, "least": LEAST}


def offloading(function, *args):
    """Return `function(*args)`, with a CPU offloading to the host as a GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (planner, memory_plan):
            patch.setattr(module, "OFFLOADING_DEVICES", ("cpu", "cuda"))
        patch.setattr(offloaded_adam, "STREAMED_ELEMENTS", 1 << 11)
        return function(*args)


def step_and_config(recipe):
    with live.assembled(recipe) as (job, trainer, notes):
        assert trainer.recipe.train.offload_activations == (recipe.train.offload_activations is True)
        return live.step_of(job, trainer, notes), trainer.adapter_config


def gradients_of_step_one(recipe):
    with live.prepared(recipe) as (job, trainer):
        found = {}

        def keep(*_):
            found.update(gradients_of(trainer))

        trainer.optimizer.register_step_pre_hook(keep)
        loop.take_step(job, trainer, 1)
    return found


@pytest.mark.cases(
    usual=["llama-lora-least", "gemma2-full-tiles", "qwen2_moe-lora-least", "gpt2-full-mlp"],
    slow=["gpt_oss-full-tiles", "lfm2-lora-least", "llama4_text-lora-mlp"],
)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "gpt2", "phi", "lfm2", "qwen2_moe", "gpt_oss", "deepseek_v3", "jamba", "llama4_text"]
)
def test_the_gradients_are_the_reference_loops(saved, tokens, rows, kind, method, way):
    keys = WAYS[way] | ({"lora__rank": 4} if method == "lora" else {})
    step, config = offloading(step_and_config, live.recipe(saved(kind), tokens, train__micro_batch_tokens=60, **keys))
    model = plain.load(saved(kind))
    if config:
        model = plain.adapted(model, copy.deepcopy(config), step.adapters)
    assert step.loss == pytest.approx(plain.loss(model, rows), rel=LIMIT)
    assert max(plain.relative_errors(step.gradients, plain.gradients(model)).values()) < LIMIT


@pytest.mark.cases(slow=["data"])
@pytest.mark.parametrize("axis", ["data", "context"])
def test_with_sharded_weights(saved, tokens, rows, axis):
    keys = {"parallel__reshard_after_forward": True, "parallel__context": 1 + (axis == "context")}
    recipes = [
        live.recipe(saved("llama"), tokens, train__micro_batch_tokens=50, **keys, **way)
        for way in (TILES, LEAST | {"lora__rank": 4})
    ]
    for step in on_ranks(2, offloading, live.first_steps, *recipes)[0]:
        assert_plain(step, saved("llama"), rows)


@pytest.mark.long
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_a_split_model_offloads(saved, tokens, rows, axis):
    recipe = live.recipe(saved("llama"), tokens, train__micro_batch_tokens=50, **OFFLOAD, **{f"parallel__{axis}": 2})
    assert_plain(on_ranks(2, offloading, live.first_step, recipe)[0], saved("llama"), rows)


@pytest.mark.cases(usual=["llama-1"], slow=["mixtral-1"])
@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("mixtral", 1), ("llama", 2)])
def test_on_weights_in_four_bits(saved, tokens, rows, kind, ranks):
    recipe = live.recipe(saved(kind), tokens, parallel__reshard_after_forward=True, **qlora.QLORA, **LEAST)
    (outcome,) = on_ranks(ranks, offloading, qlora.outcomes, recipe)[0]
    qlora.assert_plain(outcome, saved(kind), rows)
    assert outcome.kept == 0


@pytest.mark.cases(slow=["qwen2_5_vl"])
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3", "llava"])
def test_with_a_vision_encoder(tmp_path, kind):
    folder = vision.save(tmp_path / "model", kind)
    data = vision.chats(tmp_path)
    vision.assert_plain(folder, data, offloading(live.first_step, live.recipe(folder, data[0], **images.ALL, **LEAST)))


def test_the_balancing_loss_sees_whole_rows(saved, tokens, rows):
    step = offloading(live.first_step, live.recipe(saved("mixtral"), tokens, train__balancing_loss=0.7, **LEAST))
    model = plain.load(saved("mixtral"))
    assert step.loss + 0.7 * step.balancing == pytest.approx(plain.loss(model, rows, 0.7), rel=1e-5)
    assert max(plain.relative_errors(step.gradients, plain.gradients(model)).values()) < LIMIT


@pytest.mark.cases(usual=["dpo"], slow=["distill"])
@pytest.mark.parametrize("name", ["dpo", "simpo", "orpo", "kto", "distill"])
def test_every_objective_gets_its_usual_gradients(saved, tokens, tmp_path, name):
    data = tokens if name == "distill" else preference.write(tmp_path, preference.rows_for(name))
    keys = {"objective__name": name} | ({"objective__teacher": str(saved("gemma2"))} if name == "distill" else {})
    usual = gradients_of_step_one(live.recipe(saved("llama"), data, output="usual", **keys))
    frugal = offloading(gradients_of_step_one, live.recipe(saved("llama"), data, output="frugal", **keys, **LEAST))
    assert max(plain.relative_errors(frugal, usual).values()) < LIMIT


@pytest.mark.cases(usual=["lora-least"], slow=["full-mlp"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_recomputation_draws_the_same_dropout_masks(saved, tokens, monkeypatch, method, way):
    """The reference runs the same tiles under plain autograd, which keeps its masks."""
    keys = {"lora__rank": 4, "lora__dropout": 0.3} if method == "lora" else {}
    folder = saved("gpt2", resid_pdrop=0.3)

    def gradients(**more):
        with live.assembled(live.recipe(folder, tokens, **keys, **more)) as (job, trainer, notes):
            torch.manual_seed(5)
            return live.step_of(job, trainer, notes).gradients

    def kept(call, *tensors):
        rows = tensors[0].flatten(0, -2)
        return torch.cat([call._run_tile([rows[tile]]) for tile in call._tiles]).view_as(tensors[0])

    found = offloading(lambda: gradients(**WAYS[way]))
    monkeypatch.setattr(tiles._Recomputed, "apply", kept)
    expected = gradients(train__activation_checkpointing=False) if way == "mlp" else gradients(**TILES)
    assert max(plain.relative_errors(found, expected).values()) < LIMIT


@pytest.mark.slow
def test_in_bf16_with_a_weight_that_stays_in_fp32(saved, tokens):
    keys = {"model__precision": "bf16", "model__keep_fp32": ["*.mlp.down_proj.weight"], "lora__rank": 4}
    usual, recomputed = (live.first_step(live.recipe(saved("llama"), tokens, **keys, **way)) for way in ({}, MLP))
    assert max(plain.relative_errors(recomputed.gradients, usual.gradients).values()) < 0.02


@pytest.mark.long
def test_compiled_blocks_share_their_graphs_around_the_tiles(saved, tokens, rows, monkeypatch):
    folder = saved("llama", num_hidden_layers=5)
    backend = Backend(monkeypatch)
    step = offloading(live.first_step, live.recipe(folder, tokens, train__compile=True, **LEAST))
    assert (step.notes, 1 < backend.graphs < 1 + 2 * 5) == ([], True)
    assert_plain(step, folder, rows)


@pytest.mark.parametrize("way", ["tiles", "least"])
def test_an_mlp_runs_once_more_and_never_on_more_than_a_tile(saved, tokens, way):
    with offloading(lambda: live.assembled(live.recipe(saved("llama"), tokens, **WAYS[way]))) as (job, trainer, _):
        seen = []
        layer = trainer.engine.sharded_model.model.model.layers[0].mlp.up_proj
        layer.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[1]))
        (batch,) = trainer.engine.batcher.rank_batches(job.data.train).batches
        trainer.engine.forward_backward([batch], 1)
    assert (max(seen), sum(seen)) == (7, 2 * batch.input_ids.numel())


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_resumes_exactly_across_a_change_of_offloading(saved, tokens, ranks):
    keys = {"train__steps": 4, "optimizer__lr": 0.01, "optimizer__weight_decay": 0.1, "export__dtype": "fp32"}
    recipe = live.recipe(saved("llama"), tokens, output="whole", train__activation_checkpointing=True, **keys)
    on_device = updated(recipe, {"output": "parts"})
    offloaded = updated(on_device, {"train.offload_activations": True, "train.offload_optimizer": True})
    on_ranks(ranks, live.train, recipe)
    for last, part in ((1, offloaded), (2, on_device), (3, offloaded)):
        on_ranks(ranks, offloading, live.train_until, part, last)
    on_ranks(ranks, offloading, live.train, offloaded)
    whole, parts = Run("whole"), Run("parts")
    assert parts.recipe.train.offload_optimizer is True
    assert (figures(parts), weight_bytes(parts.export)) == (figures(whole), weight_bytes(whole.export))


def test_a_cpu_says_that_it_offloads_nothing(saved, tokens):
    with live.assembled(live.recipe(saved("llama"), tokens, **OFFLOAD)) as (_, trainer, notes):
        assert (trainer.recipe.train.offload_activations, trainer.recipe.train.offload_optimizer) == (False, False)
    assert [note.partition(" has no effect on a CPU")[0] for note in notes] == [
        key.replace("__", ".") for key in OFFLOAD
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (TILES | {"train__activation_checkpointing": False}, "train.tile_tokens recomputes the MLPs"),
        (MLP | OFFLOAD, "needs train.activation_checkpointing true or auto"),
        ({"train__tile_tokens": True}, "train.tile_tokens"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        live.recipe("model", "data", **keys)


def stopped_and_resumed(recipe):
    live.train_until(recipe, 1)
    return live.train(recipe)


@pytest.mark.slow
def test_experts_dpo_qlora_fp16_and_the_least_memory_on_two_ranks_resume_and_are_verified(saved, tmp_path):
    model = saved("mixtral", torch.bfloat16)
    data = preference.write(tmp_path, preference.rows_for("dpo"))
    keys = {"objective__name": "dpo", "train__steps": 2, "optimizer__lr": 0.01, **qlora.QLORA}
    together = {"model__precision": "fp16", "parallel__reshard_after_forward": True, **LEAST}
    recipe = live.recipe(model, data, output=str(tmp_path / "run"), **keys, **together)
    run = on_ranks(2, offloading, stopped_and_resumed, recipe)[0]
    assert run.verification["passed"]
    assert [line["step"] for line in run.metrics if "loss_scale" in line] == [1, 2]
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert run.metrics[1]["loss"] < run.metrics[0]["loss"]
