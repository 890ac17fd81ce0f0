import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.checkpoint.test_export import edit_json
from tests.support import live, tiny
from tests.support.ranks import on_ranks
from truetune.checkpoint import export
from truetune.model import forward, head
from truetune.verification.checks import Check, divergence


@pytest.fixture(scope="module")
def runs(saved, tmp_path_factory):
    """A full and a LoRA run on a bf16 model, at the default learning rate."""
    home = tmp_path_factory.mktemp("runs")
    data = tiny.write_jsonl(home / "chats.jsonl", tiny.sums(12))
    source = saved("llama", torch.bfloat16)
    return {
        "full": live.train(live.recipe(source, data, output=str(home / "full"), optimizer__lr=1e-3)),
        "lora": live.train(live.recipe(source, data, output=str(home / "lora"), lora={})),
    }


def tensors(edit):
    def apply(folder):
        (path,) = folder.glob("*.safetensors")
        values = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(values, sorted(values)[-1])
        save_file(values, path)

    return apply


def setting(file, **changes):
    return lambda folder: edit_json(folder / file, lambda content: content.update(changes))


def swap_two_tokens(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]


FAULTS = [
    ("full", tensors(lambda t, last: t[last][:1].mul_(1.01)), "tensors"),
    ("full", tensors(lambda t, last: t[last][:1].fill_(math.nan)), r"logits \(max KL\)"),
    ("full", tensors(lambda t, last: t.pop(last)), "loads"),
    ("full", setting("config.json", tie_word_embeddings=False), "loads"),
    ("full", setting("config.json", rope_parameters={"rope_type": "default", "rope_theta": 10100.0}), "logits"),
    ("full", setting("config.json", rms_norm_eps=1e-5), "logits"),
    ("full", setting("generation_config.json", eos_token_id=0), "stop ids"),
    ("full", lambda folder: (folder / "chat_template.jinja").write_text(tiny.CHATML + " "), "chat template"),
    ("full", lambda folder: edit_json(folder / "tokenizer.json", swap_two_tokens), "tokenizer"),
    ("full", lambda folder: (folder / "config.json").unlink(), "loads"),
    ("lora", setting("adapter_config.json", lora_alpha=16), "logits"),
    ("lora", setting("adapter_config.json", target_modules=["q_proj"]), "loads"),
    ("lora", tensors(lambda t, last: t.update({last.removeprefix("base_model."): t.pop(last)})), "loads"),
]


@pytest.mark.parametrize(("method", "fault", "check"), FAULTS)
def test_a_planted_fault_fails_its_check(runs, tmp_path, method, fault, check):
    copy = shutil.copytree(runs[method].export, tmp_path / "copy")
    fault(copy)
    with live.stranger_in_process(), pytest.raises(truetune.CheckFailed, match=f"\n  {check}"):
        truetune.verify(runs[method], export=copy)
    assert runs[method].verification["passed"]


def test_a_harmless_re_save_passes(runs, tmp_path):
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(runs["full"].export).save_pretrained(tmp_path / "copy", max_shard_size="20KB")
    with live.stranger_in_process():
        assert truetune.verify(runs["full"].path, export=tmp_path / "copy")["passed"]


def test_a_failed_export_is_kept_and_fails_again_on_a_rerun(saved, tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "whole", lambda tensor: tensor.detach() * math.nan)
    for _ in range(2):
        with pytest.raises(truetune.CheckFailed):
            live.train(live.recipe(saved("llama"), tokens, output="out"))
    report = json.loads((tmp_path / "out/verification.json").read_text(), parse_constant=pytest.fail)
    assert report["passed"] is False
    assert all(check.keys() == {"name", "passed", "value", "limit", "detail"} for check in report["checks"])
    assert (tmp_path / "out/export/model.safetensors").exists()


def spoil_buffer(model):
    model.model.rotary_emb.inv_freq.mul_(1.01)


def break_tie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 1.001)


@pytest.mark.parametrize("spoil", [spoil_buffer, break_tie])
def test_a_fault_in_the_live_model_fails_too(saved, tokens, monkeypatch, spoil):
    write = export.write_weights
    monkeypatch.setattr(
        export, "write_weights", lambda folder, model, *rest: spoil(model) or write(folder, model, *rest)
    )
    with pytest.raises(truetune.CheckFailed, match="logits"):
        live.train(live.recipe(saved("llama"), tokens))


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1.001), ("bf16", 1.3)])
def test_a_wrong_loss_in_training_fails(saved, tokens, monkeypatch, precision, error):
    def wrong(hidden, *rest):
        return head.cross_entropy(hidden * error, *rest)

    monkeypatch.setattr(forward, "cross_entropy", wrong)
    with pytest.raises(truetune.CheckFailed, match="training forward"):
        live.train(live.recipe(saved("llama"), tokens, model__precision=precision))


def verdicts(*recipes):
    return [live.train(recipe) for recipe in recipes]


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_training_from_an_fp32_source_passes_with_sharp_limits(saved, tokens, tmp_path, ranks):
    recipes = [
        live.recipe(saved("qwen3"), tokens, output=str(tmp_path / str(n)), model__precision="bf16", lora=lora)
        for n, lora in enumerate([None, {}])
    ]
    for run in on_ranks(ranks, verdicts, *recipes)[0]:
        assert run.verification["passed"]
        assert all(check["limit"] < 1e-8 for check in run.verification["checks"] if "KL" in check["name"])


@pytest.mark.parametrize(("value", "limit"), [(math.nan, 1), (0, math.nan), (0, math.inf)])
def test_nan_and_boundless_limits_fail(value, limit):
    assert not Check("any", value, limit, "").passed


def test_divergence_is_kl():
    p, q = torch.randn(2, 4, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    torch.testing.assert_close(divergence(p, q), (p.exp() * (p - q)).sum(-1))
