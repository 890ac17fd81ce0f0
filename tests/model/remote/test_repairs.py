"""Code that was written for transformers 4 trains from its true weights, and its export loads in plain transformers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import live, plain, remote, tiny
from tests.support.files import edit_json, weights
from tests.support.ranks import on_ranks
from truetune import BadInput

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
IDS = torch.arange(5, 24)[None]
TOGETHER = ["from . import", "own layer types", "own attention", "ties as a list", "no post_init", "NTK buffer"]
TOGETHER += ["buffer beside weights", "to a device", "item", "no model_type", "rope_scaling of null"]


def recipe(folder, tokens, **keys):
    keys = {"output": str(folder.with_name("run")), "optimizer__lr": 0.01, "train__micro_batch_tokens": 50, **keys}
    return live.recipe(folder, tokens, model__trust_remote_code=True, **keys)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def loads_as(folder, reference):
    """Return whether stock transformers loads the folder, saves it again and computes the reference's logits."""
    try:
        model = load(folder)
        model.save_pretrained(folder.with_name("saved again"))
        logits = model(IDS).logits
    except Exception:
        return False
    kind = json.loads((folder.with_name("saved again") / "config.json").read_text()).get("model_type")
    return kind == "old" and logits.equal(reference(IDS).logits)


def assert_gradients(step, reference, rows):
    if step.adapters:
        layers = sorted({name.partition(".lora_")[0] for name in step.adapters})
        reference = get_peft_model(reference, LoraConfig(r=4, lora_alpha=8, target_modules=layers))
        for name, parameter in plain.trained(reference).items():
            parameter.data.copy_(step.adapters[name])
    assert step.loss == pytest.approx(plain.loss(reference, rows), rel=1e-5)
    assert max(plain.relative_errors(step.gradients, plain.gradients(reference)).values()) < 1e-4


@pytest.mark.cases(
    usual=[
        "transitive imports",
        "from . import",
        "own layer types",
        "own attention",
        "ties as a list",
        "undeclared ties",
    ]
)
@pytest.mark.parametrize("quirk", remote.QUIRKS)
def test_each_quirk_is_repaired_and_needs_its_repair(tmp_path, tokens, rows, capsys, quirk):
    folder = tmp_path / "model"
    reference = remote.save(folder, quirk)
    is_fine_as_it_is = loads_as(folder, reference)
    assert is_fine_as_it_is == (quirk == "transitive imports")
    step, run = live.first_step_and_run(recipe(folder, tokens))
    assert_gradients(step, reference, rows)
    assert ("gets the compatibility modules" in capsys.readouterr().out) != is_fine_as_it_is
    assert (run.export / "modeling_compat.py").exists() != is_fine_as_it_is
    for path in folder.glob("*.py"):
        assert (run.export / path.name).read_bytes() == path.read_bytes()

    shutil.rmtree(folder)
    assert not reference.load_state_dict(weights(run.export), strict=False).unexpected_keys
    assert loads_as(run.export, reference)
    assert load(run.export.with_name("saved again"))(IDS).logits.equal(reference(IDS).logits)


@pytest.mark.slow
def test_all_together_on_two_ranks_and_in_a_fresh_process(tmp_path, tokens, rows):
    folder = tmp_path / "model"
    reference = remote.save(folder, *TOGETHER)
    step, run = on_ranks(2, live.first_step_and_run, recipe(folder, tokens))[0]
    assert_gradients(step, reference, rows)
    shutil.rmtree(folder)
    script = (
        "import sys, torch, transformers as t; sys.modules['truetune'] = None\n"
        "load = lambda **k: t.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, **k)\n"
        "assert load(dtype='bfloat16').model.layers[0].rotary.inv_freq.dtype == torch.float32\n"
        "torch.save(load()(torch.arange(5, 24)[None]).logits, 'logits.pt')"
    )
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", script, run.export], check=True, env=environment)
    reference.load_state_dict(weights(run.export), strict=False)
    assert torch.load("logits.pt").equal(reference(IDS).logits)

    again = live.train(recipe(run.export, tokens, output="again"))
    assert sorted(path.name for path in again.export.glob("*.py")) == sorted(p.name for p in run.export.glob("*.py"))


def test_an_adapter_gets_a_base_that_loads_with_the_source_gone(tmp_path, tokens, rows):
    folder = tmp_path / "model"
    reference = remote.save(folder, *TOGETHER)
    step, run = live.first_step_and_run(recipe(folder, tokens, lora__rank=4, model__precision="bf16"))
    shutil.rmtree(folder)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.export, trust_remote_code=True)
    with adapted.disable_adapter():
        assert adapted(input_ids=IDS).logits.equal(reference(IDS).logits)
    assert step.loss == pytest.approx(plain.loss(adapted.requires_grad_(False), rows), rel=0.2)
    merged = load(live.export(run, "merged", merge=True))
    torch.testing.assert_close(merged(IDS).logits, adapted(input_ids=IDS).logits, atol=0.1, rtol=0)


