"""Watching ranks that outlive each other: `--on-failure continue` and `replace`."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ddpffi import errors
from ddpffi._launch.blame import ReportFile
from ddpffi._launch.nodes import Failure, Nodes, Rendezvous
from ddpffi._launch.output import say
from ddpffi._launch.supervisor import Supervisor


class Survival:
    """Runs until no node has a rank left, other than those that wait to join.

    The job ends as the last rank does that was still in it.
    `restart(rank, count, joins)` starts a rank again.
    """

    def __init__(
        self,
        job: Rendezvous,
        nodes: Nodes,
        supervisor: Supervisor,
        reports: ReportFile,
        ranks: range,
        restart: Callable[[int, int, bool], None],
        describe_end: Callable[[int, int], Failure],
    ) -> None:
        self._job, self._nodes, self._supervisor, self._reports = job, nodes, supervisor, reports
        self._restart, self._describe_end = restart, describe_end
        self._running = set(ranks)
        self._waiting = set(ranks) if nodes.late_ranks else set()
        # By the process ids that their libraries gave, since a rank's number is used again.
        self._members: dict[int, int] = {}
        # Those that have noticed a failure and have no new group yet. They are not stuck.
        self._recovering: set[int] = set()
        # Those that the job has gone on without.
        self._former: set[int] = set()
        self._has_formed = bool(nodes.late_ranks)
        self._has_store = True
        self._heard = 0
        self._outcome: Failure | None = Failure("none of this node's ranks is in the job", 1)

    def watch(self, pause: float) -> Failure | None:
        """Return the job's outcome."""
        while True:
            ended = self._supervisor.collect()
            self._hear(self._reports.take_lines())
            # Of ranks that ended together, one that succeeded is the last.
            for rank, code in sorted(ended.items(), key=lambda item: item[1] == 0):
                self._note_end(rank, code)
            is_busy = bool(self._running - self._waiting)
            with self._using_store():
                if self._has_store:
                    if failure := self._nodes.failure(0):
                        return failure
                    self._nodes.set_busy(is_busy)
                    if not is_busy and not self._nodes.is_any_busy():
                        return self._nodes.outcome()
            if not self._has_store and not is_busy:
                return self._outcome
            time.sleep(pause)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except errors.Error as error:
            self._has_store = False
            say(f"lost node 0, so no rank can join any more: {error}")

    def _hear(self, own_lines: str) -> None:
        lines = own_lines
        with self._using_store():
            if self._has_store:
                self._nodes.share_reports(0, own_lines)
                everything = self._nodes.reports(0)
                lines, self._heard = everything[self._heard :], len(everything)
        for _, reporter, state, *numbers in map(str.split, lines.splitlines()):
            self._note_report(int(reporter), state, *map(int, numbers))

    def _note_report(self, reporter: int, state: str, *numbers: int) -> None:
        if state in ("late", "lost"):
            self._recovering.add(reporter)
        elif state == "member":
            self._has_formed = True
            self._recovering.discard(reporter)
            self._former.discard(reporter)
            if reporter in self._running:
                self._members[reporter] = numbers[0]
                self._waiting.discard(reporter)
        elif state in ("outlived", "dropped", "silent"):
            self._note_fate(reporter, state, *numbers)

    def _note_fate(self, reporter: int, fate: str, rank: int, pid: int) -> None:
        # To a minority, the ranks that go on without it are silent too.
        is_mistaken = fate == "silent" and (rank in self._recovering or reporter in self._former)
        if is_mistaken or self._members.get(rank, pid) != pid:
            return
        self._former.add(rank)
        if fate != "outlived" and rank in self._members:
            del self._members[rank]
            say(f"the other ranks have left rank {rank} out, so it is stopped")
            self._supervisor.abandon(rank)

    def _note_end(self, rank: int, code: int) -> None:
        failure = self._describe_end(rank, code) if code else None
        self._running.remove(rank)
        self._members.pop(rank, None)
        count = most = self._job.max_restarts
        is_replaced = False
        with self._using_store():
            if rank not in self._waiting and rank not in self._former:
                self._outcome = failure
                if self._has_store:
                    self._nodes.set_outcome(failure)
            if failure and self._job.on_failure == "replace" and self._has_store:
                count = self._nodes.count_replacement()
                is_replaced = count <= most
        self._waiting.discard(rank)
        if failure and is_replaced:
            say(f"{failure.message}; replacement {count} of {most}")
            self._restart(rank, count, self._has_formed)
            self._running.add(rank)
            if self._has_formed:
                self._waiting.add(rank)
        elif failure:
            is_spent = self._job.on_failure == "replace" and count > most
            reason = f", as --max-restarts is {most}" if is_spent else ""
            say(f"{failure.message}; going on without it{reason}")
