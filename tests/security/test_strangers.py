"""Processes of other hosts that lack the key, at the store, the links and Gloo's port."""

import contextlib
import os
import select
import shutil
import socket
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as stock
from connecting import (
    KEY,
    OTHER_KEY,
    PROMPT,
    STOCK_GREETING,
    STOCK_NONCE,
    connect,
    dial,
    listening_ports,
    on,
    read_to_end,
    serve,
)
from fault_support import Job, error_of, total_of_ranks
from waiting import wait_until

import ddpffi

# The last is a handshake that claims to be long, and never ends.
RUBBISH = [b"GET / HTTP/1.1\r\n\r\n", bytes(1 << 17), b"\x16" * 100, b"\x16\3\1\x40\0\1\1\0\0"]


def stock_client(host, server):
    return on(host, stock.TCPStore, server.host, server.port, timeout=timedelta(seconds=PROMPT))


@contextlib.contextmanager
def crowd(host, address, port, count):
    """Yield silent connections, after others have sent rubbish."""

    def open_all():
        for rubbish in RUBBISH:
            with contextlib.suppress(ConnectionError):
                cleanup.enter_context(socket.create_connection((address, port))).sendall(rubbish)
        return [cleanup.enter_context(socket.create_connection((address, port))) for _ in count]

    with contextlib.ExitStack() as cleanup:
        yield on(host, open_all)


def open_ports(host, stranger):
    """Return the host's ports that accept a connection from the stranger."""
    found = set()
    for port in listening_ports(host):
        with contextlib.suppress(ConnectionRefusedError), dial(stranger, host.address, port):
            found.add(port)
    return found


def count_open(connections):
    ended = select.poll()
    for connection in connections:
        ended.register(connection, select.POLLIN)
    return len(connections) - len(ended.poll(0))


def test_a_crowd_at_the_store_is_capped_and_keeps_nobody_out(hosts):
    with serve(hosts[0]) as server, dial(hosts[1], server.host, server.port) as slow_member:
        with crowd(hosts[2], server.host, server.port, range(600)) as silent:
            wait_until(lambda: count_open(silent) <= 512, PROMPT)
            with connect(hosts[1], server) as client:
                assert client.add("a", 1) == 1
        # The oldest connection of all has stayed, because its host had few.
        slow_member.sendall(STOCK_GREETING)
        assert slow_member.recv(4) == STOCK_NONCE


