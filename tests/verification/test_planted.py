"""The table in docs/verification.md: each fault is caught and located, and nothing else raises an alarm."""

import functools
import itertools
import math
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import live, tiny
from tests.support.files import edit_json, edit_tensors, weights
from truetune.standalone import verifier
from truetune.verification.comparison import compare_export

KINDS = {"dense": "llama", "MoE": "mixtral", "hybrid": "lfm2_moe"}
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SETUPS = list(itertools.product(KINDS, TYPES, ("full", "LoRA")))
ATTENTION = "model.layers.1.self_attn"
V = f"{ATTENTION}.v_proj.weight"
K = f"{ATTENTION}.k_proj.weight"
B = f"base_model.model.{ATTENTION}.v_proj.lora_B.weight"


@dataclass(frozen=True)
class Fault:
    """`plant` edits the weights' folder (an adapter's base) if `part` is "model", and otherwise the export."""

    name: str
    part: str
    plant: Callable
    cause: str  # the kind that the diagnosis gives first, or the check that fails
    module: str | None  # a pattern for the first module whose output differs
    only: tuple[str, ...] = ()


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def setting(file, **changes):
    return lambda folder: edit_json(folder / file, lambda content: content.update(changes))


def scaled(key, factor):
    """Return a function that multiplies the config fields whose names end with `key` by `factor`."""

    def edit(config):
        for section in (config, config["rope_parameters"]):
            section.update({name: factor * value for name, value in section.items() if name.endswith(key)})

    return lambda folder: edit_json(folder / "config.json", edit)


def one_step_up(values):
    """Add 1 to the bit pattern of one weight."""
    values[V].view(torch.int16 if values[V].dtype == torch.bfloat16 else torch.int32)[0, 0] += 1


def swap(values, first, second):
    values[first], values[second] = values[second], values[first]


def other_head(folder):
    setting("config.json", tie_word_embeddings=False)(folder)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * 1.01}))


def tied_head(folder):
    setting("config.json", tie_word_embeddings=True)(folder)
    edit_tensors(folder, lambda t: t.pop("lm_head.weight"))


def swap_two_tokens(folder):
    edit_json(folder / "tokenizer.json", lambda content: swap(content["model"]["vocab"], "x", "y"))


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w2.weight"
FAULTS = [
    Fault("a tensor left untrained", "untrained", None, "changed tensor", "v_proj"),
    Fault("a tensor 1% too large", "model", tensors(lambda t: t[V].mul_(1.01)), "changed tensor", "v_proj"),
    Fault("one value off by one bit", "model", tensors(one_step_up), "changed tensor", None),
    Fault("one NaN", "model", tensors(lambda t: t[V][0, :1].fill_(math.nan)), "changed tensor", "v_proj"),
    Fault("two tensors swapped", "model", tensors(lambda t: swap(t, K, V)), "changed tensor", "k_proj"),
    Fault("rows in the wrong order", "model", tensors(lambda t: t[K].copy_(t[K].flip(0))), "changed tensor", "k_proj"),
    Fault(
        "two experts swapped",
        "model",
        tensors(lambda t: swap(t, EXPERT.format(0), EXPERT.format(1))),
        "changed tensor",
        "1.mlp.experts",
        ("MoE",),
    ),
    Fault("a tensor missing", "model", tensors(lambda t: t.pop(V)), "missing tensor", "v_proj"),
    Fault(
        "a wrapper in a name", "model", tensors(lambda t: t.update({f"x.{V}": t.pop(V)})), "missing tensor", "v_proj"
    ),
    Fault("a tie dropped", "model", setting("config.json", tie_word_embeddings=False), "tie", "lm_head", ("tied",)),
    Fault("a tied head that drifted", "model", other_head, "tie", "lm_head", ("tied",)),
    Fault("a tie that was not there", "model", tied_head, "tie", "lm_head", ("MoE",)),
    Fault(
        "a router's bias buffer changed",
        "model",
        tensors(lambda t: t["model.layers.1.feed_forward.expert_bias"][:1].add_(9)),
        "buffer",
        "1.feed_forward",
        ("hybrid",),
    ),
    Fault("the rotary base 1% off", "model", scaled("rope_theta", 1.01), "config", "rotary_emb|pos_emb"),
    Fault("a norm's epsilon doubled", "model", scaled("norm_eps", 2), "config", r"layers\.0\.\w+norm"),
    Fault("another activation", "model", setting("config.json", hidden_act="gelu"), "config", "0.mlp", ("dense",)),
    Fault(
        "a window switched on", "model", setting("config.json", sliding_window=64), "config", "0.self_attn", ("MoE",)
    ),
    Fault(
        "fewer experts used", "model", setting("config.json", num_experts_per_tok=1), "config", "mlp|feed", ("sparse",)
    ),
    Fault(
        "weights rounded to bf16",
        "any",
        tensors(lambda t: t.update({name: value.bfloat16() for name, value in t.items()})),
        "type",
        "embed_tokens|lora_A",
        ("wide",),
    ),
    Fault("a narrower type declared", "any", setting("config.json", dtype="float16"), "type", None, ("full",)),
    Fault("LoRA's alpha halved", "any", setting("adapter_config.json", lora_alpha=16), "config", "layers.0", ("LoRA",)),
    Fault(
        "a wrapper in an adapter's key",
        "any",
        tensors(lambda t: t.update({B.replace(".self_attn", "._wrapped.self_attn"): t.pop(B)})),
        "missing tensor",
        "v_proj",
        ("LoRA",),
    ),
    Fault(
        "fewer LoRA targets",
        "any",
        setting("adapter_config.json", target_modules=["q_proj"]),
        "config",
        "layers.0",
        ("LoRA",),
    ),
    Fault("another stop token", "any", setting("generation_config.json", eos_token_id=0), "stop ids", None),
    Fault("another template", "any", lambda f: (f / "chat_template.jinja").write_text(" "), "chat template", None),
    Fault("two token ids swapped", "any", swap_two_tokens, "tokenizer", None),
    Fault("a truncated file", "any", lambda f: next(f.glob("*.safetensors")).write_bytes(b"\0" * 99), "loads", None),
]


