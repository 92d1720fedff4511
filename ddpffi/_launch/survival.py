"""Supervising a job that goes on after a rank fails: `--on-failure continue` and `replace`."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ddpffi import errors
from ddpffi._launch.nodes import Failure, Nodes, Rendezvous
from ddpffi._launch.output import say
from ddpffi._launch.reports import Report, ReportFile
from ddpffi._launch.supervisor import Supervisor


class Survival:
    """Runs until no node has a rank left, other than those that wait to join.

    The job's exit code is that of the last rank to end while it was still a member.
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
        # Ranks that run, but have not joined the job yet.
        self._waiting = set(ranks) if nodes.late_ranks else set()
        # The process id that each member reported. A replacement has the same rank, but another id.
        self._members: dict[int, int] = {}
        # Ranks that have noticed a failure and have no new group yet. They are not stuck.
        self._recovering: set[int] = set()
        # Ranks that the job has gone on without.
        self._left_out: set[int] = set()
        self._has_formed = bool(nodes.late_ranks)
        self._has_store = True
        self._reports_read = 0
        self._outcome: Failure | None = Failure("none of this node's ranks is in the job", 1)

    def run(self, poll_seconds: float) -> Failure | None:
        """Return the job's outcome."""
        while True:
            ended = self._supervisor.collect()
            for report in self._read_reports():
                self._note_report(report)
            # If ranks ended together, a success counts as the last, and so decides the outcome.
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
            time.sleep(poll_seconds)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except errors.Error as error:
            self._has_store = False
            say(f"lost node 0, so no rank can join any more: {error}")

    def _read_reports(self) -> list[Report]:
        """Return the new reports of all nodes, or only of this one if the store is lost."""
        reports = self._reports.read_new()
        with self._using_store():
            if self._has_store:
                self._nodes.share_reports(0, reports)
                reports = self._nodes.reports(0, self._reports_read)
                self._reports_read += len(reports)
        return reports

    def _note_report(self, report: Report) -> None:
        if report.kind in ("timed_out", "lost_peer"):
            self._recovering.add(report.reporter)
        elif report.kind == "member":
            self._has_formed = True
            self._recovering.discard(report.reporter)
            self._left_out.discard(report.reporter)
            if report.reporter in self._running:
                self._members[report.reporter] = report.pid
                self._waiting.discard(report.reporter)
        elif report.kind in ("departed", "dropped", "silent"):
            for rank in report.ranks:
                self._note_left_out(rank, report)

    def _note_left_out(self, rank: int, report: Report) -> None:
        # A minority that is cut off reports the healthy majority as silent. Do not believe it.
        if report.kind == "silent" and (
            rank in self._recovering or report.reporter in self._left_out
        ):
            return
        if self._members.get(rank, report.pid) != report.pid:
            return  # The report is about an earlier process with this rank.
        self._left_out.add(rank)
        if report.kind != "departed" and rank in self._members:
            del self._members[rank]
            say(f"the other ranks have left rank {rank} out, so it is stopped")
            self._supervisor.abandon(rank)

    def _note_end(self, rank: int, code: int) -> None:
        failure = self._describe_end(rank, code) if code else None
        self._running.remove(rank)
        self._members.pop(rank, None)
        count = limit = self._job.max_restarts
        is_replaced = False
        with self._using_store():
            if rank not in self._waiting and rank not in self._left_out:
                self._outcome = failure
                if self._has_store:
                    self._nodes.set_outcome(failure)
            if failure and self._job.on_failure == "replace" and self._has_store:
                count = self._nodes.count_replacement()
                is_replaced = count <= limit
        self._waiting.discard(rank)
        if failure and is_replaced:
            say(f"{failure.message}; replacement {count} of {limit}")
            self._restart(rank, count, self._has_formed)
            self._running.add(rank)
            if self._has_formed:
                self._waiting.add(rank)
        elif failure:
            is_spent = self._job.on_failure == "replace" and count > limit
            reason = f", as --max-restarts is {limit}" if is_spent else ""
            say(f"{failure.message}; going on without it{reason}")
