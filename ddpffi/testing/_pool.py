"""Process ranks that stay alive from one test to the next."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle

from ddpffi import errors
from ddpffi._core.resource import Closing
from ddpffi._launch.failure import RankFailure, first_cause
from ddpffi._launch.pickling import from_bytes, to_bytes
from ddpffi._launch.supervisor import describe_exit
from ddpffi.errors import RankFailedError
from ddpffi.testing._skipping import blame_skipper
from ddpffi.testing._workers import GroupKind

_Result = TypeVar("_Result")

# How long the other ranks have to end once one has failed.
_GRACE_SECONDS = 3


class RankPool(Closing):
    """Keeps `size` processes and their groups alive, so that a run takes milliseconds.

    `timeout` is the default limit of a run in seconds, and the timeout of the groups. The ranks
    have the modules in `preload` imported, and `env` added to their environment. With
    `default_groups`, `ddpffi.distributed` and torch.distributed are initialised in each run. A pool
    serves one thread at a time.
    """

    def __init__(
        self,
        size: int,
        *,
        timeout: float = 60,
        preload: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        default_groups: bool = True,
    ) -> None:
        if size < 1:
            raise errors.InvalidArgumentError(f"a pool's size must be 1 or more, but is {size}")
        self.size = size
        self._timeout = timeout
        self._ranks: dict[int, Connection] = {}
        self._formed: set[GroupKind] = set()
        self._store_numbers = itertools.count()
        self._folder = tempfile.TemporaryDirectory(prefix="ddpffi-pool-")
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = "from ddpffi.testing._workers import serve; serve()"
        # A process that has run OpenMP threads cannot fork safely.
        defaults = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        # The server is the ranks' parent, so that they do not die with the calling thread.
        with theirs:
            arguments = str(theirs.fileno()), str(bool(default_groups)), *preload
            self._server = subprocess.Popen(
                [sys.executable, "-c", program, *arguments],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **defaults, **(env or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self._answer()
        except BaseException:
            self.close()
            raise

    def run(
        self,
        fn: Callable[..., _Result],
        *args: object,
        ranks: int | None = None,
        backend: str = "auto",
        check: bool = True,
        timeout: float | None = None,
    ) -> list[_Result]:
        """Call `fn(group, *args)` on the first `ranks` ranks, or on all, and return their results.

        Arguments and results are copies, and `fn` may be a closure. A rank that raises or dies
        gives `RankFailedError`, and one that outlasts `timeout` gives `TimeoutError`. One that
        returns while the others are in a collective gives `MismatchError`. The pool stays usable
        whatever happens to the group or the processes.
        """
        count = self.size if ranks is None else ranks
        if not 1 <= count <= self.size:
            raise errors.InvalidArgumentError(f"ranks must be 1 to {self.size}, but is {count}")
        if self._control.fileno() < 0:
            raise errors.ClosedError("the pool is closed")
        kind, pickled = (count, backend, check), to_bytes((fn, args), cloudpickle)
        self._prepare(kind)
        limit = self._timeout if timeout is None else timeout
        replies = self._command(limit, "call", kind, sys.path, pickled)
        self._formed.add(kind)
        return [from_bytes(reply) for reply in replies]

    def restart(self) -> None:
        """End the ranks, and whatever state they hold. The next run forks new ones."""
        for rank in list(self._ranks):
            self._end(rank)

    def close(self) -> None:
        """End all processes. Closing again does nothing."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        while self._ranks:
            self._ranks.popitem()[1].close()
        self._server.wait()
        self._folder.cleanup()

    def _answer(self) -> int:
        if not (answer := self._control.recv(32)):
            raise errors.SystemCallError(f"the pool's server {describe_exit(self._server.wait())}")
        return int(answer)

    def _start(self, rank: int) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"%d" % rank], [theirs.fileno()])
            self._answer()
            self._ranks[rank] = Connection(ours.detach())

    def _end(self, rank: int) -> int:
        self._formed.clear()
        with self._ranks.pop(rank):
            self._control.send(b"%d" % rank)
            return self._answer()

    def _prepare(self, kind: GroupKind) -> None:
        """Reuse the ranks' group if its last run passed and it still works, or else form one."""
        if kind in self._formed:
            self._formed.remove(kind)
            with contextlib.suppress(RankFailedError, errors.TimeoutError):
                self._command(self._timeout, "probe", kind, self._new_path(), self._timeout)
                return
        for rank in range(kind[0]):
            # An idle rank's connection is readable only if the rank has died.
            if rank in self._ranks and self._ranks[rank].poll():
                self._end(rank)
            if rank not in self._ranks:
                self._start(rank)
        self._command(self._timeout, "form", kind, self._new_path(), self._timeout)

    def _new_path(self) -> str:
        return f"{self._folder.name}/{next(self._store_numbers)}"

    def _command(self, limit: float, name: str, kind: GroupKind, *arguments: object) -> list[Any]:
        pending = {self._ranks[rank]: rank for rank in range(kind[0])}
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + limit
        try:
            for connection in pending:
                with contextlib.suppress(ConnectionError):
                    connection.send((name, kind, *arguments))
            while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
                for connection in [each for each in pending if each in ready]:
                    rank = pending[connection]
                    reply = replies[rank] = self._reply_of(rank)
                    del pending[connection]
                    if isinstance(reply, RankFailure) and not reply.is_bystander:
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        finally:
            for rank in pending.values():
                self._end(rank)
        failures = {rank: r for rank, r in sorted(replies.items()) if isinstance(r, RankFailure)}
        if failures:
            raise blame_skipper(first_cause(failures), replies.keys() - failures.keys())
        if late := sorted(pending.values()):
            raise errors.TimeoutError(f"the ranks {late} did not end within {limit} s", late)
        return [replies[rank] for rank in range(kind[0])]

    def _reply_of(self, rank: int) -> object:
        try:
            return self._ranks[rank].recv()
        except (EOFError, OSError):
            code = self._end(rank)
            return RankFailure(describe_exit(code), exit_code=code)
