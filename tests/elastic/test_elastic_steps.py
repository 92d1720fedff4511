"""A step is applied whole or not at all, and state that differs by rank stays different."""

import random
import time
import warnings

import numpy as np
import pytest
import torch
from elastic_support import Holder, close_to, die, job_alone, job_of, numbers_of
from fault_support import SHORT, Job, error_of, run
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ddpffi

pytestmark = pytest.mark.usefixtures("preloaded_dynamo")

BATCH = 12


class Program:
    """Each subclass changes its state at other points of a step. `pause` may be a collective."""

    def __init__(self, ballast=0):
        torch.manual_seed(0)
        self.net = nn.Linear(4, 1, dtype=torch.float64)
        self.net.ballast = nn.Parameter(
            torch.empty(ballast, dtype=torch.uint8), requires_grad=False
        )
        self.optimizer = torch.optim.Adam([self.net.weight, self.net.bias], 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.average = Holder(weight=torch.zeros(1, 4, dtype=torch.float64))
        self.state = [self.optimizer, self.schedule, self.average]

    def backward(self, model, step, rank, size):
        generator = torch.Generator().manual_seed(step)
        rows = torch.randn(BATCH, 5, dtype=torch.float64, generator=generator)[rank::size]
        self.net.zero_grad()
        loss = (model(rows[:, 1:]) - rows[:, :1]).square().sum() * size / BATCH
        loss.backward()
        return loss.detach()

    def update_average(self):
        # Through `data`, which autograd's versions do not see.
        self.average.weight.data.lerp_(self.net.weight.data, 0.3)

    def result(self):
        return numbers_of(self.net.weight, self.net.bias, self.average.weight)


class MetricAfterUpdate(Program):
    def take_step(self, model, place, pause, group):
        self.backward(model, *place)
        self.optimizer.step()
        pause()
        self.schedule.step()
        self.update_average()


class AverageFirst(Program):
    def take_step(self, model, place, pause, group):
        self.update_average()
        pause(is_collective=False)
        self.backward(model, *place)
        self.optimizer.step()
        self.schedule.step()


class OwnUpdateRule(Program):
    def take_step(self, model, place, pause, group):
        self.backward(model, *place)
        self.net.weight.data -= 0.1 * self.net.weight.grad
        pause()
        self.net.bias.data -= 0.1 * self.net.bias.grad


class SettingsFirst(Program):
    def __init__(self, ballast=0):
        super().__init__(ballast)
        generators = torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1)
        self.noise = Holder(generators=generators)
        self.noise.state_dict = dict
        self.state = [self.optimizer, self.noise]

    def take_step(self, model, place, pause, group):
        own, python, numpy = self.noise.generators
        self.optimizer.param_groups[0]["lr"] *= (
            torch.rand(1, generator=own).item() + python.random() * numpy.random()
        )
        pause(is_collective=False)
        self.backward(model, *place)
        self.optimizer.step()


class TwoUpdates(Program):
    def __init__(self, ballast=0):
        super().__init__(ballast)
        self.averaged = AveragedModel(nn.Linear(4, 1, dtype=torch.float64))
        self.second = torch.optim.SGD([self.net.bias], 0.1, momentum=0.9)
        self.state += [self.second, self.averaged]

    def take_step(self, model, place, pause, group):
        self.backward(model, *place)
        self.optimizer.step()
        self.averaged.update_parameters(self.net)
        pause(is_collective=False)
        self.backward(model, *place)
        self.second.step()

    def result(self):
        return super().result() + numbers_of(*self.averaged.state_dict().values())


class CollectivesInsideTheOptimizer(Program):
    def __init__(self, ballast=0):
        super().__init__(ballast)
        self.state = [torch.optim.LBFGS([self.net.weight, self.net.bias], 0.1, max_iter=3)]

    def take_step(self, model, place, pause, group):
        calls = []

        def closure():
            calls.append(pause(is_collective=False) if len(calls) == 1 else None)
            loss = self.backward(model, *place)
            group and group.all_reduce(loss, ddpffi.ReduceOp.AVG)
            return loss

        self.state[0].step(closure)


