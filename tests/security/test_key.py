"""Where the key comes from, which keys are refused, and what hosts with different keys are told."""

import os
import re
import select
import shutil
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from connecting import KEY, OTHER_KEY, PROMPT, STOCK_GREETING, connect, dial, on, serve
from fault_support import Job, error_of, total_of_ranks
from launching import RUN, finish, run, started
from topologies import run_on_hosts
from waiting import in_thread, wait_until

import ddpffi


def write_key(path, content, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)


def await_stderr(capfd, words):
    said = []
    wait_until(lambda: said.append(capfd.readouterr().err) or words in "".join(said), PROMPT)
    return "".join(said)


def test_hosts_that_share_a_home_make_one_private_key(hosts, key_file):
    assert run_on_hosts(hosts, total_of_ranks, topology=(0, 1, 2, 0, 1, 2)) == [21] * 6
    assert list(key_file.parent.iterdir()) == [key_file]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key_file.parent, key_file)] == [
        0o700,
        0o600,
    ]
    assert len(bytes.fromhex(key_file.read_text())) == 32


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "  {} \t\n\n", "\ufeff{}\r\n"])
@pytest.mark.parametrize("source", ["DDPFFI_KEY", "DDPFFI_KEY_FILE"])
def test_what_surrounds_a_key_makes_no_difference(hosts, key_file, monkeypatch, form, source):
    write_key(key_file, KEY.encode())
    write_key(other := key_file.with_name("other"), form.format(KEY).encode())
    with serve(hosts[0]) as server:
        key_file.unlink()
        monkeypatch.setenv(source, form.format(KEY) if source == "DDPFFI_KEY" else str(other))
        with connect(hosts[1], server) as client:
            assert client.add("ddpffi/count", 2) == server.add("ddpffi/count", 0) == 2


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (KEY[:31].encode() + b" \n", 0o600, "too short: it must have 32 to 256"),
        (b"", 0o600, "too short"),
        (KEY.encode() * 200, 0o600, "too long"),
        (KEY.encode("utf-16"), 0o600, "one line of UTF-8"),
        (f"{KEY}\n{KEY}".encode(), 0o600, "one line of UTF-8"),
        (KEY.encode(), 0o640, "other users may read.*chmod 600"),
        (KEY.encode(), 0o604, "other users may read.*chmod 600"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_key_file_is_refused_with_the_reason(hosts, key_file, content, mode, cause):
    write_key(key_file, KEY.encode())
    with serve(hosts[0]) as server:
        write_key(key_file, content, mode)
        for call, *arguments in (connect, hosts[1], server), (serve, hosts[1]):
            with pytest.raises(ddpffi.InvalidArgumentError, match=cause) as caught:
                call(*arguments)
            assert str(key_file) in str(caught.value)
            assert KEY[:8] not in str(caught.value)


def test_another_users_key_file_is_refused(hosts, key_file):
    write_key(key_file, KEY.encode())
    os.chown(key_file, 65534, 65534)
    with pytest.raises(ddpffi.InvalidArgumentError, match="belongs to another user"):
        serve(hosts[0])


def test_a_short_key_is_refused_but_not_on_one_host(hosts, monkeypatch):
    monkeypatch.setenv("DDPFFI_KEY", "hunter2")
    with pytest.raises(ddpffi.InvalidArgumentError, match="in DDPFFI_KEY is too short") as caught:
        run_on_hosts(hosts, total_of_ranks, topology=(0, 1))
    assert "hunter2" not in str(caught.value)
    assert run_on_hosts(hosts, total_of_ranks, topology=(0, 0)) == [3, 3]


@pytest.mark.parametrize("theirs", [OTHER_KEY, "none", ""], ids=["other", "none", "own file"])
def test_both_ends_of_a_store_say_that_the_keys_differ(hosts, key_file, monkeypatch, capfd, theirs):
    monkeypatch.setenv("DDPFFI_KEY", KEY)
    with serve(hosts[0]) as server:
        monkeypatch.setenv("DDPFFI_KEY", theirs)
        with pytest.raises(ddpffi.MismatchError, match="DDPFFI_KEY") as caught:
            connect(hosts[1], server)
        said = await_stderr(capfd, f"refused a client from {hosts[1].address}")
        assert "DDPFFI_KEY" in said
        assert theirs or f"Copy one host's {key_file}" in str(caught.value)
        assert not any(key[:8] in said + str(caught.value) for key in (KEY, OTHER_KEY))
        assert server.add("still works", 1) == 1
        waits = (
            lambda: server.wait(["a"], 0.01),
            lambda: ddpffi.ProcessGroup(server, 0, 2, timeout=0.01),
        )
        for wait in waits:
            with pytest.raises(ddpffi.TimeoutError, match=f"{hosts[1].address}: .*DDPFFI_KEY"):
                on(hosts[0], wait)


@pytest.mark.slow
def test_both_launchers_say_that_the_keys_differ(hosts):
    def node(number):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-addr", hosts[0].address]
        return *hosts[number].launcher, *RUN, *flags, "--no-python", "true"

    with started(*node(1), env={"DDPFFI_KEY": OTHER_KEY}) as second:
        _, error = run(*node(0), env={"DDPFFI_KEY": KEY, "PET_JOIN_TIMEOUT": "2"}, code=1)
        assert re.search(r"did not arrive.*has another key.*DDPFFI_KEY", error.splitlines()[-1])
        assert "DDPFFI_KEY" in finish(second, 1)[1]


@pytest.mark.parametrize("theirs", [OTHER_KEY, "none"], ids=["other", "none"])
def test_all_ranks_say_that_the_keys_differ_whatever_their_store(hosts, theirs):
    def body(me):
        hosts[me.rank // 2].enter()
        os.environ["DDPFFI_KEY"] = theirs if me.rank // 2 else KEY
        return error_of(me.form)

    with Job(body, 4) as job:
        for error in job.hear_from():
            assert isinstance(error, ddpffi.Error)
            assert "DDPFFI_KEY" in str(error)


@pytest.mark.parametrize(("key", "is_readable"), [(KEY, False), ("none", True)])
def test_the_wire_shows_nothing_unless_the_key_is_off(hosts, monkeypatch, key, is_readable):
    monkeypatch.setenv("DDPFFI_KEY", key)
    every_protocol, message = socket.htons(3), b"a private value"

    def exchange(group):
        group.broadcast(data := bytearray(message if group.rank == 0 else len(message)), 0)
        return data

    def overhear(tap):
        packets = b""
        while select.select([tap], [], [], 0)[0]:
            packets += tap.recv(1 << 16)
        assert KEY.encode() not in packets
        return message in packets

    with on(hosts[1], socket.socket, socket.AF_PACKET, socket.SOCK_RAW, every_protocol) as tap:
        with serve(hosts[0]) as server, connect(hosts[1], server) as client:
            client.set("a", message)
        assert overhear(tap) == is_readable
        assert run_on_hosts(hosts, exchange, topology=(0, 1)) == [message] * 2
        assert overhear(tap) == is_readable


def test_large_values_cross_tls_both_ways_while_another_thread_waits(hosts):
    values = [os.urandom(size) for size in (0, 1, 16383, 16385, 65537, 8 << 20)]
    keys = [f"k{number}" for number in range(len(values))]
    with (
        serve(hosts[0]) as server,
        connect(hosts[1], server) as client,
        ThreadPoolExecutor(1, initializer=hosts[1].enter) as thread,
    ):
        waiting = thread.submit(client.multi_get, keys)
        client.multi_set(keys, values)
        assert waiting.result(PROMPT) == server.multi_get(keys) == values


def test_a_server_that_answers_with_rubbish_gets_no_request(hosts, monkeypatch):
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", KEY)
    with on(hosts[0], socket.create_server, (hosts[0].address, 0)) as listener:
        client = in_thread(on, hosts[1], ddpffi.TCPStore, *listener.getsockname(), timeout=PROMPT)
        with listener.accept()[0] as connection:
            connection.sendall(b"ddpk" * 10)
            assert isinstance(client.exception(PROMPT), ddpffi.MismatchError)


def test_torchs_key_asks_for_tls_even_within_a_host(hosts, monkeypatch, key_file):
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", KEY)
    with serve(hosts[0]) as server, connect(hosts[1], server) as client:
        with dial(hosts[0], server.host, server.port) as plain:
            plain.sendall(STOCK_GREETING)
            assert plain.recv(4) == (0x7F4C5352).to_bytes(4, sys.byteorder)
        assert client.add("a", 1) == 1
    assert not key_file.exists()


def test_only_a_job_on_several_hosts_needs_openssl(hosts, tmp_path, key_file):
    for name in "libssl.so.3", "libssl.so.1.1":
        (tmp_path / name).touch()
    program = f"""
import array, os, ddpffi
from concurrent.futures import ThreadPoolExecutor
def add_up(rank):
    with ddpffi.ProcessGroup.from_url("tcp://{hosts[1].address}:29500", rank, 2) as group:
        group.all_reduce(total := array.array("q", [1]))
        return total[0]
assert list(ThreadPoolExecutor(2).map(add_up, range(2))) == [2, 2]
assert not os.path.exists({str(key_file)!r})
try:
    ddpffi.TCPStore("{hosts[0].address}", int(os.environ["PORT"]), timeout={PROMPT})
except ddpffi.UnsupportedError as error:
    print(error)
"""
    with serve(hosts[0]) as server:
        variables = {"LD_LIBRARY_PATH": str(tmp_path), "PORT": str(server.port)}
        output, _ = run(*hosts[1].launcher, sys.executable, "-c", program, env=variables)
    assert "needs OpenSSL 3 or 1.1.1" in output
    assert "DDPFFI_KEY=none" in output


def test_the_key_exchange_is_x25519_whatever_the_system_prefers(hosts, tmp_path):
    (settings := tmp_path / "openssl.cnf").write_text(
        "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\nGroups = P-384:X25519\n"
    )
    variables = {"OPENSSL_CONF": str(settings), "TORCH_TCPSTORE_TLS_PSK": KEY}
    share_of_x25519 = bytes.fromhex("0033 0026 0024 001d 0020")  # RFC 8446, section 4.2.8.
    with on(hosts[0], socket.create_server, (hosts[0].address, 0)) as listener:
        listener.settimeout(PROMPT)
        program = f"import ddpffi; ddpffi.TCPStore(*{listener.getsockname()})"
        with (
            started(*hosts[1].launcher, sys.executable, "-c", program, env=variables),
            listener.accept()[0] as connection,
        ):
            assert share_of_x25519 in connection.recv(1 << 16)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_a_peer_that_lacks_x25519_gets_in(hosts, monkeypatch):
    monkeypatch.setenv("DDPFFI_KEY", KEY)
    with serve(hosts[0]) as server:
        command = ["openssl", "s_client", "-brief", "-connect", f"{server.host}:{server.port}"]
        command += [
            "-psk",
            KEY.encode().hex(),
            "-psk_identity",
            "torch.distributed.TCPStore.psk.v1",
        ]
        said = run(*hosts[1].launcher, *command, "-groups", "P-384")[1]
    assert "secp384r1" in said
