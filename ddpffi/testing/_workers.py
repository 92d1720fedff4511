"""The processes of a `RankPool`: a server that imports torch once, and the ranks that it forks."""

import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import socket
import sys
from multiprocessing.connection import Connection

import cloudpickle
import torch

from ddpffi._launch.failure import RankFailure
from ddpffi._launch.pickling import from_bytes
from ddpffi._launch.supervisor import Supervisor
from ddpffi.process_group import ProcessGroup

# Rank count, backend and `check`.
GroupKind = tuple[int, str, bool]

_PROBE_SECONDS = 10


def to_bytes(value: object) -> bytes:
    """Pickle closures too. torch's format keeps every dtype, and which views share memory."""
    buffer = io.BytesIO()
    torch.save(value, buffer, cloudpickle, pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


class _Rank:
    """The commands of a rank. Each gives one reply: its result, or a `RankFailure`."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._groups: dict[GroupKind, ProcessGroup] = {}

    def form(self, kind: GroupKind, url: str, timeout: float) -> None:
        if kind in self._groups:
            self._groups.pop(kind).close()
        size, backend, check = kind
        self._groups[kind] = ProcessGroup.from_url(
            url, self._rank, size, backend, timeout, check=check
        )

    def probe(self, kind: GroupKind) -> None:
        self._groups[kind].barrier(timeout=_PROBE_SECONDS)

    def call(self, kind: GroupKind, path: list[str], pickled: bytes) -> bytes:
        sys.path[:] = path
        fn, args = from_bytes(pickled)
        return to_bytes(fn(self._groups[kind], *args))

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
            sys.stdout.flush()
            sys.stderr.flush()
            pool.send(reply)


def _run_rank(rank: int, descriptor: int, control: socket.socket) -> None:
    control.close()
    faulthandler.enable()
    try:
        _Rank(rank).serve(Connection(descriptor))
    finally:
        os._exit(1)


def _obey(control: socket.socket, supervisor: Supervisor) -> None:
    control.send(b"0")
    while True:
        message, descriptors, *_ = socket.recv_fds(control, 32, 1)
        if not message:
            return
        rank = int(message)
        if descriptors:
            supervisor.start_function(rank, _run_rank, rank, descriptors[0], control)
            os.close(descriptors[0])
        control.send(b"%d" % (0 if descriptors else supervisor.kill(rank)))


def serve() -> None:
    """Obey the pool until it hangs up: a rank with a socket is forked, and one without is ended."""
    control = socket.socket(fileno=int(sys.argv[1]))
    for module in sys.argv[2:]:
        importlib.import_module(module)
    try:
        with Supervisor() as supervisor:
            _obey(control, supervisor)
    finally:
        # Unloading torch would take a second.
        os._exit(0)
