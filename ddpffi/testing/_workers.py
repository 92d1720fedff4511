"""The processes of a `RankPool`: a server that imports torch once, and the ranks that it forks."""

import contextlib
import faulthandler
import importlib
import os
import socket
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import cloudpickle

from ddpffi._launch.failure import RankFailure
from ddpffi._launch.pickling import from_bytes, to_bytes
from ddpffi._launch.supervisor import Supervisor
from ddpffi.process_group import ProcessGroup
from ddpffi.testing._skipping import refuse_next_call

if TYPE_CHECKING:
    from ddpffi.testing._defaults import DefaultGroups

# Rank count, backend and `check`.
GroupKind = tuple[int, str, bool]

_PROBE_SECONDS = 10


class _Rank:
    """The commands of a rank. Each gives one reply: its result, or a `RankFailure`."""

    def __init__(self, rank: int, defaults: "DefaultGroups | None") -> None:
        self._rank = rank
        self._defaults = defaults
        self._groups: dict[GroupKind, ProcessGroup] = {}

    def form(self, kind: GroupKind, path: str, timeout: float) -> None:
        if kind in self._groups:
            self._groups.pop(kind).close()
        size, backend, check = kind
        self._groups[kind] = ProcessGroup.from_url(
            f"file://{path}", self._rank, size, backend, timeout, check=check
        )
        self._install_defaults(kind, path, timeout)

    def probe(self, kind: GroupKind, path: str, timeout: float) -> None:
        self._groups[kind].barrier(timeout=_PROBE_SECONDS)
        self._install_defaults(kind, path, timeout)

    def _install_defaults(self, kind: GroupKind, path: str, timeout: float) -> None:
        if self._defaults:
            self._defaults.install(self._groups[kind], kind[2], f"{path}-torch", timeout)

    def call(self, kind: GroupKind, path: list[str], pickled: bytes) -> bytes:
        sys.path[:] = path
        fn, args = from_bytes(pickled)
        result = to_bytes(fn(self._groups[kind], *args), cloudpickle)
        # The next run must not find the group's torch view as stock's default group.
        self._groups[kind]._close_view()
        refuse_next_call(self._groups[kind])
        if self._defaults:
            self._defaults.refuse_next_call()
        return result

    def serve(self, pool: Connection) -> None:
        while True:
            command, kind, *arguments = pool.recv()
            try:
                reply = getattr(self, command)(kind, *arguments)
            except BaseException as error:
                reply = RankFailure.of("raised", error, cloudpickle.dumps)
                # So that the peers do not wait for this rank.
                with contextlib.suppress(Exception):
                    self._groups[kind].abort()
                if self._defaults:
                    self._defaults.abort()
            sys.stdout.flush()
            sys.stderr.flush()
            pool.send(reply)


def _run_rank(
    rank: int, descriptor: int, control: socket.socket, defaults: "DefaultGroups | None"
) -> None:
    control.close()
    faulthandler.enable()
    try:
        _Rank(rank, defaults).serve(Connection(descriptor))
    finally:
        os._exit(1)


def _handle_requests(
    control: socket.socket, supervisor: Supervisor, defaults: "DefaultGroups | None"
) -> None:
    control.send(b"0")
    while True:
        message, descriptors, *_ = socket.recv_fds(control, 32, 1)
        if not message:
            return
        rank = int(message)
        if descriptors:
            supervisor.start_function(rank, _run_rank, rank, descriptors[0], control, defaults)
            os.close(descriptors[0])
        control.send(b"%d" % (0 if descriptors else supervisor.kill(rank)))


def serve() -> None:
    """Serve until the pool disconnects. A request with a socket forks a rank; others kill one."""
    control = socket.socket(fileno=int(sys.argv[1]))
    defaults = None
    if sys.argv[2] == "True":
        # Imported only here, because importing it registers the backend with torch.
        from ddpffi.testing._defaults import DefaultGroups

        defaults = DefaultGroups()
    for module in sys.argv[3:]:
        importlib.import_module(module)
    try:
        with Supervisor() as supervisor:
            _handle_requests(control, supervisor, defaults)
    finally:
        # Unloading torch would take a second.
        os._exit(0)
