"""Calls between hosts, on both sides of the size at which they leave the links for Gloo."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from building import needs_system_gloo
from collective_cases import MOVING, REDUCING, Case, check
from fault_support import SHORT
from launching import run as run_program
from topologies import hosts_or_skip, run_on_hosts

import ddpffi
from ddpffi import ReduceOp
from ddpffi.testing import is_reducible

# In float32 values.
ON_LINK = (128 << 10) // 4
PIECE = (1 << 20) // 4


@pytest.fixture(scope="module")
def hosts():
    with hosts_or_skip(3) as made:
        yield made


@pytest.mark.parametrize("check_calls", [True, False])
@pytest.mark.parametrize("topology", [(0, 1), (0, 1, 2)], ids=str)
def test_every_call_around_the_limits(on_hosts, topology, check_calls):
    counts = [ON_LINK, ON_LINK + 1, 3 * ON_LINK + 17, 2 * PIECE + 1]
    calls = [Case(name, shape=(n,), root=n) for name in REDUCING + MOVING for n in counts]
    # Some parts of one call travel on a link, and others on Gloo.
    calls += [Case(name, shape=(ON_LINK,), rows=(1, 0, 2)) for name in MOVING]
    check(on_hosts, calls, topology=topology, check=check_calls)


@pytest.mark.parametrize("topology", [(0, 1), (0, 1, 2)], ids=str)
def test_an_all_reduce_of_more_pieces_than_travel_at_once(on_hosts, topology):
    def total(group):
        values = np.arange(26 * PIECE + 5, dtype=np.int32)
        mine = values * (group.rank + 1)
        group.all_reduce(mine)
        return np.array_equal(mine, values * sum(range(group.size + 1)))

    assert all(on_hosts(total, topology=topology))


@pytest.mark.parametrize("ranks", [3, 4])
def test_reductions_of_a_size_for_the_ring(pool, ranks):
    dtypes = [torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex128]
    calls = [
        Case("all_reduce", dtype, ((ranks * 4 * ON_LINK + 4000) // dtype.itemsize,), op)
        for dtype in dtypes
        for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.PREMUL_SUM)
        if is_reducible(dtype, op)
    ]
    # Parts of several pieces, of one that travels on a link, and of none.
    calls.append(Case("reduce_scatter", shape=(1000,), op=ReduceOp.AVG, rows=(200, 0, 3, 70)))
    check(pool.run, calls, ranks=ranks, backend="gloo")


@pytest.mark.parametrize("count", [5, ON_LINK, 2 * ON_LINK])
@pytest.mark.parametrize("topology", [(0, 1), (0, 1, 2), (0, 1, 1)], ids=str)
def test_what_a_mismatched_call_had_started_reaches_no_later_call(on_hosts, topology, count):
    def exchange(group, value):
        output = torch.full((group.size * count,), -1.0)
        try:
            group.all_to_all_single(output, torch.full_like(output, value + group.rank))
        except ddpffi.MismatchError:
            assert output.unique().tolist() == [-1]
            return None
        return output.view(group.size, -1).unique(dim=1).flatten().tolist()

    def calls(group):
        found = []
        for odd_one in range(group.size):
            if group.rank == odd_one:
                with pytest.raises(ddpffi.MismatchError):
                    group.barrier()
            else:
                assert exchange(group, 100) is None
            found.append(exchange(group, odd_one))
        return found

    size = len(topology)
    expected = [[value + rank for rank in range(size)] for value in range(size)]
    assert on_hosts(calls, topology=topology) == [expected] * size


def test_unchecked_parts_of_different_sizes_are_an_error(on_hosts):
    def gather(group):
        mine = torch.ones(2 + group.rank)
        group.all_to_all([mine.clone(), mine.clone()], [mine, mine])

    with pytest.raises(ddpffi.Error, match=r"sent (8|12) bytes where (12|8) were"):
        on_hosts(gather, topology=(0, 1), check=False)


def test_an_unchecked_rank_cannot_run_far_ahead(on_hosts):
    def scatter(group):
        if group.rank == 1:
            with pytest.raises(ddpffi.Error):
                group.recv(torch.ones(1), 0)
            return None
        for count in range(1000):
            try:
                group.scatter(torch.ones(1), [torch.ones(1)] * 2, 0, timeout=SHORT)
            except ddpffi.TimeoutError:
                return count
        return group.abort()

    assert 1 < on_hosts(scatter, topology=(0, 1), check=False)[0] < 100


@pytest.mark.parametrize("receives_first", [True, False])
@pytest.mark.parametrize("topology", [(0, 1), (0, 1, 1)], ids=str)
def test_messages_keep_their_order_whichever_way_each_travels(on_hosts, topology, receives_first):
    # Together these are more than may be on their way before their receives are known.
    counts = [3, ON_LINK + 1, 5000, *[ON_LINK] * 70, 5 * PIECE, 1]

    def messages(group):
        last = group.size - 1
        # Every third one is strided.
        tensors = [torch.zeros(n, 1 + (i % 3 == 1))[:, 0] for i, n in enumerate(counts)]
        works = []
        if group.rank == last and receives_first:
            works = [group.irecv(each, 0) for each in tensors]
        group.barrier()
        if group.rank == 0:
            works = [group.isend(each.fill_(index), last) for index, each in enumerate(tensors)]
        group.barrier()
        if group.rank == last and not receives_first:
            for each in tensors:
                group.recv(each)
        for work in reversed(works):
            work.wait()
        return [each.unique().tolist() for each in tensors]

    assert on_hosts(messages, topology=topology)[-1] == [[index] for index in range(len(counts))]


def test_a_message_that_outlasts_a_timed_wait_still_arrives():
    def message(group):
        tensor = torch.full((PIECE,), float(group.rank))
        if group.rank == 1:
            return group.send(tensor, 0)
        work = group.irecv(tensor, 1)
        with pytest.raises(ddpffi.TimeoutError):
            work.wait(0.02)
        work.wait()
        group.recv(tensor.zero_(), 1)
        return tensor.unique().tolist()

    def twice(group):
        return message(group) or message(group)

    with hosts_or_skip(2, rate=30e6) as slow:
        assert run_on_hosts(slow, twice, topology=(0, 1))[0] == [1]


ON_THE_SYSTEMS_GLOO = """
import functools, ddpffi
with ddpffi.HashStore() as store, ddpffi.ProcessGroup(store, 0, 1, "gloo"):
    assert "libtorch" not in open("/proc/self/maps").read()
# Torch, whose own Gloo has the same symbols, may come later.
import torch
from collective_cases import MOVING, REDUCING, Case, check
from topologies import hosts_or_skip, run_on_hosts
calls = [Case(name, shape=(n,), root=1) for name in REDUCING + MOVING for n in (3, 70_001)]
with hosts_or_skip(2) as hosts:
    for topology in (0, 1), (0, 1, 0):
        check(functools.partial(run_on_hosts, hosts), calls, topology=topology)
stock = torch.distributed
stock.init_process_group("gloo", store=stock.HashStore(), rank=0, world_size=1)
stock.all_reduce(torch.ones(1))
stock.destroy_process_group()
print("libgloo.so" in open("/proc/self/maps").read())
"""


@needs_system_gloo
@pytest.mark.usefixtures("hosts")
def test_every_call_on_the_systems_gloo(monkeypatch):
    monkeypatch.setenv("DDPFFI_GLOO", "system")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), os.pathsep)
    assert run_program(sys.executable, "-c", ON_THE_SYSTEMS_GLOO)[0].endswith("True\n")
