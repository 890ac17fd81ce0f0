"""The device is never left waiting for the host, nor the host for the device."""

import threading

from tests.support import live


def test_the_next_step_is_made_in_another_thread(saved, tokens, monkeypatch):
    with live.assembled(live.recipe(saved("llama"), tokens, train__batch_size=3)) as (job, trainer, _):
        rank_batches = trainer.engine.batcher.rank_batches
        threads = []
        monkeypatch.setattr(
            trainer.engine.batcher,
            "rank_batches",
            lambda s: threads.append(threading.current_thread()) or rank_batches(s),
        )
        taken = [trainer.prefetcher.take(step) for step in (1, 2, 3)]
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]
    for step, (samples, ahead) in enumerate(taken, 1):
        assert samples.rows() == job.data.train.select(job.sampler.samples(step)).rows()
        assert ahead.batches[0].input_ids.equal(rank_batches(samples).batches[0].input_ids)
