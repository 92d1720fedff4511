"""Supervising a job that goes on after a rank fails: `--on-failure continue` and `replace`."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from ddpffi import errors
from ddpffi._launch.environment import Placement
from ddpffi._launch.nodes import Failure, Nodes, Rendezvous
from ddpffi._launch.outcome import Ending, find_outcome, find_vanished
from ddpffi._launch.output import say
from ddpffi._launch.reports import Report, ReportFile
from ddpffi._launch.supervisor import Supervisor
from ddpffi._launch.witness import Witness


class Survival:
    """Runs until no node has a rank left, other than those that wait to join.

    `restart(rank, count, joins)` starts a rank again.
    """

    def __init__(
        self,
        job: Rendezvous,
        nodes: Nodes,
        attempt: int,
        placement: Placement,
        supervisor: Supervisor,
        reports: ReportFile,
        witness: Witness | None,
        restart: Callable[[int, int, bool], None],
        describe_end: Callable[[int, int], Failure],
    ) -> None:
        self._job, self._nodes, self._attempt, self._supervisor = job, nodes, attempt, supervisor
        self._report_file, self._witness = reports, witness
        self._restart, self._describe_end = restart, describe_end
        self._size = sum(placement.ranks_per_node)
        self._running = set(placement.ranks)
        # Ranks that run, but have not joined the job yet.
        self._waiting = set(placement.late_ranks or ())
        self._replaced: set[int] = set()
        # The process id that each member reported. A replacement has the same rank, but another id.
        self._members: dict[int, int] = {}
        # Ranks that have noticed a failure and have no new group yet. They are not stuck.
        self._recovering: set[int] = set()
        # Ranks that the job has gone on without.
        self._left_out: set[int] = set()
        # The process ids of newcomers that hung. Each member reports them.
        self._refused: set[int] = set()
        self._has_formed = bool(placement.late_ranks)
        # Ranks that failed while node 0 was out of reach, and may still be replaced.
        self._unreplaced: dict[int, Failure] = {}
        self._reports: list[Report] = []
        self._shared_reports_read = self._shared_exits_read = 0
        # This node's, for the case that it has lost the store.
        self._endings: list[Ending] = []

    @property
    def _has_store(self) -> bool:
        return self._nodes.is_connected

    def run(self, poll_seconds: float) -> Failure | None:
        """Return the attempt's outcome. If it is restartable, all ranks are to start again."""
        while True:
            if not self._has_store and self._nodes.reconnect():
                say("reached node 0 again")
            ended = self._supervisor.collect()
            self._testify(ended)
            self._read_reports()
            # If ranks ended together, a success counts as the last.
            for rank, code in sorted(ended.items(), key=lambda item: item[1] == 0):
                self._note_end(rank, code)
            while self._unreplaced and self._has_store:
                self._replace_or_go_on(*self._unreplaced.popitem())
            with self._using_store():
                if self._has_store:
                    if failure := self._nodes.failure(self._attempt):
                        return failure
                    if not self._is_any_node_busy():
                        return self._conclude()
            if not self._has_store and not self._running - self._waiting:
                failure = find_outcome(self._endings, self._reports)
                if failure and self._witness:
                    self._witness.wait_for_questions()
                return failure and failure._replace(restartable=False)
            time.sleep(poll_seconds)

    def _is_any_node_busy(self) -> bool:
        is_busy = bool(self._running - self._waiting)
        self._nodes.set_busy(is_busy)
        return is_busy or self._nodes.is_any_busy()

    def _shared_endings(self) -> list[Ending]:
        return [
            Ending(rank, pid, failure and Failure(*failure), was_in_job)
            for rank, pid, failure, was_in_job in self._nodes.shared("endings")
        ]

    def _conclude(self) -> Failure | None:
        endings, reports = self._shared_endings(), self._nodes.reports()
        if failure := find_vanished(endings, reports, self._size) or find_outcome(endings, reports):
            self._end_attempt(failure)
        return self._nodes.failure(self._attempt)

    def _end_attempt(self, failure: Failure) -> None:
        # Replacements that never joined the job were of no use, and do not count here.
        may_restart = (
            failure.restartable
            and self._job.on_failure == "replace"
            and self._nodes.count_present() >= self._job.min_nodes
            and self._nodes.count_restart(0) < self._job.max_restarts
        )
        self._nodes.report(self._attempt, failure._replace(restartable=may_restart))

    def _testify(self, ended: Iterable[int]) -> None:
        if self._witness is None:
            return
        for rank in ended:
            self._witness.note_end(rank)
        exits = self._witness.testify()
        # Other launchers repeat this, so that it outlasts this one.
        with self._using_store():
            self._nodes.share("exits", [exits] if exits else [])
            if self._has_store:
                for exits in self._nodes.shared("exits", self._shared_exits_read):
                    self._witness.serve(exits)
                    self._shared_exits_read += 1

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except errors.Error as error:
            self._nodes.disconnect()
            say(f"lost node 0, so no rank can join until it is back: {error}")

    def _read_reports(self) -> None:
        """Act on the new reports of all nodes, or only of this one if the store is lost."""
        reports = self._report_file.read_new()
        with self._using_store():
            self._nodes.share_reports(reports)
            if self._has_store:
                reports = self._nodes.reports(self._shared_reports_read)
                self._shared_reports_read += len(reports)
        self._reports += reports
        for report in reports:
            self._note_report(report)

    def _note_report(self, report: Report) -> None:
        if report.kind in ("timed_out", "lost_peer"):
            self._recovering.add(report.reporter)
        elif report.kind == "member":
            self._has_formed = True
            self._recovering.discard(report.reporter)
            self._left_out.discard(report.reporter)
            if report.reporter in self._running:
                self._members[report.reporter] = report.pid
                if report.reporter in self._waiting & self._replaced and self._has_store:
                    with self._using_store():
                        self._nodes.count_restart()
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
        is_newcomer = rank in self._waiting and self._supervisor.is_part_of(rank, report.pid)
        if is_newcomer and report.kind == "dropped" and report.pid not in self._refused:
            self._refused.add(report.pid)
            say(f"rank {rank} hung while it was joining, so it is stopped")
            self._supervisor.abandon(rank)
            return
        if self._members.get(rank, report.pid) != report.pid:
            return  # The report is about an earlier process with this rank.
        is_news = rank not in self._left_out
        self._left_out.add(rank)
        if is_news and report.kind != "departed" and rank in self._members:
            say(f"the other ranks have left rank {rank} out, so it is stopped")
            self._supervisor.abandon(rank)

    def note_stop(self, failure: Failure) -> None:
        """Tell the other nodes that this launcher was stopped, and that its ranks have ended."""
        self._testify(self._running)
        self._read_reports()
        endings = [
            self._record_end(rank, failure._replace(restartable=True, stop_signal=0))
            for rank in list(self._running)
        ]
        with contextlib.suppress(errors.Error):
            self._nodes.share("endings", endings)

    def _record_end(self, rank: int, failure: Failure | None) -> Ending:
        was_in_job = rank not in self._waiting and rank not in self._left_out
        self._endings.append(Ending(rank, self._members.pop(rank, None), failure, was_in_job))
        self._running.remove(rank)
        self._waiting.discard(rank)
        return self._endings[-1]

    def _note_end(self, rank: int, code: int) -> None:
        failure = self._describe_end(rank, code) if code else None
        ending = self._record_end(rank, failure)
        with self._using_store():
            self._nodes.share("endings", [ending])
        if failure:
            self._replace_or_go_on(rank, failure)

    def _replace_or_go_on(self, rank: int, failure: Failure) -> None:
        limit, reason = self._job.max_restarts, ""
        if self._job.on_failure == "replace":
            with self._using_store():
                if self._has_store:
                    if self._has_lost_all_ranks():
                        return
                    if (count := self._nodes.count_replacement()) <= limit:
                        say(f"{failure.message}; replacement {count} of {limit}")
                        self._restart(rank, count, self._has_formed)
                        self._running.add(rank)
                        self._replaced.add(rank)
                        if self._has_formed:
                            self._waiting.add(rank)
                        return
                    reason = f", as --max-restarts is {limit}"
            if not self._has_store:
                self._unreplaced[rank] = failure
                reason = " until node 0 is back"
        say(f"{failure.message}; going on without it{reason}")

    def _has_lost_all_ranks(self) -> bool:
        if self._has_formed:
            return not self._is_any_node_busy()
        # In a program that does not use ddpffi, one rank's failure makes all the others fail.
        failed = [
            ending for ending in self._shared_endings() if ending.failure and ending.was_in_job
        ]
        if len({ending.rank for ending in failed}) < self._size:
            return False
        assert failed[0].failure is not None
        self._end_attempt(failed[0].failure)
        return True
