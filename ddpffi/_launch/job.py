"""Running a command as this host's ranks, again after a failure if that was asked for."""

import contextlib
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ddpffi import errors
from ddpffi._launch import bystander
from ddpffi._launch.environment import Placement
from ddpffi._launch.nodes import Failure, LaunchError, Nodes, Rendezvous
from ddpffi._launch.output import Output
from ddpffi._launch.supervisor import CAUSE_SECONDS, Supervisor, describe_exit

# The longest pause between looks at the other nodes, whatever the monitor interval.
_LONGEST_PAUSE_SECONDS = 0.5


class _Stopped(BaseException):
    """The launcher got a signal."""

    def __init__(self, number: int) -> None:
        self.failure = Failure(f"got {signal.Signals(number).name}", 128 + number, False)


@contextlib.contextmanager
def _raising_on_signals() -> Iterator[None]:
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        # A second Ctrl-C cuts the ranks' grace short. Other signals often come twice by accident.
        if len(received) == 1 or (number == signal.SIGINT and received.count(number) == 2):
            raise _Stopped(number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"ddpffi run: {message}\n")
        sys.stderr.flush()


@dataclass(frozen=True)
class Job:
    """A command to run as several ranks."""

    command: Sequence[str]
    rendezvous: Rendezvous
    role: str
    monitor_interval: float
    prefix_output: bool

    def run(self) -> int:
        """Run until every rank has succeeded or no restart is left. Return the exit code."""
        try:
            with _raising_on_signals(), Nodes(self.rendezvous) as nodes:
                failure = self._run_attempts(nodes)
                nodes.leave()
        except _Stopped as stopped:
            failure = stopped.failure
        except LaunchError as error:
            failure = Failure(str(error), 1)
        except errors.Error as error:
            failure = Failure(f"lost node 0 at {self.rendezvous.host}: {error}", 1)
        if failure is None:
            return 0
        _say(failure.message)
        return failure.exit_code

    def _run_attempts(self, nodes: Nodes) -> Failure | None:
        job = self.rendezvous
        run_id = job.run_id or ("none" if job.node_count > 1 else str(uuid.uuid4()))
        attempt = 0
        while True:
            placement = Placement(
                master_addr=job.host,
                master_port=nodes.begin_attempt(attempt),
                launcher_hosts_store=True,
                ranks_per_node=nodes.ranks_per_node,
                node_rank=nodes.node_rank,
                run_id=run_id,
                role=self.role,
                restart_count=attempt,
                max_restarts=job.max_restarts,
            )
            failure = self._run_attempt(nodes, placement)
            if failure is None or not failure.restartable or attempt == job.max_restarts:
                return failure
            attempt += 1
            _say(f"{failure.message}; restart {attempt} of {job.max_restarts}")

    def _run_attempt(self, nodes: Nodes, placement: Placement) -> Failure | None:
        attempt = placement.restart_count
        try:
            with Output(self.prefix_output) as output, Supervisor() as supervisor:
                try:
                    for rank in placement.ranks:
                        self._start(rank, placement, nodes, output, supervisor)
                except OSError as error:
                    message = f"cannot start {self.command[0]}: {error.strerror}"
                    nodes.report(attempt, Failure(message, 126, restartable=False))
                finally:
                    output.start()
                self._watch(nodes, attempt, supervisor)
            return nodes.end_attempt(attempt)
        except _Stopped as stopped:
            if self.rendezvous.node_count == 1:
                raise
            message = f"the launcher of node {nodes.node_rank} {stopped.failure.message}"
            with contextlib.suppress(errors.Error):
                nodes.report(attempt, stopped.failure._replace(message=message))
                nodes.leave()
            raise

    def _start(
        self, rank: int, placement: Placement, nodes: Nodes, output: Output, supervisor: Supervisor
    ) -> None:
        note = bystander.note_address(
            placement.master_addr, nodes.port, placement.restart_count, rank
        )
        environment = {
            **output.environment,
            **os.environ,
            **placement.environment(rank),
            bystander.NOTE_VARIABLE: note,
        }
        stdout, stderr = output.open(rank)
        try:
            supervisor.start_command(rank, self.command, environment, stdout, stderr)
        finally:
            os.close(stdout)
            os.close(stderr)

    def _watch(self, nodes: Nodes, attempt: int, supervisor: Supervisor) -> None:
        """Return once this host's ranks have succeeded, or any node has reported a failure."""
        place = f" on {socket.gethostname()}" if self.rendezvous.node_count > 1 else ""
        effect: Failure | None = None
        give_up_at = 0.0
        while nodes.failure(attempt) is None:
            ended = supervisor.collect()
            # Of ranks that ended together, code 1 is the likeliest to be a mere consequence.
            for rank, code in sorted(ended.items(), key=lambda item: item[1] == 1):
                if code == 0:
                    continue
                message = f"rank {rank}{place} {describe_exit(code)}"
                failure = Failure(message, code if code > 0 else 128 - code)
                if not nodes.is_bystander(attempt, rank):
                    nodes.report(attempt, failure)
                    return
                if effect is None:
                    effect, give_up_at = failure, time.monotonic() + CAUSE_SECONDS
            if effect is None:
                if not supervisor.running:
                    return
            elif time.monotonic() > give_up_at or not (supervisor.running or place):
                nodes.report(attempt, effect)
                return
            time.sleep(min(self.monitor_interval, _LONGEST_PAUSE_SECONDS))
