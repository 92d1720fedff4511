"""Ports that are blocked or busy."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from connecting import PROMPT, on, serve
from fault_support import Job, error_of, total_of_ranks
from topologies import run_on_hosts
from waiting import in_thread, wait_until

import ddpffi

LARGE = 1 << 18
NEW_CONNECTIONS = "tcp flags & (syn | ack) == syn"
MANUAL = Path(__file__).parents[2] / "docs/networks.md"


@pytest.fixture(autouse=True)
def short_host_timeout(monkeypatch):
    monkeypatch.setenv("DDPFFI_HOST_TIMEOUT", "1")


def set_limit(host, name, value):
    on(host, Path("/proc/sys/net", name).write_text, value)


@pytest.mark.parametrize("verdict", ["drop", pytest.param("reject", marks=pytest.mark.slow)])
@pytest.mark.parametrize("blocked", ["links", "Gloo"])
def test_every_rank_names_the_blocked_port(hosts, blocked, verdict):
    def body(me):
        hosts[me.rank].enter()
        set_limit(hosts[me.rank], "ipv4/ip_local_port_range", "40000 40099")
        group = me.form() if blocked == "Gloo" else None
        me.idle()
        return error_of(lambda: total_of_ranks(group.split(0) if group else me.form(), LARGE))

    with Job(body, 2) as job:
        job.hear_from()
        hosts[0].set_firewall(incoming=f"{NEW_CONNECTIONS} {verdict}")
        job.tell()
        for error in job.hear_from():
            assert isinstance(error, ddpffi.PeerLostError)
            assert re.search(r"10\.77\.0\.1:400\d\d", str(error))


@pytest.mark.parametrize(
    "verdict",
    ["drop", pytest.param("reject with icmp type admin-prohibited", marks=pytest.mark.slow)],
)
def test_a_blocked_store_is_named_and_then_waited_for(hosts, capfd, verdict):
    said = []
    with serve(hosts[0]) as server:
        hosts[0].set_firewall(incoming=f"{NEW_CONNECTIONS} {verdict}")
        client = in_thread(on, hosts[1], ddpffi.TCPStore, server.host, server.port, timeout=PROMPT)
        words = f"a firewall may block 10.77.0.1:{server.port}"
        wait_until(lambda: said.append(capfd.readouterr().err) or words in "".join(said), PROMPT)
        hosts[0].set_firewall()
        client.result(PROMPT).close()


def test_a_job_runs_behind_the_manuals_firewall(hosts, monkeypatch):
    def body(me):
        hosts[me.rank // 2].enter()
        with ddpffi.ProcessGroup.from_url("tcp://10.77.0.1:29500", me.rank, 4) as group:
            # These two are not leaders, so they need a link and a Gloo of their own.
            values = torch.full((LARGE,), me.rank)
            if me.rank % 2:
                group.send(values, 1) if me.rank == 3 else group.recv(values, 3)
            return values[-1].item(), total_of_ranks(group, LARGE)

    monkeypatch.delenv("DDPFFI_HOST_TIMEOUT")
    recipe = re.search(r"(?s)```sh\n(sysctl .*?)```", MANUAL.read_text())[1]
    for host in hosts:
        script = recipe.replace("10.0.0.0/24", "10.77.0.0/24")
        subprocess.run([*host.launcher, "sh", "-e", "-c", script], check=True)
    with Job(body, 4) as job:
        assert job.hear_from() == [(0, 10), (3, 10), (2, 10), (3, 10)]
    # The firewall does block other ports.
    with (
        on(hosts[0], ddpffi.TCPStore, "10.77.0.1", 29501, is_master=True),
        pytest.raises(ddpffi.TimeoutError),
    ):
        on(hosts[1], ddpffi.TCPStore, "10.77.0.1", 29501, timeout=0.1)


def test_a_full_backlog_of_a_rank_is_waited_out(hosts):
    set_limit(hosts[0], "core/somaxconn", "1")
    assert run_on_hosts(hosts, total_of_ranks, topology=[0] * 10) == [55] * 10
