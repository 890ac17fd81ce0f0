"""The corners of each axis. `tests/layouts` has the combinations."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.layouts.matrix import compare, layout_keys
from tests.model.test_quantised import SIZES, fp8, mxfp4, theirs
from tests.support import live, plain, tiny, uneven
from tests.support.files import edit_tensors
from tests.support.ranks import on_ranks
from truetune import RunFailed
from truetune.model.loading import load
from truetune.model.values import local
from truetune.parallel.axes import expert
from truetune.parallel.axes.shard_spec import ShardSpec
from truetune.parallel.axis import Axis


def recipe(model, data, layout, **keys):
    return live.recipe(model, data, train__micro_batch_tokens=48, **layout_keys(layout), **keys)


def adjoint_gaps():
    """Return <f(x), y> - <x, f*(y)> for each collective f, summed over the ranks. Every rank must call this."""
    axis = Axis.of(dist.init_device_mesh("cpu", (3,)))
    torch.manual_seed(axis.rank)
    sent = [[4, 0, 2], [1, 5, 0], [3, 3, 0]]
    operations = [axis.sum, *(partial(f, dim=dim) for f in (axis.gather, axis.scatter) for dim in (0, 1, -1))]
    operations.append(lambda x: axis.exchange(x, sent[axis.rank], [row[axis.rank] for row in sent]))
    gaps = []
    for operation in operations:
        x = torch.randn(6, 3, 9, dtype=torch.float64, requires_grad=True)
        result = operation(x)
        product = (result * torch.randn_like(result)).sum()
        gaps.append(axis.sum(product - (x * torch.autograd.grad(product, x)[0]).sum()).item())
    return gaps


def test_every_collective_has_its_true_adjoint():
    assert on_ranks(3, adjoint_gaps)[0] == pytest.approx([0] * 8, abs=1e-10)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layout", "keys"), [(2, "tensor=2", {"lora__rank": 4}), (4, "tensor=2 sequence=1 pipeline=2", {})]
)
def test_a_model_without_a_plan_gets_one(tmp_path, tokens, rows, ranks, layout, keys):
    own = recipe(uneven.save(tmp_path / "uneven"), tokens, layout, model__trust_remote_code=True, **keys)
    step = compare(own, ranks, rows, uneven.load)[1]
    assert [note for note in step.notes if "parallel" in note] == []
    assert {(split.columns, split.rows) for split in step.splits} == {
        (("q_proj", "k_proj", "v_proj"), ("o_proj",)),
        (("gate_proj", "up_proj"), ("down_proj",)),
    }


@pytest.mark.slow
def test_a_plan_that_runs_but_is_wrong_is_not_taken(tmp_path, tokens, rows):
    code = uneven.CODE.replace("F.silu(self.gate_proj(x))", "self.gate_proj(x).softmax(-1)")
    own = recipe(uneven.save(tmp_path / "uneven", code), tokens, "tensor=2", model__trust_remote_code=True)
    splits = compare(own, 2, rows, uneven.load)[1].splits
    assert {split.gathered for split in splits if split.module.endswith("mlp")} == {("gate_proj", "up_proj")}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gpt2", "phi"])
def test_fused_transposed_and_biased_layers(saved, tokens, rows, kind):
    step = compare(recipe(saved(kind), tokens, "tensor=2 sequence=1"), 2, rows)[1]
    assert all(split.rows for split in step.splits)


@pytest.mark.long
def test_a_vocabulary_and_a_width_that_nothing_divides(saved, tokens, rows):
    assert compare(recipe(saved("phi"), tokens, "tensor=2"), 6, rows)[0] < 1e-5


def widest_gathered(recipe):
    """Return this rank's rows of the output layer, and how many numbers it gathers for each target."""
    with (
        live.assembled(recipe) as parts,
        mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as spy,
    ):
        engine = parts[1].engine
        samples = parts[0].data.train
        engine.forward_backward(engine.batcher.rank_batches(samples).batches, 1)
        rows = len(local(engine.sharded_model.model.lm_head.weight))
        return rows, sum(call.args[1].numel() for call in spy.call_args_list) / samples.targets.sum()


def test_the_loss_gathers_three_numbers_for_a_target(saved, tokens):
    assert on_ranks(2, widest_gathered, recipe(saved("llama"), tokens, "tensor=2")) == [(166, 3), (165, 3)]


@pytest.mark.long
def test_an_adapter_on_the_head_keeps_the_vocabulary_whole_and_says_so(saved, tokens, rows):
    own = recipe(saved("llama"), tokens, "tensor=2 pipeline=2", lora__rank=4, lora__targets=["lm_head", "o_proj"])
    assert any("split the vocabulary" in note for note in compare(own, 4, rows)[1].notes)


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "layer"), [(2, 0), (4, 1)])
def test_a_stage_may_train_nothing(saved, tokens, rows, ranks, layer):
    own = recipe(saved("qwen3"), tokens, "pipeline=2", lora__rank=4, lora__targets=f"layers.{layer}.*")
    assert {name.split(".")[2] for name in compare(own, ranks, rows)[1].gradients} == {str(layer)}


@pytest.mark.long
def test_one_short_sample_on_a_large_layout(saved, tmp_path):
    rows = tiny.token_rows([3])
    data = tiny.write_jsonl(tmp_path / "one.jsonl", rows)
    assert compare(recipe(saved("qwen3_moe"), data, "pipeline=2 context=2 expert=2"), 4, rows)[1].micro_batches == 2


