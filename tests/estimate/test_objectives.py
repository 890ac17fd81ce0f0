"""FLOPs, memory settings and `truetune plan` under each objective."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from tests.estimate.test_flops import DENSE, first_line
from tests.support import live, plain, preference
from truetune.cli.plan import show_plan
from truetune.estimate import footprint
from truetune.estimate.flops import count_flops
from truetune.estimate.footprint import MemorySettings
from truetune.estimate.planner import AUTO_SHARE, Planner
from truetune.estimate.profile import MemoryProfile, Work
from truetune.estimate.shape_trace import NoTrace
from truetune.launch.slurm import host_memory
from truetune.model.loading.meta_model import meta_model
from truetune.parallel.layout import Layout
from truetune.recipe.schema import updated
from truetune.training.forecast import forecast

PARAMETERS = 8_030_261_248


def planned(recipe, world=None, device=None):
    return forecast(recipe, world, device, live.Notes())


@pytest.fixture
def recipe_for(saved, tmp_path):
    def make(name, **keys):
        rows = preference.write(tmp_path, preference.rows_for(name))
        return live.recipe(saved("llama"), rows, objective__name=name, **keys)

    return make


@pytest.fixture
def config_only(tmp_path):
    """Return a function that writes the config of a model with 8B parameters, or with those sizes changed."""

    def write(name, **sizes):
        AutoConfig.for_model("llama", **DENSE | sizes).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return write


def test_a_forward_pass_against_torchs_counter(saved):
    model = plain.load(saved("llama"))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.arange(23)[None])
    flops = count_flops(model, None, with_backward=False)
    assert 23 * (flops.per_token + flops.per_target) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert 3 * flops.of(np.array([23]), 23) == count_flops(model, None).of(np.array([23]), 23)


def test_the_reference_pass_is_one_forward_pass_over_the_data(recipe_for, capsys):
    recipe = recipe_for("dpo", train__epochs=2, train__batch_size=2, train__peak_tflops=1e-9)
    plan = planned(recipe)
    without_reference = planned(recipe_for("simpo", train__epochs=2, train__batch_size=2))
    assert (plan["steps"], without_reference["reference_flops"]) == (6, 0)
    assert without_reference["flops"] == plan["flops"] - plan["reference_flops"] == 2 * 3 * plan["reference_flops"]
    assert plan["reference_seconds"] == pytest.approx(plan["seconds_per_step"])
    show_plan(recipe, None, None, as_json=False)
    assert f"of which the reference pass takes {plan['reference_flops']:.3g} FLOPs, about" in capsys.readouterr().out


def test_a_step_of_kto_counts_its_mismatched_samples(recipe_for):
    recipe = recipe_for("kto", data__packing=False, data__shuffle=False, train__batch_size=7)
    with live.assembled(recipe) as (job, trainer, _):
        samples = job.data.train
        training = trainer.flops
    prompts = np.array([sample.replies[0].start for sample in samples])
    mismatched_lengths = prompts + np.roll(samples.lengths - prompts, 1)
    expected = training.of_samples(samples) + training.of(mismatched_lengths, int(samples.targets.sum())) // 3
    assert live.train(recipe).metrics[0]["flops"] == expected
    plan = planned(recipe)
    assert plan["flops"] - plan["reference_flops"] == pytest.approx(expected, rel=0.01)
    assert 3 * plan["reference_flops"] == 2 * training.of_samples(samples)


def test_a_step_of_distillation_counts_the_teacher_s_forward_pass(saved, tokens):
    teacher = saved("gemma2")
    student, alone = (planned(live.recipe(folder, tokens))["flops"] for folder in (saved("llama"), teacher))
    recipe = live.recipe(saved("llama"), tokens, objective__name="distill", objective__teacher=str(teacher))
    assert first_line(recipe)["flops"] == planned(recipe)["flops"] == student + alone // 3


@pytest.mark.parametrize("packing", ["auto", False])
def test_the_plan_knows_the_smallest_micro_batch_that_splits_no_pair(recipe_for, packing):
    recipe = recipe_for("simpo", data__packing=packing, train__micro_batch_tokens=8)
    (sentence,) = (line for line in planned(recipe)["assumptions"] if "longest pair" in line)
    needed = int(sentence.split()[4])
    with live.assembled(recipe) as (job, trainer, _):
        batcher = trainer.engine.batcher
        batcher.micro_batch_tokens = needed
        assert not len(batcher.rank_batches(job.data.train).split)
        batcher.micro_batch_tokens = needed - 5  # A packed row leaves out the last two tokens of each sample.
        assert len(batcher.rank_batches(job.data.train).split)


def test_auto_makes_room_for_the_longest_pair_unless_that_takes_recomputation(tokens):
    model = meta_model(AutoConfig.for_model("llama", **DENSE))
    profile = MemoryProfile.of(model, torch.bfloat16, NoTrace("not tried"), 8000)
    work = Work(longest=8000, step=64_000, longest_pair=15_000)
    recipe = live.recipe("m", tokens)
    layout = Layout(8)

    def fit_into_the_memory_of(settings, work=work):
        needed = sum(footprint.footprint(profile, layout, settings, "cuda").values()) + 1
        return Planner(recipe, profile, layout, work, "cuda", needed / AUTO_SHARE).fit()

    resharded = MemorySettings(15_000, recompute=False, reshard=True)
    assert fit_into_the_memory_of(resharded) == resharded
    assert not fit_into_the_memory_of(resharded, work._replace(longest_pair=0)).reshard
    assert not fit_into_the_memory_of(replace(resharded, tokens=9000)).recompute
    for device_type in ("cpu", "cuda"):  # A pipeline would otherwise choose small micro-batches.
        assert Planner(recipe, profile, Layout(8, pipeline=8), work, device_type, 1e15).fit().tokens == 15_000


def test_a_teacher_adds_its_shards_and_a_reference_has_to_fit_alone(config_only, tokens):
    student = config_only("student", num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    keys = {"objective__name": "distill", "objective__teacher": config_only("8b"), "model__precision": "bf16"}
    plan = planned(live.recipe(student, tokens, train__micro_batch_tokens=512, **keys), 1, "h100")
    assert plan["second_model_parameters"] == PARAMETERS
    assert 2 * PARAMETERS < plan["memory"]["teacher"] < 2.5 * PARAMETERS

    large, small = (
        MemoryProfile.of(
            meta_model(AutoConfig.for_model("llama", **sizes)).requires_grad_(is_trained),
            torch.bfloat16,
            NoTrace("not tried"),
        )
        for sizes, is_trained in ((DENSE, False), (DENSE | {"num_hidden_layers": 1, "hidden_size": 256}, True))
    )

    def sizes(profile, ranks=1):
        return footprint.footprint(profile, Layout(ranks), MemorySettings(512, False, True), "cpu")

    output_layer = 2 * DENSE["vocab_size"] * DENSE["hidden_size"]
    assert 2 * PARAMETERS / 8 + output_layer < sizes(replace(small, teacher=large), 8)["teacher"] < PARAMETERS
    with_states = sizes(replace(small, teacher=large, step_targets=1000))
    assert with_states["teacher"] - sizes(replace(small, teacher=large))["teacher"] == 1000 * 2 * DENSE["hidden_size"]
    assert sizes(replace(large, separate_reference=small))["reference"] == 0
    assert 2 * PARAMETERS < sum(sizes(replace(small, separate_reference=large)).values()) < 2.2 * PARAMETERS


def test_the_layouts_divide_the_teacher_too(config_only, tokens):
    recipe = live.recipe(config_only("student", num_hidden_layers=2), tokens)
    teacher = config_only("teacher", num_hidden_layers=1)
    distilling = updated(recipe, {"objective.name": "distill", "objective.teacher": teacher})
    alone, with_teacher = (
        {option["keys"]["parallel.pipeline"] for option in planned(each, 2, "h100")["layouts"]}
        for each in (recipe, distilling)
    )
    assert (alone, with_teacher) == ({1, 2}, {1})


def test_a_node_has_room_for_a_teacher_s_tensors_and_states(config_only, tokens):
    student = config_only("student", num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    recipe = live.recipe(student, tokens, slurm__gpus_per_node=8, train__batch_tokens=2**20)
    distilling = updated(recipe, {"objective.name": "distill", "objective.teacher": config_only("8b")})
    width = DENSE["hidden_size"]
    needed = host_memory.of_a_node(distilling)
    assert needed > 8 * (4e9 + 3 * 4 * DENSE["vocab_size"] * width) + 4 * width * 2**20 > host_memory.of_a_node(recipe)
    assert host_memory.of_a_node(distilling, is_rehearsal=True) > needed + 4 * PARAMETERS


@pytest.mark.gpu
def test_a_run_on_a_gpu_plans_for_its_teacher(saved, tokens):
    recipe = live.recipe(saved("llama"), tokens, objective__name="distill", objective__teacher=str(saved("llama")))
    with live.assembled(recipe) as (job, trainer, _):
        assert trainer.planned["teacher"] >= 4 * job.second_model.base.num_parameters()
