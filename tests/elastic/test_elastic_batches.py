"""`job.batches`, `job.weight` and `job.on_one_rank`, against one process's training."""

import os
import signal
import time

import pytest
import torch
from elastic_support import close_to, die, job_alone, job_of, numbers_of
from fault_support import SHORT, Job, error_of, run
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import ddpffi

pytestmark = pytest.mark.usefixtures("preloaded_dynamo")

SAMPLES, BATCH = 29, 7
ROWS = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
DATA = TensorDataset(torch.arange(SAMPLES))


def batches_of(epochs, seed=0, shuffle=True):
    """As torch's sampler orders them. An epoch's last has one sample."""
    sampler = DistributedSampler(DATA, 1, 0, shuffle, seed)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from torch.tensor(list(sampler)).split(BATCH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        self.table = nn.Embedding(SAMPLES, 1, sparse=True, dtype=torch.float64)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    def forward(self, indices):
        rows = ROWS[indices]
        return (self.layers(rows[:, 1:]) + self.table(indices) - rows[:, :1]).square().flatten()

    def take_step(self, model, indices, job=None, by_tokens=False, spoils=False):
        self.optimizer.zero_grad()
        tokens = indices % 4 + 1 if by_tokens else torch.ones_like(indices)
        if job and by_tokens:
            job.weight = tokens.sum()
        ((model(indices) * tokens).sum() / tokens.sum() * (torch.nan if spoils else 1)).backward()
        self.optimizer.step()


def trained_on(batches, by_tokens=False):
    net = Net()
    for indices in batches:
        net.take_step(net, indices, by_tokens=by_tokens)
    return close_to(numbers_of(*net.parameters()))


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize(("hook", "views"), [(False, False), (True, False), (False, True)])
def test_unequal_shares_and_fillers_give_one_processs_weights(backend, by_tokens, hook, views):
    def averaging(state, bucket):
        state.all_reduce(bucket.buffer(), ddpffi.ReduceOp.AVG)

    def body(me):
        net = Net()
        # With several buckets, Gloo sends some during backward.
        options = {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": views}
        with job_of(me, 3, net, net.optimizer, **options) as job:
            hook and job.model.register_comm_hook(job.group, averaging)
            for (indices,) in job.batches(DATA, BATCH, epochs=2, seed=5):
                with job.attempt():
                    net.take_step(job.model, indices, job, by_tokens, spoils=job.weight == 0)
        return job.step, numbers_of(*net.parameters())

    assert run(body, 3, backend) == [(10, trained_on(batches_of(2, 5), by_tokens))] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_is_trained_on_once_through_losses_and_newcomers(workers):
    def body(me):
        net, shares, evaluations = Net(), {}, []
        me.rank == 3 and me.store.wait(["second loop"])
        with job_of(me, 3, net, net.optimizer) as job:
            for seed in 1, 2:
                evaluations.append(job.on_one_rank(lambda: job.step))
                for (indices,) in job.batches(DATA, BATCH, 2, seed=seed, num_workers=workers):
                    step = job.step
                    if (me.rank, step) in ((0, 3), (2, 14)):
                        me.say(shares)
                        die()
                    with job.attempt():
                        net.take_step(job.model, indices)
                        shares[step] = indices.tolist() if job.weight else []
                    if job.step == 12 and job.size == 2:
                        me.store.set("second loop", "")
                        me.store.wait(["ddpffi/newcomers"])
                        time.sleep(0.15)
                    if job.step > step:
                        job.on_one_rank(int)
        return shares, evaluations, numbers_of(*net.parameters())

    with Job(body, 4) as job:
        first, member, third, newcomer = job.hear_from()
    expected = [*batches_of(2, 1), *batches_of(2, 2)]
    assert member[2] == newcomer[2] == trained_on(expected)
    assert member[1] == [0, 10]
    all_shares = first, member[0], third, newcomer[0]
    for step, batch in enumerate(expected):
        taken = [index for shares in all_shares for index in shares.get(step, [])]
        assert sorted(taken) == sorted(batch.tolist())


@pytest.mark.parametrize("boundary", [2, 5], ids=["after plain attempts", "after a break"])
def test_a_newcomer_that_comes_as_a_loop_begins_finds_its_place(boundary):
    def body(me):
        def after_step():
            if job.step == boundary - 1 and me.rank == 0:
                me.store.set("come", "")
                me.store.wait(["ddpffi/newcomers"])
                time.sleep(0.15)

        net = Net()
        me.rank == 1 and me.store.wait(["come"])
        with job_of(me, 1, net, net.optimizer) as job:
            name = job.on_one_rank(lambda: "name")
            while job.step < 2:
                with job.attempt():
                    job.model(torch.tensor([0])).backward()
                after_step()
            for seed in 1, 2:
                for (indices,) in job.batches(DATA, BATCH, seed=seed):
                    with job.attempt():
                        net.take_step(job.model, indices)
                    job.on_one_rank(lambda: "score")
                    after_step()
                    if job.step == 5:
                        break
            return name, job.size, numbers_of(*net.parameters())

    expected = trained_on([*list(batches_of(1, 1))[:3], *batches_of(1, 2)])
    assert run(body, 2) == [("name", 2, expected), (None, 2, expected)]


def test_a_batch_that_was_cut_for_other_ranks_is_not_trained_on():
    def body(me):
        net = Net()
        with job_of(me, 2, net, net.optimizer) as job, pytest.warns(RuntimeWarning, match="retry"):
            for (indices,) in job.batches(DATA, BATCH):
                job.on_one_rank(lambda: job.step == 2 and me.rank == 0 and die())
                with job.attempt():
                    net.take_step(job.model, indices)
        return numbers_of(*net.parameters())

    with Job(body, 2) as job:
        assert job.hear(1) == trained_on(batches_of(1))


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_a_fillers_buffers_are_not_used(broadcast_buffers):
    def body(me):
        net = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0))
        with job_of(me, 2, net, broadcast_buffers=broadcast_buffers) as job:
            for images in job.batches([torch.tensor([[1.0, 3.0]])], 4):
                with job.attempt():
                    job.model(images + 10 * me.rank).sum().backward()
            job.model.eval()(images)
        return net[0].running_mean.item()

    assert run(body, 2) == [2, 2 if broadcast_buffers else 0]


