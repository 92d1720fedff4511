"""The process that imports torch once, and forks a `RankPool`'s ranks."""

import gc
import importlib
import json
import os
import socket
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ddpffi._launch.supervisor import Supervisor
from ddpffi.testing._frameworks import HypothesisRelay
from ddpffi.testing._rank import Rank

if TYPE_CHECKING:
    from ddpffi.testing._defaults import DefaultGroups

MAX_MESSAGE = 1 << 16


class _Server:
    def __init__(self, control: socket.socket, has_defaults: bool, preload: list[str]) -> None:
        self._control = control
        self._relay = HypothesisRelay()
        self._defaults: DefaultGroups | None = None
        if has_defaults:
            # Imported only here, because importing it registers the backend with torch.
            from ddpffi.testing import _defaults

            self._defaults = _defaults.DefaultGroups()
        for module in preload:
            importlib.import_module(module)

    def _run_rank(self, rank: int, commands: int, watch: int) -> None:
        self._control.close()
        try:
            Rank(rank, Connection(commands), self._defaults, self._relay).serve(Connection(watch))
        finally:
            os._exit(1)

    def _answer(self, value: object) -> None:
        self._control.send(json.dumps(value).encode())

    def serve(self, supervisor: Supervisor) -> None:
        self._answer(None)
        while True:
            message, descriptors, *_ = socket.recv_fds(self._control, MAX_MESSAGE, 2)
            if not message:
                return
            name, argument = json.loads(message)
            if name == "start":
                rank, modules = argument
                for module in modules:
                    importlib.import_module(module)
                # A collection in the rank would otherwise copy all the pages that it shares.
                gc.freeze()
                self._answer(supervisor.start_function(rank, self._run_rank, rank, *descriptors))
                for descriptor in descriptors:
                    os.close(descriptor)
            elif name == "reap":
                self._answer(supervisor.kill(argument))
            else:
                # All at once, so that none of them reacts to another's end.
                for rank in argument:
                    supervisor.abandon(rank)
                self._answer(None)
                for rank in argument:
                    supervisor.kill(rank)


def serve() -> None:
    """Serve until the pool disconnects."""
    server = _Server(socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "True", sys.argv[3:])
    try:
        with Supervisor() as supervisor:
            server.serve(supervisor)
    finally:
        # Unloading torch would take a second.
        os._exit(0)
