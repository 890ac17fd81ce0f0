"""The default export keeps the training, and the run reports the export's own loss."""

import json
import shutil

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.support import live, ranks
from tests.support.files import edit_json, edit_tensors, weights
from truetune.checkpoint.run import sealed
from truetune.export.dtype_choice import share_kept
from truetune.monitor.rounding import describe

# Learning rates.
TINY = 1e-6
SMALL = 2.4e-4
LARGE = 0.02


def stored_dtype(folder):
    """Return the one dtype of the folder's weights, and assert that transformers loads them in it."""
    (dtype,) = {tensor.dtype for tensor in weights(folder).values()}
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == dtype  # what the config makes a loader use
    return dtype


def plain_loss(folder, rows):
    """Return the stock model's mean loss over the targets of `rows`, in fp32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = 0
    targets = 0
    with torch.no_grad():
        for row in rows:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
            labels = torch.tensor(row["labels"][1:])
            total += functional.cross_entropy(logits.double(), labels, reduction="sum").item()
            targets += int((labels != -100).sum())
    return total / targets


@pytest.fixture
def recipe(saved, tokens):
    def make(lr, source=None, **keys):
        keys = {"data__validation": str(tokens), "optimizer__lr": lr, "train__steps": 2, **keys}
        return live.recipe(source or saved("llama", torch.bfloat16), tokens, **keys)

    return make


@pytest.mark.parametrize(("lr", "dtype"), [(TINY, torch.float32), (SMALL, torch.float16), (LARGE, torch.bfloat16)])
def test_the_default_is_the_narrowest_dtype_that_keeps_the_training(recipe, rows, capsys, lr, dtype):
    run = live.train(recipe(lr))
    output = capsys.readouterr().out
    assert stored_dtype(run.export) == dtype

    before, after = (line["validation_loss"] for line in run.metrics if "validation_loss" in line)
    own = plain_loss(run.export, rows)
    assert (before - own) / (before - after) > 0.95
    assert run.verification["validation_loss"] == pytest.approx(own, abs=2e-6)
    assert f"The export's own validation loss is {own:.4g}." in output
    page = (run.path / "report.html").read_text()
    assert "Export&#39;s validation loss" in page
    for text in (output, page):
        assert ("Serving it in bf16 would lose" in text) == (dtype != torch.bfloat16)


@pytest.mark.parametrize("asked", ["source", "bf16"])
def test_a_dtype_that_the_user_chose_is_kept_and_its_cost_is_told(recipe, rows, capsys, asked):
    run = live.train(recipe(TINY, export__dtype=asked))
    assert stored_dtype(run.export) == stored_dtype(live.export(run, "again")) == torch.bfloat16
    assert "Rounding loses much of what was learned" in capsys.readouterr().out
    assert run.verification["validation_loss"] == pytest.approx(plain_loss(run.export, rows), abs=2e-6)
    assert stored_dtype(live.export(run, "auto", dtype="auto")) == torch.float32


@pytest.mark.parametrize(("lr", "dtype"), [(TINY, torch.float32), (LARGE, torch.bfloat16)])
def test_a_merged_adapter_gets_its_dtype_in_the_same_way(recipe, lr, dtype):
    run = live.train(recipe(lr, lora__rank=4))
    assert run.verification["validation_loss"] == run.metrics[-1]["validation_loss"]
    assert stored_dtype(live.export(run, "merged", merge=True)) == dtype
    assert live.invoke("verify", run.path, "--export", "merged")[0] == 0


@pytest.mark.parametrize(("scale", "dtype"), [(1, torch.float16), (2**16, torch.float32)])
def test_fp16_is_passed_over_if_the_activations_would_overflow_it(recipe, saved, tmp_path, scale, dtype):
    source = shutil.copytree(saved("llama", torch.bfloat16), tmp_path / "source")

    def scale_a_neuron_that_nothing_reads(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][0] *= scale
        tensors["model.layers.0.mlp.down_proj.weight"][:, 0] = 0

    edit_tensors(source, scale_a_neuron_that_nothing_reads)
    run = live.train(recipe(4e-4, source, lora__rank=4, lora__targets=["v_proj"]))
    merged = live.export(run, "merged", merge=True)
    assert stored_dtype(merged) == dtype
    assert list(json.loads((merged / "verification.json").read_text())["rounding"]["rejected"]) == ["bfloat16"]


def test_a_tensor_that_loaders_widen_beside_fp16_is_not_rounded_to_the_sources_bf16(recipe, saved):
    run = live.train(recipe(SMALL, saved("gpt_oss", torch.bfloat16), export__dtype="fp16"))
    stored = weights(run.export)
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16, torch.float32}
    assert stored["model.norm.weight"].dtype == torch.float32


def test_an_unchanged_model_keeps_the_source_dtype(recipe):
    assert stored_dtype(live.train(recipe(0.0)).export) == torch.bfloat16


def test_the_share_falls_with_a_change_that_is_undone_and_with_one_that_is_buried():
    generator = torch.Generator().manual_seed(0)
    before, change, noise = (torch.randn(400, 50, generator=generator) * scale for scale in (1, 0.01, 0.01))
    trained = before + change
    assert share_kept(before, trained, trained) == 1
    assert share_kept(before, trained, before + 0.9 * change) == pytest.approx(0.9, abs=1e-3)
    assert share_kept(before, trained, trained + 0.5 * noise) == pytest.approx(0.75, abs=0.03)
    assert share_kept(before, trained, before) == share_kept(before, trained, trained * torch.nan) == 0


def test_a_checkpoint_from_when_source_was_the_default_exports_with_auto(recipe, capsys):
    run = live.train(recipe(TINY, export__dtype="source", output="run"))
    path = run.path / "checkpoints/step-000002/manifest.json"
    path.write_text(json.dumps(sealed(edit_json(path, lambda content: content.pop("defaults")))))
    assert stored_dtype(live.export(run, "out")) == torch.float32
    capsys.readouterr()
    live.train(recipe(TINY, output="run"))  # its own command still finds it finished
    assert "Rounding loses much of what was learned" in capsys.readouterr().out


def test_a_share_just_below_the_limit_is_not_shown_as_the_limit():
    rounding = {"dtype": "float16", "rejected": {"bfloat16": 0.9497}, "overflows_fp16": False}
    assert "bf16 keeps only 94.9%" in describe(rounding)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [{}, {"parallel__tensor": 2}, {"parallel__pipeline": 2}])
def test_several_ranks_choose_the_same_dtype_and_measure_the_same_loss(recipe, rows, axis):
    run = ranks.on_ranks(2, live.train, recipe(SMALL, train__micro_batch_tokens=50, **axis))[0]
    assert stored_dtype(run.export) == torch.float16
    assert run.verification["validation_loss"] == pytest.approx(plain_loss(run.export, rows), abs=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("lr", "dtype"), [(TINY, torch.float32), (SMALL, torch.float16)])
def test_a_gpu_chooses_the_same_dtype(recipe, rows, lr, dtype):
    run = live.train(recipe(lr, model__precision="auto"))
    assert stored_dtype(run.export) == dtype
    assert run.verification["validation_loss"] == pytest.approx(plain_loss(run.export, rows), abs=1e-5)
