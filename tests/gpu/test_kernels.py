"""The attention kernels by themselves: their check, their memory, and what happens when one fails."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.test_steps import has_flash
from tests.parallel.test_gradients import assert_plain
from tests.support import live
from tests.support.attention import peak_of, row
from truetune.model.forward.kernels import blockwise, check, flex, varlen
from truetune.model.forward.kernels.choice import BLOCKWISE, FLEX
from truetune.model.forward.kernels.layer import Layer

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
PLAIN = Layer(torch.float32, 4, 2, 8, 8, 8**-0.5)
SINKS = replace(PLAIN, has_sinks=True)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128)])
def test_flash_attention_passes_its_check(size, value_size):
    if not has_flash():
        pytest.skip("this card has no flash attention")
    assert check.check_kernel(varlen.attend, Layer(torch.bfloat16, 4, 2, size, value_size, 0.1), GPU, False) is None


def test_flex_attention_does_all_at_once_in_one_graph():
    layer = Layer(torch.float32, 6, 2, 24, 10, 0.3, cap=1.5, has_sinks=True, dropout=0.25)
    assert check.check_kernel(flex.attend, layer, GPU, with_chunks=True) is None
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad():
        for lengths in ([1], [128], [700, 3]):
            visibility, inputs = row(layer, lengths, GPU)
            assert flex.attend(layer, visibility, *inputs).shape == (1, sum(lengths), 6, 10)


def test_dropout_keeps_its_share_and_no_two_queries_or_heads_alike():
    torch.manual_seed(0)
    of_queries, of_keys = flex.draw_dropout(PLAIN, 256, 2048, GPU)
    kept = flex.survives_dropout(of_queries.flatten()[:, None], of_keys, 0.1).float()
    assert kept.mean().item() == pytest.approx(0.9, abs=1e-3)
    for series in (kept, kept.T):  # independent draws have correlations of about 1 / sqrt(length)
        correlations = torch.corrcoef(series).fill_diagonal_(0) * series.shape[1] ** 0.5
        assert correlations.std().item() == pytest.approx(1, abs=0.05)
        assert correlations.abs().max() < 8


FAULTS = {
    "window": lambda layer, seen, *inputs: (layer, replace(seen, window=seen.window and seen.window + 1), *inputs),
    "chunk": lambda layer, seen, *inputs: (layer, replace(seen, chunk=None, _tables={}), *inputs),
    "cap": lambda layer, *others: (replace(layer, cap=None), *others),
    "sinks' gradient": lambda *inputs: (*inputs[:-1], inputs[-1] + 0.1 * (inputs[-1] - inputs[-1].detach())),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_kernel_that_is_slightly_wrong(fault, dtype):
    layer = replace(SINKS, dtype=dtype, cap=50.0)
    assert check.check_kernel(blockwise.attend, layer, GPU, with_chunks=True) is None
    found = check.check_kernel(lambda *inputs: blockwise.attend(*FAULTS[fault](*inputs)), layer, GPU, with_chunks=True)
    assert "times the rounding noise" in found


@pytest.mark.parametrize("kernel", [flex.attend, blockwise.attend])
def test_memory_is_linear_in_the_length(kernel, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_SCORES", 1 << 16)
    short, long = (peak_of(kernel, SINKS, [length], GPU) for length in (512, 1024))
    assert long < 2.2 * short
    assert long < SINKS.heads * 1024**2 * 4 / 4  # a quarter of the scores


def test_a_card_with_little_shared_memory_gets_small_tiles(saved, tokens, rows, monkeypatch):
    compiled = flex._compiled

    def picky(layer, tiles):
        if not tiles:
            raise RuntimeError("out of resource: shared memory")
        return compiled(layer, tiles)

    picky.cache_info = compiled.cache_info
    monkeypatch.setattr(flex, "_compiled", picky)
    step = live.first_step(live.recipe(saved("gemma2"), tokens))
    assert (step.kernels, step.notes) == ({FLEX}, [])
    assert_plain(step, saved("gemma2"), rows)


def test_without_a_compiler_attention_works_in_blocks_and_says_so(saved, tokens, rows, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 10)
    with torch.compiler.set_stance("force_eager"):
        step = live.first_step(live.recipe(saved("gpt_oss"), tokens))
    assert step.kernels == {BLOCKWISE}
    assert step.notes == [
        "FlexAttention is off, so attention in blocks is used: it fails with RuntimeError: torch.compile is disabled."
    ]
    assert_plain(step, saved("gpt_oss"), rows)
