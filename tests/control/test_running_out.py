"""A rank runs out of descriptors, threads or memory; and what a group holds, failed or not."""

import contextlib
import errno
import os
import pickle
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from fault_support import Job, assert_blames, error_of, run, total_of_ranks
from leaks import assert_no_more_than, resources
from topologies import hosts_or_skip

import ddpffi


def leave_descriptors(spare):
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(held) + 1, max(held) + 1))
    for descriptor in held[:spare]:
        os.close(descriptor)
    return max(held) + 1


def await_all_running(me):
    # A rank ignores a failure from before it started, and knows its start only to a clock tick.
    time.sleep(2 / os.sysconf("SC_CLK_TCK"))
    me.await_all_started()


def kibibytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


def assert_names_the_rank_that_ran_out(errors, victim, number, words):
    own = pickle.loads(pickle.dumps(errors.pop(victim)))
    assert isinstance(own, ddpffi.SystemCallError), repr(own)
    assert (own.errno, own.is_bystander) == (number, False)
    assert words in str(own)
    for error in errors:
        assert_blames(error, (ddpffi.AbortedError, ddpffi.PeerLostError), victim)
        assert error.is_bystander


@pytest.mark.parametrize("victim", [0, 2])
def test_too_few_descriptors_at_any_stage_of_forming(backend, victim):
    def body(me):
        await_all_running(me)
        limit = leave_descriptors(spare) if me.rank == victim else None
        return error_of(lambda: total_of_ranks(me.form())), limit

    spare = 0
    while (found := run(body, 3, backend))[victim][0]:
        errors, words = [error for error, _ in found], f"(ulimit -n) is {found[victim][1]}"
        assert_names_the_rank_that_ran_out(errors, victim, errno.EMFILE, words)
        spare += 2
    assert 4 < spare <= 20


def test_a_pending_receive_ends_when_a_connection_cannot_be_accepted():
    def body(me):
        hosts[me.rank // 2].enter()
        group = me.form()
        group.barrier()
        if me.rank == 3:
            leave_descriptors(0)
            return me.block_in(group.recv, torch.zeros(1), 2)
        if me.rank == 1:
            me.hear()
            # The two have no link yet.
            error_of(group.send, torch.zeros(1), 3)
        return me.hear()

    with hosts_or_skip(2) as hosts, Job(body, 4) as job:
        job.await_blocked(3)
        job.tell(1)
        assert job.hear(3).errno == errno.EMFILE


def test_one_subgroup_too_many():
    def body(me):
        group, parts = me.form(), []
        if me.rank == 1:
            leave_descriptors(50)
        while not (error := error_of(lambda: parts.append(group.split(0, 0)))):
            pass
        return error

    assert_names_the_rank_that_ran_out(
        run(body, 3, "gloo"), 1, errno.EMFILE, "more file descriptors, but only"
    )


def test_a_stores_server_says_that_it_has_no_descriptors(port):
    def body(me):
        await_all_running(me)
        if me.rank == 0:
            leave_descriptors(16)
        url = f"tcp://127.0.0.1:{port}"
        return error_of(ddpffi.ProcessGroup.from_url, url, me.rank, 16, timeout=3)

    own, *others = run(body, 16)
    assert isinstance(own, ddpffi.SystemCallError), repr(own)
    assert own.errno == errno.EMFILE
    assert {error.ranks for error in others} == {(0,)}


@pytest.mark.parametrize("lacking", ["memory", "thread"])
def test_no_memory_for_a_copy_or_a_thread(backend, lacking):
    def body(me):
        groups, strided = [me.form() for _ in range(12)], torch.ones(32 << 20)[::2]
        if me.rank == 1:
            resource.setrlimit(resource.RLIMIT_AS, ((kibibytes("VmSize") + 1024) << 10,) * 2)
        if lacking == "memory":
            # The heap that a rank inherits may have room left by earlier tests.
            hoard = []
            with contextlib.suppress(RuntimeError):
                while me.rank == 1:
                    hoard.append(torch.empty(strided.numel() // 2))
            return error_of(groups[0].all_reduce, strided)
        # Stacks of threads that have ended may serve a few new ones.
        return error_of(lambda: [group.barrier(async_op=True).wait() for group in groups])

    number, words = {
        "memory": (errno.ENOMEM, "out of memory"),
        "thread": (errno.EAGAIN, "ulimit -v"),
    }[lacking]
    assert_names_the_rank_that_ran_out(run(body, 2, backend), 1, number, words)


def test_no_thread_for_a_callback_is_an_error_of_the_call_that_adds_it():
    def body(me):
        groups = [me.form()]
        groups += [groups[0].split(0) for _ in range(20)]
        if me.rank == 1:
            return me.idle()
        works = [group.irecv(torch.ones(1), 1) for group in groups]
        resource.setrlimit(resource.RLIMIT_AS, ((kibibytes("VmSize") + 1024) << 10,) * 2)
        # Stacks of threads that have ended may serve a few new ones.
        return error_of(lambda: [work.get_future() for work in works])

    with Job(body, 2) as job:
        error = job.hear(0)
    assert (type(error), error.errno) == (ddpffi.SystemCallError, errno.EAGAIN)


def test_a_subgroup_takes_no_descriptors_and_little_memory_until_it_is_used():
    def body(me):
        group = me.form()
        before, shared_before = resources(), shared_kibibytes()
        parts = [group.split(0, 0) for _ in range(40)]
        assert all(kind.startswith("mapping") for kind in resources() - before)
        return (shared_kibibytes() - shared_before) / len(parts), total_of_ranks(parts[-1], 5000)

    def shared_kibibytes():
        sizes = (
            path.stat().st_blocks
            for path in Path("/proc/self/map_files").iterdir()
            if "memfd:ddpffi" in os.readlink(path)
        )
        return sum(sizes) / 2

    if os.geteuid() != 0:
        pytest.skip("needs the privilege to look at mapped files")
    for each, total in run(body, 2, "shm"):
        assert 0 < each < 64
        assert total == 3


def test_a_gloo_group_that_fails_in_mid_message_leaves_nothing():
    def body(me):
        tensor = torch.zeros(16 << 20)
        before = resources()
        with me.form() as group:
            group.all_reduce(tensor)
            me.say("blocking")
            while not (error := error_of(group.all_reduce, tensor)):
                pass
        assert_no_more_than(before)
        return error.ranks

    with Job(body, 3, "gloo") as job:
        job.hear_from()
        job.signal(1, signal.SIGKILL)
        assert job.hear_from(0, 2) == [(1,)] * 2