PROGRAMS = [
    MetricAfterUpdate,
    AverageFirst,
    OwnUpdateRule,
    SettingsFirst,
    TwoUpdates,
    CollectivesInsideTheOptimizer,
]
# More than the job copies unless it has seen the need.
LARGE = 65 << 20


def undisturbed(kind, steps):
    program = kind()
    for step in range(steps):
        program.take_step(program.net, (step, 0, 1), lambda **_: None, None)
    return close_to(program.result())


def train(me, kind, steps, fatal_step, *, ballast=0, always_pauses=True):
    """Rank 0 dies in the pause of one step. Return the result, and the steps that were begun."""
    program, begun = kind(ballast), []
    with job_of(me, 3, program.net, *program.state) as job:

        def pause(is_collective=True):
            if me.rank == 0 and job.step == fatal_step:
                # The others must have their gradients by now.
                time.sleep(0.1)
                die()
            if is_collective and (always_pauses or job.step == fatal_step):
                job.group.barrier()

        while job.step < steps:
            with job.attempt():
                begun.append(job.step)
                program.take_step(job.model, (job.step, job.rank, job.size), pause, job.group)
    return program.result(), begun


@pytest.mark.parametrize("ballast", [0, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_step_that_was_half_applied_is_undone_and_redone(kind, ballast):
    with Job(lambda me: train(me, kind, 6, 4, ballast=ballast), 3) as job:
        assert job.hear_from(1, 2) == [(undisturbed(kind, 6), [0, 1, 2, 3, 4, 4, 5])] * 2


def test_the_first_collective_that_follows_an_update_can_take_the_job_back_to_a_copy():
    def body(me):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result, begun = train(me, MetricAfterUpdate, 40, 37, always_pauses=False)
        redone_from = begun[38]
        assert begun == [*range(38), *range(redone_from, 40)]
        assert len(warned) == (redone_from < 37)
        return result

    with Job(body, 3) as job:
        assert job.hear_from(1, 2) == [undisturbed(MetricAfterUpdate, 40)] * 2


def test_a_half_applied_step_that_cannot_be_undone_is_an_error():
    def body(me):
        return error_of(train, me, MetricAfterUpdate, 6, 4, ballast=LARGE, always_pauses=False)

    with Job(body, 3) as job:
        for error in job.hear_from(1, 2):
            assert isinstance(error, ddpffi.PeerLostError)
            assert "neither a copy nor a checkpoint" in str(error)


@pytest.mark.parametrize("ballast", [0, LARGE], ids=["small", "large"])
def test_a_step_that_raises_after_its_update_is_undone_or_ends_the_job(ballast):
    program = MetricAfterUpdate(ballast)
    with job_alone(program.net, *program.state) as job:
        with pytest.raises(KeyError), job.attempt():
            program.take_step(job.model, (0, 0, 1), {}.popitem, None)
        if ballast:
            with (
                pytest.raises(ddpffi.InvalidArgumentError, match="step 0 failed after"),
                job.attempt(),
            ):
                pass
        else:
            assert (job.step, program.result()) == (0, undisturbed(MetricAfterUpdate, 0))


def test_a_program_that_updates_last_is_not_asked_for_its_state_in_every_step():
    class Counting(Holder):
        calls = 0

        def state_dict(self):
            Counting.calls += 1
            return {}

    program = AverageFirst(LARGE)
    with job_alone(program.net, program.optimizer, Counting()) as job:
        while job.step < 300:
            with job.attempt():
                program.backward(job.model, job.step, 0, 1)
                program.optimizer.step()
    assert Counting.calls < 100


def test_a_loss_scaler_goes_on_after_a_loss_between_its_calls():
    net = nn.Linear(2, 1)
    net.ballast = Program(LARGE).net.ballast
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.5), torch.amp.GradScaler("cpu")
    before = net.bias.item()
    with job_alone(net, optimizer, scaler) as job, pytest.warns(RuntimeWarning, match="retry 1"):
        for fails in True, False:
            with job.attempt():
                optimizer.zero_grad()
                scaler.scale(job.model(torch.ones(2)).sum()).backward()
                scaler.unscale_(optimizer)
                fails and (job.group.abort(), job.group.barrier())
                scaler.step(optimizer)
                scaler.update()
    assert (job.step, net.bias.item()) == (1, pytest.approx(before - 0.5))


class Generators:
    """The generators of torch, of `random` and both of NumPy's, beside a count that all share."""

    def __init__(self, seed):
        self.count = 0
        self.seed(seed)

    def seed(self, seed):
        self.torch, self.python = torch.Generator().manual_seed(seed), random.Random(seed)
        self.legacy, self.numpy = np.random.RandomState(seed), np.random.default_rng(seed)

    def draw(self):
        self.count += 1
        own = torch.rand(1, generator=self.torch).item()
        return own, self.python.random(), self.legacy.random(), self.numpy.random()

    def state_dict(self):
        states = self.torch.get_state(), self.python.getstate(), self.legacy.get_state()
        return {
            "count": self.count,
            "numpy": self.numpy.bit_generator.state,
            **dict(enumerate(states)),
        }

    def load_state_dict(self, state):
        self.count, self.numpy.bit_generator.state = state["count"], state["numpy"]
        (
            self.torch.set_state(state[0]),
            self.python.setstate(state[1]),
            self.legacy.set_state(state[2]),
        )


def nth_draw(seed, count):
    generators = Generators(seed)
    return [generators.draw() for _ in range(count)][-1]


@pytest.mark.parametrize("seeded", ["alike", "by rank", "by rank once in the job"])
def test_generators_stay_as_alike_or_as_different_as_they_were(seeded):
    def body(me):
        generators = Generators(me.rank + 1 if seeded == "by rank" else 0)
        if me.rank == 2:
            me.hear()
        with job_of(me, 2, nn.Linear(1, 1), generators, min_size=2) as job:
            if seeded == "by rank once in the job" and job.step == 0:
                generators.seed(me.rank + 1)
            while job.step < 5:
                if me.rank == 1 and job.step == 3:
                    me.say("dying")
                    die()
                with job.attempt():
                    job.model(torch.ones(1)).backward()
                    drawn = generators.draw()
        return generators.count, drawn

    newcomers = {"alike": (0, 5), "by rank": (3, 2), "by rank once in the job": (0, 2)}[seeded]
    with Job(body, 3) as job:
        assert job.hear(1) == "dying"
        job.tell(2)
        member, newcomer = job.hear_from(0, 2)
    assert member == (5, nth_draw(int(seeded != "alike"), 5))
    assert newcomer == (5, nth_draw(*newcomers))


def test_a_rank_that_is_given_a_missed_step_keeps_what_is_its_own():
    def body(me):
        tally = Holder(steps=0, own=[])
        with job_of(me, 2, nn.Linear(1, 1), tally) as job, pytest.warns(RuntimeWarning):
            first_group = job.group
            while job.step < 4:
                with job.attempt():
                    job.model(torch.ones(1)).backward()
                    if (me.rank, job.step, job.group) == (1, 2, first_group):
                        me.hear(), job.group.abort(), job.group.barrier()
                    tally.steps, tally.own = tally.steps + 1, [*tally.own, me.rank]
                    (me.rank, job.step) == (0, 2) and me.say("finished")
        return tally.steps, tally.own

    with Job(body, 2) as job:
        assert job.hear(0) == "finished"
        job.tell(1)
        assert job.hear_from() == [(4, [0, 0, 0, 0]), (4, [1, 1, 1])]


def test_work_at_the_end_of_a_step_may_outlast_the_timeout():
    def body(me):
        me.await_all_started()
        with job_of(me, 3, nn.Linear(1, 1), timeout=SHORT) as job:
            with job.attempt():
                job.model(torch.ones(1)).backward()
                time.sleep(2.5 * SHORT * (me.rank == 0))
            return job.step, job.size

    assert run(body, 3) == [(1, 3)] * 3
