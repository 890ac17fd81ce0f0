"""The samples of each step, and their distribution over ranks and micro-batches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import seeded
from tests.support.live import recipe
from truetune.data.batching.order import BatchSampler, permutation
from truetune.data.batching.packing import distribute

LENGTHS = st.lists(st.integers(2, 60), min_size=1, max_size=40)


def steps_of(lengths, **keys):
    """Return the sample indices of every step, for samples of these lengths."""
    sampler = BatchSampler(np.array(lengths), recipe("m", "d", **keys))
    return [sampler.samples(step).tolist() for step in range(1, sampler.steps + 1)]


@seeded
@given(LENGTHS, st.sampled_from(["batch_size", "batch_tokens"]), st.integers(1, 90), st.integers(1, 5))
def test_every_sample_once_per_epoch_on_any_rank_count(lengths, measure, size, ranks):
    steps = steps_of(lengths, train__epochs=3, **{f"train__{measure}": size})
    epochs = 0
    seen = []
    for step in steps:
        shares = distribute([lengths[n] for n in step], ranks, 50, "packed")
        seen += [step[place] for share in shares for batch in share for place in batch]
        assert len(step) == 1 or (len(step) if measure == "batch_size" else sum(lengths[n] for n in step)) <= size
        if len(seen) >= len(lengths):
            assert sorted(seen) == list(range(len(lengths)))
            epochs += 1
            seen = []
    assert (epochs, seen) == (3, [])


def test_steps_run_over_epochs_and_the_short_batch_is_a_step():
    steps = steps_of([5] * 5, train__steps=4, train__batch_size=2, data__shuffle=False)
    assert steps == [[0, 1], [2, 3], [4], [0, 1]]


def test_a_token_budget_takes_samples_in_order_while_they_fit():
    assert steps_of([4, 6, 1, 30, 9, 2], train__batch_tokens=10, data__shuffle=False) == [[0, 1], [2], [3], [4], [5]]


def test_each_epoch_and_each_seed_has_its_own_order():
    first, second = steps_of([5] * 16, train__epochs=2)
    assert first != second
    assert steps_of([5] * 16) == [first]
    assert steps_of([5] * 16, seed=1) != [first]


def test_the_shuffle_is_splitmix64():
    # The generator's published first outputs from state 0.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F, 0xF88BB8A8724C81EC]
    assert permutation(4, 0).tolist() == sorted(range(4), key=outputs.__getitem__)


@seeded
@given(LENGTHS, st.integers(1, 5), st.integers(1, 150), st.sampled_from(["packed", "padded", "single"]))
def test_ranks_get_equally_many_micro_batches_within_the_budget(lengths, ranks, budget, batching):
    shares = distribute(lengths, ranks, budget, batching)
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    assert sorted(place for share in shares for batch in share for place in batch) == list(range(len(lengths)))
    for sizes in ([lengths[place] for place in batch] for share in shares for batch in share if len(batch) > 1):
        assert {"packed": sum(sizes), "padded": len(sizes) * max(sizes)}[batching] <= budget


def test_padded_batches_are_few_and_hold_little_padding():
    lengths = np.random.default_rng(0).integers(20, 400, 128).tolist()
    batches = [[lengths[n] for n in batch] for share in distribute(lengths, 4, 2048, "padded") for batch in share]
    assert len(batches) <= 20
    assert sum(len(sizes) * max(sizes) for sizes in batches if sizes) < 1.1 * sum(lengths)


def test_ranks_get_nearly_equal_work():
    lengths = np.random.default_rng(0).integers(20, 400, 128).tolist()
    loads = [sum(lengths[n] for batch in share for n in batch) for share in distribute(lengths, 4, 2048, "packed")]
    assert max(loads) < 1.02 * min(loads)
