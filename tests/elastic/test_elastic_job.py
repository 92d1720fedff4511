"""`ElasticJob`, against one process's training."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from elastic_support import die, job_of
from fault_support import LONG, Job, error_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ddpffi
from ddpffi import ElasticJob
from ddpffi.testing import Fault

pytestmark = pytest.mark.usefixtures("preloaded_dynamo")

STEPS = 8
BATCH = 12


class Counted(nn.Linear):
    """Its buffers count forward passes: one in place, as batch norm's does, and one anew."""

    def __init__(self, width=4):
        super().__init__(width, 1, dtype=torch.float64)
        self.register_buffer("passes", torch.tensor(0))
        self.register_buffer("replaced", torch.tensor(0))

    def forward(self, inputs):
        self.passes += 1
        self.replaced = self.replaced + 1
        return super().forward(inputs)


class Training:
    def __init__(self, seed=0, width=4):
        torch.manual_seed(seed)
        self.model = Counted(width)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def job(self, me, size, **options):
        return job_of(me, size, self.model, self.optimizer, self.schedule, **options)

    def backward(self, model, step, rank=0, size=1):
        generator = torch.Generator().manual_seed(step)
        rows = torch.randn(BATCH, 5, dtype=torch.float64, generator=generator)[rank::size]
        self.optimizer.zero_grad()
        ((model(rows[:, 1:]) - rows[:, :1]).square().sum() * size / BATCH).backward()

    def update(self):
        self.optimizer.step()
        self.schedule.step()

    def result(self):
        return torch.cat([value.flatten() for value in self.model.state_dict().values()]).tolist()


def undisturbed():
    training = Training()
    for step in range(STEPS):
        training.backward(training.model, step)
        training.update()
    return pytest.approx(training.result(), abs=1e-12)


def train(me, size, meddle=lambda job, moment: None, **options):
    training = Training(seed=me.rank)
    with training.job(me, size, **options) as job:
        while job.step < STEPS:
            with job.attempt():
                meddle(job, "start")
                training.backward(job.model, job.step, job.rank, job.size)
                meddle(job, "before the update")
                training.update()
                meddle(job, "after the update")
        return job.size, training.result()


@settings(max_examples=12)
@given(
    transport=st.sampled_from(["shm", "gloo"]),
    moment=st.sampled_from(["start", "before the update", "after the update"]),
    # By then the others have the state of rank 0, which is the one that `undisturbed` has.
    call=st.integers(50, 65),
)
def test_each_step_is_applied_once_wherever_a_rank_dies(rank_pool, transport, moment, call):
    def body(group):
        def meddle(job, now):
            if now == moment:
                job.group.barrier()

        return train(SimpleNamespace(rank=group.rank, store=None, backend=transport), 3, meddle)

    results = rank_pool.run(body, ranks=3, faults=[Fault(0, call)])
    assert results == [None, (2, undisturbed()), (2, undisturbed())]


def test_a_rank_that_missed_a_step_takes_the_state_of_one_that_finished_it():
    def body(me):
        def meddle(job, now):
            if (me.rank, job.step, now) == (0, 3, "before the update"):
                me.hear()
                job.group.abort()
                job.group.barrier()
            if (me.rank, job.step, now) == (1, 3, "after the update"):
                me.say("finished")

        return train(me, 2, meddle)

    with Job(body, 2) as job:
        assert job.hear(1) == "finished"
        job.tell(0)
        assert job.hear_from() == [(2, undisturbed())] * 2


