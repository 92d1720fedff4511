"""The TCP store: addresses, ports, workers, and servers that stall or die."""

import contextlib
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from c_calls import check, result
from launching import reserved_port
from store_support import LONG, PROMPT, Child, has_ipv6, listening_hosts
from waiting import blocked_in_thread, in_thread

import ddpffi
from ddpffi import ffi, lib

needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")


def serve_a_store(pipe, port):
    with ddpffi.TCPStore("127.0.0.1", port, is_master=True) as master:
        pipe.send(master.port)
        pipe.recv()
        # A child that outlives us, as a DataLoader's worker may.
        if os.fork() == 0:
            pipe.send(os.getpid())
        time.sleep(LONG)


@pytest.fixture
def server(port):
    with Child(serve_a_store, port) as child:
        child.port = child.receive()
        yield child


@pytest.mark.parametrize(
    ("host_name", "listens_on"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("localhost", "127.0.0.1"),
        pytest.param("::1", "::1", marks=needs_ipv6),
        pytest.param("[::1]", "::1", marks=needs_ipv6),
    ],
)
def test_a_loopback_store_listens_on_loopback_only(host_name, listens_on):
    with ddpffi.TCPStore(host_name, 0, is_master=True) as master:
        port = master.port
        assert listening_hosts(port) == [listens_on]
        with ddpffi.TCPStore(host_name, port) as client:
            client.set("a", "1")
            assert (client.host, client.port, master.get("a")) == (host_name, port, b"1")
    assert listening_hosts(port) == []


def test_the_bind_address_is_an_option():
    with ddpffi.TCPStore("node-0", 0, is_master=True, bind_address="127.0.0.3") as master:
        assert listening_hosts(master.port) == ["127.0.0.3"]


def test_names_in_a_network_of_its_own():
    """Nothing is looked up for loopback; any other host means every interface."""
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    probe = subprocess.run(["env", *isolate, "sh", "true"], capture_output=True, check=False)
    if probe.returncode != 0:
        pytest.skip("cannot make a network namespace")
    program = """
import pathlib, pytest, ddpffi
from store_support import listening_hosts
def packets_with_no_route():
    names, values = pathlib.Path("/proc/net/snmp").read_text().splitlines()[:2]
    return dict(zip(names.split(), values.split()))["OutNoRoutes"]
for host in "127.0.0.1", "localhost":
    with ddpffi.TCPStore(host, 0, is_master=True) as master, ddpffi.TCPStore(host, master.port):
        assert packets_with_no_route() == "0"
with ddpffi.TCPStore("node-0.invalid", 0, is_master=True) as master:
    assert listening_hosts(master.port) in (["::"], ["0.0.0.0"])
    ddpffi.TCPStore("127.0.0.9", master.port).close()
    with pytest.raises(ddpffi.TimeoutError, match=r"node-0.invalid:\\d+: .*([Nn]ame|answer)"):
        ddpffi.TCPStore("node-0.invalid", master.port, timeout=0.1)
"""
    subprocess.run(
        [*isolate, "sh", sys.executable, "-c", program],
        cwd=Path(__file__).parents[1] / "support",
        timeout=LONG,
        check=True,
    )


@pytest.mark.parametrize(
    ("host_name", "port", "options", "cause"),
    [
        ("127.0.0.1", 123456, {"is_master": True}, "0 to 65535, but is 123456"),
        ("127.0.0.1", -1, {}, "0 to 65535, but is -1"),
        ("127.0.0.1", 0, {}, "only the store's master"),
        ("", 0, {"is_master": True}, "not a host name"),
        ("127.0.0.1:80", 0, {"is_master": True}, "not a host name"),
        ("[localhost]", 0, {"is_master": True}, "not a host name"),
        ("127.0.0.1", 0, {"is_master": True, "bind_address": "a b"}, "not a host name"),
        ("127.0.0.1", 0, {"is_master": True, "world_size": -2}, "world_size"),
    ],
)
def test_bad_addresses(host_name, port, options, cause):
    with pytest.raises(ddpffi.InvalidArgumentError, match=cause):
        ddpffi.TCPStore(host_name, port, **options)


def test_a_busy_port_is_named_and_a_closed_one_is_free_at_once():
    with reserved_port() as port:
        for _ in range(3):
            with (
                ddpffi.TCPStore("127.0.0.1", port, is_master=True) as master,
                pytest.raises(OSError, match=rf"127\.0\.0\.1:{port}.*in use"),
            ):
                assert master.add("fresh", 1) == 1
                ddpffi.TCPStore("127.0.0.1", port, is_master=True)


def test_clients_wait_for_the_master_and_the_master_for_its_workers():
    with reserved_port() as port:
        early = blocked_in_thread(ddpffi.TCPStore, "127.0.0.1", port, 3, timeout=LONG)
        master = blocked_in_thread(ddpffi.TCPStore, "127.0.0.1", port, 3, True, LONG)
        with early.result(PROMPT):
            assert not master.done()
            with ddpffi.TCPStore("127.0.0.1", port), master.result(PROMPT) as hosting:
                assert hosting.num_keys() == 0


def test_missing_workers_are_counted():
    with pytest.raises(ddpffi.TimeoutError, match="1 of 2 have connected"):
        ddpffi.TCPStore("127.0.0.1", 0, 2, True, 0.1)
    ddpffi.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False).close()


