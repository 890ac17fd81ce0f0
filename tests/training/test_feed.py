"""The device is never left waiting for the host, nor the host for the device."""

import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import live, tiny

WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "tolist", "numpy"}


def test_the_next_step_is_made_in_another_thread(saved, tokens, monkeypatch):
    with live.assembled(live.recipe(saved("llama"), tokens, train__batch_size=3)) as (job, trainer, _):
        share, threads = trainer.engine.share, []
        monkeypatch.setattr(trainer.engine, "share", lambda s: threads.append(threading.current_thread()) or share(s))
        taken = [trainer.feed.take(step) for step in (1, 2, 3)]
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]
    for step, (samples, ahead) in enumerate(taken, 1):
        assert samples.rows() == job.data.train.select(job.plan.samples(step)).rows()
        assert ahead.batches[0].input_ids.equal(share(samples).batches[0].input_ids)


def waits_in(function):
    """The calls whose result on a GPU would have to come back to the host."""
    found = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            is_masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
            found.extend([name] * (name in WAITING or is_masked))
            return operator(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, method, types, args=(), kwargs=None):
            found.extend(WAITING & {method.__name__})
            return method(*args, **(kwargs or {}))

    with Operators(), Methods():
        function()
    return found


@pytest.mark.parametrize("keys", [{}, {"lora__rank": 4}])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
def test_no_micro_batch_reads_a_value_back(saved, tmp_path, kind, keys):
    data = tiny.write_jsonl(tmp_path / "related.jsonl", tiny.related_rows([23, 2, 47, 9, 31]))
    with live.assembled(live.recipe(saved(kind), data, train__micro_batch_tokens=60, **keys)) as (job, trainer, _):
        batches = trainer.engine.share(job.data.train).batches
        assert waits_in(lambda: trainer.engine.forward_backward(batches, 1)) == []
        assert waits_in(lambda: trainer.engine.clip(1.0)) != []
