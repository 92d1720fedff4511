"""Warnings, timeouts and mismatches say who holds a call up, and how that came about."""

import math
import os
import re
import select
import signal
from typing import NamedTuple

import pytest
import torch
from c_calls import check
from fault_support import PROMPT, Job, error_of
from topologies import hosts_or_skip
from waiting import wait_until

import ddpffi
from ddpffi import ffi, lib

# Before the first warning, in seconds.
INTERVAL = 0.25
# Long enough for a chain of waits to be followed on a busy machine.
TIMEOUT = 3


class LongWait(NamedTuple):
    speaker: str
    seconds: float
    call: str
    chain: str


class Warnings:
    """Collects the warnings of forked ranks, through the C ABI's handler."""

    def __init__(self, reader, writer):
        self.reader = reader

        @ffi.callback("DdpWarningHandler")
        def handler(_, kind, message):
            os.write(writer, b"%d %s\n" % (kind, ffi.string(message)))

        self.handler = handler

    def job(self, body, size, backend="auto"):
        def with_handler(me):
            check(lib.ddpffi_set_warning_handler(self.handler, ffi.NULL, ffi.NULL))
            return body(me)

        return Job(with_handler, size, backend)

    def has_any(self, seconds=0):
        return bool(select.select([self.reader], [], [], seconds)[0])

    def next(self):
        assert self.has_any(PROMPT), "no warning came"
        line = self.reader.readline().decode()
        parts = re.fullmatch(r"(\d+) (.+?) has waited ([\d.]+) s in (.+?) for (.+)\n", line)
        assert parts and int(parts[1]) == lib.DDP_WARNING_LONG_WAIT, line
        return LongWait(parts[2], float(parts[3]), parts[4], parts[5])

    def once_shown(self, job, rank, **fields):
        """Return the first warning after `rank` has these fields in `ddpffi status --json`.

        Earlier warnings may tell of ranks that were only slow to start.
        """
        job.await_status(rank, **fields)
        while self.has_any():
            self.next()
        return self.next()

    def assert_repeated(self, earlier):
        """The same warning must come again, at twice the time unless its rank was held up."""
        assert math.log2(earlier.seconds / INTERVAL).is_integer()
        later = self.next()
        assert later._replace(seconds=earlier.seconds) == earlier
        assert later.seconds > earlier.seconds
        if later.seconds != 2 * earlier.seconds:
            self.assert_repeated(later)


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setenv("DDPFFI_WARN_AFTER", f" {INTERVAL}\n")
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as reader, open(writing, "wb"):
        yield Warnings(reader, writing)


def start_in_order(job, *ranks):
    """Let idle ranks make their calls one by one, since a warning names the first to come."""
    job.await_blocked()
    for rank in ranks:
        job.tell(rank)
        job.await_blocked(rank)


def test_one_rank_warns_at_doubling_intervals_and_the_call_goes_on(warnings, backend):
    def body(me):
        with me.form() as group:
            group.barrier()
            me.idle()
            me.block_in(group.all_reduce, tensor := torch.ones(1024))
            return tensor[0].item()

    with warnings.job(body, 4, backend) as job:
        start_in_order(job, 0, 1, 3)
        first = warnings.once_shown(job, 0, waits_for=[2], ends_at=[2], deadlock=[])
        assert (first.speaker, first.call) == ("rank 0", "all_reduce #2 (float32 [1024])")
        assert first.chain == "rank 2, which has not called it"
        warnings.assert_repeated(first)
        job.tell(2)
        assert job.hear(2) == "blocking"
        assert job.hear_from() == [4] * 4


def test_a_chain_is_followed_through_a_subgroup_and_a_receive(warnings):
    def body(me):
        group = me.form()
        pair = group.new_group([1, 2])
        me.idle()
        if me.rank == 0:
            me.block_in(group.barrier)
        elif me.rank == 1:
            me.block_in(pair.broadcast, torch.ones(2, 3), 1)
        else:
            me.block_in(group.recv, torch.ones(5), 3, tag=7)

    with warnings.job(body, 4) as job:
        start_in_order(job, 0, 1, 2)
        first = warnings.once_shown(job, 0, waits_for=[1, 2, 3], ends_at=[3], deadlock=[])
        assert (first.speaker, first.call) == ("rank 0", "barrier #2")
        assert first.chain == (
            "rank 1, rank 2 and rank 3; rank 1 waits in broadcast #1 (float32 [2, 3], root 1) of "
            "the group of rank 1 and rank 2 for rank 2, which waits in recv (float32 [5]) with "
            "tag 7 for rank 3, which has not sent it"
        )
        warnings.assert_repeated(first)


def test_a_cycle_across_separately_formed_groups_is_one_deadlock(warnings):
    def body(me):
        world = me.form()
        # The torch backend forms each of its groups like this. Here the numbers are swapped.
        other = me.form(rank=1 - me.rank)
        me.idle()
        me.block_in((world, other)[me.rank].barrier)

    with warnings.job(body, 2) as job:
        start_in_order(job, 0, 1)
        first = warnings.once_shown(job, 0, waits_for=[1], deadlock=[0, 1])
        assert (first.speaker, first.call) == ("rank 0", "barrier #1")
        assert first.chain == (
            "rank 1, which waits in barrier #1 for rank 0: a deadlock of rank 0 and rank 1"
        )
        warnings.assert_repeated(first)


