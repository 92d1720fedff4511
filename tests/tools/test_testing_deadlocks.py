"""A pool finds every kind of deadlock, and takes nothing else for one."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as stock
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi.testing import DeadlockError

# Several times as long as the pool takes to find a deadlock.
SLOW = 0.25


def one():
    return torch.ones(1)


def all_send_first(group):
    group.send(one(), (group.rank + 1) % group.size)


def large_send_with_another_tag(group):
    (group.recv if group.rank else group.send)(torch.ones(1 << 18), 1 - group.rank, tag=group.rank)


def message_against_collective(group):
    group.recv(one(), 0) if group.rank == 1 else group.all_reduce(one())


def two_groups_in_two_orders(group):
    with group.new_group([1, 0]) as other:
        (other if group.rank else group).barrier()


def receive_from_one_that_returned(group):
    if group.rank == 1:
        group.recv(one())


def asynchronous(group):
    (group.irecv(one(), 0) if group.rank else group.barrier(async_op=True)).wait()


def futures(group):
    (group.irecv(one(), 0) if group.rank else group.barrier(async_op=True)).get_future().wait()


def in_worker_threads(group):
    with ThreadPoolExecutor(2) as workers:
        workers.submit(all_send_first, group).result()


def through_torch(group):
    stock.recv(one(), 0) if group.rank else stock.barrier(async_op=True).get_future().wait()


def subgroup_made_by_one(group):
    stock.recv(one(), 0) if group.rank else stock.new_group([0, 1])


def backward_on_one(group):
    model = ddpffi.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    stock.barrier() if group.rank else model(one()).backward()


DEADLOCKS = {
    all_send_first: r"rank 0 waits in send \(float32 \[1\]\) with tag 0 for rank 1\n",
    large_send_with_another_tag: r"rank 1 waits in recv .* with tag 1 for rank 0\n",
    message_against_collective: r"rank 0 waits in all_reduce \(float32 \[1\]\) for rank 1\n",
    two_groups_in_two_orders: r"1 waits in barrier of the group of rank 1 and rank 0 for rank 0",
    receive_from_one_that_returned: r"rank 0 has returned\nrank 1 waits in recv .* for any rank",
    asynchronous: r"rank 0 waits in barrier for rank 1",
    futures: r"rank 1 waits with a send or receive pending",
    in_worker_threads: r"in all_send_first\n    group.send",
    through_torch: r"rank 0 waits in barrier for rank 1",
    subgroup_made_by_one: r"rank 0 waits in forming a group of 2 ranks",
    backward_on_one: r"rank 1 waits in barrier for rank 0",
}


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", DEADLOCKS, ids=lambda program: program.__name__)
def test_a_deadlock_names_each_call_and_line(rank_pool, program, hosts):
    with pytest.raises(DeadlockError, match=DEADLOCKS[program]) as caught:
        rank_pool.run(program, ranks=2, hosts=hosts)
    lines = re.findall(
        rf'File "{re.escape(__file__)}", line \d+, in {program.__name__}\n    \S', str(caught.value)
    )
    assert len(lines) == len(caught.value.ranks) > 0


def test_the_error_is_the_same_each_time(rank_pool):
    def message(earlier_calls):
        for _ in range(earlier_calls):
            rank_pool.run(lambda group: group.barrier(), ranks=4, hosts=2)
        with pytest.raises(DeadlockError) as caught:
            rank_pool.run(message_against_collective, ranks=4, hosts=2)
        return str(caught.value), caught.value.ranks

    assert message(0) == message(2)


def spin():
    end = time.monotonic() + SLOW
    while time.monotonic() < end:
        pass


@pytest.mark.parametrize(
    "pause", [lambda: time.sleep(SLOW), spin, lambda: threading.Event().wait(SLOW)]
)
def test_a_slow_rank_is_no_deadlock(rank_pool, pause):
    def program(group):
        group.rank == 0 and pause()
        group.barrier()

    rank_pool.run(program, ranks=2)


@pytest.mark.parametrize("rescuer", ["thread", "signal", "callback"])
def test_a_wait_that_something_can_still_end_is_no_deadlock(rank_pool, rescuer):
    def program(group):
        def send(*_):
            sends.append(group.isend(one(), 1))

        received, sends = torch.zeros(1), []
        if group.rank == 0 and rescuer == "thread":
            threading.Timer(SLOW, send).start()
        elif group.rank == 0 and rescuer == "signal":
            signal.signal(signal.SIGALRM, send)
            signal.setitimer(signal.ITIMER_REAL, SLOW)
        elif rescuer == "callback" and group.rank == 0:
            group.irecv(one(), 1, tag=1).get_future().then(lambda _: (time.sleep(SLOW), send()))
        elif rescuer == "callback":
            time.sleep(0.02)
            group.send(one(), 0, tag=1)
        group.recv(received, 1 - group.rank)
        if group.rank == 1:
            group.send(received, 0)
        return received.item()

    assert rank_pool.run(program, ranks=2) == [1, 1]


@pytest.mark.parametrize(
    "wait",
    [
        lambda group: group.recv(one(), 1, timeout=SLOW),
        lambda group: group.barrier(timeout=SLOW),
        lambda group: group.barrier(async_op=True).wait(SLOW),
    ],
)
def test_a_timeout_of_the_programs_own_runs_out(rank_pool, wait):
    def program(group):
        try:
            group.recv(one(), 0) if group.rank else wait(group)
        except ddpffi.Error as error:
            group.abort()
            return isinstance(error, ddpffi.TimeoutError)

    assert rank_pool.run(program, ranks=2)[0]


def test_an_error_is_reported_and_not_the_wait_that_follows_from_it(rank_pool):
    def program(group):
        global kept
        kept = stock.new_group([0, 1, 2])
        1 / group.rank
        stock.recv(one(), 3 - group.rank, group=kept)

    with pytest.raises(ddpffi.RankFailedError, match="ZeroDivisionError"):
        rank_pool.run(program, ranks=3)


def stuck_ranks(scripts):
    """Play blocking calls by their rules, and return the ranks that never end."""
    left = [list(script) for script in scripts]
    while True:
        heads = [script[0] if script else None for script in left]
        pairs = [
            (rank, head[1])
            for rank, head in enumerate(heads)
            if head and head[0] == "send" and heads[head[1]] == ("recv", rank)
        ]
        everyone = range(len(left)) if set(heads) == {("barrier", None)} else ()
        if not (ready := pairs[0] if pairs else everyone):
            return tuple(rank for rank, script in enumerate(left) if script)
        for rank in ready:
            left[rank].pop(0)


@st.composite
def scripts_of_three_ranks(draw):
    scripts = [[], [], []]
    for step in draw(st.lists(st.none() | st.permutations(range(3)), min_size=2, max_size=6)):
        if step is None:
            scripts = [[*script, ("barrier", None)] for script in scripts]
        else:
            scripts[step[0]].append(("send", step[1]))
            scripts[step[1]].append(("recv", step[0]))
    rank = draw(st.integers(0, 2))
    scripts[rank] = draw(st.permutations(scripts[rank]))
    return scripts


@settings(max_examples=20)
@given(scripts_of_three_ranks(), st.integers(1, 3), st.sampled_from([1, 100_000]))
def test_a_deadlock_is_found_exactly_when_a_model_has_one(rank_pool, scripts, hosts, count):
    def program(group):
        for name, peer in scripts[group.rank]:
            getattr(group, name)(*([] if peer is None else [torch.ones(count), peer]))

    try:
        found = rank_pool.run(program, ranks=3, hosts=hosts) and ()
    except DeadlockError as error:
        found = error.ranks
    assert found == stuck_ranks(scripts)
