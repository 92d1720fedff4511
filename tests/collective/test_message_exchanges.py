"""Long series of questions and answers, which change how messages travel."""

import os

import numpy as np
import pytest
from fault_support import Job
from topologies import hosts_or_skip

import ddpffi


def exchange(group, times):
    """Rank 0 asks with a number, and rank 1 answers with its double."""
    number = np.zeros(1, np.int64)
    for question in range(times):
        if group.rank == 0:
            group.send(np.array([question]), 1)
            group.recv(number, 1)
            assert number[0] == 2 * question
        else:
            group.recv(number, 0)
            group.send(2 * number, 0)


def test_data_that_looks_like_the_next_laps_headers_is_not_read_again(threads):
    # A pair's ring has 4 MiB, and a header starts with the number of its cache line, from 1. The
    # data of the first message lies 56 bytes into the ring.
    lookalike = ((4 << 20) + 56 + 4 * np.arange(2000, dtype=np.int32)) // 64 + 1

    def two_laps(group):
        data = lookalike.copy() if group.rank == 0 else np.zeros_like(lookalike)
        group.send(data, 1) if group.rank == 0 else group.recv(data, 0)
        exchange(group, 2500)
        return np.array_equal(data, lookalike)

    assert threads(two_laps, backend="shm", timeout=20) == [True, True]


@pytest.mark.parametrize("then", ["exits", "stays away", "calls a collective"])
def test_a_send_ends_although_the_usual_answer_does_not_come(tmp_path, then):
    def body(me):
        hosts[me.rank].enter()
        group = ddpffi.ProcessGroup(ddpffi.FileStore(tmp_path / "store"), me.rank, 2)
        exchange(group, 300)
        last = np.array([7 - 7 * me.rank])
        group.send(last, 1) if me.rank == 0 else group.recv(last, 0)
        if then == "calls a collective":
            group.barrier()
        me.say(last[0])
        if then == "stays away":
            me.hear()
        os._exit(0)

    with hosts_or_skip(2) as hosts, Job(body, 2) as job:
        assert job.hear_from() == [7, 7]
