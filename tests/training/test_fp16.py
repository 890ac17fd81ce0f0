"""fp16 with loss scaling: the reference loop's gradients, no skipped step, an exact resume, and clear refusals."""

import math
import random
import shutil
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.objectives import test_distill
from tests.objectives.test_weights import gradients_of, randomise_adapters
from tests.support import live, plain, plain_preference, preference, tiny, vision
from tests.support.ranks import on_ranks
from truetune.checkpoint import manifest
from truetune.errors import BadInput, RunFailed
from truetune.parallel import engine, loss_scale
from truetune.parallel.loss_scale import LossScale
from truetune.recipe.schema import updated
from truetune.training import build, disk, fp16, loop
from truetune.training import job as jobs

LIMIT = 10 * torch.finfo(torch.float16).eps  # a gradient has been rounded some tens of times on its way
FP16 = {"model__precision": "fp16"}
LORA = {"lora__rank": 4}
METHODS = {"full": {}, "lora": LORA}
MLP = "model.layers.1.mlp"


def edited(source, folder, factors):
    """Return a copy of a model in which the named tensors are multiplied by their factors."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: tensors[name] * factor for name, factor in factors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def overflowing(source, folder):
    """Return a model whose weights fit fp16, and whose product of gate and up in its last MLP does not."""
    return edited(source, folder, {f"{MLP}.gate_proj.weight": 1e3, f"{MLP}.up_proj.weight": 1e3})


def starting_at(scale):
    return mock.patch.object(engine, "LossScale", partial(LossScale, scale))


def first_step(recipe, scale="default"):
    """Return the line of step 1, the gradients that its update used, and the adapters before it."""
    with live.prepared(recipe) as (job, trainer):
        if scale != "default":
            trainer.engine.loss_scale = scale and LossScale(scale)
        adapters = randomise_adapters(trainer)
        gradients = {}
        trainer.optimizer.register_step_pre_hook(lambda *_: gradients.update(gradients_of(trainer)))
        return loop.take_step(job, trainer, 1), gradients, adapters


def worst_error(gradients, model):
    return max(plain.floored_errors(gradients, plain.gradients(model)).values())


def test_the_scale_falls_until_the_step_fits_and_grows_again_later():
    scale = LossScale(1024.0)
    assert [(scale.adjust(7, norm), scale.value) for norm in (math.inf, math.nan, 1.0)] == [
        (True, 512),
        (True, 128),
        (False, 128),
    ]
    values = []
    for step in range(7, 8 + 2 * loss_scale.GROWTH_STEPS):
        scale.after_update(step)
        values.append(scale.value)
    assert values == [128] * loss_scale.GROWTH_STEPS + [256] * loss_scale.GROWTH_STEPS + [512]


@pytest.mark.parametrize(
    ("norm_at", "end"),
    [
        (lambda _: math.nan, loss_scale.SMALLEST),
        (lambda _: 0.0, loss_scale.LARGEST),
        (lambda scale: 1e-9 if scale < 2**20 else math.inf, 2**19),  # too small, and then too large
    ],
)
def test_the_repeats_of_a_step_end(norm_at, end):
    scale = LossScale()
    assert not all(scale.adjust(1, norm_at(scale.value)) for _ in range(16))
    assert scale.value == end


def simulated_steps(norms, largest):
    """Return each step's repeats and final scaled norm, if a pass overflows when that norm exceeds `largest`."""
    scale = LossScale()
    steps = []
    for step, norm in enumerate(norms, 1):
        repeats = 0
        while scale.adjust(step, norm if norm * scale.value <= largest else math.inf):
            repeats += 1
        steps.append((repeats, norm * scale.value))
        scale.after_update(step)
    return steps


@pytest.mark.parametrize("largest", [2**17, 2**9, 2**4])
def test_the_scale_recovers_from_each_spike_at_once_and_few_steps_are_repeated(largest):
    generator = random.Random(0)
    norms = [generator.lognormvariate(0, 0.5) for _ in range(400)]
    norms[200] = norms[210] = 1e8
    steps = simulated_steps(norms, largest)
    assert min(steps[201][1], steps[211][1]) > min(largest, 2**12) / 8
    assert sum(repeats > 0 for repeats, _ in steps) < 20