def test_loops_follow_each_other_and_a_step_to_start_from_skips_batches():
    net, seen = Net(), []
    with job_alone(net, step=2) as job:
        for limit in 4, 99:
            for (indices,) in job.batches(DATA, BATCH, shuffle=False):
                if job.step == limit:
                    break
                with job.attempt():
                    seen.append((int(indices[0]), job.weight))
        assert (list(job.batches(DATA, SAMPLES + 1, drop_last=True)), job.weight) == ([], 1)
    assert seen == [(14, 7), (21, 7), (0, 7), (7, 7), (14, 7), (21, 7), (28, 1)]


def test_ranks_that_would_shuffle_differently_are_refused():
    def body(me):
        with job_of(me, 2, Net()) as job:
            for _ in job.batches(DATA, BATCH, seed=me.rank):
                return error_of(job.attempt().__enter__)

    for error in run(body, 2):
        assert isinstance(error, ddpffi.MismatchError)
        assert "the seed of these batches" in str(error)


def test_bad_batches_and_weights_are_refused():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 0

    with job_alone(Net()) as job:
        for arguments, options, words in [
            ((Stream(), 4), {}, "IterableDataset"),
            ((DATA, 0), {}, "batch_size"),
            ((DATA, 4), {"sampler": []}, "sampler"),
            ((DATA, 4), {"num_workers": -1}, "num_workers"),
        ]:
            with pytest.raises(ValueError, match=words):
                job.batches(*arguments, **options)
        with pytest.raises(ddpffi.InvalidArgumentError, match="exactly one attempt"):
            list(job.batches(DATA, 4))
        for weight in -1, float("nan"), float("inf"):
            with pytest.raises(ddpffi.InvalidArgumentError, match="finite"):
                job.weight = weight


def test_one_rank_calls_the_function_and_all_get_its_outcome():
    class Unsendable(Exception):
        pass

    def fail(kind):
        raise kind("why")

    def body(me):
        with job_of(me, 3, Net()) as job:
            result = job.on_one_rank(lambda: {"calls": me.store.add("calls", 1)})
            errors = [
                error_of(job.on_one_rank, lambda kind=kind: fail(kind))
                for kind in (KeyError, Unsendable)
            ]
            with job.attempt():
                inside = job.on_one_rank(lambda: me.rank)
            return result, [type(error).__name__ for error in errors], inside, job.size

    assert run(body, 3) == [
        ({"calls": 1}, ["KeyError", other], 0, 3)
        for other in ("Unsendable", "CallbackError", "CallbackError")
    ]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_another_rank_calls_the_function_if_the_first_is_lost(fault):
    def body(me):
        me.await_all_started()
        with job_of(me, 3, Net(), timeout=SHORT, min_size=3) as job:
            return job.on_one_rank(lambda: me.rank or os.kill(os.getpid(), fault)), job.size

    with Job(body, 3) as job:
        assert job.hear_from(1, 2) == [(1, 2)] * 2


def test_a_long_function_evicts_nobody_even_if_another_rank_dies_meanwhile():
    def body(me):
        def work():
            me.say("working")
            time.sleep(4.5 * SHORT)
            return me.store.add("calls", 1)

        me.await_all_started()
        with job_of(me, 4, Net(), timeout=SHORT / 2) as job:
            return job.on_one_rank(work), job.size

    with Job(body, 4) as job:
        assert job.hear(0) == "working"
        time.sleep(SHORT)
        job.signal(3, signal.SIGKILL)
        assert job.hear_from(0, 1, 2) == [(1, 3)] * 3
