"""Ranks that die, stall, leave or abort."""

import ctypes
import itertools
import os
import signal
import threading
import time

import pytest
import torch
from fault_support import LONG, SHORT, Job, assert_blames, error_of, run, total_of_ranks

import ddpffi
from ddpffi.parallel import DistributedDataParallel
from ddpffi.testing import Fault


def backward(group):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    return lambda: model(torch.ones(4)).sum().backward()


# Every rank prepares each of these. The result then blocks for as long as rank 2 does nothing.
WAITS = {
    "all_reduce": lambda group: lambda: group.all_reduce(torch.ones(100_000)),
    "work": lambda group: lambda: group.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda group: lambda: group.barrier(async_op=True).get_future().wait(),
    "behind work": lambda group: lambda: (group.barrier(async_op=True), group.barrier()),
    "recv": lambda group: lambda: group.recv(torch.ones(4), 2),
    "send": lambda group: lambda: group.send(torch.ones(100_000), 2),
    "subgroup": lambda group: lambda: group.new_group([2, 0]),
    "backward": backward,
}


def wait_for_rank_2(prepare, **options):
    """A job in which ranks 0 and 1 report the error of their wait, and that of a later call."""

    def body(me):
        group = me.form(**options)
        wait = prepare(group)
        if me.rank == 2:
            me.idle()
            return error_of(group.abort)
        error = me.block_in(wait)
        later = error_of(group.barrier, timeout=LONG)
        group.close()
        return error, later

    return body


