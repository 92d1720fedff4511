"""Running a command as this host's ranks, again after a failure if that was asked for."""

import bisect
import contextlib
import itertools
import math
import os
import signal
import socket
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ddpffi import errors
from ddpffi._core.joining import JOIN_VARIABLE
from ddpffi._launch.blame import find_cause
from ddpffi._launch.endpoint import LaunchError, is_loopback
from ddpffi._launch.environment import Placement
from ddpffi._launch.logs import Logs
from ddpffi._launch.nodes import Failure, Nodes, Rendezvous
from ddpffi._launch.numa import Cpus
from ddpffi._launch.output import Output, say
from ddpffi._launch.reports import REPORT_VARIABLE, Report, ReportFile
from ddpffi._launch.signals import Signals, Stopped
from ddpffi._launch.supervisor import CAUSE_SECONDS, Supervisor, describe_exit, raise_file_limit
from ddpffi._launch.survival import Survival
from ddpffi._launch.witness import WITNESS_VARIABLE, Witness
from ddpffi._launch.wording import listing

# Polling also sends this node's heartbeat, so --monitor-interval cannot make it rarer than this.
_MAX_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class LocalRank:
    """The extra environment variables and the CPUs of one of this host's ranks."""

    variables: Mapping[str, str]
    cpus: Cpus | None


@dataclass(frozen=True)
class Job:
    """A command to run as several ranks."""

    command: Sequence[str]
    local_ranks: Sequence[LocalRank]
    rendezvous: Rendezvous
    logs: Logs
    monitor_interval: float
    shutdown_timeout: float
    passed_signals: Sequence[int]

    def run(self) -> int:
        """Run until every rank has succeeded or no restart is left. Return the exit code."""
        raise_file_limit()
        try:
            with Signals(self.passed_signals) as signals:
                run_id = self.rendezvous.run_id or str(uuid.uuid4())
                # Before this node takes a place in the job, since it may fail.
                self._prepare_logs(run_id)
                with Nodes(self.rendezvous, run_id) as nodes:
                    failure = self._run_attempts(nodes, signals)
                    nodes.leave(self.shutdown_timeout)
        except Stopped as stopped:
            failure = stopped.failure
        except LaunchError as error:
            failure = Failure(str(error), 1)
        except errors.Error as error:
            failure = Failure(f"lost node 0 at {self.rendezvous.host}: {error}", 1)
        if failure is None:
            return 0
        say(failure.message)
        return failure.exit_code

    def _prepare_logs(self, run_id: str) -> None:
        job = self.rendezvous
        try:
            self.logs.make_folder(run_id if job.run_id or job.max_nodes == 1 else "none")
        except OSError as error:
            raise LaunchError(f"cannot make a folder for the logs: {error}") from None
        if self.logs.folder and not self.logs.parent:
            say(f"the logs are in {self.logs.folder}")

    def _run_attempts(self, nodes: Nodes, signals: Signals) -> Failure | None:
        max_restarts = self.rendezvous.max_restarts
        attempt = nodes.first_attempt
        failure = None
        lost_output: list[str] = []
        while True:
            start = nodes.begin_attempt(attempt)
            if failure:
                say(f"{failure.message}; restart {start.restart_count} of {max_restarts}")
            placement = Placement(
                master_addr=start.host,
                master_port=start.port,
                launcher_serves_store=True,
                ranks_per_node=start.ranks_per_node,
                node_rank=start.position,
                run_id=nodes.run_id,
                role=start.role,
                restart_count=start.restart_count,
                max_restarts=max_restarts,
                late_ranks=start.late_ranks,
            )
            current = _Attempt(self, nodes, attempt, placement, signals)
            failure = current.run()
            lost_output += current.lost_output
            if failure is None and lost_output:
                return Failure(f"the ranks succeeded, but output was lost: {lost_output[0]}", 1)
            if failure is None or not failure.restartable or attempt == max_restarts:
                return failure
            attempt += 1