def rows_routed(recipe):
    """Return how many rows this rank's experts compute in a step."""
    seen = []
    compute = expert._Dispatch._compute
    with live.assembled(recipe) as parts:
        with mock.patch.object(expert._Dispatch, "_compute", lambda *a: seen.append(len(a[1])) or compute(*a)):
            live.step_of(*parts)
        return sum(seen)


@pytest.mark.cases(slow=["full"])
@pytest.mark.parametrize(
    "keys",
    [pytest.param({}, id="full"), pytest.param({"lora__rank": 4, "train__activation_checkpointing": True}, id="lora")],
)
def test_a_rank_that_gets_no_token(tmp_path, tokens, rows, keys):
    def lopsided(tensors):
        for name in [name for name in tensors if name.endswith("router.bias")]:
            tensors[name][:2] += 50

    model = tiny.save(tmp_path / "model", "gpt_oss", num_local_experts=4)
    edit_tensors(model, lopsided)
    own = recipe(model, tokens, "expert=2", **keys)
    compare(own, 2, rows)
    first, second = on_ranks(2, rows_routed, own)
    assert first > 0
    assert second == 0


@pytest.mark.long
@pytest.mark.parametrize(("make", "layout"), [(mxfp4, "expert=3"), (fp8, "tensor=2")])
def test_quantised_sources(tmp_path, tokens, rows, make, layout):
    folder = tmp_path / "model"
    values = theirs(folder, make(folder), torch.float32)
    model = tiny.build("gpt_oss" if make is mxfp4 else "mixtral", **SIZES)
    model.load_state_dict(values)
    model.set_attn_implementation("eager")
    compare(recipe(folder, tokens, layout), int(layout[-1]), rows, lambda _: model)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "layout", "keys"),
    [
        ("gpt_oss", "tensor=2 sequence=1 pipeline=2", {"model__keep_fp32": ["o_proj", "embed_tokens"]}),
        ("qwen3_moe", "context=2 expert=4", {"lora__rank": 4, "train__activation_checkpointing": True}),
    ],
)
def test_bf16_with_fp32_tensors(saved, tokens, rows, kind, layout, keys):
    """The tolerance comes from bf16's own error on one rank."""
    keys |= {"model__precision": "bf16"}
    found = on_ranks(4, live.first_step, recipe(saved(kind), tokens, layout, **keys))[0]
    alone = live.first_step(recipe(saved(kind), tokens, "", **keys))
    exact = live.first_step(recipe(saved(kind), tokens, "", **keys | {"model__precision": "fp32"})).gradients
    noise = plain.floored_errors(alone.gradients, exact)
    typical = sorted(noise.values())[len(noise) // 2]
    errors = plain.floored_errors(found.gradients, exact)
    assert {name: error for name, error in errors.items() if not error <= 3 * max(noise[name], typical)} == {}
    assert {gradient.dtype for gradient in found.gradients.values()} == {torch.float32}


def failure_with(fault, recipe):
    """Return the error for a planted fault that the plan check cannot see, since it has its own weights."""
    part = load.private_torch.local_part
    piece = ShardSpec.piece
    faults = {
        "slices": mock.patch.object(
            load.private_torch, "local_part", lambda t: tuple(slice(s.stop - s.start) for s in part(t))
        ),
        "results": mock.patch.object(
            ShardSpec, "piece", lambda spec, t: piece(spec, t) * (1.01 if isinstance(t, DTensor) else 1)
        ),
    }
    with faults[fault], pytest.raises(RunFailed) as failure:
        live.first_step(recipe)
    return str(failure.value)


@pytest.mark.parametrize(
    ("fault", "text"), [("slices", "do not make up the"), ("results", "does not match the reference model")]
)
def test_the_loaded_model_is_compared_before_the_first_step(saved, tokens, fault, text):
    assert text in on_ranks(2, failure_with, fault, recipe(saved("qwen3"), tokens, "tensor=2"))[1]


@pytest.mark.long
def test_blocks_outside_the_layers_train_under_a_sharded_pipeline(tmp_path, tokens, rows):
    code = uneven.CODE.replace(
        "        self.norm = ", "        self.coda = nn.ModuleList([MLP(48, 12)])\n        self.norm = "
    )
    code = code.replace("return self.norm(x)", "return self.norm(x + self.coda[0](x))")
    own = recipe(
        uneven.save(tmp_path / "uneven", code), tokens, "pipeline=2 virtual_stages=2", model__trust_remote_code=True
    )
    assert compare(own, 4, rows, uneven.load)[1].gradients["model.coda.0.up_proj.weight"].any()


@pytest.mark.long
def test_a_step_of_several_schedules(saved, tmp_path):
    rows = tiny.token_rows([40, 31] * 9)
    data = tiny.write_jsonl(tmp_path / "many.jsonl", rows)
    assert compare(recipe(saved("llama"), data, "pipeline=2", train__batch_size=18), 2, rows)[1].micro_batches == 18


def operators_of_run(recipe):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        live.train(recipe)
    return {event.name() for event in profile.profiler.kineto_results.events()}


def test_a_run_uses_no_coalesced_collective_which_can_corrupt_the_heap_under_gloo(saved, tokens, tmp_path):
    run = live.recipe(saved("llama"), tokens, output=str(tmp_path / "run"), train__steps=1)
    operators = on_ranks(2, operators_of_run, run)[0]
    assert {"gloo:all_gather", "c10d::_allgather_base_"} <= operators
    assert not [name for name in operators if "coalesced" in name]
