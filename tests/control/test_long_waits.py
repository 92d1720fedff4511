"""Warnings, timeouts and mismatches say who holds a call up, and how that came about."""

import contextlib
import os
import queue
import signal
import time

import pytest
import torch
from fault_support import LONG, PROMPT, Job, error_of
from launching import wait_until
from topologies import hosts_or_skip, run_on_hosts

import ddpffi
from ddpffi._ffi.calls import check
from ddpffi._ffi.native import ffi, lib

# Long enough for a chain of waits to be followed on a busy machine.
TIMEOUT = 3


@pytest.fixture
def warnings(monkeypatch):
    """The lines that this process and its forks give, through the C ABI's handler."""
    monkeypatch.setenv("DDPFFI_WARN_AFTER", " 1.5\n")
    reading, writing = os.pipe()

    @ffi.callback("DdpWarningHandler")
    def handler(_, kind, message):
        os.write(writing, b"%d %s\n" % (kind, ffi.string(message)))

    def next_line(patience=PROMPT):
        line, deadline = b"", time.monotonic() + patience
        while not line.endswith(b"\n"):
            try:
                line += os.read(reading, 1)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise queue.Empty from None
                time.sleep(0.02)
        kind, text = line.decode().strip().split(" ", 1)
        assert int(kind) == lib.DDP_WARNING_LONG_WAIT
        return text

    os.set_blocking(reading, False)
    check(lib.ddpffi_set_warning_handler(handler, ffi.NULL, ffi.NULL))
    yield next_line
    check(lib.glue_route_warnings())
    os.close(reading)
    os.close(writing)


def test_one_rank_speaks_at_doubling_intervals_and_the_call_goes_on(warnings, backend):
    def body(rank):
        with rank.form() as group:
            group.barrier()
            if rank.rank == 2:
                rank.hear()
            tensor = torch.ones(1024)
            group.all_reduce(tensor)
            return tensor[0].item()

    with Job(body, 4, backend) as job:
        assert [warnings(), warnings()] == [
            f"rank 0 has waited {seconds} s in all_reduce #2 (float32 [1024]) for rank 2, "
            "which has not called it"
            for seconds in (1.5, 3)
        ]
        job.tell(2)
        assert job.hear_from() == [4] * 4


def test_a_chain_is_followed_through_a_subgroup_and_a_receive(warnings):
    def body(rank):
        group = rank.form()
        pair = group.new_group([1, 2])
        [
            group.barrier,
            lambda: pair.broadcast(torch.ones(2, 3), 1),
            lambda: group.recv(torch.ones(5), 3, tag=7),
            rank.hear,
        ][rank.rank]()

    with Job(body, 4):
        assert warnings() == (
            "rank 0 has waited 1.5 s in barrier #2 for rank 1, rank 2 and rank 3; rank 1 waits in "
            "broadcast #1 (float32 [2, 3], root 1) of the group of rank 1 and rank 2 for rank 2, "
            "which waits in recv (float32 [5]) with tag 7 for rank 3, which has not sent it"
        )
        assert "has waited 3 s in barrier" in warnings()


def test_a_cycle_across_separately_formed_groups_is_one_deadlock(warnings):
    def body(rank):
        world = rank.form()
        # The way of the torch backend, whose groups each meet anew. Here the numbers are swapped.
        other = rank.form(rank=1 - rank.rank)
        (world, other)[rank.rank].barrier()

    with Job(body, 2):
        assert [warnings(), warnings()] == [
            f"rank 0 has waited {seconds} s in barrier #1 for rank 1, which waits in barrier #1 "
            "for rank 0: a deadlock of rank 0 and rank 1"
            for seconds in (1.5, 3)
        ]


def test_work_that_nobody_waits_for_is_no_deadlock(warnings):
    def body(rank):
        group = rank.form()
        if rank.rank == 0:
            pending = group.irecv(torch.ones(1), 1, tag=9), group.barrier(async_op=True)
            rank.hear()
            return pending
        return group.recv(torch.ones(1), 0)

    with Job(body, 2):
        lines = [warnings(), warnings()]
    assert any(line.endswith("for rank 0, which has not sent it") for line in lines)
    assert not any("deadlock" in line or "tag 9" in line for line in lines)


def test_a_stopped_rank_does_not_answer(warnings):
    def body(rank):
        group = rank.form()
        rank.idle()
        group.send(torch.ones(1, dtype=torch.int8), 0)

    with Job(body, 2) as job:
        job.await_blocked()
        job.signal(0, signal.SIGSTOP)
        job.tell(1)
        assert warnings() == (
            "rank 1 has waited 1.5 s in send (int8 [1]) with tag 0 for rank 0, "
            "which does not answer"
        )


@pytest.mark.parametrize(("absent", "speaker"), [(2, 0), (0, 1)])
def test_meeting_is_a_wait(warnings, absent, speaker):
    with Job(lambda rank: rank.hear() if rank.rank == absent else rank.form(), 3):
        assert [warnings(), warnings()] == [
            f"rank {speaker} has waited {seconds} s in forming the process group "
            f"for rank {absent}, which has not come"
            for seconds in (1.5, 3)
        ]


