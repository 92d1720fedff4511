"""Another user of the same host, and a store's port and files."""

import codecs
import os
import socket
import stat
import struct
import tempfile
from pathlib import Path

import pytest
from connecting import KEY, OTHER_KEY, PROMPT, STOCK_GREETING, on, read_to_end, serve
from fault_support import error_of
from store_support import Child, has_ipv6

import ddpffi

NOBODY = 65534
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")


def as_nobody(function, *args, host=None):
    def body(pipe):
        if host:
            host.enter()
        # socket imports this at first use, and the other user may be unable to read Python's files.
        codecs.lookup("idna")
        os.setresuid(NOBODY, NOBODY, NOBODY)
        pipe.send(function(*args))

    with Child(body) as child:
        return child.receive()


def write_to(address, port):
    with ddpffi.TCPStore(address, port, timeout=PROMPT) as store:
        store.set("neighbour", "was here")


@pytest.fixture
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        yield Path(folder)


@pytest.mark.parametrize("key", ["", "none"])
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_loopback_store_refuses_another_user(address, key, key_file, monkeypatch):
    if ":" in address and not has_ipv6():
        pytest.skip("no IPv6 loopback")
    monkeypatch.setenv("DDPFFI_KEY", key)
    with ddpffi.TCPStore(address, 0, is_master=True) as store:
        error = as_nobody(error_of, write_to, address, store.port)
        assert "belongs to another user" in str(error)
        assert store.num_keys() == 0
    assert not key_file.exists()


def test_another_user_is_no_stock_client_of_a_store_that_admits_those(hosts):
    def write_blindly(port):
        request = STOCK_GREETING + struct.pack("=BQ2sQ", 1, 2, b"/k", 0)
        for linger in (0, 1) * 50:
            # These are gone before the server can ask whose they are.
            with socket.create_connection((hosts[0].address, port)) as hasty:
                hasty.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
                hasty.sendall(request)
        with socket.create_connection((hosts[0].address, port), PROMPT) as patient:
            patient.sendall(request)
            return read_to_end(patient)

    with serve(hosts[0]) as store:
        on(hosts[0], ddpffi.ProcessGroup, store, 0, 1, join_stock=True).close()
        assert as_nobody(write_blindly, store.port, host=hosts[0]) == b"user"
        assert not store.check(["k"])


def test_users_who_share_a_key_share_a_store(monkeypatch):
    def with_own_key(port):
        os.environ["DDPFFI_KEY"] = OTHER_KEY
        return error_of(write_to, "127.0.0.1", port)

    monkeypatch.setenv("DDPFFI_KEY", KEY)
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store:
        assert isinstance(as_nobody(with_own_key, store.port), ddpffi.MismatchError)
        assert store.num_keys() == 0
        as_nobody(write_to, "127.0.0.1", store.port)
        assert store.get("neighbour") == b"was here"


def test_a_file_store_is_private_whatever_the_umask(shared_folder):
    before = os.umask(0)
    try:
        with ddpffi.FileStore(shared_folder / "store"):
            modes = [stat.S_IMODE(path.stat().st_mode) for path in shared_folder.iterdir()]
    finally:
        os.umask(before)
    assert modes == [0o600, 0o600]


def test_an_older_stores_file_becomes_private_and_any_other_file_stays_as_it_is(shared_folder):
    old, other = shared_folder / "old", shared_folder / "other"
    with ddpffi.FileStore(old) as store:
        store.set("a", "1")
    other.write_text("notes")
    for path in old, other:
        path.chmod(0o644)
    with ddpffi.FileStore(old) as store:
        assert store.get("a") == b"1"
    with pytest.raises(ddpffi.InvalidArgumentError, match="not a store's file"):
        ddpffi.FileStore(other)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (old, other)] == [0o600, 0o644]


@pytest.mark.parametrize("name", ["store", "store.lock"])
def test_a_file_that_another_user_has_made_first_is_refused(shared_folder, name):
    planted = shared_folder / name
    as_nobody(planted.touch)
    planted.chmod(0o666)
    with pytest.raises(ddpffi.SystemCallError, match=r"another user|Permission denied"):
        ddpffi.FileStore(shared_folder / "store")
    assert planted.read_bytes() == b""
