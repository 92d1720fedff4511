"""A process that is stopped is late and not lost, and its own timeouts wait for it."""

import os
import signal
import time

import pytest
import torch
from connecting import PROMPT, connect, on, serve
from fault_support import Job, error_of, total_of_ranks
from store_support import Child
from waiting import blocked_in_thread

import ddpffi

HOST_TIMEOUT = 1


@pytest.fixture(autouse=True)
def short_host_timeout(monkeypatch):
    monkeypatch.setenv("DDPFFI_HOST_TIMEOUT", str(HOST_TIMEOUT))


def test_a_stopped_rank_and_store_outlast_the_host_timeout_with_full_buffers(hosts):
    def body(me):
        hosts[me.rank].enter()
        store = ddpffi.TCPStore("10.77.0.1", 29500, is_master=me.rank == 0, wait_for_workers=False)
        group = me.form()
        parts = [torch.full((1024,), me.rank) for _ in range(1000)]
        me.idle()
        if me.rank == 0:
            works = [group.irecv(part, 1) for part in parts]
        else:
            works = [group.isend(part, 0) for part in parts]
            store.set("large", bytes(8 << 20))
        for work in works:
            work.wait()
        return len(store.get("large")), torch.cat(parts).min().item(), total_of_ranks(group)

    with Job(body, 2) as job:
        job.hear_from()
        job.signal(0, signal.SIGSTOP)
        job.tell()
        time.sleep(3 * HOST_TIMEOUT)
        job.signal(0, signal.SIGCONT)
        assert job.hear_from() == [(8 << 20, 1, 3)] * 2


def test_a_store_whose_host_vanishes_with_data_under_way_is_lost(hosts):
    with serve(hosts[0]) as server, connect(hosts[1], server) as client:
        hosts[0].set_firewall(incoming="drop", outgoing="drop")
        with pytest.raises(ddpffi.PeerLostError, match=r"10\.77\.0\.1:.*timed out"):
            client.set("a", "1")


@pytest.mark.slow
def test_a_stopped_store_whose_host_then_vanishes_is_lost(hosts):
    def host_store(pipe):
        with serve(hosts[0]) as server:
            pipe.send(server.port)
            pipe.recv()

    with Child(host_store) as child:
        address = hosts[0].address, child.receive()
        with on(hosts[1], ddpffi.TCPStore, *address, timeout=10 * PROMPT) as client:
            child.signal(signal.SIGSTOP)
            call = blocked_in_thread(client.set, "large", bytes(8 << 20))
            time.sleep(2 * HOST_TIMEOUT)
            assert not call.done()
            hosts[0].unplug()
            assert isinstance(call.exception(PROMPT), ddpffi.PeerLostError)


def test_no_timeout_runs_while_the_job_is_suspended():
    timeout = 2

    def body(me):
        group = me.form()
        pair = group.split(0)
        if me.rank == 1:
            me.idle()
            me.store.set("key", "")
            group.send(torch.ones(1), 0)
            pair.barrier()
            return total_of_ranks(me.form(timeout))
        calls = [
            blocked_in_thread(me.store.wait, ["key"], timeout),
            blocked_in_thread(group.recv, torch.zeros(1), 1, timeout=timeout),
            blocked_in_thread(pair.barrier, timeout=timeout),
        ]
        me.say("blocking")
        total = total_of_ranks(me.form(timeout))
        return [call.exception(PROMPT) for call in calls], total

    with Job(body, 2) as job:
        job.await_blocked()
        job.store.wait(["ddpffi/meeting"])
        for rank in range(2):
            job.signal(rank, signal.SIGSTOP)
        time.sleep(timeout + 0.2)
        job.signal(0, signal.SIGCONT)
        time.sleep(0.2)
        job.signal(1, signal.SIGCONT)
        job.tell(1)
        assert job.hear_from() == [([None] * 3, 3), 3]


@pytest.mark.slow
def test_a_timeout_still_comes_after_a_suspension():
    def wait_in_vain(pipe):
        with ddpffi.HashStore(timeout=0.7) as store:
            waiting = blocked_in_thread(error_of, store.get, "never")
            pipe.send(os.getpid())
            pipe.send(waiting.result(PROMPT))

    with Child(wait_in_vain) as child:
        child.receive()
        child.signal(signal.SIGSTOP)
        time.sleep(0.7)
        child.signal(signal.SIGCONT)
        assert isinstance(child.receive(), ddpffi.TimeoutError)
