"""Whole runs: a checkpoint of any layout resumes on any other, and all export the same files."""

import shutil

import pytest
import torch

from tests.layouts.matrix import layout_keys
from tests.support import live
from tests.support.files import figures, weights
from tests.support.ranks import on_ranks

KEYS = {"train__batch_size": 4, "optimizer__lr": 1e-3, "optimizer__eps": 1e-3, "data__validation": 0.2}


def recipe(model, data, output, layout, **keys):
    return live.recipe(model, data, output=output, **KEYS | keys, **layout_keys(layout))


@pytest.mark.cases(slow=["every axis alone"])
@pytest.mark.parametrize(
    ("kind", "keys", "chain"),
    [
        pytest.param(
            "qwen3_moe",
            {},
            [(2, "tensor=2"), (2, "pipeline=2"), (2, "context=2"), (2, "expert=2")],
            id="every axis alone",
        ),
        pytest.param(
            "llama",
            {},
            [(4, "tensor=2"), (4, "pipeline=2 context=2"), (1, ""), (4, "tensor=2 sequence=1 pipeline=2")],
            id="dense",
        ),
        pytest.param(
            "qwen3_moe",
            {"model__init": "random"},
            [(2, "pipeline=2"), (4, "expert=2"), (4, "tensor=2 expert=2")],
            id="random MoE",
        ),
        pytest.param("qwen3_moe", {"lora__rank": 4}, [(2, "expert=2"), (4, "tensor=2 pipeline=2")], id="MoE LoRA"),
    ],
)
def test_each_step_on_another_layout(saved, tokens, tmp_path, kind, keys, chain):
    keys = keys | {"train__steps": len(chain)}
    alone = live.train(recipe(saved(kind), tokens, "alone", "", **keys))
    for step, (ranks, layout) in enumerate(chain, 1):
        own = recipe(saved(kind), tokens, str(tmp_path / "moved"), layout, **keys)
        work = (live.train_until, own, step) if step < len(chain) else (live.train, own)
        moved = on_ranks(ranks, *work)[0]
    for ours, theirs in zip(figures(moved), figures(alone), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(weights(moved.export), weights(alone.export), rtol=0, atol=1e-6)
    later = live.export(moved, tmp_path / "later")
    names = sorted(path.name for path in alone.export.iterdir())
    assert sorted(path.name for path in moved.export.iterdir()) == names
    for name in (name for name in names if name.endswith(".safetensors")):
        assert (later / name).read_bytes() == (moved.export / name).read_bytes()


@pytest.mark.long
def test_dropout_replays_exactly_on_the_same_layout(saved, tokens, tmp_path):
    model = saved("gpt2", resid_pdrop=0.2, attn_pdrop=0.2)
    keys = {"train__steps": 2, "checkpoint__every": 1}
    own = recipe(model, tokens, str(tmp_path / "run"), "tensor=2 pipeline=2", **keys)
    run = on_ranks(4, live.train, own)[0]
    continuous = weights(shutil.move(run.export, tmp_path / "continuous"))
    shutil.rmtree(run.path / "checkpoints/step-000002")
    torch.testing.assert_close(weights(on_ranks(4, live.train, own)[0].export), continuous, rtol=0, atol=0)
