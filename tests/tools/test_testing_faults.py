"""Generated faults, and pools that act as several hosts."""

import importlib
import os
import time

import pytest
import torch
import torch.distributed as stock
from hypothesis import find, given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi.testing import DeadlockError, Fault, strategies


def calls_survived(group, call, count=4):
    """Return how many calls succeed, and the error that follows."""
    for done in range(count):
        try:
            call(group)
        except ddpffi.Error as error:
            return done, type(error), error.ranks
    return count


CALLS = {
    "group": lambda group: group.barrier(),
    "asynchronous": lambda group: group.barrier(async_op=True).wait(),
    "ddpffi.distributed": lambda _: ddpffi.distributed.all_reduce(torch.ones(1)),
    "torch.distributed": lambda _: stock.all_reduce(torch.ones(1)),
    "queued in torch": lambda _: stock.all_reduce(torch.ones(1), async_op=True).wait(),
    "message": lambda group: (group.recv if group.rank else group.send)(
        torch.ones(1), 1 - group.rank
    ),
}


@pytest.mark.parametrize("how", CALLS)
def test_a_kill_comes_just_before_its_call(rank_pool, how):
    def run(*faults):
        return rank_pool.run(calls_survived, CALLS[how], ranks=2, faults=faults)

    assert run(Fault(1, 1, "kill")) == [(0, ddpffi.PeerLostError, (1,)), None]
    assert run(Fault(0, 4, "kill")) == [None, (3, ddpffi.PeerLostError, (0,))]
    assert run(Fault(0, 5, "kill")) == run() == [4, 4]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_stall_gives_the_timeout_without_its_wait(rank_pool, hosts):
    # The run and the group have the same timeout, so the run would fail if that had to pass.
    faults = [Fault(2, 3, "stall")]
    results = rank_pool.run(calls_survived, CALLS["group"], ranks=3, hosts=hosts, faults=faults)
    assert results == [(2, ddpffi.TimeoutError, (2,))] * 2 + [None]


def test_a_delay_holds_back_one_call(rank_pool):
    def seconds(group):
        start = time.monotonic()
        group.barrier()
        return time.monotonic() - start

    assert rank_pool.run(seconds, ranks=2, faults=[Fault(1, 1, "delay")])[1] >= 0.05


def test_a_fault_hides_no_other_failure(rank_pool):
    with pytest.raises(ddpffi.RankFailedError) as caught:
        rank_pool.run(CALLS["group"], ranks=2, faults=[Fault(0, 1)])
    assert (caught.value.rank, type(caught.value.__cause__)) == (1, ddpffi.PeerLostError)
    with pytest.raises(ddpffi.RankFailedError, match="SIGKILL"):
        rank_pool.run(lambda _: os.kill(os.getpid(), 9), ranks=1, faults=[Fault(0, 1)])


def test_a_shrink_does_not_wait_for_a_rank_that_has_returned(rank_pool):
    def program(group):
        if group.rank == 2:
            group.send(torch.ones(1), 1)
        elif group.rank == 1:
            with pytest.raises(ddpffi.PeerLostError):
                group.recv(torch.ones(1), 2)
            with group.shrink() as rest:
                return rest.size

    assert rank_pool.run(program, ranks=3, faults=[Fault(2, 1)]) == [None, 1, None]


def test_a_deadlock_after_a_recovery_is_found(rank_pool):
    def program(group):
        calls_survived(group, CALLS["group"])
        with group.shrink() as rest:
            rest.recv(torch.ones(1), 1 - rest.rank)

    with pytest.raises(DeadlockError, match=r"rank 0 was killed\nrank 1 waits .* for rank 2\n"):
        rank_pool.run(program, ranks=3, faults=[Fault(0, 2)])


def test_faults_shrink_toward_the_first_call_and_the_lowest_rank():
    assert find(strategies.faults(4, 50), lambda _: True) == Fault(0, 1, "kill")
    late = strategies.faults(4, 50, kinds=["delay", "stall"])
    assert find(late, lambda fault: fault.call > 6 and fault.rank > 1) == Fault(2, 7, "delay")


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda _: Fault(0, 0, "kill"), "calls from 1"),
        (lambda _: Fault(-1, 1, "kill"), "ranks count from 0"),
        (lambda _: Fault(0, 1, "Kill"), "must be one of"),
        (lambda _: strategies.faults(2, 0), "at least one"),
        (lambda _: strategies.faults(2, 2, kinds=["crash"]), "must be one of"),
        (lambda pool: pool.run(print, ranks=2, faults=[Fault(2, 1)]), "has 2 ranks"),
        (lambda pool: pool.run(print, faults=Fault(0, 1)), "must be a list"),
        (lambda pool: pool.run(print, hosts=0), "1 or more"),
        (lambda pool: pool.run(print, ranks=4, hosts=(0, 1)), "too short for 4 ranks"),
    ],
)
def test_bad_arguments_are_refused(rank_pool, attempt, words):
    with pytest.raises((TypeError, ddpffi.InvalidArgumentError), match=words):
        attempt(rank_pool)


