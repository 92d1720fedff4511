"""A rank dies, or a host vanishes, before the group exists."""

import itertools
import os
import signal

import pytest
from fault_support import LONG, Job, assert_blames, error_of, total_of_ranks
from topologies import hosts_or_skip
from waiting import wait_until

import ddpffi


@pytest.fixture
def hosts():
    with hosts_or_skip(3) as made:
        yield made


def arrive_in_order(job, store, ranks):
    for ticket, rank in enumerate(ranks, 1):
        job.tell(rank)
        store.wait([f"ddpffi/ticket/{ticket}"])


# The last rank of each order comes only after the others have raised.
@pytest.mark.parametrize(
    ("order", "victim"),
    [((0, 1, 2, 3), 0), ((0, 1, 2, 3), 1), ((0, 1, 2, 3), 2), ((3, 1, 2, 0), 1), ((1, 0), 1)],
)
def test_a_death_is_named_while_another_rank_is_missing_and_to_that_one_too(order, victim):
    def body(me):
        me.hear()
        me.say(error_of(me.form))
        me.hear()
        return total_of_ranks(me.form(rank=survivors.index(me.rank), size=len(survivors)))

    *early, late = order
    survivors = sorted(set(order) - {victim})
    with Job(body, len(order)) as job:
        arrive_in_order(job, job.store, early)
        job.signal(victim, signal.SIGKILL)
        job.processes[victim].join()
        errors = [job.hear(rank) for rank in early if rank != victim]
        job.tell(late)
        for error in [*errors, job.hear(late)]:
            assert_blames(error, ddpffi.PeerLostError, victim)
        job.tell(*survivors)
        assert set(job.hear_from(*survivors)) == {sum(range(len(survivors) + 1))}


def test_a_later_job_on_the_same_store_hears_nothing_of_a_death():
    def body(me):
        me.hear()
        return error_of(me.form)

    with Job(body, 3) as failed:
        arrive_in_order(failed, failed.store, [0, 1])
        failed.signal(1, signal.SIGKILL)
        assert_blames(failed.hear(0), ddpffi.PeerLostError, 1)

        def form_again(me):
            me.store = ddpffi.TCPStore("127.0.0.1", failed.port)
            return total_of_ranks(me.form())

        with Job(form_again, 3) as again:
            assert again.hear_from() == [6, 6, 6]


@pytest.mark.parametrize(("victim", "vanishes"), [(1, False), (2, False), (2, True), (0, True)])
def test_a_loss_on_another_host_is_named_while_a_rank_is_missing(hosts, victim, vanishes):
    def body(me):
        os.environ["DDPFFI_HOST_TIMEOUT"] = " 2\r\n"
        hosts[me.rank].enter()
        me.hear()
        if me.rank == 0:
            me.say("blocking")
        url = f"tcp://{hosts[0].address}:29600"
        return error_of(ddpffi.ProcessGroup.from_url, url, me.rank, 4, timeout=LONG)

    def report_arrivals(me):
        hosts[0].enter()
        with ddpffi.TCPStore(hosts[0].address, 29600) as store:
            for ticket in itertools.count(1):
                me.say(store.wait([f"ddpffi/ticket/{ticket}"]))

    with Job(body, 3) as job, Job(report_arrivals, 1) as observer:
        for rank in range(3):
            job.tell(rank)
            observer.hear(0)
        job.await_blocked(0)
        wait_until(lambda: len(hosts[victim].connections()) >= 3)
        hosts[victim].unplug() if vanishes else job.signal(victim, signal.SIGKILL)
        for error in job.hear_from(*({0, 1, 2} - {victim})):
            assert_blames(error, ddpffi.PeerLostError, victim)


@pytest.mark.parametrize("value", ["soon", "0", "-3"])
def test_a_bad_host_timeout_is_named(monkeypatch, value):
    monkeypatch.setenv("DDPFFI_HOST_TIMEOUT", value)
    with pytest.raises(ddpffi.InvalidArgumentError, match="DDPFFI_HOST_TIMEOUT"):
        ddpffi.TCPStore("127.0.0.1", 0, is_master=True)