@settings(max_examples=8)
@given(call=st.integers(10, 25))
def test_a_sampler_that_is_cut_again_gives_each_sample_of_the_epoch_once(rank_pool, call):
    samples = range(STEPS * BATCH)

    def body(_):
        sampler, group, taken = ddpffi.DistributedSampler(samples, 1, 0), None, {}
        with ElasticJob(Counted()) as job:
            while job.step < STEPS:
                with job.attempt():
                    if job.group is not group:
                        sampler.resume(job.step * BATCH, job.size, job.rank)
                        group, indices = job.group, iter(sampler)
                    mine = torch.tensor(list(itertools.islice(indices, BATCH // job.size)))
                    batch = torch.empty(BATCH, dtype=torch.int64)
                    job.group.all_gather_into_tensor(batch, mine)
                    taken[job.step] = sorted(batch.tolist())
        return taken

    order = list(torch.utils.data.DistributedSampler(samples, 1, 0))
    expected = {step: sorted(order[step * BATCH :][:BATCH]) for step in range(STEPS)}
    lost, first, second = rank_pool.run(body, ranks=3, faults=[Fault(0, call)])
    # A rank may have been given the state of a step that it did not finish itself.
    assert (lost, first | second) == (None, expected)


def test_min_size_waits_for_a_newcomer_with_the_right_model(backend):
    def body(me):
        def meddle(job, now):
            assert job.size == 2
            if me.rank == 0 and job.step == 3:
                me.say("dying")
                die()

        if me.rank >= 2:
            me.hear()
        if me.rank == 2:
            return error_of(Training(width=7).job, me, 2)
        return train(me, 2, meddle, min_size=2)

    with Job(body, 4, backend) as job:
        assert job.hear(0) == "dying"
        job.tell(2)
        error = job.hear(2)
        assert isinstance(error, ddpffi.MismatchError)
        assert "weight of (1, 7)" in str(error)
        job.tell(3)
        assert job.hear_from(1, 3) == [(2, undisturbed())] * 2


def test_a_newcomer_gives_up_once_every_rank_with_the_state_has_died():
    class Fatal(nn.Module):
        calls = itertools.count()

        def state_dict(self):
            # The first is when the job forms.
            if next(self.calls) > 0:
                die()
            return {}

    def body(me):
        place = {"rank": 0, "world_size": 1} if me.rank == 0 else {}
        options = {"store": me.store, "timeout": LONG, "min_size": 2, **place}
        return error_of(lambda: ElasticJob(Counted(), Fatal(), **options))

    with Job(body, 2) as job:
        assert "every rank of the group was lost" in str(job.hear(1))


def test_a_deadlock_of_the_programs_own_is_raised_after_three_retries():
    def body(me):
        def deadlock(job, now):
            job.group.recv(torch.zeros(1), 1 - job.rank, timeout=0.1)

        with pytest.warns(RuntimeWarning, match="no rank was lost") as warned:
            error = error_of(train, me, 2, deadlock)
        return type(error), len(warned)

    with Job(body, 2) as job:
        assert job.hear_from() == [(ddpffi.TimeoutError, 3)] * 2


@pytest.fixture
def alone():
    with ddpffi.HashStore() as store:
        yield {"store": store, "rank": 0, "world_size": 1}


@pytest.mark.parametrize("error", [KeyError("mine"), ddpffi.TimeoutError("of another group")])
def test_an_error_that_is_no_loss_is_not_swallowed(alone, error):
    with ElasticJob(Counted(), step=5, **alone) as job:
        with pytest.raises(type(error)), job.attempt():
            raise error
        assert job.step == 5
    with pytest.raises(ddpffi.ClosedError), job.attempt():
        pass


def test_a_failed_attempt_restores_a_buffer_that_it_resized(alone):
    model = Counted()
    with ElasticJob(model, **alone) as job, pytest.warns(RuntimeWarning), job.attempt():
        model.passes.resize_(3).fill_(5)
        job.group.abort()
        job.group.barrier()
    assert (job.step, model.passes.tolist()) == (0, 0)


def test_the_wait_for_min_size_ends_at_the_timeout(alone):
    with pytest.raises(ddpffi.TimeoutError, match="1 of the 2 ranks of min_size"):
        ElasticJob(Counted(), min_size=2, timeout=0.2, **alone)


def test_an_optimizer_with_sharded_state_is_refused(rank_pool):
    def body(group):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = Counted()
        return error_of(
            ElasticJob, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        )

    for error in rank_pool.run(body, ranks=2):
        assert isinstance(error, ddpffi.UnsupportedError)
        assert "ZeroRedundancyOptimizer shares its state out" in str(error)


def test_bad_arguments_are_refused_before_the_rendezvous(alone):
    with pytest.raises(TypeError, match="list needs state_dict"):
        ElasticJob(Counted(), [], **alone)
    with pytest.raises(ddpffi.InvalidArgumentError, match="min_size"):
        ElasticJob(Counted(), min_size=0, **alone)
    with pytest.raises(ddpffi.InvalidArgumentError, match="or neither"):
        ElasticJob(Counted(), store=alone["store"], rank=0)
    with pytest.raises(ddpffi.InvalidArgumentError, match="no rank 0 among 0"):
        ElasticJob(Counted(), store=alone["store"], rank=0, world_size=0)
    with pytest.raises(ddpffi.InvalidArgumentError, match="needs a folder"):
        ElasticJob(Counted(), checkpoint_every=5, **alone)
    with pytest.raises(TypeError, match="bucket_cap"):
        ElasticJob(Counted(), bucket_cap=5, **alone)