def applies(fault, kind, precision, method):
    """Return whether the setup has every trait that the fault needs."""
    traits = {kind, precision, method, "tied" if kind != "MoE" else "", "sparse" if kind != "dense" else ""}
    return set(fault.only) <= traits | ({"wide"} if precision == "fp32" or method == "LoRA" else set())


def train(saved, home, kind, precision, method, seed=0):
    """Return the source model and a run trained from it."""
    data = tiny.write_jsonl(home / "rows.jsonl", tiny.token_rows([200, 31, 9], seed))
    keys = {"model__precision": precision, "optimizer__lr": 1e-3, "lora": {} if method == "LoRA" else None}
    source = saved(KINDS[kind], TYPES[precision], seed=seed)
    return source, live.train(live.recipe(source, data, output=str(home / "run"), seed=seed, **keys))


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    return functools.cache(lambda *setup: train(saved, tmp_path_factory.mktemp("planted"), *setup))


@pytest.mark.cases(
    usual=[
        "dense fp32 full: *",
        "dense fp32 LoRA: a tensor left untrained",
        "dense fp32 LoRA: a tensor 1% too large",
        "dense fp32 LoRA: one value off by one bit",
    ],
    slow=["dense *", "MoE *", "hybrid fp32 full: *"],
)
@pytest.mark.parametrize(
    ("setup", "fault"),
    [pytest.param(s, f, id=f"{' '.join(s)}: {f.name}") for s in SETUPS for f in FAULTS if applies(f, *s)],
)
def test_a_fault_is_caught_and_located(trained, tmp_path, setup, fault):
    source, run = trained(*setup)
    is_adapter = setup[2] == "LoRA"
    copy = shutil.copytree(run.export, tmp_path / "copy")
    if fault.part == "untrained":
        edit_tensors(copy, lambda t: t[B].zero_() if is_adapter else t.update({V: weights(source)[V]}))
    elif fault.part == "model" and is_adapter:
        base = shutil.copytree(source, tmp_path / "base")
        fault.plant(base)
        setting("adapter_config.json", base_model_name_or_path=str(base))(copy)
    else:
        fault.plant(copy)
    with live.verifier_in_process():
        report = compare_export(copy, run.path / "probes")
    failed = [check["name"] for check in report["checks"] if not check["passed"]]
    found = report.get("diagnosis", {})
    assert not report["passed"]
    assert ([cause["kind"] for cause in found.get("causes", ())] or failed)[0] == fault.cause, report
    assert not fault.module or re.search(fault.module, found["module"] or ""), found
    assert "tensor" not in fault.cause or re.search("[kv]_proj|experts", found["causes"][0]["detail"])


@pytest.mark.cases(usual=["2-dense fp32 full"])
@pytest.mark.parametrize("setup", SETUPS, ids=" ".join)
@pytest.mark.parametrize("seeds", [2, 20])
def test_no_false_alarm_though_the_verifier_uses_other_kernels(saved, tmp_path, monkeypatch, setup, seeds):
    monkeypatch.setattr(verifier, "logits_at", sdpa_kernel(SDPBackend.MATH)(verifier.logits_at))
    distances = []
    for seed in range(seeds):
        home = tmp_path / str(seed)
        home.mkdir()
        report = train(saved, home, *setup, seed)[1].verification
        distances += [check["value"] for check in report["checks"] if "KL" in check["name"]]
        assert max(check["limit"] for check in report["checks"] if "KL" in check["name"]) < 1e-8
    assert min(distances) > 0


def test_the_manual_lists_every_cause():
    manual = (Path(__file__).parents[2] / "docs/verification.md").read_text().lower()
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]+) \|", manual))
    assert [fault.cause for fault in FAULTS if fault.cause not in first_cells] == []
