"""Which ranks share a host, and at which addresses the hosts reach each other."""

import ctypes
import os
import subprocess

import pytest
from connecting import PROMPT
from fault_support import Job, error_of, total_of_ranks
from topologies import run_on_hosts

import ddpffi

# So many elements travel on Gloo, and not on the links.
LARGE = 1 << 18
CLONE_NEWNS = 0x20000


def add_ipv6(*hosts):
    for host in hosts:
        host.ip(f"address add fd00::{host.address[-1]}/64 dev cable nodad")


def sums_at(hosts, *servers):
    """Form a group with a rank for each name of the server, of which the first is on host 0."""

    def body(me):
        hosts[min(me.rank, 1)].enter()
        url = f"tcp://{servers[me.rank]}:29500"
        with ddpffi.ProcessGroup.from_url(url, me.rank, me.size, "gloo", PROMPT) as group:
            return total_of_ranks(group, LARGE)

    with Job(body, len(servers)) as job:
        return job.hear_from()


def sums_without_a_server(hosts):
    return run_on_hosts(hosts, total_of_ranks, LARGE, topology=(0, 1), timeout=PROMPT)


def test_ranks_that_reach_the_store_by_different_families_agree_on_one(hosts):
    add_ipv6(*hosts)
    assert sums_at(hosts, "10.77.0.1", "[fd00::1]", "10.77.0.1") == [6, 6, 6]


def test_the_family_that_reached_the_store_is_preferred(hosts):
    add_ipv6(*hosts)
    hosts[0].set_firewall(incoming="drop")
    assert sums_at(hosts, "10.77.0.1", "[fd00::1]") == [3, 3]


def test_the_stores_host_listens_where_the_others_have_reached_it(hosts):
    hosts[0].ip("address add 172.31.0.1/24 dev lo")
    assert sums_at(hosts, "172.31.0.1", "10.77.0.1") == [3, 3]


def test_a_host_with_only_ipv6_decides_the_family(hosts):
    hosts[1].ip("address flush dev cable")
    add_ipv6(*hosts)
    assert sums_without_a_server(hosts) == [3, 3]


def test_hosts_with_no_family_in_common_say_so(hosts):
    hosts[1].ip("address flush dev cable")
    add_ipv6(hosts[1])
    words = r"rank 0 has only IPv4, at 10\.77\.0\.1, and rank 1 only IPv6, at fd00::2"
    with pytest.raises(ddpffi.MismatchError, match=words):
        sums_without_a_server(hosts)


# An address on lo comes first in the kernel's list, and no other host reaches it.
@pytest.mark.parametrize("decoy", ["172.17.0.1/16", "169.254.0.{}/16", "192.168.{}.1/24"])
def test_an_address_that_leads_nowhere_is_passed_over(hosts, decoy):
    for number, host in enumerate(hosts, 1):
        host.ip(f"address add {decoy.format(number)} dev lo")
    assert sums_without_a_server(hosts) == [3, 3]


def test_hosts_with_no_subnet_in_common_use_the_default_route(hosts):
    for number, host in enumerate(hosts, 1):
        host.ip("address flush dev cable")
        host.ip(f"address add 192.168.{number}.1/24 dev lo")
        host.ip(f"address add {host.address}/32 dev cable")
        host.ip(f"route add default dev cable src {host.address}")
    assert sums_without_a_server(hosts) == [3, 3]


def test_a_common_subnet_is_preferred_to_a_default_route_that_each_host_has_to_itself(hosts):
    for number, host in enumerate(hosts, 1):
        host.ip("link add uplink up type veth peer name router")
        host.ip("link set router up")
        host.ip(f"address add 192.168.{number}.1/24 dev uplink")
        host.ip("route add default dev uplink")
    assert sums_without_a_server(hosts) == [3, 3]


@pytest.mark.parametrize(
    ("name", "cause"), [("eth9", "'eth9', which is no interface"), ("lo", "is another's too")]
)
def test_a_chosen_interface_is_used_or_refused(hosts, monkeypatch, name, cause):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", " cable ,other\r\n")
    assert sums_without_a_server(hosts) == [3, 3]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", name)
    with pytest.raises(ddpffi.Error, match=cause):
        sums_without_a_server(hosts)


def test_an_address_that_appears_between_two_ranks_leaves_them_on_one_host(hosts):
    def body(me):
        hosts[0].enter()
        me.hear()
        group = me.form()
        return group.backend, total_of_ranks(group)

    with Job(body, 2) as job:
        job.tell(0)
        job.store.wait(["ddpffi/meeting"])
        hosts[0].ip("address add 10.79.0.1/24 dev cable")
        job.tell(1)
        assert job.hear_from() == [("shm", 3)] * 2


def test_a_death_is_noticed_although_an_address_has_appeared(hosts):
    def body(me):
        hosts[0].enter()
        me.hear()
        return error_of(me.form)

    with Job(body, 3) as job:
        for rank in range(2):
            job.tell(rank)
            job.store.wait([f"ddpffi/ticket/{rank + 1}"])
            hosts[0].ip(f"address add 10.79.{rank}.1/24 dev cable")
        job.processes[1].kill()
        assert job.hear(0).ranks == (1,)


def test_clones_of_one_machine_are_different_hosts(hosts):
    def body(me):
        hosts[me.rank // 2].enter()
        # Clones have the same boot id and the same namespaces' numbers, so this hides the latter.
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        folder = f"/proc/{os.getpid()}/task/{os.getpid()}/ns"
        subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
        group = me.form()
        return group.local_rank, total_of_ranks(group, LARGE)

    with Job(body, 4) as job:
        assert job.hear_from() == [(0, 10), (1, 10)] * 2
