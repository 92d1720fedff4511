"""Ranks that keep losing their cores move more in each round, and still get the right result."""

import os
import signal
import time

import pytest
import torch
from fault_support import Job

COUNT = 5_000_011


def shared_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssShmem"))


def calls(group):
    rank, size = group.rank, group.size
    values = (torch.arange(COUNT // size * size) % 1009).float()
    parts = values.chunk(size)
    total = size * (size + 1) // 2

    for dtype in (torch.float32, torch.int32):
        group.all_reduce(found := (values * (rank + 1)).to(dtype))
        assert torch.equal(found, (values * total).to(dtype))
    group.broadcast(found := values * (rank + 1), 1)
    assert torch.equal(found, values * 2)
    group.all_gather_into_tensor(found, parts[rank])
    assert torch.equal(found, values)
    group.all_to_all_single(found, values + rank)
    assert torch.equal(found, torch.cat([parts[rank] + sender for sender in range(size)]))
    group.reduce_scatter_tensor(found := torch.empty_like(parts[0]), values * (rank + 1))
    assert torch.equal(found, parts[rank] * total)
    work = group.isend(values + rank, (rank + 1) % size)
    sender = group.recv(found := torch.empty_like(values))
    assert torch.equal(found, values + sender)
    work.wait()


@pytest.mark.parametrize("size", [2, 3])
def test_every_call_is_right_while_a_rank_is_stopped_again_and_again(size):
    def body(me):
        with me.form() as group:
            me.say("formed")
            calls(group)
            # Rounds of the usual size stage far less than this.
            while True:
                group.all_reduce(is_large := torch.tensor([float(shared_bytes() > 6 << 20)]))
                calls(group)
                if is_large == size:
                    return "done"

    with Job(body, size, "shm") as job:
        assert job.hear_from() == ["formed"] * size
        while not job.pipes[0].poll(0.001):
            os.kill(job.processes[0].pid, signal.SIGSTOP)
            time.sleep(0.003)
            os.kill(job.processes[0].pid, signal.SIGCONT)
        assert job.hear_from() == ["done"] * size
