"""Running a command as this host's ranks, again after a failure if that was asked for."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddpffi import errors
from ddpffi._launch import bystander
from ddpffi._launch.environment import Placement
from ddpffi._launch.logs import Logs
from ddpffi._launch.nodes import Failure, LaunchError, Nodes, Rendezvous
from ddpffi._launch.numa import Cpus
from ddpffi._launch.output import Output, say
from ddpffi._launch.signals import Signals, Stopped
from ddpffi._launch.supervisor import (
    CAUSE_SECONDS,
    GRACE_SECONDS,
    Supervisor,
    describe_exit,
    raise_file_limit,
)

# The longest pause between looks at the other nodes, whatever the monitor interval.
_LONGEST_PAUSE_SECONDS = 0.5


@dataclass(frozen=True)
class LocalRank:
    """What sets one of this host's ranks apart, beyond its place in the job."""

    variables: Mapping[str, str]
    cpus: Cpus | None


@dataclass(frozen=True)
class Job:
    """A command to run as several ranks."""

    command: Sequence[str]
    local_ranks: Sequence[LocalRank]
    rendezvous: Rendezvous
    logs: Logs
    role: str
    monitor_interval: float
    shutdown_timeout: float
    passed_signals: Sequence[int]

    def run(self) -> int:
        """Run until every rank has succeeded or no restart is left. Return the exit code."""
        raise_file_limit()
        try:
            with Signals(self.passed_signals) as signals:
                run_id = self._prepare_logs()
                with Nodes(self.rendezvous) as nodes:
                    failure = self._run_attempts(nodes, signals, run_id)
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

    def _prepare_logs(self) -> str:
        job = self.rendezvous
        run_id = job.run_id or ("none" if job.node_count > 1 else str(uuid.uuid4()))
        try:
            self.logs.make_folder(run_id)
        except OSError as error:
            raise LaunchError(f"cannot make a folder for the logs: {error}") from None
        if self.logs.folder and not self.logs.parent:
            say(f"the logs are in {self.logs.folder}")
        return run_id

    def _run_attempts(self, nodes: Nodes, signals: Signals, run_id: str) -> Failure | None:
        most_restarts = self.rendezvous.max_restarts
        attempt = 0
        while True:
            host, port = nodes.begin_attempt(attempt)
            placement = Placement(
                master_addr=host,
                master_port=port,
                launcher_hosts_store=True,
                ranks_per_node=nodes.ranks_per_node,
                node_rank=nodes.node_rank,
                run_id=run_id,
                role=self.role,
                restart_count=attempt,
                max_restarts=most_restarts,
            )
            failure = _Attempt(self, nodes, placement).run(signals)
            if failure is None or not failure.restartable or attempt == most_restarts:
                return failure
            attempt += 1
            say(f"{failure.message}; restart {attempt} of {most_restarts}")