def test_work_that_nobody_waits_for_is_no_deadlock(warnings):
    def body(me):
        group = me.form()
        me.idle()
        if me.rank == 0:
            pending = group.irecv(torch.ones(1), 1, tag=9), group.barrier(async_op=True)
            me.idle()
            return pending
        return me.block_in(group.recv, torch.ones(1), 0)

    with warnings.job(body, 2) as job:
        start_in_order(job, 0, 1)
        fields = {"state": "running", "call": "barrier #1", "ends_at": [0], "deadlock": []}
        found = [warnings.once_shown(job, 0, **fields), warnings.next()]
    assert any(each.chain.endswith("rank 0, which has not sent it") for each in found)
    assert not any("deadlock" in each.chain or "tag 9" in str(each) for each in found)


def test_a_stopped_rank_does_not_answer(warnings):
    def body(me):
        group = me.form()
        me.idle()
        group.send(torch.ones(1, dtype=torch.int8), 0)

    with warnings.job(body, 2) as job:
        job.await_blocked()
        job.signal(0, signal.SIGSTOP)
        job.tell(1)
        found = warnings.once_shown(job, 1, waits_for=[0], ends_at=[0])
    assert (found.speaker, found.call) == ("rank 1", "send (int8 [1]) with tag 0")
    assert found.chain == "rank 0, which does not answer"


@pytest.mark.parametrize(("absent", "speaker"), [(2, 0), (0, 1)])
def test_the_rendezvous_is_a_wait(warnings, absent, speaker):
    with warnings.job(lambda me: me.hear() if me.rank == absent else me.form(), 3) as job:
        first = warnings.once_shown(job, speaker, waits_for=[absent], ends_at=[absent])
        assert (first.speaker, first.call) == (f"rank {speaker}", "forming the process group")
        assert first.chain == f"rank {absent}, which has not come"
        warnings.assert_repeated(first)


def test_a_store_that_rank_0_has_not_opened_is_a_wait(warnings, port):
    with warnings.job(lambda _: ddpffi.ProcessGroup.from_url(f"tcp://127.0.0.1:{port}", 1, 2), 1):
        found = warnings.next()
    assert (found.speaker, found.call) == ("this process", "connecting")
    assert found.chain.startswith(f"the store at 127.0.0.1:{port}, which rank 0")


def test_zero_turns_warnings_off_and_a_timeout_uses_their_words(warnings, monkeypatch, backend):
    monkeypatch.setenv("DDPFFI_WARN_AFTER", "0")

    def body(me):
        group = me.form()
        group.all_reduce(torch.ones(3), ddpffi.ReduceOp.MAX)
        if me.rank == 0:
            return error_of(group.barrier, timeout=TIMEOUT)
        return error_of(group.recv, torch.ones(1), 0)

    with warnings.job(body, 2, backend) as job:
        error = job.hear(0)
    assert isinstance(error, ddpffi.TimeoutError)
    assert (error.ranks, error.operation) == ((1,), "barrier")
    assert str(error) == (
        f"barrier timed out after {TIMEOUT} s waiting for rank 1, which waits in recv (float32 "
        "[1]) with tag 0 for rank 0: a deadlock of rank 0 and rank 1; this is call #2, and rank "
        "1's history ends at #1, all_reduce (float32 [3], MAX)"
    )
    assert not warnings.has_any()


@pytest.mark.parametrize("value", ["soon", "-1", "1 min"])
def test_a_bad_interval_is_refused(monkeypatch, value):
    monkeypatch.setenv("DDPFFI_WARN_AFTER", value)
    with ddpffi.HashStore() as store, pytest.raises(ValueError, match="DDPFFI_WARN_AFTER must"):
        ddpffi.ProcessGroup(store, 0, 1)


def test_a_chain_crosses_hosts_and_skips_the_leaders_in_the_call(warnings):
    def body(me):
        hosts[me.rank >= 2].enter()
        group, tensor = me.form(), torch.ones(2)
        me.idle()
        me.say("blocking")
        if me.rank == 3:
            group.recv(torch.ones(1), 1)
        if me.rank == 1:
            group.send(torch.ones(1), 3)
        group.all_reduce(tensor)
        return tensor[0].item()

    with hosts_or_skip(2) as hosts, warnings.job(body, 5) as job:
        start_in_order(job, 0, 2, 3, 4)
        found = warnings.once_shown(job, 0, waits_for=[1, 3], ends_at=[1], deadlock=[])
        assert (found.speaker, found.call) == ("rank 0", "all_reduce #1 (float32 [2])")
        assert "rank 3 waits in recv" in found.chain
        job.tell(1)
        assert job.hear(1) == "blocking"
        assert job.hear_from() == [5] * 5


def test_a_mismatch_names_the_call_that_was_skipped(threads, backend):
    def steps(group):
        for step in range(40):
            group.all_reduce(torch.ones(100))
            if (step, group.rank) != (30, 1):
                group.all_reduce(torch.ones(1))
            group.barrier()

    for error in threads(lambda group: error_of(steps, group), ranks=3, backend=backend):
        assert (type(error), error.ranks) == (ddpffi.MismatchError, (1,))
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
        error = job.hear(0)
    assert isinstance(error, ddpffi.TimeoutError)
    assert (error.ranks, error.operation) == ((1,), "barrier")
    assert str(error).endswith(
        "; the histories first differ at call #2, which was broadcast (int32 [2], root 0) on "
        "rank 0 and broadcast (float32 [2], root 0) on rank 1"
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
