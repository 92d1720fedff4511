"""Groups that shrink and grow."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fault_support import LONG, PROMPT, SHORT, Job, error_of, run, total_of_ranks
from leaks import assert_no_more_than, resources
from topologies import hosts_or_skip
from waiting import wait_until

import ddpffi
from ddpffi.testing import Fault


def outcome(group):
    with group:
        return group.rank, group.lost_ranks, total_of_ranks(group)


def shrink_after_failure(group):
    assert isinstance(error_of(group.barrier), ddpffi.Error)
    return group.shrink()


@pytest.mark.parametrize("victims", [[0], [1, 3], [0, 1, 2]], ids=str)
def test_survivors_keep_their_order_and_need_no_store(backend, victims):
    def body(me):
        group = me.form()
        me.idle()
        shrunk = shrink_after_failure(group)
        group.close()
        return shrunk.global_ranks, outcome(shrunk)

    survivors = [rank for rank in range(4) if rank not in victims]
    total = sum(range(len(survivors) + 1))
    with Job(body, 4, backend) as job:
        job.await_blocked()
        job.store.close()
        for victim in victims:
            job.signal(victim, signal.SIGKILL)
        job.tell(*survivors)
        assert job.hear_from(*survivors) == [
            (survivors, (rank, victims, total)) for rank in range(len(survivors))
        ]


def test_a_rank_that_dies_during_the_shrink_is_lost_too(backend):
    def body(me):
        group = me.form()
        me.idle()
        me.say("blocking")
        return outcome(group.shrink())

    with Job(body, 4, backend) as job:
        job.await_blocked()
        job.signal(3, signal.SIGKILL)
        job.tell(0, 1)
        job.await_blocked(0, 1)
        job.signal(0, signal.SIGKILL)
        job.processes[0].join()
        job.tell(2)
        assert job.hear(2) == "blocking"
        assert job.hear_from(1, 2) == [(0, [0, 3], 3), (1, [0, 3], 3)]


def test_a_stuck_rank_is_left_out_and_hears_so_after_the_others_have_exited(backend):
    def body(me):
        group = me.form()
        me.idle()
        return error_of(group.shrink) if me.rank == 1 else outcome(group.shrink(SHORT))

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.signal(1, signal.SIGSTOP)
        job.tell()
        assert job.hear_from(0, 2) == [(0, [1], 3), (1, [1], 3)]
        job.processes[0].join(), job.processes[2].join()
        job.signal(1, signal.SIGCONT)
        error = job.hear(1)
    assert isinstance(error, ddpffi.AbortedError)
    assert "rank 1 was left out" in str(error)


def test_a_rank_that_a_call_has_timed_out_on_is_not_waited_for_again():
    def body(me):
        group = me.form()
        if me.rank == 2:
            return me.idle()
        assert isinstance(error_of(group.barrier, timeout=SHORT), ddpffi.TimeoutError)
        return outcome(group.shrink(LONG))

    with Job(body, 3) as job:
        assert job.hear_from(0, 1) == [(0, [2], 3), (1, [2], 3)]


def test_a_rank_that_waits_out_its_timeout_on_a_stopped_one_is_kept():
    def body(me):
        with me.form() as parent:
            group = parent.split(0, timeout=2 * SHORT)
            me.idle()
            if me.rank == 2:
                error_of(group.recv, torch.zeros(1), 3, timeout=2 * SHORT + 0.2)
            return outcome(group.shrink())

    with Job(body, 4) as job:
        job.await_blocked()
        job.signal(3, signal.SIGSTOP)
        job.tell(2, 0, 1)
        assert job.hear_from(0, 1, 2) == [(rank, [3], 6) for rank in range(3)]


def test_half_of_the_ranks_are_no_majority():
    def body(me):
        group = me.form()
        return me.idle() if me.rank == 1 else error_of(group.shrink, SHORT / 4)

    with Job(body, 2) as job:
        error = job.hear(0)
    assert isinstance(error, ddpffi.PeerLostError)
    assert error.ranks == (1,)
    assert "1 of 2 is no majority" in str(error)


@pytest.mark.parametrize("victims", [[2], [0, 1], [0, 2, 3]], ids=["a leader", "a host", "most"])
def test_a_host_loses_ranks(on_hosts, victims):
    results = on_hosts(
        lambda group: outcome(shrink_after_failure(group))[1:],
        topology=(0, 0, 1, 1, 1),
        faults=[Fault(victim, 1) for victim in victims],
    )
    total = sum(range(5 - len(victims) + 1))
    assert results == [None if rank in victims else (victims, total) for rank in range(5)]


def test_a_partition_leaves_one_job_though_it_heals_and_the_links_are_reset():
    def body(me):
        # Only the majority gives up its links, so the other side finds them reset.
        os.environ["DDPFFI_HOST_TIMEOUT"] = "1" if me.rank < 2 else "600"
        hosts[me.rank >= 2].enter()
        group = me.form()
        me.idle()
        if me.rank == 2:
            return error_of(group.shrink, SHORT)
        me.say(group.shrink().lost_ranks)
        return me.hear()

    with hosts_or_skip(2) as hosts, Job(body, 3) as job:
        job.await_blocked()
        hosts[1].unplug()
        job.tell(0, 1)
        assert job.hear_from(0, 1) == [[2], [2]]
        hosts[1].plug_in()
        job.tell(2)
        error = job.hear(2)
    # The second, if a link that was still being made brings the news.
    assert "is no majority" in str(error) or "rank 2 was left out" in str(error)


def cut_off(hosts, fault):
    """Separate host 0 from the others."""
    if fault in ("reject", "reject with tcp reset"):
        hosts[0].set_firewall(f"meta l4proto tcp {fault}", f"tcp flags & rst == 0 {fault}")
    else:
        hosts[0].set_firewall(**{fault: "drop"})


@pytest.mark.parametrize("fault", ["reject", "reject with tcp reset", "incoming", "outgoing"])
def test_a_firewall_leaves_one_job_and_the_minority_says_whom_it_misses(fault):
    def body(me):
        os.environ["DDPFFI_HOST_TIMEOUT"] = "1"
        hosts[me.rank].enter()
        group = me.form()
        me.idle()
        return error_of(group.shrink, SHORT) if me.rank == 0 else outcome(group.shrink(2 * SHORT))

    with hosts_or_skip(3) as hosts, Job(body, 3) as job:
        job.await_blocked()
        cut_off(hosts, fault)
        job.tell()
        error, *majority = job.hear_from()
    assert majority == [(0, [0], 3), (1, [0], 3)]
    # With only its own packets dropped, it may still hear of the decision.
    if fault != "outgoing" or not isinstance(error, ddpffi.AbortedError):
        assert (type(error), error.ranks) == (ddpffi.PeerLostError, (1, 2))
        assert "1 of 3 is no majority" in str(error)


def test_ranks_whose_links_were_all_reset_go_on_together():
    def body(me):
        hosts[me.rank].enter()
        group = me.form()
        me.idle()
        me.say(type(error_of(group.barrier)))
        me.hear()
        return outcome(group.shrink())

    with hosts_or_skip(3) as hosts, Job(body, 3) as job:
        job.await_blocked()
        for host in hosts:
            host.set_firewall("tcp flags & rst == 0 reject with tcp reset")
        job.tell()
        assert job.hear_from() == [ddpffi.PeerLostError] * 3
        for host in hosts:
            host.set_firewall()
        job.tell()
        assert job.hear_from() == [(rank, [], 6) for rank in range(3)]


def test_a_host_that_dies_whole_with_no_launcher_still_counts():
    def body(me):
        hosts[me.rank].enter()
        group = me.form()
        me.idle()
        return error_of(group.shrink, SHORT / 2)

    with hosts_or_skip(2) as hosts, Job(body, 2) as job:
        job.await_blocked()
        job.signal(1, signal.SIGKILL)
        job.tell(0)
        error = job.hear(0)
    assert (type(error), error.ranks) == (ddpffi.PeerLostError, (1,))
    assert "ddpffi run" in str(error)


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_rank_of_another_host_that_closes_the_group_needs_no_witness(has_failed):
    def body(me):
        hosts[me.rank].enter()
        with me.form() as group:
            if me.rank == 0:
                return outcome(shrink_after_failure(group))
            return has_failed and group.abort()

    with hosts_or_skip(2) as hosts:
        assert run(body, 2)[0] == (0, [1], 1)


@pytest.mark.parametrize("placement", [(0, 0, 0, 0, 0), (0, 0, 1, 1, 1)], ids=str)
def test_ranks_that_were_left_out_do_not_go_on_after_most_of_the_others_have_died(placement):
    def body(me):
        os.environ["DDPFFI_HOST_TIMEOUT"] = "1"
        hosts[placement[me.rank]].enter()
        group = me.form()
        me.idle()
        if me.rank < 2:
            return error_of(group.shrink, SHORT)
        shrunk = group.shrink(SHORT)
        group.close()
        me.idle()
        return shrink_after_failure(shrunk).global_ranks

    with hosts_or_skip(2) as hosts, Job(body, 5) as job:
        job.await_blocked()
        hosts[0].set_firewall("drop", "drop")
        job.tell(2, 3, 4)
        job.await_blocked(2, 3, 4)
        job.signal(3, signal.SIGKILL), job.signal(4, signal.SIGKILL)
        job.tell(2)
        assert job.hear(2) == [2]
        hosts[0].set_firewall()
        job.tell(0, 1)
        for error in job.hear_from(0, 1):
            assert "is no majority" in str(error) or "was left out" in str(error)


def test_a_group_shrinks_once_and_a_rank_that_left_is_not_waited_for(pool):
    def rank(whole):
        with whole.split(0, timeout=LONG) as group:
            if whole.rank == 0:
                return None
            result = outcome(group.shrink())
            with pytest.raises(ddpffi.InvalidArgumentError, match="only once"):
                group.shrink()
            return result

    assert pool.run(rank, ranks=2) == [None, (0, [0], 1)]


def grow_to(group, size):
    while group.size < size:
        if grown := group.grow():
            group.close()
            group = grown
    return group


def test_newcomers_follow_the_members(backend):
    def body(me):
        if me.rank < 2:
            group = me.form(size=2)
            me.say(group.grow())
            group = grow_to(group, 4)
        else:
            me.hear()
            group = grow_to(ddpffi.ProcessGroup.join(me.store, backend, LONG), 4)
        return group.backend, outcome(group)

    with Job(body, 4, backend) as job:
        assert job.hear_from(0, 1) == [None, None]
        job.tell(2, 3)
        results = job.hear_from()
    assert results[:2] + sorted(results[2:]) == [(backend, (rank, [], 10)) for rank in range(4)]


@pytest.mark.parametrize("cut_off", [0, 1])
def test_a_member_whose_connection_to_the_store_has_ended_still_lets_newcomers_in(cut_off):
    def body(me):
        if me.rank == 2:
            me.hear()
            return outcome(ddpffi.ProcessGroup.join(me.store, timeout=LONG))
        before = open_sockets()
        store = ddpffi.TCPStore("127.0.0.1", me.store.port)
        (connection,) = open_sockets() - before
        group = ddpffi.ProcessGroup(store, me.rank, 2, timeout=LONG)
        if me.rank == cut_off:
            with socket.socket(fileno=os.dup(connection)) as same:
                same.shutdown(socket.SHUT_RDWR)
            assert isinstance(error_of(store.num_keys), ddpffi.PeerLostError)
        me.say("formed")
        return outcome(grow_to(group, 3))

    def open_sockets():
        return {fd for fd in range(1024) if Path(f"/proc/self/fd/{fd}").is_socket()}

    with Job(body, 3) as job:
        job.hear_from(0, 1)
        job.tell(2)
        assert job.hear_from() == [(rank, [], 6) for rank in range(3)]


def test_a_group_on_one_host_grows_to_another():
    def body(me):
        hosts[me.rank == 2].enter()
        group = grow_to(me.form(size=2), 3) if me.rank < 2 else ddpffi.ProcessGroup.join(me.store)
        return group.local_size, outcome(group)

    with hosts_or_skip(2) as hosts, Job(body, 3) as job:
        assert job.hear_from() == [(2, (0, [], 6)), (2, (1, [], 6)), (1, (2, [], 6))]


@pytest.mark.parametrize("stranger", ["backend", "job"])
def test_a_stranger_is_told_why_it_cannot_join(stranger):
    def body(me):
        os.environ["TORCHELASTIC_RUN_ID"] = "theirs" if me.rank and stranger == "job" else "ours"
        if me.rank == 1:
            backend = "gloo" if stranger == "backend" else "auto"
            error = error_of(ddpffi.ProcessGroup.join, me.store, backend)
            me.store.set("refused", "")
            return error
        group = me.form(size=1)
        while not me.store.check(["refused"]):
            assert group.grow() is None
        return outcome(group)

    with Job(body, 2) as job:
        member, error = job.hear_from()
    assert member == (0, [], 1)
    assert isinstance(error, ddpffi.MismatchError)
    assert ("backend gloo" if stranger == "backend" else "job theirs") in str(error)


@pytest.mark.parametrize("has_answered", [False, True])
def test_a_newcomer_that_dies_while_joining_harms_nobody(has_answered):
    def body(me):
        me.await_all_started()
        if me.rank == 2:
            return ddpffi.ProcessGroup.join(me.store)
        group = me.form(4 * SHORT, size=2)
        me.idle()
        grown = group.grow()
        return grown is not None, outcome(grown or group)

    with Job(body, 3) as job:
        job.await_blocked(0, 1)
        name = job.store.get("ddpffi/newcomers")[8:40].decode()
        job.signal(2, signal.SIGKILL)
        if has_answered:
            job.store.set(f"ddpffi/newcomers/{name}/answer", "")
        job.tell(0, 1)
        assert job.hear_from(0, 1) == [(False, (rank, [], 3)) for rank in range(2)]


def test_joining_nothing_times_out_and_growing_needs_a_store(pool, monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_USE_AGENT_STORE", raising=False)
    with ddpffi.HashStore() as store, pytest.raises(ddpffi.TimeoutError, match="no group"):
        ddpffi.ProcessGroup.join(store, timeout=0.05)
    with pytest.raises(ddpffi.InvalidArgumentError, match="give a store"):
        ddpffi.ProcessGroup.join()


def test_a_hundred_regroupings_leak_nothing():
    def body(me):
        def grow_and_shrink(group):
            visit = newcomer.submit(lambda: outcome(ddpffi.ProcessGroup.join(me.store)))
            with grow_to(group, 2) as pair:
                assert total_of_ranks(pair) == 3
                assert visit.result(PROMPT) == (1, [], 3)
                return pair.shrink()

        with ThreadPoolExecutor(1) as newcomer:
            with_no_group = newcomer.submit(resources).result()
            group = grow_and_shrink(me.form(size=1))
            # The shrink needs only the newcomer's departure notice, so it may return before the
            # mesh's thread has read the end of their link and closed the socket.
            wait_until(lambda: resources()["socket"] == with_no_group["socket"], PROMPT)
            with_one_group, keys = resources(), me.store.num_keys()
            for _ in range(49):
                group = grow_and_shrink(group)
            assert_no_more_than(with_one_group)
            assert me.store.num_keys() == keys
            group.close()
            assert_no_more_than(with_no_group)

    run(body, 1)
