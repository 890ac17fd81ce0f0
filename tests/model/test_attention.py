"""Attention in blocks, the model's own attention in blocks, and an embedding that is widened in parts."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.parallel.test_gradients import assert_plain
from tests.support import live, plain, tiny
from tests.support.attention import row
from truetune.model.checks import lazy_upcast
from truetune.model.forward import attention, products
from truetune.model.forward.kernels import blockwise, check, short
from truetune.model.forward.kernels.layer import Layer
from truetune.private import torch as private_torch
from truetune.standalone import stock_attention

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text", "gemma2", "gpt_oss"])
def test_long_samples_in_blocks_give_the_plain_gradients(saved, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 7)
    monkeypatch.setattr(short, "MOST_KEPT", 0)
    rows = tiny.related_rows([23, 2, 47, 9, 31])
    step = live.first_step(live.recipe(saved(kind), tiny.write_jsonl(tmp_path / "d.jsonl", rows)))
    assert step.shared_tokens
    assert_plain(step, saved(kind), rows)


@pytest.mark.parametrize(
    ("changes", "mask"), [({"has_sinks": True}, {}), ({"cap": 5.0}, {}), ({"dropout": 0.1}, {}), ({}, {"window": 300})]
)
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_length(monkeypatch, changes, mask):
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 128)
    layer = replace(Layer(torch.float32, 2, 1, 8, 8, 0.3), **changes)
    visibility, inputs = row(layer, [1024], torch.device("cpu"), **mask)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = blockwise.attend(layer, visibility, *inputs)
    assert 0 < sum(kept.values()) < 4 * output.nbytes


@pytest.mark.parametrize(("key_heads", "value_size"), [(1, 8), (2, 6)])
def test_attention_for_short_samples_is_the_formula(key_heads, value_size):
    layer = Layer(torch.float32, 2, key_heads, 8, value_size, 0.3)
    assert check.check_kernel(lambda *inputs: short.attend(*inputs[:-1]), layer, CPU, with_chunks=True) is None


def test_it_serves_only_where_its_softmax_takes_little_memory(monkeypatch):
    def serves(lengths, mask=None, **changes):
        layer = replace(Layer(torch.float32, 2, 1, 64, 64, 0.3), **changes)
        visibility, inputs = row(layer, lengths, CPU, **mask or {})
        return short.serves(layer, visibility, inputs[0])

    assert [serves([400, 90]), serves([500]), serves([500], {"window": 100})] == [True, False, True]
    assert not any(serves([9], **change) for change in ({"dropout": 0.1}, {"cap": 5.0}, {"dtype": torch.float16}))
    for instructions, expected in [((), True), (("avx512_bf16",), True), (("avx512_bf16", "amx_bf16"), False)]:
        monkeypatch.setattr(products, "bf16_instructions", lambda instructions=instructions: instructions)
        assert serves([9], dtype=torch.bfloat16) == expected


def test_in_bf16_it_rounds_no_score_and_keeps_only_bf16():
    layer = Layer(torch.bfloat16, 4, 2, 8, 8, 0.3)
    visibility, (query, key, value, _) = row(layer, [150, 40], CPU)
    # A common offset, as from a bias, makes scores near 150. bf16 would round those to whole numbers.
    inputs = [tensor.detach().requires_grad_() for tensor in (query + 8, key / 4 + 8, value)]
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.add(tensor.dtype) or tensor, torch.detach):
        output = short.attend(layer, visibility, *inputs)
    assert kept == {output.dtype} == {torch.bfloat16}
    samples = zip(*(tensor.split([150, 40], 2) for tensor in exact), strict=True)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=0.3, enable_gqa=True)
    expected = torch.cat([attend(*sample) for sample in samples], 2).transpose(1, 2)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual = [output, *torch.autograd.grad(output, inputs, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.float())]
    errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(actual, wanted, strict=True)]
    assert max(errors) < torch.finfo(torch.bfloat16).eps, errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_check_saves_no_tensor_in_the_pass_that_calls_it(dtype):
    """A recomputed block must save what it saved at first, when the check ran."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, torch.detach):
        assert short._is_correct.__wrapped__(dtype)
    assert not kept


def test_a_wrong_gradient_of_its_softmax_leaves_torchs_kernel_in_use(saved, tokens, rows, monkeypatch):
    monkeypatch.setattr(private_torch, "softmax_backward_in_place", lambda gradient, result: gradient.mul_(result))
    monkeypatch.setattr(short, "_is_correct", cache(short._is_correct.__wrapped__))
    assert_plain(live.first_step(live.recipe(saved("llama"), tokens)), saved("llama"), rows)
    assert short._is_correct.cache_info().currsize == 1
    assert not short._is_correct(torch.bfloat16)


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_eager_attention_in_blocks_is_the_models_own(saved, rows, monkeypatch, kind):
    whole = plain.load(saved(kind))
    in_blocks = plain.load(saved(kind))
    entries = dict(ALL_ATTENTION_FUNCTIONS)
    expected = plain.loss(whole, rows)
    monkeypatch.setattr(stock_attention, "MAX_SCORES", 4 * 47 * 5)
    widths = []
    softmax = torch.nn.functional.softmax
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda x, **k: widths.append(x.numel()) or softmax(x, **k))
    with stock_attention.bounded_attention(in_blocks):
        assert plain.loss(in_blocks, rows) == pytest.approx(expected, rel=1e-6)
    assert max(widths) < 4 * 47 * 10
    assert max(plain.relative_errors(plain.gradients(in_blocks), plain.gradients(whole)).values()) < 1e-5
    assert dict(ALL_ATTENTION_FUNCTIONS) == entries


def test_a_narrow_matrix_acts_as_the_fp32_one_in_every_use(monkeypatch):
    monkeypatch.setattr(lazy_upcast, "PART_ELEMENTS", 30)
    stored = torch.randn(23, 7).bfloat16()
    inputs = torch.randn(2, 7)
    bias = torch.randn(23)
    uses = [
        lambda weight: torch.nn.functional.embedding(torch.tensor([[22, 0]]), weight),
        lambda weight: torch.nn.functional.linear(inputs, weight, bias),
        lambda weight: inputs @ weight.T,
        lambda weight: weight.norm(dim=1) + weight[:, 0],
        lambda weight: torch.zeros(weight.shape, dtype=weight.dtype),
    ]
    weight = lazy_upcast.widened(stored, False)
    for use in uses:
        torch.testing.assert_close(use(weight), use(stored.float()))
    assert weight.stored is stored


def test_a_rule_is_asked_only_about_places_in_the_row():
    def rule(_, __, queries, keys):
        return torch.ones(9, dtype=torch.bool)[queries] & (keys <= queries) & (keys > queries - size)

    for size in (4, 9, 20):
        visibility, _ = row(Layer(torch.float32, 1, 1, 8, 8, 1.0), [9], torch.device("cpu"))
        with attention.packed_row(attention.Row(visibility.segments, blockwise.attend, True, None)):
            assert attention.Mask(rule, size).visibility.window == (size if size < 9 else None)