def test_connecting_times_out(port, capfd):
    with pytest.raises(TimeoutError, match=f":{port}: Connection refused"):
        ddpffi.TCPStore("127.0.0.1", port, timeout=0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        ddpffi.TCPStore(*silent.getsockname(), timeout=0.1)
    assert capfd.readouterr() == ("", "")


def test_another_kind_of_server_is_recognised():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = in_thread(ddpffi.TCPStore, *listener.getsockname(), timeout=LONG)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "is not a store" in str(client.exception(PROMPT))


def test_the_server_hangs_up_on_another_kind_of_client():
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as master:
        with socket.create_connection(("127.0.0.1", master.port), PROMPT) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert stranger.recv(1) == b""
        assert master.add("a", 1) == 1


def test_a_stopped_server_times_out_and_then_the_connection_works(server):
    large = os.urandom(8 << 20)
    with ddpffi.TCPStore("127.0.0.1", server.port, timeout=LONG) as client:
        client.set("a", "1")
        server.signal(signal.SIGSTOP)
        client.set_timeout(0.1)
        calls = [in_thread(client.get, "a"), in_thread(client.set, "large", large)]
        for call in calls:
            assert isinstance(call.exception(PROMPT), ddpffi.TimeoutError)
        server.signal(signal.SIGCONT)
        client.set_timeout(LONG)
        assert client.add("a", 1) == 2
        assert client.get("large") == large


def test_closing_ends_a_call_to_a_stopped_server(server):
    with ddpffi.TCPStore("127.0.0.1", server.port, timeout=LONG) as client:
        server.signal(signal.SIGSTOP)
        calls = [blocked_in_thread(client.num_keys), blocked_in_thread(client.set, "a", "1")]
    assert [type(call.exception(PROMPT)) for call in calls] == [ddpffi.ClosedError] * 2


def test_a_killed_server_is_lost_even_if_its_child_lives(server, capfd):
    with ddpffi.TCPStore("127.0.0.1", server.port, timeout=LONG) as client:
        waiting = blocked_in_thread(client.get, "never")
        server.pipe.send("fork")
        orphan = server.receive()
        try:
            server.signal(signal.SIGKILL)
            assert isinstance(waiting.exception(PROMPT), ddpffi.PeerLostError)
            server.process.join()
            # A new server on the port is not the one that the client knew.
            with (
                ddpffi.TCPStore("127.0.0.1", server.port, is_master=True),
                pytest.raises(ddpffi.PeerLostError, match=f"lost the store at .*:{server.port}"),
            ):
                client.set("a", "1")
        finally:
            os.kill(orphan, signal.SIGKILL)
    assert capfd.readouterr() == ("", "")


def test_a_forked_child_does_not_keep_the_port(port):
    with contextlib.ExitStack() as cleanup:
        master = cleanup.enter_context(ddpffi.TCPStore("127.0.0.1", port, is_master=True))
        client = cleanup.enter_context(ddpffi.TCPStore("127.0.0.1", port, timeout=LONG))
        cleanup.enter_context(Child(lambda pipe: time.sleep(LONG)))
        master.close()
        cleanup.enter_context(ddpffi.TCPStore("127.0.0.1", port, is_master=True))
        with pytest.raises(ddpffi.PeerLostError):
            client.get("a")


@pytest.mark.parametrize(("setting", "value"), [("REQUIRE", "1"), ("CERT", "c.pem")])
@pytest.mark.parametrize("is_master", [True, False])
def test_a_demand_for_tls_without_a_shared_key_is_refused_and_not_ignored(
    monkeypatch, setting, value, is_master
):
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_REQUIRE", "0")
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_KEY", "")
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as plain:
        monkeypatch.setenv(f"TORCH_TCPSTORE_TLS_{setting}", value)
        with pytest.raises(ddpffi.UnsupportedError, match=f"TORCH_TCPSTORE_TLS_{setting} asks"):
            ddpffi.TCPStore("127.0.0.1", 0 if is_master else plain.port, is_master=is_master)


def test_the_server_does_not_hold_a_long_answer_in_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def sized(field):
        return struct.pack("=Q", len(field)) + field

    value, copies = bytes(range(256)) * 4096, 200
    with (
        ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store,
        socket.create_connection(("127.0.0.1", store.port)) as client,
        client.makefile("rb") as answers,
    ):
        store.set("k", value)
        before = resident()
        # c10d's greeting, and its multi_get.
        client.sendall(struct.pack("=BIBQ", 0, 0x3C85F7CE, 10, copies) + sized(b"/k") * copies)
        assert answers.read(8 + len(value)) == sized(value)
        assert resident() - before < 32 << 20
        assert all(answers.read(8 + len(value)) == sized(value) for _ in range(copies - 1))


def test_a_store_that_hangs_up_between_questions_serves_other_threads_meanwhile():
    def count_while_forming(_, port):
        # With more ranks than a quarter of this, a rank hangs up while it waits for the others.
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        # Only a store that was opened from a URL does so, and only C gives that store out.
        url = b"tcp://127.0.0.1:%d" % port
        rank, size = ffi.new("int64_t*", 1), ffi.new("int64_t*", 300)
        store = result("DdpStore*", lib.Store_NewFromURL, url, rank, size, ffi.NULL)
        options = ffi.new("DdpGroupOptions*", [ffi.sizeof("DdpGroupOptions"), 2000])
        forming, count = in_thread(lib.PG_New, store, 1, 300, options, ffi.new("DdpGroup**")), 0
        while not forming.done():
            assert result("int64_t", lib.Store_add, store, b"count", 1) == (count := count + 1)
        check(lib.Store_Free(store))
        return lib.Error_code(forming.result())

    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as server:
        assert ddpffi.spawn(count_while_forming, (server.port,)) == [ddpffi.TimeoutError.code]
