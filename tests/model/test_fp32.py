"""Tensors that belong in fp32 are never rounded, from the source to the export."""

import shutil
from contextlib import ExitStack

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

import truetune
from tests.support import live, plain, tiny
from tests.support.files import edit_tensors, weights
from tests.support.ranks import on_ranks
from tests.zoo import models
from truetune import BadInput, CheckFailed
from truetune.checkpoint import manifest
from truetune.checkpoint.tensors import Reader
from truetune.model import structure
from truetune.private.torch import leaves

KEPT = {
    "mamba2": ("A_log", ".D", "dt_bias"),
    "nemotron_h": ("A_log", ".D", "dt_bias", "e_score_correction_bias", "gate.weight"),
    "qwen3_next": ("A_log", "dt_bias"),
    "deepseek_v3": ("e_score_correction_bias", "gate.weight"),
}
ROTARY = {"qwen3_next", "deepseek_v3"}


def in_bf16(model, folder, wide=()):
    """Save the model in bf16 and return the folder. The tensors whose names end in `wide` stay unrounded."""
    model.save_pretrained(folder)
    edit_tensors(folder, lambda t: t.update({n: v if n.endswith(wide) else v.bfloat16() for n, v in t.items()}))
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    return folder


class Products(TorchFunctionMode):
    """Records the dtype of the weight in each call of `linear`."""

    def __init__(self):
        super().__init__()
        self.types = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear:
            self.types.append(leaves(args)[1].dtype)
        return result


def seen_in_forward(recipe):
    """Return the tensors that the modules see (None for a shard), and the dtypes of the linear layers' weights."""
    seen = {}
    with live.assembled(recipe) as (job, trainer, _), ExitStack() as stack:
        engine = trainer.engine
        for prefix, module in engine.sharded_model.model.named_modules():

            def look(module, *_, prefix=prefix):
                own = [*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)]
                seen.update({structure.plain_name(n): (isinstance(t, DTensor), t.detach().clone()) for n, t in own})

            stack.enter_context(module.register_forward_pre_hook(look))
        with Products() as products:
            engine.total_loss(engine.batcher.rank_batches(job.data.train).batches)
        engine.forward_backward(engine.batcher.rank_batches(job.data.train).batches, 1)
    return {name: None if is_shard else tensor for name, (is_shard, tensor) in seen.items()}, products.types


def look_and_train(*recipes):
    return [seen_in_forward(recipe) for recipe in recipes], live.train(recipes[0])


@pytest.mark.cases(slow=["mamba2"])
@pytest.mark.parametrize("kind", KEPT)
def test_whole_and_unrounded_in_bf16_on_two_ranks(tmp_path, tokens, kind):
    model = models.build(kind)
    endings = KEPT[kind]
    for name, buffer in model.named_buffers():
        if name.endswith(endings):
            buffer.uniform_(0, 0.1)
    folder = in_bf16(model, tmp_path / kind, endings)
    keys = {"model__precision": "bf16", "output": str(tmp_path / "run"), "optimizer__lr": 1e-5}
    recipes = [
        live.recipe(folder, tokens, parallel__reshard_after_forward=True, export__dtype="source", **keys),
        live.recipe(folder, tokens, parallel__reshard_after_forward=False, lora__rank=2, **keys),
    ]
    looks, run = on_ranks(2, look_and_train, *recipes)[1]
    kept = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(endings)}
    frequencies = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    assert bool(frequencies) == (kind in ROTARY)
    unrounded = kept | frequencies
    for seen, products in looks:
        torch.testing.assert_close({name: seen[name] for name in unrounded}, unrounded, rtol=0, atol=0)
        assert products.count(torch.bfloat16) > 0.8 * len(products)

    source = weights(folder)
    exported = weights(run.export)
    saved = Reader(manifest.read(run, 1))
    assert {name: t.dtype for name, t in exported.items()} == {name: t.dtype for name, t in source.items()}
    assert all(saved.headers[f"model.{name}"].dtype == torch.float32 for name in kept)
    # An update that bf16 would swallow. Routers' biases are not trained.
    assert all(exported[n].equal(source[n]) == n.endswith("correction_bias") for n in source if n.endswith(endings))
    assert "fp32 tensors" in [check["name"] for check in run.verification["checks"]]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("patterns", ["*norm*", "lm_head,layers.0.self_attn.q_proj", "embed_tokens,mlp"])
def test_any_tensor_can_be_kept_and_gets_the_plain_gradient(saved, tokens, rows, ranks, patterns):
    keys = {"model__precision": "bf16", "model__keep_fp32": patterns, "train__micro_batch_tokens": 40}
    step = on_ranks(
        ranks, live.first_step, live.recipe(saved("qwen3"), tokens, train__activation_checkpointing=True, **keys)
    )[0]
    model = plain.load(saved("qwen3"))
    assert step.loss == pytest.approx(plain.loss(model, rows), rel=0.01)
    assert step.norm == pytest.approx(plain.norm(plain.gradients(model).values()), rel=0.02)
    assert max(plain.relative_errors(step.gradients, plain.gradients(model)).values()) < 0.05


def test_a_kept_linear_layer_multiplies_in_fp32_and_its_neighbours_do_not(saved, tokens):
    _, products = seen_in_forward(
        live.recipe(saved("qwen3"), tokens, model__precision="bf16", model__keep_fp32="v_proj")
    )
    assert products[:7] == [torch.float32 if number == 2 else torch.bfloat16 for number in range(7)]


def test_they_are_listed_exported_in_any_dtype_and_audited(tmp_path, tokens, capsys):
    folder = in_bf16(tiny.build("gpt_oss"), tmp_path / "model", ("model.norm.weight",))
    run = live.train(live.recipe(folder, tokens, model__precision="bf16", export__dtype="fp16", optimizer__lr=0))
    listed = "model.layers.*.self_attn.sinks, model.layers.*.mlp.router.bias, model.norm.weight"
    assert f"5 tensors, never rounded: {listed}" in capsys.readouterr().out
    name = "model.layers.1.self_attn.sinks"
    assert (
        weights(live.export(run, "bf16", dtype="bf16"))[name].dtype == weights(run.export)[name].dtype == torch.float32
    )
    copy = shutil.copytree(run.export, tmp_path / "copy")
    edit_tensors(copy, lambda tensors: tensors.update({name: tensors[name].bfloat16()}))  # the same values
    with live.verifier_in_process(), pytest.raises(CheckFailed, match=f"fp32 tensors: rounded or changed: {name}"):
        truetune.verify(run, export=copy)


@pytest.mark.long
def test_a_run_with_whole_and_sharded_tensors_resumes_on_another_layout(tmp_path, tokens):
    folder = in_bf16(tiny.build("gpt_oss"), tmp_path / "model")
    keys = {"model__precision": "bf16", "train__steps": 3, "optimizer__lr": 1e-3}
    whole, broken = (live.recipe(folder, tokens, output=str(tmp_path / name), **keys) for name in "ab")
    on_ranks(2, live.train_until, broken, 2)
    ends = [weights(live.train(recipe).export)["model.layers.0.self_attn.sinks"] for recipe in (whole, broken)]
    moved = ends[0] - weights(folder)["model.layers.0.self_attn.sinks"]
    assert (ends[0] - ends[1]).norm() < 0.1 * moved.norm()


def test_a_pattern_that_matches_nothing_is_refused(saved, tokens):
    with pytest.raises(BadInput, match=r"keep_fp32: q_prog matches no .*Did you mean q_proj"):
        live.train(live.recipe(saved("qwen3"), tokens, model__keep_fp32="q_prog"))