class _Attempt:
    """One run of this host's ranks. Each restart is a new attempt."""

    def __init__(
        self, job: Job, nodes: Nodes, number: int, placement: Placement, signals: Signals
    ) -> None:
        self._job = job
        self._signals = signals
        self._nodes = nodes
        self._placement = placement
        self._number = number
        self._poll_seconds = min(job.monitor_interval, _MAX_POLL_SECONDS)
        self._has_peers = job.rendezvous.max_nodes > 1
        self._survives = job.rendezvous.on_failure != "restart"
        # Each rank's environment, output and error, which its replacements take over.
        self._settings: dict[int, tuple[dict[str, str], int, int]] = {}
        self._streams = contextlib.ExitStack()
        self._survival: Survival | None = None
        self._reports = ReportFile()
        # Ranks of one host see each other's exits, and `restart` does not outlive one.
        needs_witness = self._has_peers and self._survives
        self._witness = Witness(is_loopback(job.rendezvous.host)) if needs_witness else None
        self._supervisor = Supervisor()
        self._output = Output(self._send_heartbeat)

    @property
    def lost_output(self) -> list[str]:
        """Why output of the ranks could not be written, if any could not."""
        return self._output.losses

    def run(self) -> Failure | None:
        self._signals.supervisor = self._supervisor
        with self._reports, self._witness or contextlib.nullcontext():
            try:
                with self._output, self._streams, self._supervisor:
                    failure = self._run_ranks()
                return failure if self._survives else self._nodes.end_attempt(self._number)
            except Stopped as stopped:
                if self._has_peers:
                    self._tell_peers(stopped)
                    if self._survival:
                        self._survival.note_stop(self._describe_stop(stopped))
                    self._nodes.leave(self._job.shutdown_timeout)
                raise

    def _run_ranks(self) -> Failure | None:
        try:
            try:
                self._start_all()
                run = self._run_past_failures if self._survives else self._run_until_failure
                failure = run()
            except errors.Error:
                self._nodes.disconnect()
                self._shut_down(signal.SIGTERM)
                raise
            self._shut_down((failure and failure.stop_signal) or signal.SIGTERM)
        except Stopped as stopped:
            self._supervisor.ask_to_stop(stopped.failure.stop_signal)
            # Before waiting, because saving a checkpoint may need the ranks of every node.
            self._tell_peers(stopped)
            self._shut_down(stopped.failure.stop_signal)
            raise
        return failure

    def _run_past_failures(self) -> Failure | None:
        self._survival = Survival(
            self._job.rendezvous,
            self._nodes,
            self._number,
            self._placement,
            self._supervisor,
            self._reports,
            self._witness,
            self._replace,
            self._describe_end,
        )
        return self._survival.run(self._poll_seconds)

    def _tell_peers(self, stopped: Stopped) -> None:
        if self._survives and self._nodes.node_rank != 0:
            return
        with contextlib.suppress(errors.Error):
            self._nodes.report(self._number, self._describe_stop(stopped))

    def _describe_stop(self, stopped: Stopped) -> Failure:
        message = f"the launcher of node {self._nodes.node_rank} {stopped.failure.message}"
        return stopped.failure._replace(message=message)

    def _shut_down(self, number: int) -> None:
        def pause() -> None:
            self._send_heartbeat()
            time.sleep(self._poll_seconds)

        self._supervisor.ask_to_stop(number)
        self._supervisor.wait_for_shutdown(self._job.shutdown_timeout, pause, say)

    def _send_heartbeat(self) -> None:
        try:
            if self._nodes.is_connected:
                self._nodes.failure(self._number)
        except errors.Error:
            self._nodes.disconnect()

    @contextlib.contextmanager
    def _reporting_start_errors(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            self._nodes.report(self._number, Failure(str(error), 1, restartable=False))
        except OSError as error:
            message = f"cannot start {self._job.command[0]}: {error.strerror}"
            self._nodes.report(self._number, Failure(message, 126, restartable=False))

    def _start_all(self) -> None:
        try:
            with self._reporting_start_errors():
                for rank in self._placement.ranks:
                    self._prepare(rank)
                    self._start(rank, bool(self._placement.late_ranks))
                    if self._job.rendezvous.on_failure != "replace":
                        self._streams.close()
        finally:
            self._output.start()

    def _replace(self, rank: int, count: int, joins: bool) -> None:
        self._settings[rank][0]["TORCHELASTIC_RESTART_COUNT"] = str(count)
        with self._reporting_start_errors():
            self._start(rank, joins)

    def _local(self, rank: int) -> LocalRank:
        return self._job.local_ranks[self._placement.ranks.index(rank)]

    def _prepare(self, rank: int) -> None:
        logs, placement, local = self._job.logs, self._placement, self._local(rank)
        environment = {
            **os.environ,
            **placement.environment(rank, local.cpus),
            **local.variables,
            REPORT_VARIABLE: self._reports.setting(rank),
        }
        environment.pop(JOIN_VARIABLE, None)
        environment.pop(WITNESS_VARIABLE, None)
        try:
            if folder := logs.rank_folder(placement, rank):
                folder.mkdir(parents=True)
                environment["TORCHELASTIC_ERROR_FILE"] = str(folder / "error.json")
            stdout, stderr = self._output.open(*(logs.route(placement, rank, fd) for fd in (1, 2)))
        except OSError as error:
            raise LaunchError(f"cannot open the output of rank {rank}: {error}") from None
        self._streams.callback(os.close, stdout)
        self._streams.callback(os.close, stderr)
        if not os.isatty(stdout):  # So that a stopped rank loses nothing that it printed.
            environment.setdefault("PYTHONUNBUFFERED", "1")
        self._settings[rank] = environment, stdout, stderr

    def _start(self, rank: int, joins: bool) -> None:
        environment, stdout, stderr = self._settings[rank]
        if joins:
            environment[JOIN_VARIABLE] = "1"
        if self._witness:
            environment[WITNESS_VARIABLE] = self._witness.setting(rank)
        # A signal between the fork and the supervisor's record of it would not reach the rank.
        with self._signals.deferred():
            self._supervisor.start_command(
                rank, self._job.command, environment, stdout, stderr, self._local(rank).cpus
            )

    def _describe_end(self, rank: int, code: int) -> Failure:
        place = f" on {socket.gethostname()}" if self._has_peers else ""
        route = self._job.logs.route(self._placement, rank, 2)
        log = f" (see {route.file})" if route.file and not route.shown else ""
        message = f"rank {rank}{place} {describe_exit(code)}{log}"
        return Failure(message, code if code > 0 else 128 - code)

    def _describe_cause(self, cause: Report, victim: int, code: int) -> Failure:
        effect = self._describe_end(victim, code)
        if not cause.ranks:
            return effect
        ends = list(itertools.accumulate(self._placement.ranks_per_node))
        names = listing(
            f"rank {rank}" + (f" of node {bisect.bisect(ends, rank)}" if self._has_peers else "")
            for rank in cause.ranks
        )
        fault = "did not arrive in time" if cause.kind == "timed_out" else "left or aborted a group"
        return effect._replace(message=f"{names} {fault}, so {effect.message}")

    def _find_failure(self, failed: dict[int, int], can_wait: bool) -> Failure | None:
        """Return the failure to report, or None while the rank at fault may still end by itself."""
        reports = self._nodes.reports()
        causes = []
        # Exit code 1 comes last: it is what a bystander's uncaught Python exception gives.
        for rank, code in sorted(failed.items(), key=lambda item: item[1] == 1):
            # An exception that nothing catches ends a C++ program with SIGABRT.
            was_killed = code < 0 and code != -signal.SIGABRT
            if was_killed or (cause := find_cause(rank, reports)) is None:
                return self._describe_end(rank, code)
            causes.append((cause, rank, code))
        if can_wait:
            return None
        cause, rank, code = min(
            causes, key=lambda each: (not each[0].ranks, reports.index(each[0]))
        )
        culprit = next((rank for rank in cause.ranks if rank in failed), None)
        if culprit is not None:
            return self._describe_end(culprit, failed[culprit])
        return self._describe_cause(cause, rank, code)

    def _run_until_failure(self) -> Failure | None:
        """Return once this host's ranks have succeeded, or any node has reported a failure."""
        nodes, supervisor = self._nodes, self._supervisor
        failed: dict[int, int] = {}
        give_up_at = math.inf
        while nodes.failure(self._number) is None:
            failed |= {rank: code for rank, code in supervisor.collect().items() if code != 0}
            nodes.share_reports(self._reports.read_new())
            if failed:
                give_up_at = min(give_up_at, time.monotonic() + CAUSE_SECONDS)
                may_hear_more = supervisor.running or self._has_peers
                if failure := self._find_failure(
                    failed, may_hear_more and time.monotonic() < give_up_at
                ):
                    nodes.report(self._number, failure)
                    break
            elif not supervisor.running:
                break
            time.sleep(self._poll_seconds)
        return nodes.failure(self._number)
