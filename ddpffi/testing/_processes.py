"""A pool's processes, as the test's process sees them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ddpffi import errors
from ddpffi._core.joining import JOIN_VARIABLE
from ddpffi._launch.reports import REPORT_VARIABLE
from ddpffi._launch.supervisor import describe_exit
from ddpffi._launch.witness import WITNESS_VARIABLE
from ddpffi.testing._server import MAX_MESSAGE

# A launcher that started the test's process is not the ranks' launcher.
_LAUNCHERS_VARIABLES = ("TORCHELASTIC_", JOIN_VARIABLE, REPORT_VARIABLE, WITNESS_VARIABLE)


class Process(NamedTuple):
    """A rank. Its main thread serves `commands`, and another answers on `watch`."""

    pid: int
    commands: Connection
    watch: Connection

    def close(self) -> None:
        self.commands.close()
        self.watch.close()


class Processes:
    """Starts and ends ranks through a server, so that they do not die with the calling thread."""

    def __init__(self, preload: Iterable[str], env: Mapping[str, str], has_defaults: bool) -> None:
        self.ranks: dict[int, Process] = {}
        #: Goes up whenever ranks are ended.
        self.generation = 0
        #: What the server is to import before it next forks.
        self.modules: set[str] = set()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = "from ddpffi.testing._server import serve; serve()"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS_VARIABLES)}
        # A process that has run OpenMP threads cannot fork safely.
        defaults = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), str(has_defaults), *preload],
                stdin=subprocess.DEVNULL,
                env={**inherited, **defaults, **env},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self._answer()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._control.fileno() < 0

    def start(self, count: int) -> None:
        """See to it that the first `count` ranks are alive."""
        for rank in range(count):
            if rank in self.ranks and self._has_died(self.ranks[rank]):
                self.end([rank])
            if rank not in self.ranks:
                self._start(rank)

    def end(self, ranks: Iterable[int]) -> None:
        """Kill those ranks. The server waits for their exits before it forks again."""
        if listed := list(ranks):
            self._remove(listed, "kill", listed)

    def reap(self, rank: int) -> int:
        """Return the exit code of a rank whose connection has ended."""
        return int(self._remove([rank], "reap", rank))

    def _remove(self, ranks: list[int], *request: object) -> Any:
        self.generation += 1
        with contextlib.ExitStack() as closing:
            for rank in ranks:
                closing.callback(self.ranks.pop(rank).close)
            self._control.send(json.dumps(request).encode())
            return self._answer()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        while self.ranks:
            self.ranks.popitem()[1].close()
        self._server.wait()

    @staticmethod
    def _has_died(process: Process) -> bool:
        try:
            # A thread that outlived its run may have sent messages.
            while process.commands.poll():
                process.commands.recv()
        except (EOFError, OSError):
            return True
        return False

    def _start(self, rank: int) -> None:
        commands, their_commands = socket.socketpair()
        watch, their_watch = socket.socketpair()
        with commands, their_commands, watch, their_watch:
            request = json.dumps(["start", [rank, sorted(self.modules)]]).encode()
            socket.send_fds(
                self._control, [request], [their_commands.fileno(), their_watch.fileno()]
            )
            pid = self._answer()
            self.ranks[rank] = Process(
                pid, Connection(commands.detach()), Connection(watch.detach())
            )

    def _answer(self) -> Any:
        if not (answer := self._control.recv(MAX_MESSAGE)):
            raise errors.SystemCallError(f"the pool's server {describe_exit(self._server.wait())}")
        return json.loads(answer)