class _Attempt:
    """One life of this host's ranks."""

    def __init__(self, job: Job, nodes: Nodes, placement: Placement) -> None:
        self._job = job
        self._nodes = nodes
        self._placement = placement
        self._number = placement.restart_count
        self._pause = min(job.monitor_interval, _LONGEST_PAUSE_SECONDS)
        self._has_peers = job.rendezvous.node_count > 1
        self._supervisor = Supervisor(min(GRACE_SECONDS, job.shutdown_timeout))

    def run(self, signals: Signals) -> Failure | None:
        signals.supervisor = self._supervisor
        try:
            with Output() as output, self._supervisor:
                self._run_ranks(output)
            return self._nodes.end_attempt(self._number)
        except Stopped as stopped:
            if self._has_peers:
                self._tell_peers(stopped)
                self._nodes.leave(self._job.shutdown_timeout)
            raise

    def _run_ranks(self, output: Output) -> None:
        try:
            self._start_all(output)
            self._watch()
            failure = self._nodes.failure(self._number)
            if failure and failure.stop_signal:
                self._supervisor.ask_to_stop(failure.stop_signal, self._job.shutdown_timeout)
                self._wait_out_grace()
        except Stopped as stopped:
            self._supervisor.ask_to_stop(stopped.failure.stop_signal, self._job.shutdown_timeout)
            try:
                # At once, since saving may need the ranks of every node.
                self._tell_peers(stopped)
                self._wait_out_grace()
            finally:
                self._supervisor.kill_all()
            raise

    def _tell_peers(self, stopped: Stopped) -> None:
        message = f"the launcher of node {self._nodes.node_rank} {stopped.failure.message}"
        with contextlib.suppress(errors.Error):
            self._nodes.report(self._number, stopped.failure._replace(message=message))

    def _wait_out_grace(self) -> None:
        while self._supervisor.is_in_grace():
            with contextlib.suppress(errors.Error):
                self._nodes.failure(self._number)  # So that this node does not count as lost.
            time.sleep(self._pause)

    def _start_all(self, output: Output) -> None:
        try:
            for rank, local in zip(self._placement.ranks, self._job.local_ranks, strict=True):
                self._start(rank, local, output)
        except LaunchError as error:
            self._nodes.report(self._number, Failure(str(error), 1, restartable=False))
        except OSError as error:
            message = f"cannot start {self._job.command[0]}: {error.strerror}"
            self._nodes.report(self._number, Failure(message, 126, restartable=False))
        finally:
            output.start()

    def _start(self, rank: int, local: LocalRank, output: Output) -> None:
        logs, placement = self._job.logs, self._placement
        note = bystander.note_address(
            self._job.rendezvous.host, self._nodes.port, self._number, rank
        )
        environment = {
            **os.environ,
            **placement.environment(rank, local.cpus),
            **local.variables,
            bystander.NOTE_VARIABLE: note,
        }
        try:
            if folder := logs.rank_folder(placement, rank):
                folder.mkdir(parents=True)
                environment["TORCHELASTIC_ERROR_FILE"] = str(folder / "error.json")
            stdout, stderr = output.open(*(logs.route(placement, rank, fd) for fd in (1, 2)))
        except OSError as error:
            raise LaunchError(f"cannot open the output of rank {rank}: {error}") from None
        try:
            if not os.isatty(stdout):  # So that a stopped rank loses nothing that it printed.
                environment.setdefault("PYTHONUNBUFFERED", "1")
            self._supervisor.start_command(
                rank, self._job.command, environment, stdout, stderr, local.cpus
            )
        finally:
            os.close(stdout)
            os.close(stderr)

    def _describe_end(self, rank: int, code: int) -> Failure:
        place = f" on {socket.gethostname()}" if self._has_peers else ""
        route = self._job.logs.route(self._placement, rank, 2)
        log = f" (see {route.file})" if route.file and not route.shown else ""
        message = f"rank {rank}{place} {describe_exit(code)}{log}"
        return Failure(message, code if code > 0 else 128 - code)

    def _watch(self) -> None:
        """Return once this host's ranks have succeeded, or any node has reported a failure."""
        nodes, supervisor, attempt = self._nodes, self._supervisor, self._number
        effect: Failure | None = None
        give_up_at = 0.0
        while nodes.failure(attempt) is None:
            ended = supervisor.collect()
            # Of ranks that ended together, code 1 is the likeliest to be a mere consequence.
            for rank, code in sorted(ended.items(), key=lambda item: item[1] == 1):
                if code == 0:
                    continue
                failure = self._describe_end(rank, code)
                if not nodes.is_bystander(attempt, rank):
                    nodes.report(attempt, failure)
                    return
                if effect is None:
                    effect, give_up_at = failure, time.monotonic() + CAUSE_SECONDS
            if effect is None:
                if not supervisor.running:
                    return
            elif time.monotonic() > give_up_at or not (supervisor.running or self._has_peers):
                nodes.report(attempt, effect)
                return
            time.sleep(self._pause)
