"""Ctrl-C in every wait of a store."""

import contextlib
import fcntl
import os
import signal
import socket
import time

import pytest
from store_support import LONG, PROMPT, Child
from waiting import ended_by_ctrl_c, in_thread, is_stopped, wait_until

import ddpffi


@contextlib.contextmanager
def ctrl_c_ends_it(**options):
    started = time.monotonic()
    with ended_by_ctrl_c(**options):
        yield
    # A call that ignored the signal would raise KeyboardInterrupt too, after its timeout of LONG.
    assert time.monotonic() - started < PROMPT


@pytest.mark.parametrize(
    "open_store",
    [
        lambda path: ddpffi.HashStore(timeout=LONG),
        lambda path: ddpffi.FileStore(path, timeout=LONG),
        lambda path: ddpffi.TCPStore("127.0.0.1", 0, is_master=True, timeout=LONG),
    ],
    ids=["hash", "file", "tcp"],
)
def test_waiting_for_a_key(open_store, tmp_path):
    with open_store(tmp_path / "store") as store:
        with ctrl_c_ends_it():
            store.get("a")
        with ctrl_c_ends_it():
            store.wait(["a"])
        store.set("a", "1")
        assert store.get("a") == b"1"


def test_connecting_to_nobody(port):
    with ctrl_c_ends_it():
        ddpffi.TCPStore("127.0.0.1", port, timeout=LONG)


def test_connecting_to_a_silent_listener():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as silent:
        # The first fills the listener's queue, so that the second gets no TCP handshake either.
        for _ in range(2):
            with ctrl_c_ends_it():
                ddpffi.TCPStore(*silent.getsockname(), timeout=LONG)


def test_waiting_for_workers_frees_the_port(port):
    with ctrl_c_ends_it():
        ddpffi.TCPStore("127.0.0.1", port, 2, True, LONG)
    ddpffi.TCPStore("127.0.0.1", port, 1, True, LONG).close()


def serve_and_stop_at_the_first_key(pipe):
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as master:
        pipe.send(master.port)
        while master.num_keys() == 0:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(LONG)


@pytest.fixture
def server_and_client():
    with (
        Child(serve_and_stop_at_the_first_key) as server,
        ddpffi.TCPStore("127.0.0.1", server.receive(), timeout=LONG) as client,
    ):
        yield server, client


def test_a_rendezvous_on_a_server_that_stops(server_and_client):
    server, client = server_and_client
    with ctrl_c_ends_it(after=lambda: is_stopped(server.process.pid)):
        ddpffi.ProcessGroup(client, 1, 2, timeout=LONG)


def test_calling_a_stopped_server(server_and_client):
    server, client = server_and_client
    # The server may stop before it answers.
    setting = in_thread(client.set, "a", "1")
    wait_until(lambda: is_stopped(server.process.pid))
    with ctrl_c_ends_it():
        client.num_keys()
    with ctrl_c_ends_it():
        client.set("large", bytes(8 << 20))
    server.signal(signal.SIGCONT)
    setting.result(PROMPT)
    assert client.get("a") == b"1"


def test_waiting_for_a_files_lock(tmp_path):
    path = tmp_path / "store"
    with ddpffi.FileStore(path, timeout=LONG) as store:
        with path.open() as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            with ctrl_c_ends_it():
                store.set("a", "1")
            with ctrl_c_ends_it():
                ddpffi.FileStore(path, timeout=LONG)
        assert store.num_keys() == 0
