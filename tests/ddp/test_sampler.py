"""The sampler against torch's, and going on in mid-epoch with other ranks."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import ddpffi
from ddpffi import DistributedSampler

seeds = st.integers(0, 9) | st.integers(-(2**63), 2**64 - 10)


@given(
    st.integers(0, 700), st.integers(1, 9), st.booleans(), seeds, st.booleans(), st.integers(0, 9)
)
def test_the_order_is_torchs(count, size, shuffle, seed, drop_last, epoch):
    for rank in range(size):
        ours, stock = (
            kind(range(count), size, rank, shuffle, seed, drop_last)
            for kind in (DistributedSampler, data.DistributedSampler)
        )
        ours.set_epoch(epoch)
        stock.set_epoch(epoch)
        assert (list(ours), len(ours), ours.total_size) == (
            list(stock),
            len(stock),
            stock.total_size,
        )


@pytest.mark.slow
def test_the_order_is_torchs_where_it_changes_its_shuffle():
    for count in (2**32 // 20 - 1, 2**32 // 20):
        expected = torch.randperm(count, generator=torch.Generator().manual_seed(5))[3::100_000]
        expected = expected.tolist()
        assert list(DistributedSampler(range(count), 100_000, 3, seed=5))[:-1] == expected[:2147]


@given(
    st.integers(0, 200),
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 20)), min_size=1, max_size=4),
    st.sampled_from(["pad", "drop_last", "uneven"]),
)
def test_an_epoch_goes_on_with_other_ranks(count, stages, tail):
    options, taken = {} if tail == "pad" else {tail: True}, []
    for stage, (size, steps) in enumerate(stages, 1):
        shards = []
        for rank in range(size):
            sampler = DistributedSampler(range(count), 2, 1, seed=4, **options)
            sampler.set_epoch(3)
            sampler.resume(len(taken), size, rank)
            sampler.set_epoch(3)
            shards.append(list(sampler)[: None if stage == len(stages) else steps])
            assert len(sampler) == len(list(sampler))
        assert tail == "uneven" or len(set(map(len, shards))) == 1
        taken += [i for step in itertools.zip_longest(*shards) for i in step if i is not None]
    order = torch.randperm(count, generator=torch.Generator().manual_seed(7)).tolist()
    assert taken[:count] == order[: len(taken)]
    allowed = {"pad": range(6), "drop_last": range(1 - size, 1), "uneven": [0]}[tail]
    assert len(taken) - count in allowed

    sampler.set_epoch(4)
    stock = data.DistributedSampler(range(count), size, rank, seed=8, drop_last=tail != "pad")
    assert list(sampler) == list(stock)


def test_a_refused_cut_changes_nothing():
    sampler = DistributedSampler(range(9), 2, 1)
    before = list(sampler)
    for cut, words in [((-1,), "start"), ((0, 1), "rank must be from 0 to 0"), ((0, 0), "ranks")]:
        with pytest.raises(ddpffi.InvalidArgumentError, match=words):
            sampler.resume(*cut)
    assert (list(sampler), len(sampler)) == (before, 5)
    with pytest.raises(ddpffi.InvalidArgumentError, match="not both"):
        DistributedSampler(range(9), 2, 1, drop_last=True, uneven=True)
