"""lora.adapter: going on with an existing adapter."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import live, plain, plain_preference, preference, stages
from tests.support.files import edit_json, edit_tensors, figures, weight_bytes
from tests.support.ranks import on_ranks
from tests.support.stages import stage
from truetune import BadInput, Run
from truetune.recipe import read
from truetune.training.job import prepare_job

ADAPTERS = {
    "usual": ("llama", {}),
    "bin": ("llama", {"safe_serialization": False, "layers_to_transform": [1]}),
    "scaled": ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.down_proj": 9}}),
    "head": ("qwen3", {"target_modules": ["q_proj", "lm_head"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}),
}


def continued(data, adapter="adapter", model=None, output="out", **keys):
    return stage(model or adapter, data, output, None, lora__adapter=str(adapter), optimizer__lr=0.02, **keys)


def first_gradients(recipe):
    """Return the loss and the gradients of step 1, with the adapter as it was loaded."""
    with live.assembled(recipe) as (job, trainer, _):
        engine = trainer.engine
        samples = job.data.train.select(job.sampler.samples(1))
        loss, _ = engine.forward_backward(
            engine.batcher.rank_batches(samples).batches, int(samples.targets.sum())
        ).tolist()
        trained = {name: p.grad for name, p in live.parameters(trainer).items() if p.requires_grad}
        return loss, {name: value.clone() for name, value in live.GatheredTensors(trained, engine.mesh).items()}


def refusal(recipe):
    with pytest.raises(BadInput) as error:
        prepare_job(recipe, torch.device("cpu"), live.Notes())
    return str(error.value)


@pytest.mark.cases(usual=["scaled-1"], slow=["scaled-data", "experts-1"])
@pytest.mark.parametrize("layout", ["1", "data", "tensor", "pipeline"])
@pytest.mark.parametrize("case", ADAPTERS)
def test_the_gradients_are_those_of_peft(saved, tokens, rows, case, layout):
    kind, options = ADAPTERS[case]
    model = stages.peft_adapter(saved(kind), "adapter", **options)
    keys = {} if layout in ("1", "data") else {f"parallel__{layout}": 2}
    recipe = continued(tokens, Path("adapter").resolve(), train__micro_batch_tokens=60, train__balancing_loss=0, **keys)
    loss, gradients = first_gradients(recipe) if layout == "1" else on_ranks(2, first_gradients, recipe)[0]
    assert loss == pytest.approx(plain.loss(model, rows), rel=1e-6)
    assert max(plain.relative_errors(gradients, plain.gradients(model)).values()) < 1e-5


def test_the_optimizer_is_fresh_and_the_export_keeps_the_options(saved, tokens, rows):
    model = stages.peft_adapter(saved("llama"), "adapter", **ADAPTERS["scaled"][1])
    keys = {"optimizer__weight_decay": 0, "optimizer__eps": 1e-4, "optimizer__clip_norm": None}
    run = live.train(continued(tokens, model=saved("llama"), **keys))
    optimizer = torch.optim.Adam(plain.trained(model).values(), 0.02, tuple(run.recipe.optimizer.betas), 1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        plain.loss(model, rows)
        optimizer.step()
    exported = stages.loaded(run.export, is_trainable=True)
    assert max(plain.relative_errors(plain.trained(exported), plain.trained(model)).values()) < 1e-4
    assert stages.loss(exported, rows) == pytest.approx(stages.loss(model, rows), rel=1e-5)
    assert (run.recipe.lora.rank, run.recipe.lora.alpha) == (3, 5)
    assert not (run.path / "base").exists()
    assert "adapter:" not in (run.export / "README.md").read_text()
    live.train(read.from_file(run.path / "recipe.yaml"))  # the resolved keys do not contradict the adapter


@pytest.mark.long
@pytest.mark.parametrize("has_own_base", [False, True])
def test_a_run_is_continued_with_or_without_the_name_of_its_base(saved, tokens, has_own_base):
    model = live.train(stage(saved("llama"), tokens, "zeroth")).path if has_own_base else saved("llama")
    keys = {"data__validation": str(tokens)}
    first = live.train(stage(model, tokens, "first", **keys))
    tree = {"data": {"train": str(tokens), "validation": str(tokens)}, "lora": {"adapter": "first"}, "output": "alone"}
    for recipe in (read.from_tree(tree), continued(tokens, "first", model, **keys)):
        assert live.first_line(recipe)["validation_loss"] == first.metrics[-1]["validation_loss"]
    assert "is another model" in refusal(continued(tokens, "first", saved("llama", rms_norm_eps=0.1)))
    second = live.train(continued(tokens, "first"))
    shutil.rmtree(first.path)
    live.export(second, "merged", merge=True)
    assert weight_bytes(live.train(continued(tokens, "first")).export) == weight_bytes(live.export(second, "again"))


@pytest.mark.cases(usual=["True"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_the_reference_of_dpo_has_the_starting_adapter_also_after_a_resume(saved, tmp_path, is_deleted):
    reference = stages.peft_adapter(saved("llama"), "adapter")
    pairs = preference.pairs()
    data = preference.write(tmp_path, pairs)
    keys = {"objective__name": "dpo", "data__shuffle": False}
    live.train_until(continued(data, **keys), 1)
    policy = stages.loaded(live.export(Run("out"), "step-1").resolve())
    (tmp_path / "out/reference_logprobs.safetensors").unlink()
    if is_deleted:
        shutil.rmtree("adapter")
    first, second = figures(live.train(continued(data, **keys)))
    with torch.no_grad():
        expected = plain_preference.step(policy, reference, preference.answers(pairs), "dpo")["loss"]
        without = plain_preference.step(policy, plain.load(saved("llama")), preference.answers(pairs), "dpo")["loss"]
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-12)
    assert second["loss"] == pytest.approx(expected, rel=1e-4)
    assert second["loss"] != pytest.approx(without, rel=1e-2)


def test_another_starting_adapter_is_noticed_and_gets_another_reference(saved, tmp_path):
    stages.peft_adapter(saved("llama"), "adapter")
    recipe = continued(preference.write(tmp_path, preference.pairs()), objective__name="dpo")
    live.first_line(recipe)  # this stores the reference's log-probabilities
    edit_tensors(Path("adapter"), lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    live.train_until(recipe, 1)
    assert Run("out").metrics[0]["loss"] == pytest.approx(math.log(2), rel=1e-12)
    edit_json(Path("adapter/adapter_config.json"), lambda config: config.update(lora_alpha=7, use_rslora=True))
    with pytest.raises(BadInput, match=r"lora.adapter has changed \(adapter_config.json\)"):
        live.train(recipe)


def test_keys_that_contradict_the_adapter_are_refused(saved, tokens):
    stages.peft_adapter(saved("llama"), "adapter")
    for keys, message in (
        ({"lora__rank": 16}, "lora.rank is 16, but that of .* is 3"),
        ({"lora__alpha": 6}, "lora.alpha is 6"),
        ({"lora__init": "xavier"}, "lora.init is xavier"),
        ({"lora__targets": "all-linear"}, "other layers than lora.targets.*gate_proj"),
        ({"lora__exclude": "q_proj"}, "other layers than lora.targets.*q_proj"),
        ({"model": saved("llama", rms_norm_eps=0.1)}, "model.name is another model"),
        ({"adapter": saved("llama")}, "neither a run folder nor an adapter"),
    ):
        with pytest.raises(BadInput, match=message):
            prepare_job(continued(tokens, **keys), torch.device("cpu"), live.Notes())
    agreeing = {"lora__rank": 3, "lora__alpha": 5, "lora__targets": "down_proj,q_proj"}
    copy = shutil.copytree(saved("llama"), "copy")
    assert prepare_job(
        continued(tokens, model=copy, **agreeing), torch.device("cpu"), live.Notes()
    ).spec.trainable.start


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"from_a_later_peft": 1}, "sets from_a_later_peft"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"r": "3"}, "r in its adapter_config.json must be a positive number"),
        ({"r": 4}, "does not fit its base model.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "no layer takes .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "calls for .*v_proj"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_options_that_would_not_be_honoured_are_refused_by_name(saved, tokens, options, message):
    stages.peft_adapter(saved("llama"), "adapter")
    edit_json(Path("adapter/adapter_config.json"), lambda config: config.update(options))
    for recipe in (continued(tokens), stage("adapter", tokens, "out")):
        with pytest.raises(BadInput, match=message):
            prepare_job(recipe, torch.device("cpu"), live.Notes())


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("gpt2", {"bias": "lora_only", "target_modules": ["c_attn"]}, "bias"),
        ("llama", {"target_modules": ["embed_tokens"]}, "LoRA on an embedding"),
    ],
)
def test_trained_tensors_beside_lora_are_not_dropped(saved, tokens, kind, options, name):
    stages.peft_adapter(saved(kind), "adapter", **options)
    assert name in refusal(continued(tokens))


@pytest.mark.long
def test_the_export_of_a_bf16_run_is_compared_with_the_starting_adapter(saved, tmp_path):
    stages.peft_adapter(saved("llama"), "adapter")
    data = preference.write(tmp_path, preference.pairs())
    keys = {"objective__name": "dpo", "model__precision": "bf16", "data__validation": str(data), "train__steps": 1}
    run = live.train(stage("adapter", data, "out", None, lora__adapter="adapter", optimizer__lr=1e-9, **keys))
    assert run.verification["validation_loss"] == pytest.approx(math.log(2), abs=1e-4)