def test_so_is_a_store_that_rank_0_has_not_opened(warnings):
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store:
        port = store.port
    with pytest.raises(ddpffi.TimeoutError):
        ddpffi.ProcessGroup.from_url(f"tcp://127.0.0.1:{port}", 1, 2, timeout=2.5)
    assert f"1.5 s in connecting for the store at 127.0.0.1:{port}, which rank 0" in warnings(0)


def test_zero_turns_warnings_off_and_a_timeout_uses_their_words(warnings, monkeypatch, backend):
    monkeypatch.setenv("DDPFFI_WARN_AFTER", "0")

    def body(rank):
        group = rank.form()
        group.all_reduce(torch.ones(3), ddpffi.ReduceOp.MAX)
        if rank.rank == 0:
            return error_of(group.barrier, timeout=TIMEOUT)
        return error_of(group.recv, torch.ones(1), 0)

    with Job(body, 2, backend) as job:
        error = job.hear(0)
    assert error.ranks == (1,)
    assert str(error) == (
        "barrier timed out after 3 s waiting for rank 1, which waits in recv (float32 [1]) with "
        "tag 0 for rank 0: a deadlock of rank 0 and rank 1; this is call #2, and rank 1's history "
        "ends at #1, all_reduce (float32 [3], MAX)"
    )
    with pytest.raises(queue.Empty):
        warnings(0)


@pytest.mark.parametrize("value", ["soon", "-1", "1 min"])
def test_a_bad_interval_is_refused(monkeypatch, value):
    monkeypatch.setenv("DDPFFI_WARN_AFTER", value)
    with ddpffi.HashStore() as store, pytest.raises(ValueError, match="DDPFFI_WARN_AFTER must"):
        ddpffi.ProcessGroup(store, 0, 1)


def test_a_chain_crosses_hosts_and_skips_the_leaders_in_the_call(warnings):
    done = queue.Queue()

    def body(group):
        tensor = torch.ones(2)
        if group.rank == 3:
            group.recv(torch.ones(1), 1)
        if group.rank == 1:
            with contextlib.suppress(queue.Empty):
                done.put(warnings())
            group.send(torch.ones(1), 3)
        group.all_reduce(tensor)
        return tensor[0].item()

    with hosts_or_skip(2) as hosts:
        assert run_on_hosts(hosts, body, topology=(0, 0, 1, 1, 1), timeout=LONG) == [5] * 5
    assert done.get_nowait() == (
        "rank 0 has waited 1.5 s in all_reduce #1 (float32 [2]) for rank 1 and rank 3; "
        "rank 3 waits in recv (float32 [1]) with tag 0 for rank 1, which has not sent it"
    )


def test_a_mismatch_names_the_call_that_was_skipped(threads, backend):
    def steps(group):
        for step in range(40):
            group.all_reduce(torch.ones(100))
            if (step, group.rank) != (30, 1):
                group.all_reduce(torch.ones(1))
            group.barrier()

    for error in threads(lambda group: error_of(steps, group), ranks=3, backend=backend):
        assert str(error).endswith(
            "; the histories first differ at this call, #92, which follows all_reduce (float32 "
            "[100]); going by the earlier calls, rank 1 has skipped one all_reduce (float32 [1])"
        )


def test_a_timeout_shows_an_earlier_difference_that_nothing_checked():
    def body(rank):
        group = rank.form(check=False)
        group.barrier()
        group.broadcast(torch.ones(2, dtype=(torch.int32, torch.float32)[rank.rank]), 0)
        group.barrier()
        return error_of(group.barrier, timeout=TIMEOUT) if rank.rank == 0 else rank.hear()

    with Job(body, 2, "gloo") as job:
        assert str(job.hear(0)).endswith(
            "for rank 1, which has not called it; the histories first differ at call #2, which was "
            "broadcast (int32 [2], root 0) on rank 0 and broadcast (float32 [2], root 0) on rank 1"
        )


def test_stats_count_calls_bytes_and_waiting(threads, backend):
    groups = {}

    def body(group):
        groups[group.rank] = group
        assert group.stats()["history"] == []
        for count in range(1, 101):
            group.all_reduce(torch.ones(count), async_op=True).wait()
        group.broadcast(torch.ones([2] * 6), 1)
        if group.rank == 0:
            group.recv(torch.ones(3), 1)
        else:
            enough = groups[0].stats()["seconds_waited"] + 0.2
            wait_until(lambda: groups[0].stats()["seconds_waited"] > enough, PROMPT)
            group.send(torch.ones(3), 0)
        return group.stats()

    for rank, stats in enumerate(threads(body, ranks=2, backend=backend)):
        assert (stats["calls"], stats["messages"]) == (101, 1)
        assert stats["bytes"] == 4 * (sum(range(101)) + 64 + 3)
        assert rank == 1 or stats["seconds_waited"] > 0.2
        assert [call["number"] for call in stats["history"]] == list(range(70, 102))
        assert stats["history"][0] == {
            "number": 70,
            "name": "all_reduce",
            "bytes": 280,
            "description": "all_reduce #70 (float32 [70])",
        }
        assert stats["history"][-1]["description"] == "broadcast #101 (float32 [64], root 1)"
