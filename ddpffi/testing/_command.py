"""Giving a pool's ranks one command, and following them until it has an outcome."""

import contextlib
import math
import time
from multiprocessing.connection import wait
from typing import Any

from ddpffi import errors
from ddpffi._launch.failure import RankFailure
from ddpffi._launch.supervisor import describe_exit
from ddpffi.testing._blame import GRACE_SECONDS, Failed, blame
from ddpffi.testing._coverage import add_coverage
from ddpffi.testing._deadlock import DeadlockError, deadlock_error, shortest_timeout
from ddpffi.testing._faults import Fault
from ddpffi.testing._frameworks import Relayed, replay
from ddpffi.testing._processes import Processes
from ddpffi.testing._waits import Waits
from ddpffi.testing._watch import Watch

# Some waits have no timeout, and the library's clock cannot go on for ever.
_LONGEST_SKIP_SECONDS = 86_400
# A wait this short is one turn of a loop, which has its own deadline.
_POLLING_SECONDS = 0.1


class Command:
    """One command to the first `count` ranks, which have `limit` seconds for it.

    Stuck ranks are in a deadlock unless one has a timeout shorter than `long_timeout`. If that is
    None, nobody looks for a deadlock.
    """

    def __init__(
        self, processes: Processes, count: int, limit: float, long_timeout: float | None = None
    ) -> None:
        self._processes, self._count = processes, count
        self._limit, self._long_timeout = limit, long_timeout
        self._deadline = time.monotonic() + limit
        self._pending = set(range(count))
        self._replies: dict[int, Any] = {}
        self._struck: dict[int, Fault] = {}
        self._have_left: set[int] = set()
        self._relayed: dict[int, list[Relayed]] = {}
        self._deadlock: DeadlockError | None = None
        self._watch = Watch()
        if long_timeout is None:
            self._watch.restart(math.inf)

    def run(self, name: str, argument: object) -> list[Any]:
        """Return each rank's reply, or None for one that a fault has ended."""
        __tracebackhide__ = True
        try:
            for rank in range(self._count):
                self._tell(rank, name, argument)
            while self._pending and not self._deadlock and self._follow():
                pass
        finally:
            self._processes.end(sorted(self._pending | self._struck.keys()))
        replay(self._relayed)
        replies = dict(sorted(self._replies.items()))
        for reply in replies.values():
            if isinstance(reply, Relayed):
                reply.make()
        if failed := {rank: each for rank, each in replies.items() if isinstance(each, Failed)}:
            raise blame(failed, replies.keys() - failed.keys())
        if self._deadlock:
            raise self._deadlock
        if late := sorted(self._pending):
            raise errors.TimeoutError(f"the ranks {late} did not end within {self._limit} s", late)
        return [replies.get(rank) for rank in range(self._count)]

    def _tell(self, rank: int, name: str, argument: object = None) -> None:
        with contextlib.suppress(ConnectionError):
            self._processes.ranks[rank].commands.send((name, argument))

    def _living(self) -> set[int]:
        return (self._processes.ranks.keys() & range(self._count)) - self._struck.keys()

    def _follow(self) -> bool:
        """Handle what comes next. Return False once time is up."""
        ranks, watch = self._processes.ranks, self._watch
        if time.monotonic() >= watch.next_round:
            watch.ask({rank: ranks[rank] for rank in self._living()}, set(self._replies))
        commands = {ranks[rank].commands: rank for rank in self._pending}
        answers = {process.watch: rank for rank, process in watch.awaited.items()}
        seconds = min(self._deadline, watch.next_round) - time.monotonic()
        ready = wait([*commands, *answers], max(0, seconds))
        if speaking := [rank for connection, rank in commands.items() if connection in ready]:
            for rank in speaking:
                self._hear(rank)
        else:
            stalled = [ranks[r].pid for r, fault in self._struck.items() if fault.kind == "stall"]
            for rank in [rank for connection, rank in answers.items() if connection in ready]:
                if waits := watch.hear(rank, stalled):
                    self._on_stuck(waits, bool(stalled))
        has_replied = any(rank not in self._pending for rank in speaking)
        return has_replied or time.monotonic() < self._deadline

    def _hear(self, rank: int) -> None:
        try:
            topic, value = self._processes.ranks[rank].commands.recv()
        except (EOFError, OSError):
            self._pending.remove(rank)
            code = self._processes.reap(rank)
            topic, value = "reply", Failed(RankFailure(describe_exit(code), exit_code=code))
        if topic == "relayed":
            self._relayed.setdefault(rank, []).append(value)
        elif topic == "coverage":
            add_coverage(value)
        elif topic == "imported":
            self._processes.modules |= value
        else:
            (self._struck if topic == "struck" else self._replies)[rank] = value
            self._on_end(rank)

    def _on_end(self, rank: int) -> None:
        self._pending.discard(rank)
        if self._long_timeout is not None:
            self._watch.restart()
        reply = self._replies.get(rank)
        if isinstance(reply, Relayed) or (
            isinstance(reply, Failed) and not reply.failure.is_bystander
        ):
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        if self._struck and self._pending:
            for other in self._living() - self._pending - self._have_left:
                self._tell(other, "leave")
                self._have_left.add(other)

    def _on_stuck(self, waits: dict[int, Waits], has_stalled_rank: bool) -> None:
        assert self._long_timeout is not None
        if shortest_timeout({rank: waits[rank] for rank in self._pending}) == math.inf:
            return  # No rank waits for another.
        if has_stalled_rank:
            timeout = shortest_timeout(waits, above=_POLLING_SECONDS)
            self._watch.skip_time(min(timeout, _LONGEST_SKIP_SECONDS))
        elif shortest_timeout(waits) >= self._long_timeout:
            self._deadlock = deadlock_error(waits, self._pending, self._struck.keys())
