"""The address at which a job's launchers meet, and which of them serves the store there."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator

from ddpffi import errors
from ddpffi._launch.output import say
from ddpffi.store import TCPStore

#: How long a launcher waits for the others before it says what may be wrong.
QUIET_WAIT_SECONDS = 10.0
# The ranks are not looked after meanwhile.
_RECONNECT_SECONDS = 2.0


class LaunchError(Exception):
    """The job cannot start or go on, through no fault of a rank."""


def key_of(*parts: object) -> str:
    """Return a key of the launchers' part of the store."""
    return "/".join(map(str, ("ddpffi-run", *parts)))


def is_loopback(host: str) -> bool:
    """Return whether only this host can reach an address."""
    with contextlib.suppress(ValueError):
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def serve_store(host: str, port: int) -> TCPStore:
    """Start a store. It listens on every interface, unless `host` is loopback."""
    try:
        return TCPStore(host, port, is_master=True, wait_for_workers=False)
    except errors.Error as error:
        raise LaunchError(f"cannot listen at {host}:{port}: {error}") from None


class Endpoint:
    """Node 0's address as this launcher was given it. `launcher` is this launcher's unique name."""

    def __init__(self, host: str, port: int, launcher: str) -> None:
        self._host, self._port, self._launcher = host, port, launcher
        self._leads_here = False

    def serve(self) -> TCPStore:
        """Start the store of node 0."""
        store = serve_store(self._host, self._port)
        store.set(key_of("served by", self._launcher), "")
        return store

    def find(self, may_serve: bool, timeout: float) -> tuple[TCPStore, bool]:
        """Return the job's store, and whether this launcher serves it.

        The address may be a service's, which no host has. So every launcher that may be node 0
        starts a store, and connects to see whether the address leads to its own.
        """
        with contextlib.ExitStack() as unused:
            own = None
            # Of several launchers on one host, only the first gets the port.
            with contextlib.suppress(LaunchError):
                own = unused.enter_context(self.serve()) if may_serve else None
            if own is None:
                return self._connect(timeout, is_candidate=False), False
            if not self._is_local():
                client = self._connect(timeout, is_candidate=True)
                if not client.check([key_of("served by", self._launcher)]):
                    return client, False
                client.close()
            unused.pop_all()
            self._leads_here = True
            return own, True

    def reconnect(self, server: str) -> TCPStore | None:
        """Return a new connection, if the launcher named `server` still answers at the address."""
        with contextlib.suppress(errors.Error), contextlib.ExitStack() as unused:
            store = unused.enter_context(
                TCPStore(self._host, self._port, timeout=_RECONNECT_SECONDS)
            )
            if store.check([key_of("served by", server)]):
                unused.pop_all()
                return store
        return None

    def address_for_other_ports(self) -> str | None:
        """Return this host's own address, if the endpoint's is not, and so may forward one port."""
        if not self._is_local():
            for trial, address in self._sockets(socket.SOCK_DGRAM, self._port):
                with contextlib.suppress(OSError):
                    trial.connect(address)  # This only chooses a route, and sends nothing.
                    return str(trial.getsockname()[0])
        return None

    def why_unreachable(self) -> str | None:
        """Return why the other nodes may not find the store that this launcher serves."""
        if is_loopback(self._host):
            return (
                f"no other host can reach node 0 at {self._host}: give it this host's own address"
            )
        if not self._leads_here and not self._is_local():
            return f"{self._host} seems to be another host: only node 0 may have --node-rank 0"
        return None

    def _sockets(self, kind: int, port: int) -> Iterator[tuple[socket.socket, tuple[object, ...]]]:
        with contextlib.suppress(OSError):
            for family, _, _, _, address in socket.getaddrinfo(self._host, port, type=kind):
                with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                    yield trial, address

    def _is_local(self) -> bool:
        for trial, address in self._sockets(socket.SOCK_STREAM, 0):
            with contextlib.suppress(OSError):
                trial.bind(address)
                return True
        return False

    def _connect(self, timeout: float, is_candidate: bool) -> TCPStore:
        place = f"{self._host}:{self._port}"
        advice = (
            ". If that address forwards to this host, but only from other hosts, give this "
            "launcher --node-rank 0 or --rdzv-conf is_host=1"
        ) * is_candidate
        try:
            if timeout > QUIET_WAIT_SECONDS:
                with contextlib.suppress(errors.TimeoutError):
                    return TCPStore(self._host, self._port, timeout=QUIET_WAIT_SECONDS)
                say(f"waiting for node 0 at {place}{advice}")
                timeout -= QUIET_WAIT_SECONDS
            return TCPStore(self._host, self._port, timeout=timeout)
        except errors.Error as error:
            raise LaunchError(f"cannot reach node 0 at {place}: {error}{advice}") from None
