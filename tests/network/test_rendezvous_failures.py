"""A rendezvous that cannot succeed says why, and leaves no trap for the next."""

import os
import resource
import sys

import pytest
from connecting import PROMPT, on
from fault_support import Job, assert_blames, error_of, total_of_ranks
from launching import run, started

import ddpffi

CLOCK_AHEAD = r"""
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec* time) {
  const int status = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += 3600;
  return status;
}
"""


@pytest.mark.slow
def test_a_rank_that_comes_just_after_a_death_hears_of_it_before_rank_0_exits(hosts):
    def form(rank):
        hosts[min(rank, 1)].enter()
        return error_of(ddpffi.ProcessGroup.from_url, "tcp://10.77.0.1:29500", rank, 3)

    with Job(lambda me: form(me.rank), 2) as early:
        with on(hosts[0], ddpffi.TCPStore, "10.77.0.1", 29500, timeout=PROMPT) as store:
            store.wait(["ddpffi/ticket/2", "ddpffi/meeting"])
            early.processes[1].kill()
            store.wait(["ddpffi/notice"])
        with Job(lambda me: form(2), 1) as late:
            for error in early.hear(0), late.hear(0):
                assert_blames(error, ddpffi.PeerLostError, 1)


@pytest.mark.slow
def test_a_death_on_a_host_whose_clock_is_ahead_does_not_end_the_next_rendezvous(tmp_path, port):
    (tmp_path / "ahead.c").write_text(CLOCK_AHEAD)
    run("cc", "-shared", "-fPIC", tmp_path / "ahead.c", "-o", tmp_path / "ahead.so")
    program = """
import sys, ddpffi
ddpffi.ProcessGroup(ddpffi.TCPStore("127.0.0.1", int(sys.argv[1])), int(sys.argv[2]), 3)
"""

    def form_again(me):
        me.store = ddpffi.TCPStore("127.0.0.1", port)
        return total_of_ranks(me.form())

    with ddpffi.TCPStore("127.0.0.1", port, is_master=True, timeout=PROMPT) as store:
        command = sys.executable, "-c", program, port
        ahead = {"LD_PRELOAD": str(tmp_path / "ahead.so")}
        with started(*command, 0, env=ahead) as first, started(*command, 1, env=ahead) as second:
            store.wait(["ddpffi/ticket/1", "ddpffi/ticket/2"])
            second.kill()
            assert "rank 1 died" in first.communicate(timeout=PROMPT)[1]
        with Job(form_again, 3) as again:
            assert again.hear_from() == [6, 6, 6]


@pytest.mark.parametrize("waiting", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_all_ranks_hear_that_the_store_had_no_room_for_one(waiting):
    def body(me):
        if me.rank == 2:
            server = ddpffi.TCPStore("127.0.0.1", 0, is_master=True)
            me.store.set("port", str(server.port))
            server.wait(["ddpffi/ticket/1"])
            lowest_free = os.open(os.devnull, os.O_RDONLY)
            os.close(lowest_free)
            while os.open(os.devnull, os.O_RDONLY) < lowest_free + 100:
                pass
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 101,) * 2)
            me.store.set("full", "")
            return me.hear()
        port = int(me.store.get("port"))
        if me.rank != waiting:
            me.store.wait(["full"])
        return error_of(lambda: ddpffi.ProcessGroup(ddpffi.TCPStore("127.0.0.1", port), me.rank, 2))

    with Job(body, 3) as job:
        for error in job.hear_from(0, 1):
            assert isinstance(error, ddpffi.PeerLostError)
            assert "run out of file descriptors" in str(error)