READS = {
    "the head's norm": {"logits": "self.lm_head(hidden) / self.lm_head.weight.norm()"},
    "the head's rows' norms": {"logits": "self.lm_head(hidden) / self.lm_head.weight.norm(dim=1)"},
    "a block's weight": {"logits": "self.lm_head(hidden * self.model.layers[0].norm.weight)"},
    "blocks' own forward": {"call": "layer.forward(x)"},
}


@pytest.mark.long
def test_a_forward_pass_that_reads_weights_directly_under_fsdp(tmp_path, tokens, rows):
    cases = [(name, method) for name in READS for method in ({}, {"lora__rank": 4})]
    folders = [tmp_path / f"model{number}" for number in range(len(cases))]
    references = [remote.save(folder, **READS[name]) for folder, (name, _) in zip(folders, cases, strict=True)]
    recipes = [
        recipe(folder, tokens, parallel__reshard_after_forward=True, **method)
        for folder, (_, method) in zip(folders, cases, strict=True)
    ]
    steps = on_ranks(2, live.first_steps, *recipes)[0]
    for step, reference in zip(steps, references, strict=True):
        assert_gradients(step, reference, rows)
    # The norm is a constant only while the head is frozen.
    assert [step.paths.head is not None for step in steps[:2]] == [False, True]


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ({"config": {"layer_types": ["own"] * 3}, "config_init": "self.layer_types = layer_types"}, r"\(2\).*\(3\)"),
        ({"imports": "from transformers.utils import gone_in_5"}, r"gone_in_5.*\(modeling_old\.py, line 7\)"),
        ({"imports": "import no_such_package"}, "no_such_package"),
        ({"imports": "from .ops.kernels import act"}, r"ops\.kernels\.py, which the model lacks"),
        ({"mlp_init": "raise KeyError('x')"}, r"KeyError.*\(modeling_old\.py, line \d+\)"),
        ({"mlp_init": "self.register_buffer('b', torch.empty(3), persistent=False)"}, r"mlp\.b.*unwritten"),
        ({"mlp_init": "self.b = self.up.sum(0)"}, r"mlp\.b.*weights that are not loaded"),
        ({"mlp_init": "self.register_buffer('b', torch.randn(3), persistent=False)"}, r"mlp\.b.*at random"),
        ({"mlp_init": "self.extra = nn.Parameter(torch.ones(3))"}, r"lacks 2 tensors of the model: .*mlp\.extra"),
        (
            {"angles": "self.most = max(length, getattr(self, 'most', 0))\n        return "
             "torch.arange(length)[:, None] * frequencies(self.dim, 40.0 * self.most)"},
            "depend on its earlier inputs",
        ),
        (
            {"logits": "setattr(self.lm_head, 'weight', nn.Parameter(F.normalize(self.lm_head.weight))) or "
             "self.lm_head(hidden)"},
            "rewrites the weight of its Linear",
        ),
    ],
)  # fmt: skip
def test_what_cannot_be_repaired_is_refused_with_its_place(tmp_path, tokens, quirk, message):
    folder = tmp_path / "model"
    remote.save(folder, quirk)
    with pytest.raises(BadInput, match=message):
        live.train(recipe(folder, tokens))


def test_code_from_another_repository_and_a_tokenizers_own_come_along(tmp_path, chats):
    remote.save(tmp_path / "library", "transitive imports")
    folder = tmp_path / "model"
    shutil.copytree(tmp_path / "library", folder, ignore=shutil.ignore_patterns("*.py"))
    edit_json(
        folder / "config.json",
        lambda config: config.update(auto_map={k: f"{tmp_path}/library--{v}" for k, v in config["auto_map"].items()}),
    )
    (folder / "names.py").write_text("from transformers import PreTrainedTokenizerFast as Base\n")
    (folder / "tokenization_old.py").write_text("from . import names\nclass OldTokenizer(names.Base): pass\n")
    own = {"tokenizer_class": "OldTokenizer", "auto_map": {"AutoTokenizer": [None, "tokenization_old.OldTokenizer"]}}
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(own))
    run = live.train(recipe(folder, chats))
    for source in (folder, tmp_path / "library"):
        shutil.rmtree(source)
    tokenizer = AutoTokenizer.from_pretrained(run.export, trust_remote_code=True)
    assert (type(tokenizer).__name__, tokenizer("it is")) == ("OldTokenizer", tiny.tokenizer()("it is"))
    assert type(load(run.export)).__name__ == "OldForCausalLM"
