"""Groups on several hosts with several ranks each, on any topology."""

import dataclasses

import pytest
import torch
from collective_cases import MOVING, REDUCING, Case, cases, check, every_reduction, perform
from fault_support import SHORT, assert_blames, error_of, total_of_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from topologies import hosts_or_skip, run_on_hosts

import ddpffi
from ddpffi import ReduceOp
from ddpffi.testing import Fault

TOPOLOGIES = st.lists(st.integers(0, 3), min_size=2, max_size=6)
# Unequal hosts, ranks dealt round-robin, and more hosts than a power of two.
FIXED = [(0, 0, 0, 1), (0, 1, 0, 1), (2, 0, 1, 1, 2)]


@pytest.fixture(scope="module")
def hosts():
    with hosts_or_skip(2) as made:
        yield made


@settings(max_examples=40)
@given(topology=TOPOLOGIES, data=st.data(), backend=st.sampled_from(["auto", "auto", "gloo"]))
def test_any_calls_on_any_topology_give_what_torch_does(on_hosts, topology, data, backend):
    calls = [data.draw(cases(name)) for name in REDUCING + MOVING]
    check(on_hosts, calls, topology=topology, backend=backend)


@pytest.mark.parametrize("topology", [*FIXED, (0, 1, 2)])
def test_calls_of_several_pieces(on_hosts, topology):
    uneven = [Case(name, torch.int32, (70_001,), root=3, rows=(3, 0, 5)) for name in MOVING]
    sums = [Case(name, shape=(300_007,), root=2) for name in REDUCING]
    means = [dataclasses.replace(case, dtype=torch.bfloat16, op=ReduceOp.AVG) for case in sums]
    check(on_hosts, uneven + sums + means, topology=topology)


def test_every_reduction_gives_the_same_bits_twice(on_hosts):
    first, again = (check(on_hosts, every_reduction(), topology=FIXED[2]) for _ in range(2))
    assert first == again


@pytest.mark.parametrize("count", [3, 400_000])
def test_half_types_are_rounded_once(on_hosts, count):
    def total(group):
        # Rounding either host's sum by itself would give 256.
        tensor = torch.full((count,), [256.0, 1.0, 0.5, 0.5][group.rank], dtype=torch.bfloat16)
        group.all_reduce(tensor)
        return tensor.unique().tolist()

    assert on_hosts(total, topology=(0, 0, 1, 1)) == [[258.0]] * 4


@settings(max_examples=10)
@given(topology=TOPOLOGIES)
def test_local_ranks_and_subgroups_follow_the_topology(on_hosts, topology):
    def look(group):
        with group.split(group.rank % 2, -group.rank) as part:
            perform(part, [Case(name, shape=(20_001,)) for name in ("all_reduce", "send_and_recv")])
            return group.local_rank, group.local_size, part.local_size, part.backend

    for rank, found in enumerate(on_hosts(look, topology=topology)):
        host, fellows = topology[rank], topology[rank % 2 :: 2]
        backend = "shm" if len(set(fellows)) == 1 else "gloo"
        places = topology[:rank].count(host), topology.count(host), fellows.count(host)
        assert found == (*places, backend)


@pytest.mark.parametrize("odd", [{0}, {1}, {3}, {3, 4}, {2, 3}])
@pytest.mark.parametrize("count", [5, 700_000])
def test_a_mismatch_on_either_level_writes_nothing(on_hosts, odd, count):
    def differ(group):
        tensor = torch.ones(count + (group.rank in odd))
        splits = [
            2 if group.rank in odd and rank == 2 * (group.rank < 2) else 1 for rank in range(5)
        ]
        output = torch.zeros(5)
        errors = [
            error_of(group.all_reduce, tensor),
            error_of(group.all_to_all_single, output, torch.ones(sum(splits)), None, splits),
        ]
        assert all(isinstance(error, ddpffi.MismatchError) for error in errors), errors
        assert tensor.eq(1).all()
        assert output.eq(0).all()
        return errors[0].ranks, total_of_ranks(group)

    assert on_hosts(differ, topology=(0, 0, 1, 1, 2)) == [(tuple(sorted(odd)), 15)] * 5


def test_a_large_all_reduce_crosses_once_and_a_small_one_costs_little(hosts):
    def sent_for(count, calls):
        def measure(group):
            tensor = torch.zeros(count)
            group.barrier()
            before = hosts[0].sent_bytes()
            group.barrier()
            for _ in range(calls):
                group.all_reduce(tensor)
            group.barrier()
            return hosts[0].sent_bytes() - before

        return run_on_hosts(hosts, measure, topology=(0, 1) * 3)[0] / calls

    assert 1 <= sent_for(2 << 20, 2) / (8 << 20) < 1.1
    assert sent_for(1, 50) < 400


@pytest.mark.parametrize("victim", [0, 2, 3], ids=["first_leader", "leader", "follower"])
@pytest.mark.parametrize("count", [1, 1_000_000])
@pytest.mark.parametrize(
    ("fault", "kind"), [("kill", ddpffi.PeerLostError), ("stall", ddpffi.TimeoutError)]
)
def test_the_rank_that_dies_or_stalls_is_named_on_every_host(on_hosts, victim, count, fault, kind):
    def work(group):
        group.all_reduce(torch.zeros(count))
        return error_of(group.all_reduce, torch.zeros(count))

    errors = on_hosts(work, topology=(0, 0, 1, 1, 2, 2), faults=[Fault(victim, 2, fault)])
    assert errors.pop(victim) is None
    for error in errors:
        assert_blames(error, kind, victim)


# Part of the smaller call is sent inline on the control links, so it blocks the progress query too.
@pytest.mark.parametrize(
    ("topology", "count"), [((0, 1, 2), 1 << 18), ((0, 0, 1, 1), 1 << 18), ((0, 1, 2), 1 << 14)]
)
def test_a_host_that_loses_large_packets_is_named(topology, count):
    def stall(group):
        group.barrier()
        if group.rank == len(topology) - 1:
            # Its peers go on sending packets of the size that was agreed.
            hosts[topology[-1]].ip("link set cable mtu 600")
        group.barrier()
        return error_of(group.all_reduce, torch.ones(count), timeout=2 * SHORT)

    with hosts_or_skip(3) as hosts:
        for host in hosts:
            host.ip("link set cable gso_max_segs 1")
        errors = run_on_hosts(hosts, stall, topology=topology)
    leader = topology.index(topology[-1])
    for rank, error in enumerate(errors):
        assert isinstance(error, ddpffi.TimeoutError), repr(error)
        assert error.ranks
        assert rank >= leader or leader in error.ranks, repr(error)
