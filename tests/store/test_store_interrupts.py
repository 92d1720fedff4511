"""Ctrl-C in every wait of a store."""

import contextlib
import fcntl
import os
import signal
import socket
import threading
import time

import pytest
from store_support import LONG, PROMPT, Child, eventually, in_thread, reserved_port

import ddpffi


@contextlib.contextmanager
def ctrl_c_ends_it():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT))
    started = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)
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


def test_connecting_to_nobody():
    with reserved_port() as port, ctrl_c_ends_it():
        ddpffi.TCPStore("127.0.0.1", port, timeout=LONG)


def test_connecting_to_a_silent_listener():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as silent:
        # The first fills the listener's queue, so that the second gets no TCP handshake either.
        for _ in range(2):
            with ctrl_c_ends_it():
                ddpffi.TCPStore(*silent.getsockname(), timeout=LONG)


def test_waiting_for_workers_frees_the_port():
    with reserved_port() as port:
        with ctrl_c_ends_it():
            ddpffi.TCPStore("127.0.0.1", port, 2, True, LONG)
        ddpffi.TCPStore("127.0.0.1", port, 1, True, LONG).close()


def host_and_stop_at_the_first_key(pipe):
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as master:
        pipe.send(master.port)
        while master.num_keys() == 0:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(LONG)


@pytest.fixture
def host_and_client():
    with (
        Child(host_and_stop_at_the_first_key) as host,
        ddpffi.TCPStore("127.0.0.1", host.receive(), timeout=LONG) as client,
    ):
        yield host, client


def test_meeting_on_a_server_that_stops(host_and_client):
    form_group = ddpffi.ProcessGroup  # Imported before the clock starts.
    with ctrl_c_ends_it():
        form_group(host_and_client[1], 1, 2, timeout=LONG)


def test_calling_a_stopped_server(host_and_client):
    host, client = host_and_client
    # The server may stop before it answers.
    setting = in_thread(client.set, "a", "1")
    assert eventually(host.is_stopped)
    with ctrl_c_ends_it():
        client.num_keys()
    with ctrl_c_ends_it():
        client.set("large", bytes(8 << 20))
    host.signal(signal.SIGCONT)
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