LAYOUTS = {
    "one rank": (1, {}),
    "fsdp": (2, {}),
    "pipeline": (2, {"parallel__pipeline": 2}),
    "tensor": (2, {"parallel__tensor": 2}),
    "context": (2, {"parallel__context": 2}),
}


@pytest.mark.cases(usual=["full-one rank"], slow=["full-pipeline", "lora-fsdp"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_that_overflows_is_repeated_and_has_the_plain_gradients(saved, tokens, rows, method, layout):
    ranks, keys = LAYOUTS[layout]
    keys = {**keys, **FP16, **METHODS[method], "train__micro_batch_tokens": 50, "optimizer__clip_norm": 0.01}
    outcomes = on_ranks(ranks, first_step, live.recipe(saved("llama"), tokens, **keys), 2.0**26)
    line, gradients, adapters = outcomes[0]
    assert {(own["loss_scale"], own["repeats"]) for own, *_ in outcomes} == {(line["loss_scale"], line["repeats"])}
    assert line["repeats"] > 0
    model = plain.load(saved("llama"), adapters)
    assert line["loss"] == pytest.approx(plain.loss(model, rows), rel=LIMIT)
    norm = torch.nn.utils.clip_grad_norm_(plain.trained(model).values(), 0.01)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=LIMIT)
    assert worst_error(gradients, model) < LIMIT


@pytest.mark.cases(usual=["lora"], slow=["full"])
@pytest.mark.parametrize("method", METHODS)
def test_the_tiny_gradients_of_a_preference_loss_are_lost_without_the_scale(saved, tmp_path, method):
    rows = preference.pairs()
    keys = {"objective__name": "dpo", "objective__beta": 1e-8, "data__shuffle": False, **FP16, **METHODS[method]}
    recipe = live.recipe(saved("llama"), preference.write(tmp_path, rows), **keys)
    line, gradients, adapters = first_step(recipe)
    model = plain.load(saved("llama"), adapters)
    plain_preference.step(model, plain.load(saved("llama")), preference.answers(rows), "dpo", beta=1e-8)
    assert line["loss_scale"] > LossScale().value
    assert worst_error(gradients, model) < LIMIT
    assert worst_error(first_step(recipe, None)[1], model) > 0.5


@pytest.mark.cases(usual=["sft"], slow=["distill"])
@pytest.mark.parametrize("objective", ["sft", "distill"])
def test_the_scale_reaches_the_gradients_that_the_output_layer_forms_in_the_forward_pass(saved, tmp_path, objective):
    """The rows of tokens that are no target get only the softmax's tiny probabilities, as in a large vocabulary."""
    folder = tmp_path / "peaked"
    model = tiny.build("phi")
    model.lm_head.bias.data[100:] -= 13
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    rows = [{"input_ids": list(range(3, 90)), "labels": list(range(3, 90))}]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    recipe = live.recipe(folder, data, optimizer__clip_norm=None, **FP16)
    if objective == "distill":
        teacher = edited(folder, tmp_path / "teacher", {"lm_head.weight": 0.1, "lm_head.bias": 3})
        recipe = test_distill.recipe_of(folder, teacher, data, optimizer__clip_norm=None, **FP16)
        recipe = updated(recipe, {"objective.temperature": 1.0})
    in_fp32 = updated(recipe, {"model.precision": "fp32"})

    def rare_rows(*arguments):
        return {"rows": first_step(*arguments)[1]["lm_head.weight"][100:]}

    expected = rare_rows(in_fp32)
    assert plain.relative_errors(rare_rows(recipe, 2.0**18), expected)["rows"] < LIMIT
    with mock.patch.object(LossScale, "weight_factor", lambda *_: 1.0):
        assert plain.relative_errors(rare_rows(recipe, 2.0**18), expected)["rows"] > 10 * LIMIT


def resumed_and_whole(model, data, keys):
    """Train with a scale that grows after every step, so that it keeps overflowing. Return both runs."""

    def recipe(output):
        return live.recipe(model, data, output=output, train__steps=9, train__batch_size=4, **keys)

    with mock.patch.object(loss_scale, "GROWTH_STEPS", 1), starting_at(2.0**20):
        live.train_until(recipe("resumed"), 5)
        return live.train(recipe("resumed")), live.train(recipe("whole"))


@pytest.mark.cases(usual=["lora-1"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_is_the_same_bit_for_bit(saved, chats, method, ranks):
    keys = {**FP16, **METHODS[method], "optimizer__lr": 1e-3, "lora__dropout": 0.1} if method == "lora" else FP16
    resumed, whole = on_ranks(ranks, resumed_and_whole, saved("llama", torch.bfloat16), chats, keys)[0]

    def figures(run):
        return [[line[key] for key in ("step", "loss", "grad_norm", "loss_scale", "repeats")] for line in run.metrics]

    assert figures(resumed) == figures(whole)
    assert whole.metrics[5]["loss_scale"] < 2.0**20
    assert any(line["repeats"] for line in whole.metrics[5:])
    assert manifest.read(resumed, 9).manifest.loss_scale == manifest.read(whole, 9).manifest.loss_scale
    (weights,) = (path.name for path in whole.export.glob("*.safetensors"))
    assert (resumed.export / weights).read_bytes() == (whole.export / weights).read_bytes()


@pytest.mark.cases(slow=["1"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_qlora_has_the_gradients_that_it_has_in_fp32(saved, tokens, ranks):
    recipe = live.recipe(saved("llama", torch.bfloat16), tokens, model__quantize="nf4", **LORA)
    expected = first_step(recipe)[1]
    gradients = on_ranks(ranks, first_step, updated(recipe, {"model.precision": "fp16"}))[0][1]
    assert max(plain.floored_errors(gradients, expected).values()) < LIMIT


def test_a_forward_overflow_ends_the_run_at_once_and_its_fix_works(saved, tokens):
    keys = {"output": "out", "train__steps": 3, "checkpoint__every": 1}
    take_step = loop.take_step

    def with_large_weights(job, trainer, step):
        if step == 3:
            for name in ("gate_proj", "up_proj"):
                live.parameters(trainer)[f"{MLP}.{name}.weight"].data *= 1e3
        return take_step(job, trainer, step)

    with (
        mock.patch.object(loop, "take_step", with_large_weights),
        mock.patch.object(loop, "forward_backward", wraps=loop.forward_backward) as passes,
        starting_at(256.0),
        pytest.raises(RunFailed, match=rf"Step 3 .* {MLP}.down_proj overflows fp16 .* fp32 --accept-changes --output"),
    ):
        live.train(live.recipe(saved("llama"), tokens, **keys, **FP16))
    assert passes.call_count == 3
    run = live.train(live.recipe(saved("llama"), tokens, **keys), accept_changes=True)
    assert ["loss_scale" in line for line in run.metrics] == [True, True, False]


def test_gradients_that_no_scale_cures_end_the_run(saved, tokens):
    with live.prepared(live.recipe(saved("llama"), tokens, **FP16)) as (job, trainer):
        trainer.engine.parameters[0].register_hook(lambda gradient: gradient * math.nan)
        with pytest.raises(RunFailed, match="gradients are not finite in fp16 even at the smallest loss scale"):
            loop.take_step(job, trainer, 1)


REFUSED = {
    "activation": ({f"{MLP}.gate_proj.weight": 1e3, f"{MLP}.up_proj.weight": 1e3}, rf"in {MLP}.down_proj reaches"),
    "weight": ({"model.norm.weight": 1e6}, "the weight model.norm.weight exceeds"),
    "underflow": (
        {f"{MLP}.up_proj.weight": 1e-7, f"{MLP}.gate_proj.weight": 1e3, f"{MLP}.down_proj.weight": 1e4},
        "differ",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_fp16_is_refused_before_training_for_a_model_that_leaves_its_range(saved, tokens, tmp_path, case, monkeypatch):
    factors, cause = REFUSED[case]
    monkeypatch.setattr(loop, "take_step", None)
    folder = edited(saved("llama", torch.bfloat16), tmp_path / "model", factors)
    with pytest.raises(BadInput, match=f"model.precision: .*{cause}.*fp32") as refusal:
        live.train(live.recipe(folder, tokens, **FP16, **LORA))
    assert "--output" not in str(refusal.value)  # There is no checkpoint to go on from.


def without_bf16():
    return mock.patch.object(jobs, "compute_precision", lambda recipe, *_: jobs.gpu_precision(recipe, False))


def trained_under_auto(recipe):
    """Return the run, its notes, and the precisions that the disk was checked for. No fp16 model may be left over."""
    build_engine = build.build_engine
    models = []

    def watched(job, spec, model, *arguments):
        assert spec.dtype == torch.float16 or [earlier() for earlier in models] == [None] * len(models)
        models.extend([weakref.ref(model)] * (spec.dtype == torch.float16))
        return build_engine(job, spec, model, *arguments)

    with (
        without_bf16(),
        mock.patch.object(build, "build_engine", watched),
        mock.patch.object(live.Terminal, "note") as note,
        mock.patch.object(disk, "require_room", wraps=disk.require_room) as require_room,
    ):
        run = live.train(recipe)
    notes = " ".join(call.args[0] for call in note.call_args_list)
    return run, notes, [call.args[0].recipe.model.precision for call in require_room.call_args_list]


@pytest.fixture
def underflowing(saved, tmp_path):
    return edited(saved("llama", torch.bfloat16), tmp_path / "underflowing", REFUSED["underflow"][0])


@pytest.mark.cases(usual=["one rank"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_auto_loads_a_model_that_underflows_again_in_fp32(underflowing, tokens, layout):
    ranks, keys = LAYOUTS[layout]
    recipe = live.recipe(underflowing, tokens, model__precision="auto", train__steps=1, **LORA, **keys)
    run, notes, checked_for = on_ranks(ranks, trained_under_auto, recipe)[0]
    assert (run.recipe.model.precision, "loss_scale" in run.metrics[0]) == ("fp32", False)
    assert "This run is in fp32, which is slower and needs more memory: in fp16 the losses of the model" in notes
    assert checked_for == ["fp16", "fp32"]


@pytest.mark.slow
def test_the_fallback_computes_the_reference_log_probabilities_again(saved, underflowing, tmp_path):
    data = preference.write(tmp_path, preference.pairs())
    keys = {"objective__name": "dpo", "objective__reference": str(saved("llama")), "train__steps": 1, **LORA}
    run, notes, _ = trained_under_auto(live.recipe(underflowing, data, model__precision="auto", **keys))
    assert "its log-probabilities are computed again" in notes
    assert run.metrics[0]["loss"] == live.first_line(live.recipe(underflowing, data, output="fp32", **keys))["loss"]


@pytest.mark.slow
def test_auto_takes_fp32_if_the_model_s_code_fails_in_fp16(saved, tokens, monkeypatch):
    forward = LlamaDecoderLayer.forward

    def masking(layer, hidden, *args, **kwargs):
        return forward(layer, hidden.masked_fill(hidden.isnan(), -1e9), *args, **kwargs)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", masking)
    run, notes, _ = trained_under_auto(live.recipe(saved("llama"), tokens, model__precision="auto", train__steps=1))
    assert run.recipe.model.precision == "fp32"
    assert "a trial pass in fp16 fails" in notes


@pytest.mark.long
def test_a_rehearsal_falls_back_as_the_run_would(underflowing, tokens):
    words = ["--model.name", underflowing, "--data.train", tokens, "--lora.rank", 4]
    with without_bf16():
        status, printed = live.invoke("rehearse", *words)
    assert (status, "This run is in fp32" in printed) == (0, True), printed


def test_the_range_is_checked_again_when_a_resumed_run_gets_another_model(saved, tokens, tmp_path):
    keys = {"output": "out", "train__steps": 2, "model__precision": "auto", **LORA}
    with without_bf16(), mock.patch.object(live.Terminal, "progress", wraps=live.Notes().progress) as progress:
        live.train_until(live.recipe(saved("llama"), tokens, **keys), 1)
        assert mock.call("Checking fp16's range", None) in progress.call_args_list
        with pytest.raises(BadInput, match=rf"{MLP}.down_proj reaches"):
            live.train(live.recipe(overflowing(saved("llama"), tmp_path / "big"), tokens, **keys), accept_changes=True)


def test_a_teacher_that_overflows_is_refused(saved, chats, tmp_path):
    recipe = test_distill.recipe_of(saved("llama"), overflowing(saved("llama"), tmp_path / "big"), chats, **FP16)
    with pytest.raises(BadInput, match=f"{MLP}.down_proj of objective.teacher reaches"):
        live.train(recipe)


@pytest.mark.slow
def test_an_overflow_in_the_vision_encoder_is_found(saved, tmp_path):
    name = next(name for name in load_file(saved("llava") / "model.safetensors") if "patch_embedding.weight" in name)
    folder = edited(saved("llava"), tmp_path / "big", {name: 5e4})
    with pytest.raises(BadInput, match=r"an activation in .*patch_embedding reaches"):
        live.train(live.recipe(folder, vision.chats(tmp_path)[0], **FP16))


@pytest.mark.cases(slow=["llama"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", "mixtral", "granitemoehybrid", "gpt2"])
def test_an_adapter_is_verified_on_the_weights_as_fp16_has_rounded_them(saved, chats, tmp_path, kind):
    """gpt_oss declares that its norms stay in fp32 beside fp16, and not beside bf16."""
    run = live.train(live.recipe(saved(kind), chats, train__steps=2, **FP16, **LORA))
    card = (run.export / "README.md").read_text()
    assert "w.half()" in card
    assert ("input_layernorm" in card) == (kind == "gpt_oss")
    live.export(run, tmp_path / "merged", merge=True)


def chosen_precision(recipe):
    """Return what `auto` ends with on this rank, as if its device were a GPU without bf16."""
    terminal = live.Notes()
    device = live.rank_device()
    job = live.prepare_job(updated(recipe, {"model.precision": "fp16"}), device, terminal)
    with live.join(recipe.parallel, device) as mesh:
        checked = fp16.checked_job(job, recipe, mesh, terminal)
    return checked.recipe.model.precision, checked.run == job.run


@pytest.mark.slow
def test_all_ranks_fall_back_to_fp32_in_the_same_folder(saved, tokens, tmp_path):
    recipe = live.recipe(overflowing(saved("llama"), tmp_path / "big"), tokens, model__precision="auto")
    assert on_ranks(2, chosen_precision, recipe) == [("fp32", True)] * 2


@pytest.mark.long
def test_qlora_with_new_tokens_and_tiles_ends_verified_and_is_trained_on(saved, chats, tmp_path):
    keys = {"model__quantize": "nf4", "model__add_tokens": ["what is"], "train__tile_tokens": 16, **LORA}
    recipe = live.recipe(saved("llama", torch.bfloat16), chats, train__steps=2, output="first", **keys)
    expected = first_step(updated(recipe, {"output": "fp32"}))[1]
    recipe = updated(recipe, {"model.precision": "fp16"})
    gradients = first_step(updated(recipe, {"output": "fp16"}))[1]
    assert any("token_adapter" in name for name in gradients)
    assert max(plain.floored_errors(gradients, expected).values()) < LIMIT
    run = live.train(recipe)
    live.export(run, tmp_path / "merged", merge=True)
    second = live.train(live.recipe(run.path, chats, train__steps=1, output="second", **FP16, **LORA))
    assert second.metrics[0]["loss_scale"] > 1
