"""The sampler against torch's, and going on in mid-epoch with other ranks."""

import itertools

import pytest
import torch
from fault_support import error_of, run, total_of_ranks
from hypothesis import given, settings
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
            length, shard = len(sampler), list(sampler)
            assert len(shard) == length
            shards.append(shard[: None if stage == len(stages) else steps])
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
    before = list(DistributedSampler(range(9), 2, 1))
    for cut, words in [((-1,), "start"), ((0, 1), "rank must be from 0 to 0"), ((0, 0), "ranks")]:
        with pytest.raises(ddpffi.InvalidArgumentError, match=words):
            sampler.resume(*cut)
    assert (list(sampler), len(sampler)) == (before, 5)
    with pytest.raises(ddpffi.InvalidArgumentError, match="not both"):
        DistributedSampler(range(9), 2, 1, drop_last=True, uneven=True)


def epoch_of(epoch, count=20, size=2, rank=0):
    stock = data.DistributedSampler(range(count), size, rank)
    stock.set_epoch(epoch)
    return list(stock)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "batch_size": None}]
)
def test_a_pass_after_a_finished_one_is_the_next_epoch(options):
    sampler = DistributedSampler(range(20), 2, 0)
    loader = data.DataLoader(range(20), sampler=sampler, **options)
    # An unfinished pass does not count.
    next(iter(loader))
    assert [[int(each) for each in loader] for _ in range(2)] == [epoch_of(0), epoch_of(1)]
    sampler.set_epoch(1)
    assert list(itertools.islice(sampler, 10)) == epoch_of(1)
    assert list(sampler) == epoch_of(2)


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("calls", ["resume 3", "3 resume", "3 resume 3", "resume 0 1 2 3"])
def test_resume_holds_for_one_epoch(calls, is_used):
    sampler = DistributedSampler(range(20), 2, 0)
    assert not is_used or list(sampler) == epoch_of(0)
    for call in calls.split():
        sampler.resume(12) if call == "resume" else sampler.set_epoch(int(call))
    assert (len(sampler), list(sampler)) == (4, epoch_of(3)[6:])
    assert (len(sampler), list(sampler)) == (10, epoch_of(4))


def test_resuming_at_the_end_of_an_epoch_does_not_skip_the_next():
    sampler = DistributedSampler(range(20), 2, 0)
    list(sampler)
    sampler.resume(20)
    sampler.set_epoch(1)
    assert list(sampler) == epoch_of(1)


@settings(max_examples=30)
@given(
    st.integers(8, 30),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 6),
    st.sampled_from([0, 0, 0, 1]),
    st.booleans(),
)
def test_a_saved_state_loses_and_repeats_nothing(count, before, after, steps, workers, names_epoch):
    def make(size, rank):
        return DistributedSampler(range(count), size, rank, seed=4, uneven=True)

    taken, states = [], []
    for rank in range(before):
        sampler = make(before, rank)
        sampler.set_epoch(3)
        loader = data.DataLoader(range(count), 2, sampler=sampler, num_workers=workers)
        taken += [int(i) for batch in itertools.islice(loader, steps) for i in batch]
        states.append(sampler.state_dict())
    assert workers or states == [states[0]] * before
    is_complete, following = len(taken) == count, []
    for rank in range(after):
        sampler = make(after, rank)
        sampler.load_state_dict(states[0])
        if names_epoch:
            sampler.set_epoch(3)
        if names_epoch or not is_complete:
            taken += sampler
        following.append(list(sampler))
    assert sorted(taken) == list(range(count))
    order = torch.randperm(count, generator=torch.Generator().manual_seed(8)).tolist()
    assert following == [order[rank::after] for rank in range(after)]


def test_a_state_of_other_data_is_refused():
    state = DistributedSampler(range(20), 2, 0).state_dict()
    with pytest.raises(ddpffi.InvalidArgumentError, match="samples=20, but this one has 21"):
        DistributedSampler(range(21), 2, 0).load_state_dict(state)


def test_an_unshuffled_size_that_does_not_divide_needs_a_choice():
    with pytest.raises(ddpffi.InvalidArgumentError, match="uneven=True"):
        DistributedSampler(range(5), 2, 1, shuffle=False)
    choices = {"uneven": True}, {"uneven": False}, {"drop_last": True}, {"drop_last": False}
    found = [list(DistributedSampler(range(5), 2, 1, shuffle=False, **each)) for each in choices]
    assert found == [[1, 3], [1, 3, 0], [1, 3], [1, 3, 0]]
    assert list(DistributedSampler(range(4), 2, 1, shuffle=False)) == [1, 3]


DISAGREEMENTS = {
    "seed": lambda rank: DistributedSampler(range(9), 3, rank, seed=rank // 2),
    "samples": lambda rank: DistributedSampler(range(9 + rank // 2), 3, rank),
    "shuffle": lambda rank: DistributedSampler(range(9), 3, rank, shuffle=rank < 2),
    "rank": lambda rank: DistributedSampler(range(9), 3, rank % 2),
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_shares_that_overlap_are_an_error_in_the_next_collective(backend, what):
    def body(me):
        group, total = me.form(), torch.ones(1)
        list(DISAGREEMENTS[what](me.rank))
        error = error_of(group.all_reduce, total)
        assert isinstance(error, ddpffi.MismatchError) and "samplers disagree" in str(error)
        return error.ranks, total.item(), total_of_ranks(group)

    assert run(body, 3, backend) == [((2,), 1, 6)] * 3


def test_a_pass_that_only_some_ranks_begin_is_no_error(backend):
    def body(me):
        group = me.form()
        model = ddpffi.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        for _ in DistributedSampler(range(9), 3, me.rank):
            if me.rank == 0:
                list(DistributedSampler(range(5), 3, 0, seed=9))
            model(torch.ones(1)).backward()
            assert total_of_ranks(group, 100_000) == 6

    run(body, 3, backend)
