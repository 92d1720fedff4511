"""Calls on simulated hosts, and stores between them, for the tests of who may connect."""

import contextlib
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ddpffi

PROMPT = 20
KEY, OTHER_KEY = "one-" * 10, "other-" * 10
# What a stock client says first, and the nonce that the server echoes.
STOCK_NONCE = struct.pack("=I", 4321)
STOCK_GREETING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STOCK_NONCE


def on(host, function, *args, **keywords):
    """Return what the function gives on a thread of that host."""
    with ThreadPoolExecutor(1, initializer=host.enter) as thread:
        return thread.submit(function, *args, **keywords).result()


def serve(host, **options):
    return on(host, ddpffi.TCPStore, host.address, 0, is_master=True, timeout=PROMPT, **options)


def connect(host, server):
    return on(host, ddpffi.TCPStore, server.host, server.port, timeout=PROMPT)


def dial(host, address, port):
    return on(host, socket.create_connection, (address, port), PROMPT)


def read_to_end(connection):
    """Return what comes until the peer hangs up."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def listening_ports(host):
    table = on(host, lambda: Path("/proc/thread-self/net/tcp").read_text())
    rows = [line.split() for line in table.splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}