@pytest.mark.parametrize(
    ("hosts", "local_ranks", "backend"),
    [
        (1, [0, 1, 2, 3], "shm"),
        (2, [0, 1, 0, 1], "gloo"),
        ((7, 3, 7, 7), [0, 0, 1, 2], "gloo"),
        (9, [0, 0, 0, 0], "gloo"),
    ],
)
def test_a_pool_acts_as_several_hosts(rank_pool, hosts, local_ranks, backend):
    def program(group):
        ours, theirs = (torch.full((100_000,), group.rank) for _ in range(2))
        group.all_reduce(ours)
        stock.all_reduce(theirs)
        variables = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        assert (group.local_rank, group.local_size) == (
            variables[1],
            int(os.environ["LOCAL_WORLD_SIZE"]),
        )
        return *variables, group.backend, torch.cat([ours, theirs]).unique().tolist()

    expected = [(rank, local, 4, backend, [6]) for rank, local in enumerate(local_ranks)]
    assert rank_pool.run(program, ranks=4, hosts=hosts) == expected


DATA = torch.arange(24.0, dtype=torch.float64).reshape(12, 2) / 10


def new_model():
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 1, dtype=torch.float64)
    return net, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


def descend(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train_elastically(_):
    net, optimizer = new_model()
    attempts = 0
    with ddpffi.ElasticJob(net, optimizer) as job:
        for batch in job.batches(DATA, 4, shuffle=False):
            attempts += 1
            with job.attempt():
                descend(job.model, optimizer, batch)
    return net.weight.detach(), attempts


def assert_trained(results):
    net, optimizer = new_model()
    for batch in DATA.split(4):
        descend(net, optimizer, batch)
    for weight, _ in filter(None, results):
        torch.testing.assert_close(weight, net.weight)


@settings(max_examples=8)
@given(st.lists(strategies.faults(4, 36, kinds=["kill", "delay"]), max_size=2), st.integers(1, 2))
def test_an_elastic_job_trains_as_one_process_does(rank_pool, faults, hosts):
    # Two ranks of one host that both die have no witness, and the others are no majority.
    results = rank_pool.run(train_elastically, ranks=4, hosts=hosts, faults=faults[: 3 - hosts])
    assert results.count(None) <= len(faults)
    assert_trained(results)


def test_a_fault_in_an_elastic_job_is_repeatable(rank_pool):
    def attempts():
        results = rank_pool.run(train_elastically, ranks=3, faults=[Fault(0, 30)])
        return [result and result[1] for result in results]

    assert attempts() == attempts() == [None, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("call", [1, 16, 20, 23, 26, 28, 30])
def test_an_elastic_job_goes_on_without_a_stalled_rank(rank_pool, call):
    results = rank_pool.run(train_elastically, ranks=3, faults=[Fault(0, call, "stall")])
    assert [result is None for result in results] == [True, False, False]
    assert_trained(results)


def default_sums(group):
    values = torch.ones(2)
    ddpffi.distributed.all_reduce(values[:1])
    stock.all_reduce(values[1:])
    return values.tolist()


def test_the_default_groups_come_back_after_a_job_has_left_its_own(rank_pool):
    rank_pool.run(train_elastically, ranks=3, faults=[Fault(0, 30)])
    assert rank_pool.run(default_sums, ranks=3) == [[3, 3]] * 3


@pytest.mark.parametrize("name", ["ddpffi.distributed", "torch.distributed"])
def test_a_failed_run_does_not_leave_its_default_group_to_the_next(rank_pool, name):
    def program(group, fails):
        dist = importlib.import_module(name)
        dist.init_process_group("gloo")
        dist.barrier()
        assert not fails
        dist.destroy_process_group()

    with pytest.raises(ddpffi.RankFailedError, match="AssertionError"):
        rank_pool.run(program, True, ranks=2)
    rank_pool.run(program, False, ranks=2)
    assert rank_pool.run(default_sums, ranks=2) == [[2, 2]] * 2
