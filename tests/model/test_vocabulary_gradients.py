"""The embedding and the output layer add to their gradients in place, which gives the plain loop's."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parallel.test_gradients import assert_plain
from tests.support import live, tiny
from truetune.model.forward import head, vocabulary_gradients


class NewTensors(TorchDispatchMode):
    """Counts the operations that create a dense tensor of a shape."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info
        self.count += is_new and result.shape == self.shape and not result.is_sparse
        return result


@pytest.mark.cases(usual=["llama-True"], slow=["llama-False", "gemma2-True"])
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "gpt2"])
def test_micro_batches_with_few_and_with_many_targets(saved, tmp_path, kind, is_tied):
    folder = saved(kind, tie_word_embeddings=is_tied)
    rows = [row | {"labels": row["input_ids"]} for row in tiny.token_rows([60, 55, 21, 9, 14])]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    with live.assembled(live.recipe(folder, data, train__micro_batch_tokens=10)) as (job, trainer, notes):
        width = trainer.engine.sharded_model.model.get_output_embeddings().weight.shape[1]
        targets = sorted(job.data.train.targets)
        assert targets[1] <= width < targets[-2]
        with mock.patch.object(head, "CHUNK_LOGITS", {"cpu": 4000}):
            assert_plain(live.step_of(job, trainer, notes), folder, rows)


def test_a_later_micro_batch_creates_no_matrix_of_the_vocabulary(saved, tokens):
    with live.assembled(live.recipe(saved("llama"), tokens)) as (job, trainer, _):
        engine = trainer.engine
        embedding = engine.sharded_model.model.get_input_embeddings()
        batches = engine.batcher.rank_batches([min(job.data.train, key=len)]).batches
        counts = []
        for is_exact in (True, True, False):  # the first pass creates the gradients
            with (
                mock.patch.object(vocabulary_gradients, "_is_exact", return_value=is_exact),
                NewTensors(embedding.weight.shape) as created,
            ):
                engine.forward_backward(batches, 1)
            counts.append(created.count)
        assert counts[1] == 0 < counts[2]
        assert not (embedding.sparse or embedding.weight.grad.is_sparse)


def test_the_check_finds_a_lost_gradient():
    check = vocabulary_gradients._is_exact.__wrapped__
    assert check()
    with mock.patch.object(torch.Tensor, "addcmul_", lambda total, *_: total):
        assert not check()
    forward = nn.Embedding.forward
    with mock.patch.object(nn.Embedding, "forward", lambda self, ids: forward(self, ids) * (1 + self.sparse)):
        assert not check()
