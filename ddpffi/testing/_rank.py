"""A rank of a `RankPool`. It obeys commands on one thread, and reports waits on another."""

import _thread
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from ddpffi import errors
from ddpffi._core.calls import check
from ddpffi._core.native import lib
from ddpffi._launch.pickling import from_bytes, to_bytes
from ddpffi.process_group import ProcessGroup
from ddpffi.testing._blame import Failed, discard, refuse_next_call
from ddpffi.testing._coverage import RankCoverage
from ddpffi.testing._faults import DELAY_SECONDS, Fault, injecting
from ddpffi.testing._frameworks import HypothesisRelay, Relayed, as_verdict
from ddpffi.testing._placement import GroupKind
from ddpffi.testing._waits import WaitFinder, Waits, describe_waits, source_line

if TYPE_CHECKING:
    from ddpffi.testing._defaults import DefaultGroups

_PROBE_SECONDS = 10
# If these were blocked, faulthandler could not show the stacks.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}
# Each has its threads and sockets, and a property test may draw many placements.
_MAX_GROUPS = 12
# Programs import these late, and each takes a new rank long. It is safe to fork after them.
_SLOW_MODULES = ("ddpffi.elastic", "numpy", "pytest", "torch._dynamo")


class Setup(NamedTuple):
    """What precedes a run. `path` is a new file for a rendezvous. None removes a variable."""

    kind: GroupKind
    path: str
    timeout: float
    variables: list[dict[str, str | None]]
    # Goes up when a run fails or ranks are ended.
    failures: int


class Call(NamedTuple):
    """A run's function, and all ranks' faults."""

    pickled: bytes
    import_path: list[str]
    faults: list[Fault]
    coverage: dict[str, object] | None


class Rank:
    """Each message to the pool is a topic and a value. A command ends with the topic "reply"."""

    _kind: GroupKind

    def __init__(
        self, rank: int, pool: Connection, defaults: "DefaultGroups | None", relay: HypothesisRelay
    ) -> None:
        self._rank, self._pool, self._defaults = rank, pool, defaults
        self._groups: dict[GroupKind, ProcessGroup] = {}
        self._coverage = RankCoverage()
        self._finder = WaitFinder()
        self._sending = threading.RLock()
        self._is_idle = True
        self._failures = 0
        self._pid = os.getpid()
        self._unused_modules = set(_SLOW_MODULES) - sys.modules.keys()
        relay.send = lambda call: self._send("relayed", call)

    def form(self, setup: Setup) -> None:
        self._enter(setup)
        kind = setup.kind
        if old := self._groups.pop(kind, None):
            discard(old)
        elif len(self._groups) == _MAX_GROUPS:
            discard(self._groups.pop(next(iter(self._groups))))
        self._groups[kind] = ProcessGroup.from_url(
            f"file://{setup.path}",
            self._rank,
            kind.size,
            kind.backend,
            setup.timeout,
            check=kind.check,
        )
        self._install_defaults(setup)

    def probe(self, setup: Setup) -> None:
        self._enter(setup)
        self._groups[setup.kind].barrier(timeout=_PROBE_SECONDS)
        self._install_defaults(setup)

    def call(self, call: Call) -> bytes:
        sys.path[:] = call.import_path
        self._coverage.start(call.coverage)
        self._finder.listen_for_signals()
        group = self._groups[self._kind]
        fn, args = from_bytes(call.pickled)
        with injecting([each for each in call.faults if each.rank == self._rank], self._strike):
            value = fn(group, *args)
        result = to_bytes(value, cloudpickle)
        # The next run must not find the group's torch view as stock's default group.
        group._close_view()
        # If a rank is lost, this one is told to leave, and must then have no call pending.
        if not any(fault.ends_rank for fault in call.faults):
            refuse_next_call(group)
            if self._defaults:
                self._defaults.refuse_next_call()
        return result

    def _leave(self) -> None:
        """Close the run's groups as an exit would, so that a shrink does not wait for this rank."""
        with contextlib.suppress(errors.Error):
            self._groups.pop(self._kind).close()
        if self._defaults:
            self._defaults.leave()

    def _enter(self, setup: Setup) -> None:
        self._kind = setup.kind
        if self._defaults and setup.failures != self._failures:
            self._defaults.destroy_foreign()
        self._failures = setup.failures
        for name, value in setup.variables[self._rank].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _install_defaults(self, setup: Setup) -> None:
        if self._defaults:
            group = self._groups[setup.kind]
            self._defaults.install(group, setup.kind.check, f"{setup.path}-torch", setup.timeout)

    def _strike(self, fault: Fault, name: str) -> None:
        self._flush()
        text = f"{fault} struck before {name}\n{source_line(sys._getframe())}"
        self._send("relayed", Relayed("hypothesis", "note", (text.rstrip(),)))
        if not fault.ends_rank:
            return time.sleep(DELAY_SECONDS)
        # The lock keeps another thread from stopping in the middle of a message.
        with self._sending:
            self._send("struck", fault)
            signal.raise_signal(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)

    def _send(self, topic: str, value: object) -> None:
        # A fork of this rank, such as a data loader's worker, shares the socket but not the lock.
        if os.getpid() == self._pid:
            with self._sending:
                self._pool.send((topic, value))

    def _flush(self) -> None:
        """Pass on all that would be lost if this rank were killed now."""
        sys.stdout.flush()
        sys.stderr.flush()
        if measured := self._coverage.take():
            self._send("coverage", measured)
        if used := self._unused_modules & sys.modules.keys():
            self._unused_modules -= used
            self._send("imported", used)

    def _obey(self, command: str, argument: object) -> Any:
        try:
            return getattr(self, command)(argument)
        except BaseException as error:
            reply = as_verdict(error) or Failed.of(error, cloudpickle.dumps)
            # So that the peers do not wait for this rank.
            with contextlib.suppress(Exception):
                self._groups[self._kind].abort()
            if self._defaults:
                self._defaults.abort()
            return reply

    def serve(self, watch: Connection) -> None:
        faulthandler.enable()
        # The threading module would show this thread to the code under test.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _CRASHES)
        _thread.start_new_thread(self._report_waits, (watch,))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while True:
            command, argument = self._pool.recv()
            self._is_idle = False
            if command == "leave":
                self._leave()
                self._is_idle = True
                continue
            reply = self._obey(command, argument)
            self._flush()
            self._send("reply", reply)
            self._is_idle = True

    def _report_waits(self, watch: Connection) -> None:
        """Answer each question with its number and the waits, or let time pass for those waits."""
        waits: Waits | None = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, has_returned, skipped_seconds = watch.recv()
                if skipped_seconds:
                    if waits and describe_waits() == (waits.threads, waits.groups):
                        check(lib.ddpffi_advance_timeouts(round(1000 * skipped_seconds)))
                    continue
                before, waits = waits, self._finder.find(has_returned and self._is_idle)
                if waits and waits != before and not has_returned:
                    self._flush()
                watch.send((number, waits))
