"""Weights in 4 bits on a GPU: the gradients, and the waits, launches and memory that decoding costs."""

import pytest
import torch

from tests.gpu.test_steps import has_grouped_kernel
from tests.model.test_four_bit_sources import with_quantised_experts
from tests.parallel.test_gradients import LIMIT
from tests.qlora.test_compiled_layer import assert_compiles_without_keeping_weights
from tests.qlora.test_steps import QLORA, assert_plain, outcomes
from tests.support import live, plain
from truetune.model.four_bit import FourBit
from truetune.model.qlora.storage import Records

pytestmark = pytest.mark.gpu


@pytest.mark.t4
def test_fp32_gradients_are_those_of_lora_on_the_decoded_weights(saved, tokens, rows, tmp_path):
    # Which way bitsandbytes rounds a nested scale depends on its build, so both sides take its stored bytes.
    arguments = {"quant_type": "nf4", "compress_statistics": True}
    folder, decoded = with_quantised_experts(saved("mixtral"), tmp_path, arguments)
    (outcome,) = outcomes(live.recipe(folder, tokens, lora__rank=4))
    model = plain.adapted(plain.load(decoded), outcome.adapter_config, outcome.step.adapters)
    assert outcome.step.loss == pytest.approx(plain.loss(model, rows), rel=LIMIT)
    assert max(plain.relative_errors(outcome.step.gradients, plain.gradients(model)).values()) < LIMIT
    assert outcome.kept == 0


@pytest.mark.rtx4090
def test_decoding_adds_no_wait_and_few_launches_in_bf16(saved, tokens, rows, simulator):
    folder = saved("mixtral", num_experts_per_tok=5)  # all of them, so that no routing can tip
    counts = []
    for keys in ({"lora__rank": 4}, QLORA):
        with live.assembled(live.recipe(folder, tokens, model__precision="bf16", **keys)) as (job, trainer, _):
            batches = trainer.engine.batcher.rank_batches(job.data.train).batches
            syncs, launches = simulator.syncs, simulator.launches
            trainer.engine.forward_backward(batches, 1)
            counts.append((simulator.syncs - syncs, simulator.launches - launches))
    (lora_syncs, lora_launches), (syncs, launches) = counts
    assert syncs == lora_syncs == (0 if has_grouped_kernel() else 2)
    # Each weight is decoded forward and backward in seven launches. A stack is decoded for all its experts at once.
    assert 0 < launches - lora_launches <= 2 * 7 * len(job.spec.four_bit_names)
    (outcome,) = outcomes(live.recipe(folder, tokens, model__precision="bf16", **QLORA))
    assert_plain(outcome, folder, rows, limit=0.05)


def test_a_compiled_layer():
    assert_compiles_without_keeping_weights(torch.nn.Linear(40, 56), torch.device("cuda"))


def test_decoding_a_large_matrix_needs_little_memory_beside_the_result(simulator, monkeypatch):
    header = FourBit.on_meta((14336, 4096), torch.bfloat16)
    records = Records.of(header, torch.device("cuda"))
    monkeypatch.setattr(simulator, "is_dry", True)
    data = torch.empty(records.total_size(header.numel), dtype=torch.uint8, device="cuda")
    simulator.peak = before = simulator.allocated
    launches = simulator.launches
    values = records.decode(data, 0, header.numel, torch.bfloat16)
    assert simulator.peak - before - values.nbytes < 101 << 20
    assert simulator.launches - launches <= 16