def assert_survivors_blame(job, kind):
    for errors in job.hear_from(0, 1):
        for error in errors:
            assert_blames(error, kind, 2)


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("kill", ddpffi.PeerLostError),
        pytest.param("stall", ddpffi.TimeoutError, marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_is_named_in_every_wait(rank_pool, backend, wait, fault, kind):
    def body(group):
        call = WAITS[wait](group)
        with group.split(group.rank) as alone:
            while group.rank == 2:
                alone.barrier()
        return error_of(call), error_of(group.barrier)

    # The delay gives the others time to block.
    faults = [Fault(2, 50, "delay"), Fault(2, 50, fault)]
    *survivors, _ = rank_pool.run(body, ranks=3, backend=backend, faults=faults)
    for error in itertools.chain(*survivors):
        assert_blames(error, kind, 2)


@pytest.mark.parametrize("wait", WAITS)
def test_an_abort_on_a_peer_ends_every_wait(backend, wait):
    with Job(wait_for_rank_2(WAITS[wait]), 3, backend) as job:
        job.await_blocked()
        job.tell(2)
        assert_survivors_blame(job, ddpffi.AbortedError)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_every_wait(backend, wait):
    def body(me):
        group = me.form()
        call = WAITS[wait](group)
        return me.block_in(call) if me.rank == 0 else me.idle()

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.signal(0, signal.SIGINT)
        assert type(job.hear(0)) is KeyboardInterrupt


@pytest.mark.parametrize(
    ("wait", "ending"),
    [("all_reduce", "abort"), ("recv", "abort"), ("backward", "abort"), ("all_reduce", "close")],
)
def test_another_thread_ends_a_blocked_call(backend, wait, ending):
    def body(me):
        group = me.form()
        call = WAITS[wait](group)
        if me.rank != 0:
            return me.idle()
        threading.Thread(target=lambda: (me.hear(), getattr(group, ending)())).start()
        return me.block_in(call)

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.tell(0)
        assert_blames(job.hear(0), ddpffi.AbortedError, 0)


@pytest.mark.parametrize(
    ("wait", "check"), [("all_reduce", True), ("all_reduce", False), ("recv", True)]
)
@pytest.mark.parametrize("stopped", [False, True], ids=["busy", "stopped"])
def test_a_late_rank_is_named_at_the_timeout(backend, wait, check, stopped):
    def prepare(group):
        if wait == "recv":
            return lambda: group.recv(torch.ones(4), 2, timeout=SHORT)
        return lambda: group.all_reduce(torch.ones(4), timeout=SHORT)

    def body(me):
        group = me.form(check=check)
        me.idle()
        return me.idle() if me.rank == 2 else (error_of(prepare(group)), error_of(group.barrier))

    with Job(body, 3, backend) as job:
        job.await_blocked()
        if stopped:
            job.signal(2, signal.SIGSTOP)
        started = time.monotonic()
        job.tell(0, 1)
        assert_survivors_blame(job, ddpffi.TimeoutError)
        assert time.monotonic() - started >= SHORT


@pytest.mark.parametrize("wait", ["rendezvous", "all_reduce", "recv"])
def test_waiters_sleep(backend, wait):
    def body(me):
        call = me.form if wait == "rendezvous" else WAITS[wait](me.form())
        return me.idle() if me.rank == 2 else me.block_in(call)

    with Job(body, 3, backend) as job:
        job.await_blocked()
        before = [job.cpu_seconds(rank) for rank in range(3)]
        time.sleep(0.7)
        assert max(job.cpu_seconds(rank) - before[rank] for rank in range(3)) < 0.1


def die_leaving_a_child(fork):
    if fork() == 0:
        time.sleep(LONG)
    os.kill(os.getpid(), signal.SIGKILL)


def fork_without_handlers():
    # As a bare clone does, so that the child keeps every socket open.
    libc = ctypes.PyDLL(None)
    return libc._Fork() if hasattr(libc, "_Fork") else os.fork()


DEATHS = {
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "_exit": lambda: os._exit(0),
    "exec": lambda: os.execv("/bin/sleep", ["sleep", str(LONG)]),
    "leaving a child": lambda: die_leaving_a_child(os.fork),
    "leaving its sockets open": lambda: die_leaving_a_child(fork_without_handlers),
}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("death", DEATHS)
def test_a_rank_is_missed_however_it_died(backend, death, check):
    def body(me):
        group = me.form(check=check)
        if me.rank == 2:
            me.idle()
            DEATHS[death]()
        return [me.block_in(total_of_ranks, group)]

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.tell(2)
        assert_survivors_blame(job, ddpffi.PeerLostError)


def test_a_rank_that_is_killed_while_waiting_for_a_late_one_is_the_one_named(backend):
    def body(me):
        group = me.form()
        return me.idle() if me.rank == 1 else me.block_in(group.barrier)

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.signal(2, signal.SIGKILL)
        assert_blames(job.hear(0), ddpffi.PeerLostError, 2)


@pytest.mark.parametrize("operation", ["broadcast", "send"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_fault_in_the_middle_of_a_large_message(backend, operation, victim, fault):
    count = 24 << 20

    def body(me):
        group = me.form()
        data = torch.zeros(count, dtype=torch.uint8) + (me.rank == 0)
        timeout = SHORT if fault == "stop" else LONG
        me.say(None)
        pids = me.hear()

        def strike_once_bytes_arrive():
            while not data[0]:
                time.sleep(0)
            os.kill(pids[victim], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

        if me.rank == 1:
            threading.Thread(target=strike_once_bytes_arrive, daemon=True).start()

        def transfer_for_ever():
            while True:
                if operation == "broadcast":
                    group.broadcast(data, timeout=timeout)
                else:
                    (group.recv if me.rank else group.send)(data, 1 - me.rank, timeout=timeout)

        error = error_of(transfer_for_ever)
        # The memory is the caller's again, even if the peer now goes on.
        data.fill_(9)
        os.kill(pids[victim], signal.SIGCONT)
        time.sleep(0.1)
        group.close()
        return error, bool((data == 9).all())

    with Job(body, 2, backend) as job:
        job.hear_from()
        for pipe in job.pipes:
            pipe.send([process.pid for process in job.processes])
        error, untouched = job.hear(1 - victim)
    assert_blames(error, ddpffi.PeerLostError if fault == "kill" else ddpffi.TimeoutError, victim)
    assert untouched


@pytest.mark.parametrize(("leave", "check"), [("_exit", True), ("close", True), ("close", False)])
@pytest.mark.parametrize("operation", ["broadcast", "reduce", "send"])
def test_a_rank_that_exits_after_its_call_does_not_fail_it(backend, port, operation, leave, check):
    # Rank 0 is the store's server too.
    def body(me):
        url = f"tcp://127.0.0.1:{port}"
        group = ddpffi.ProcessGroup.from_url(url, me.rank, 3, backend, LONG, check=check)
        data = torch.full((2_000_000,), me.rank + 1.0)
        if operation == "broadcast":
            group.broadcast(data, 0)
        elif operation == "reduce":
            group.reduce(data, 1)
        elif me.rank < 2:
            (group.recv if me.rank else group.send)(data, 1 - me.rank)
        if leave == "close" or (operation, me.rank) == ("send", 2):
            group.close()
        if me.rank != 1:
            os._exit(0)
        return data.min().item(), data.max().item()

    with Job(body, 3, backend) as job:
        assert job.hear(1) == ((6, 6) if operation == "reduce" else (1, 1))


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_form_a_smaller_group_on_the_same_store(backend, victim):
    def body(me):
        with me.form() as group:
            group.barrier()
            if me.rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            error = error_of(group.barrier)
        survivors = [rank for rank in range(3) if rank not in error.ranks]
        return total_of_ranks(me.form(rank=survivors.index(me.rank), size=len(survivors)))

    with Job(body, 3, backend) as job:
        assert job.hear_from(*{0, 1, 2} - {victim}) == [3, 3]


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_misses_the_rendezvous_is_named_and_a_retry_works(late):
    def body(me):
        me.idle()
        if me.rank != late:
            me.say(error_of(me.form, 2 * SHORT))
            me.hear()
        return total_of_ranks(me.form())

    others = {0, 1, 2} - {late}
    with Job(body, 3) as job:
        job.await_blocked()
        job.tell(*others)
        for error in job.hear_from(*others):
            assert_blames(error, ddpffi.TimeoutError, late)
        job.tell()
        assert job.hear_from() == [6, 6, 6]


def await_answers(job, count):
    """Wait until the rendezvous has a name, and `count` ranks have answered under it."""
    name = job.store.get("ddpffi/meeting").decode()
    job.store.wait([f"ddpffi/{name}/1/{rank}" for rank in range(1, count + 1)])


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_at_the_rendezvous_ends_it_for_those_who_have_come(victim):
    with Job(lambda me: me.idle() if me.rank == 3 else error_of(me.form), 4) as job:
        await_answers(job, 2)
        job.signal(victim, signal.SIGINT)
        errors = job.hear_from(0, 1, 2)
    assert type(errors.pop(victim)) is KeyboardInterrupt
    for error in errors:
        assert_blames(error, ddpffi.AbortedError, victim)


def test_sends_that_were_received_succeed_though_the_receiver_exits_at_once(backend):
    def body(me):
        group = me.form()
        works = [group.isend(torch.tensor([n]), 0) for n in range(1000)] if me.rank else []
        me.idle()
        if me.rank == 1:
            return [error for work in works if (error := error_of(work.wait))]
        for _ in range(1000):
            group.recv(torch.tensor([0]), 1)
        os._exit(0)

    with Job(body, 2, backend) as job:
        job.await_blocked()
        job.signal(1, signal.SIGSTOP)
        job.tell()
        # Longer than any grace that closing might give.
        job.processes[0].join(1.5)
        job.signal(1, signal.SIGCONT)
        assert job.hear(1) == []


def test_closing_the_store_ends_a_rendezvous():
    def body(me):
        threading.Thread(target=lambda: (me.hear(), me.store.close())).start()
        return error_of(me.form, size=2)

    with Job(body, 1) as job:
        await_answers(job, 0)
        job.tell()
        assert isinstance(job.hear(0), ddpffi.ClosedError)


def test_a_subgroup_without_the_dead_rank_goes_on(rank_pool, backend):
    def body(whole):
        part = whole.new_group([0, 1])
        while (error := error_of(whole.barrier)) is None:
            pass
        return error, total_of_ranks(part)

    *survivors, _ = rank_pool.run(body, ranks=3, backend=backend, faults=[Fault(2, 20)])
    for error, total in survivors:
        assert_blames(error, ddpffi.PeerLostError, 2)
        assert total == 3


def test_a_callback_may_close_its_group(backend):
    def body(me):
        group = me.form()
        if me.rank == 1:
            me.store.get("pending")
            group.barrier()
            return error_of(group.barrier)
        closed = group.barrier(async_op=True).get_future().then(lambda _: group.close())
        me.store.set("pending", "")
        closed.wait()
        return error_of(group.barrier)

    own, peers = run(body, 2, backend)
    assert isinstance(own, ddpffi.ClosedError)
    assert_blames(peers, ddpffi.PeerLostError, 0)


@pytest.mark.parametrize("operation", ["broadcast", "shared all_reduce"])
def test_a_rank_that_resumes_does_not_use_what_a_peer_has_since_overwritten(backend, operation):
    def body(me):
        group = me.form()
        data = group.empty(50_000).fill_(me.rank + 1)
        call = group.broadcast if operation == "broadcast" else group.all_reduce
        if me.rank == 1:
            return me.block_in(call, data) or data.unique().tolist()
        me.idle()
        error_of(call, data, timeout=SHORT / 5)
        data.fill_(9)
        me.idle()

    with Job(body, 2, backend) as job:
        job.await_blocked()
        job.signal(1, signal.SIGSTOP)
        job.tell(0)
        job.await_blocked(0)
        job.signal(1, signal.SIGCONT)
        outcome = job.hear(1)
    right = [1] if operation == "broadcast" else [3]
    assert isinstance(outcome, ddpffi.TimeoutError) or outcome == right, outcome