def test_a_crowd_at_a_ranks_port_is_capped_and_a_new_link_is_still_made(hosts):
    def body(me):
        hosts[me.rank // 2].enter()
        group = me.form()
        me.say("formed")
        me.hear()
        # These two are not leaders, so they have no link yet.
        value = torch.tensor([me.rank])
        if me.rank % 2:
            group.send(value, 1) if me.rank == 3 else group.recv(value, 3)
        return value.item(), total_of_ranks(group)

    with Job(body, 4) as job, contextlib.ExitStack() as cleanup:
        job.hear_from()
        # Gloo's port is closed by now, which leaves those of the two ranks' links.
        ports = open_ports(hosts[0], hosts[2])
        assert len(ports) == 2
        crowds = [
            cleanup.enter_context(crowd(hosts[2], hosts[0].address, port, range(100)))
            for port in ports
        ]
        wait_until(lambda: all(count_open(silent) <= 68 for silent in crowds), PROMPT)
        job.tell()
        assert job.hear_from() == [(0, 10), (3, 10), (2, 10), (3, 10)]


def test_a_handshake_has_a_deadline(hosts, monkeypatch):
    def body(me):
        hosts[me.rank].enter()
        group = me.form()
        me.say("formed")
        me.hear()
        return total_of_ranks(group)

    monkeypatch.setenv("DDPFFI_HOST_TIMEOUT", "1")
    with Job(body, 2) as job, contextlib.ExitStack() as cleanup:
        job.hear_from()
        ports = open_ports(hosts[0], hosts[2])
        ports.add(cleanup.enter_context(serve(hosts[0])).port)
        silent = [cleanup.enter_context(dial(hosts[2], hosts[0].address, port)) for port in ports]
        wait_until(lambda: count_open(silent) == 0, PROMPT)
        job.tell()
        assert job.hear_from() == [3, 3]


def test_a_stock_client_gets_in_only_once_its_host_has_shown_the_key(hosts):
    with (
        serve(hosts[0]) as server,
        dial(hosts[1], server.host, server.port) as early,
        dial(hosts[2], server.host, server.port) as stranger,
    ):
        for client in early, stranger:
            client.sendall(STOCK_GREETING + struct.pack("=BQ2sq", 4, 2, b"/k", 1))
        connect(hosts[1], server).close()
        assert early.recv(4) == STOCK_NONCE
        assert server.get("k") == b"1"
        assert not select.select([stranger], [], [], 0.3)[0]
        assert server.get("k") == b"1"


@pytest.mark.parametrize("key", ["ddpffi/meeting", "ddpffi-run/0/failure", "mine/ddpffi/newcomers"])
def test_a_stock_client_neither_sees_nor_changes_our_keys(hosts, key):
    with serve(hosts[0]) as server, connect(hosts[1], server) as ours:
        before = stock_client(hosts[1], server).num_keys()
        ours.set(key, "1")
        assert stock_client(hosts[1], server).num_keys() == before
        for name, *arguments in (
            ("set", key, "2"),
            ("get", key),
            ("add", key, 1),
            ("check", ["other", key]),
            ("delete_key", key),
        ):
            client = stock_client(hosts[1], server)
            with pytest.raises(stock.DistError):
                getattr(client, name)(*arguments)
                client.num_keys()
        assert ours.get(key) == b"1"


def test_a_rank_of_an_older_release_is_refused_at_once(hosts, capfd):
    with serve(hosts[0]) as server, dial(hosts[1], server.host, server.port) as old:
        old.sendall(STOCK_GREETING[:-4] + b"ddp!")
        assert read_to_end(old) not in (b"", b"ddp!")
    assert "older release of ddpffi" in capfd.readouterr().err


def test_launchers_keys_are_not_read_from_a_server_without_the_key(hosts, monkeypatch):
    monkeypatch.setenv("DDPFFI_KEY", "none")
    with serve(hosts[2]) as impostor:
        impostor.multi_set(["ddpffi-run/exited/1", "plain"], ["forged", "value"])
        monkeypatch.setenv("DDPFFI_KEY", KEY)
        with connect(hosts[0], impostor) as client:
            assert client.get("plain") == b"value"
            with pytest.raises(ddpffi.MismatchError, match=r"has shown no key.*DDPFFI_KEY"):
                client.get("ddpffi-run/exited/1")


@pytest.mark.parametrize("key", [OTHER_KEY, "none"], ids=["other", "none"])
def test_writing_to_the_store_makes_nobody_a_member(hosts, key):
    def body(me):
        hosts[me.rank].enter()
        os.environ["DDPFFI_KEY"] = key if me.rank == 1 else KEY
        if me.rank == 1:
            me.store.append("ddpffi/newcomers", b"\xff" * 9)
            wait_until(lambda: me.store.get("ddpffi/newcomers") == b"", PROMPT)
            error = error_of(ddpffi.ProcessGroup.join, me.store, timeout=PROMPT)
            me.store.set("refused", "")
            return error
        if me.rank == 2:
            wait_until(lambda: me.store.check(["refused"]), PROMPT)
            return total_of_ranks(ddpffi.ProcessGroup.join(me.store))
        group = me.form(size=1)
        while not (grown := group.grow()):
            time.sleep(0.01)
        return total_of_ranks(grown)

    with Job(body, 3) as job:
        member, stranger, newcomer = job.hear_from()
    assert (member, newcomer) == (3, 3)
    assert "DDPFFI_KEY" in str(stranger)


def test_a_forged_invitation_does_not_make_a_newcomer_run_alone():
    with ddpffi.HashStore(timeout=PROMPT) as store, ThreadPoolExecutor(1) as thread:
        joining = thread.submit(ddpffi.ProcessGroup.join, store, timeout=PROMPT)
        request = store.get("ddpffi/newcomers")
        name, terms = request[8:40].decode(), request[48:]
        # One member in all, of which none is old, and the newcomer is rank 0.
        invitation = struct.pack("=Qc7q", 1, b"x", 1, 1, 7, 1, 0, 5000, 0)
        keys = [f"ddpffi/newcomers/{name}/{leaf}" for leaf in ("call", "place")]
        store.multi_set(keys, [terms, invitation])
        assert "no group has written" in str(joining.exception(PROMPT))


@contextlib.contextmanager
def unable_to_connect(host):
    nft = [*host.launcher, "nft"]
    rules = """table inet held { chain out { type filter hook output priority 0;
        tcp flags & (syn | ack) == syn drop; }; }"""
    subprocess.run([*nft, "-f", "-"], input=rules, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run([*nft, "delete table inet held"], check=True)


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_silence_and_rubbish_at_gloos_port_do_no_harm_and_then_it_closes(hosts):
    def body(me):
        hosts[me.rank].enter()
        group = me.form()
        me.idle()
        part = group.new_group([0, 1])
        me.say(total_of_ranks(part, 1 << 18))
        me.hear()

    with Job(body, 2) as job, contextlib.ExitStack() as cleanup:
        job.hear_from()
        before = listening_ports(hosts[0])
        with unable_to_connect(hosts[1]):
            job.tell()
            wait_until(lambda: listening_ports(hosts[0]) - before, PROMPT)
            (port,) = listening_ports(hosts[0]) - before
            cleanup.enter_context(crowd(hosts[2], hosts[0].address, port, range(20)))
        assert job.hear_from() == [3, 3]
        assert port not in open_ports(hosts[0], hosts[2])


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_stranger_in_a_ranks_place_at_gloos_port_gets_no_data(hosts):
    private = b"private!" * (1 << 16)

    def body(me):
        def broadcast():
            group.new_group([0, 1]).broadcast(bytearray(private), 0)

        hosts[me.rank].enter()
        group = me.form()
        me.say("formed")
        me.hear()
        return error_of(broadcast)

    with Job(body, 2) as job, contextlib.ExitStack() as cleanup:
        job.hear_from()
        before = listening_ports(hosts[0])
        # In Gloo the higher address connects, and starts with the number of the listener's pair.
        with unable_to_connect(hosts[1]):
            job.tell()
            wait_until(lambda: listening_ports(hosts[0]) - before, PROMPT)
            (port,) = listening_ports(hosts[0]) - before
            mirrors = [cleanup.enter_context(dial(hosts[2], hosts[0].address, port)) for _ in "01"]
            for number, mirror in enumerate(mirrors):
                mirror.sendall(struct.pack("=q", number))
            # Sending everything back keeps to Gloo's protocol, and asks for whatever is offered.
            received = b""
            while not job.pipes[0].poll():
                for mirror in select.select(mirrors, [], [], 0.05)[0]:
                    with contextlib.suppress(ConnectionError):
                        received += (chunk := mirror.recv(1 << 16))
                        mirror.sendall(chunk)
        assert "a stranger has connected to Gloo's port in the place of rank 1" in str(job.hear(0))
        assert isinstance(job.hear(1), ddpffi.Error)
    assert received
    assert private[:8] not in received
