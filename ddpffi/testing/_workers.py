"""The processes of a `RankPool`: a server that imports torch once, and the ranks that it forks."""

import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

import cloudpickle
import torch

from ddpffi._launch.bystander import is_bystander
from ddpffi._launch.pickling import from_bytes
from ddpffi.process_group import ProcessGroup

# Rank count, backend and `check`.
GroupKind = tuple[int, str, bool]

_PROBE_SECONDS = 10


@dataclass
class Failure:
    """Why a rank has no result."""

    text: str
    is_bystander: bool = False
    pickled: bytes = b""
    exit_code: int | None = None


def to_bytes(value: object) -> bytes:
    """Pickle closures too. torch's format keeps every dtype, and which views share memory."""
    buffer = io.BytesIO()
    torch.save(value, buffer, cloudpickle, pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def _failure_of(error: BaseException) -> Failure:
    failure = Failure("raised\n\n" + "".join(traceback.format_exception(error)))
    failure.is_bystander = is_bystander(error)
    with contextlib.suppress(Exception):
        failure.pickled = cloudpickle.dumps(error)
    return failure


class _Rank:
    """The commands of a rank. Each gives one reply: its result, or a `Failure`."""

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
                reply = _failure_of(error)
                # So that the peers do not wait for this rank.
                with contextlib.suppress(Exception):
                    self._groups[kind].abort()
            sys.stdout.flush()
            sys.stderr.flush()
            pool.send(reply)


def _fork_rank(rank: int, descriptor: int, control: socket.socket) -> int:
    if (pid := os.fork()) == 0:
        try:
            control.close()
            faulthandler.enable()
            _Rank(rank).serve(Connection(descriptor))
        finally:
            os._exit(1)
    return pid


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def serve() -> None:
    """Obey the pool until it hangs up: a rank with a socket is forked, and one without is ended."""
    control = socket.socket(fileno=int(sys.argv[1]))
    for module in sys.argv[2:]:
        importlib.import_module(module)
    pids: dict[int, int] = {}
    try:
        control.send(b"0")
        while True:
            message, descriptors, *_ = socket.recv_fds(control, 32, 1)
            if not message:
                return
            rank = int(message)
            if descriptors:
                pids[rank] = _fork_rank(rank, descriptors[0], control)
                os.close(descriptors[0])
            control.send(b"%d" % (0 if descriptors else _end(pids.pop(rank))))
    finally:
        for pid in pids.values():
            _end(pid)
        # Unloading torch would take a second.
        os._exit(0)
