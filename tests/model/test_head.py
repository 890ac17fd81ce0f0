"""The chunked loss never builds the full logits, and stays accurate over a large vocabulary."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import live, tiny
from truetune.model.forward import head


class LargestOverVocabulary(TorchDispatchMode):
    """Records the largest number of rows of any tensor that is as wide as the vocabulary."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == tiny.VOCABULARY:
            self.rows = max(self.rows, result.numel() // tiny.VOCABULARY)
        return result


def test_full_logits_never_exist_in_training_or_validation(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 50 * tiny.VOCABULARY)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"input_ids": list(range(200))}] * 3)
    with live.assembled(live.recipe(saved("gemma2"), data)) as (job, trainer, _), LargestOverVocabulary() as largest:
        batches = trainer.engine.batcher.rank_batches(job.data.train).batches
        trainer.engine.forward_backward(batches, 1)
        trainer.engine.total_loss(batches)
    assert largest.rows == 50


def test_many_unlikely_tokens_are_not_lost_beside_a_likely_one():
    layer = torch.nn.Linear(1, 200_000, bias=False)
    with torch.no_grad():
        layer.weight.fill_(-17.0)[0] = 0.0
    loss = head.cross_entropy(torch.ones(1, 1), layer, head.Head(), torch.tensor([0]))[0]
    assert loss.item() == pytest.approx(math.log1p(199_999 * math.exp(-17)), rel=1e-4)


def test_the_factor_of_a_gradient_in_bf16_is_not_rounded():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 32, dtype=torch.bfloat16)
    hidden = torch.randn(512, 64, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(32, (512,))

    def size(factor):
        total, _ = head.cross_entropy(hidden, layer, head.Head(), targets)
        return torch.autograd.grad(total * factor, hidden)[0].float().norm().item()

    assert size(1.3) / size(1.0) == pytest.approx(1.3, rel=5e-4)  # bf16 would make it 1.297
