"""How the launchers of one job find each other, and agree on how each attempt ended.

Node 0 serves a store for the length of the job. A job on one host is the case of a single node.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddpffi import errors
from ddpffi._core.resource import Closing
from ddpffi._launch.endpoint import QUIET_WAIT_SECONDS, Endpoint, LaunchError, key_of, serve_store
from ddpffi._launch.environment import Role
from ddpffi._launch.output import say
from ddpffi._launch.reports import VERSION, Report
from ddpffi._launch.waiting import Stopwatch, wait_until
from ddpffi._launch.wording import listing
from ddpffi.store import TCPStore

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_RECONNECT_PAUSE_SECONDS = 1.0
# Shorter than any heartbeat timeout.
_SECONDS_TO_SHOW_KEY = 5.0


class Failure(NamedTuple):
    """What ended an attempt, and the exit code that the launchers take from it."""

    message: str
    exit_code: int
    restartable: bool = True
    # Set if a launcher was told to stop. The ranks get this signal, and then time to save.
    stop_signal: int = 0


@dataclass(frozen=True)
class Rendezvous:
    """What a launcher was told about its job. Without a `node_rank`, order of arrival decides."""

    host: str
    port: int
    local_addr: str | None
    may_serve: bool
    min_nodes: int
    node_rank: int | None
    local_ranks: int
    role: str
    run_id: str | None
    # The name of the ranks' script, module or executable, without its folder.
    program: str
    max_restarts: int
    join_timeout: float
    heartbeat_timeout: float
    on_failure: str
    # The job starts with `min_nodes` nodes, and may grow to this many.
    max_nodes: int


class Start(NamedTuple):
    """How an attempt starts on this node."""

    #: The address of the store for the attempt's ranks.
    host: str
    port: int
    ranks_per_node: tuple[int, ...]
    #: This node's place among those.
    position: int
    #: This node's ranks, if they are to join an attempt that has started without them.
    late_ranks: range | None
    restart_count: int
    role: Role


def _name_nodes(nodes: Iterable[int]) -> str:
    return listing(f"node {node}" for node in nodes)


class Nodes(Closing):
    """This launcher's link to the others. The constructor returns once all have arrived."""

    def __init__(self, rendezvous: Rendezvous, run_id: str) -> None:
        self._rendezvous = rendezvous
        self._all_nodes = range(rendezvous.max_nodes)
        self._initial_nodes = range(rendezvous.min_nodes)
        self._survives = rendezvous.on_failure != "restart"
        self._name = uuid.uuid4().hex
        self._is_late = False
        self._attempt = 0
        self._is_busy: bool | None = None
        self._rank_store: TCPStore | None = None
        self._last_heartbeat = -_HEARTBEAT_SECONDS
        self._heartbeats: dict[int, tuple[int, float]] = {}
        self._stopwatch = Stopwatch()
        # What `share` has yet to put into the store.
        self._unsent: dict[str, str] = {}
        self._attempt_began = self._next_reconnection = 0.0
        #: False from `disconnect` until `reconnect` succeeds.
        self.is_connected = True
        self._endpoint = Endpoint(rendezvous.host, rendezvous.port, self._name)
        if rendezvous.node_rank == 0:
            self._store, self._is_server = self._endpoint.serve(), True
        else:
            may_serve = rendezvous.node_rank is None and rendezvous.may_serve
            self._store, self._is_server = self._endpoint.find(may_serve, rendezvous.join_timeout)
        try:
            self._store.set_timeout(rendezvous.heartbeat_timeout)
            #: The job's name, which is the `run_id` that node 0 was given.
            self.run_id, self._server = self._agree_on_job(run_id)
            self.node_rank = self._claim_node_rank()
            self._initial_sizes = self._wait_for_nodes()
            #: A node that comes late starts with the attempt that is running.
            self.first_attempt = self._store.add(key_of("attempt"), 0) if self._is_late else 0
        except BaseException:
            self.close()
            raise

    def begin_attempt(self, attempt: int) -> Start:
        """Wait until node 0 has laid out an attempt."""
        job, key = self._rendezvous, key_of(attempt, "rendezvous")
        # A job that survives failures restarts with the nodes that it has by then.
        is_laid_out_anew = self._survives and attempt > 0
        if is_laid_out_anew:
            self._store.set(
                key_of(attempt, "ready", self.node_rank), f"{self._name} {job.local_ranks}"
            )
        if self._is_server:
            self._lay_out(attempt, is_laid_out_anew)
        while not self._store.check([key]):
            self._silent_nodes()  # Sends this node's heartbeat.
            time.sleep(_POLL_SECONDS)
        self._attempt, self._is_busy, self._unsent = attempt, None, {}
        self._attempt_began = time.monotonic()
        named, port, restart_count, names, sizes, roles = json.loads(self._store.get(key))
        is_late = self._name not in names if is_laid_out_anew else self._is_late
        position = names.index(self._name) if self._name in names else self.node_rank
        late_ranks = None
        in_role = [size * (role == job.role) for size, role in zip(sizes, roles, strict=True)]
        role = Role(job.role, sum(in_role[:position]), sum(in_role))
        if is_late:
            stop = sum(sizes) + self._store.add(key_of(attempt, "late ranks"), job.local_ranks)
            late_ranks = range(stop - job.local_ranks, stop)
            counter = key_of(attempt, "late ranks", json.dumps(job.role))
            role_size = role.size + self._store.add(counter, job.local_ranks)
            role = Role(job.role, role_size - job.local_ranks, role_size)
        # Each node may know node 0 by another name.
        host = named or job.host
        if port != self._store.port and not self._is_server:
            # A store lets in the stock clients of a host once that host has shown it the key.
            with contextlib.suppress(errors.Error):
                TCPStore(host, port, timeout=_SECONDS_TO_SHOW_KEY).close()
        return Start(host, port, tuple(sizes), position, late_ranks, restart_count, role)

    def _lay_out(self, attempt: int, is_anew: bool) -> None:
        job = self._rendezvous
        named, port = job.local_addr, self._store.port
        # Stock torch.distributed would read the addresses of dead ranks from a used store.
        if attempt > 0 or named not in (None, job.host):
            named = named or self._endpoint.address_for_other_ports()
            if self._rank_store:
                self._rank_store.close()
            self._rank_store = serve_store(named or job.host, 0)
            port = self._rank_store.port
        restart_count, names, sizes = attempt, list[str](), list(self._initial_sizes)
        present = list(self._initial_nodes)
        if is_anew:
            sizes = []
            while self._missing(f"{attempt}/ready", present := self._present()):
                self._release_node_ranks(self._silent_nodes())
                time.sleep(_POLL_SECONDS)
            for node in present:
                name, size = self._store.get(key_of(attempt, "ready", node)).decode().split()
                names.append(name)
                sizes.append(int(size))
                self._store.set(key_of(attempt, "busy", node), "")
            restart_count = self.count_restart()
            self._store.set(key_of("replacements"), str(restart_count))
        self._store.set(key_of("attempt"), str(attempt))
        roles = [json.loads(self._store.get(key_of("role", node))) for node in present]
        layout = [named, port, restart_count, names, sizes, roles]
        self._store.set(key_of(attempt, "rendezvous"), json.dumps(layout))

    def share(self, topic: str, items: Iterable[object]) -> None:
        """Add to one of the attempt's lists, which all nodes read. The items become JSON.

        While this launcher is not connected they are kept. They may then be added twice.
        """
        if lines := "".join(f"{json.dumps(item)}\n" for item in items):
            self._unsent[topic] = self._unsent.get(topic, "") + lines
        for unsent in list(self._unsent) if self.is_connected else ():
            self._store.append(key_of(self._attempt, unsent), self._unsent[unsent])
            del self._unsent[unsent]

    def shared(self, topic: str, start: int = 0) -> list[Any]:
        """Return what all nodes have added to a list, leaving out the first `start` items."""
        key = key_of(self._attempt, topic)
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return [json.loads(line) for line in lines[start:]]

    def share_reports(self, reports: Iterable[Report]) -> None:
        """Pass on what this node's ranks have reported."""
        # The nodes' clocks differ, but they all begin an attempt at about the same moment.
        began = self._attempt_began
        self.share("reports", (each._replace(read_at=each.read_at - began) for each in reports))

    def reports(self, start: int = 0) -> list[Report]:
        """Return what the ranks of all nodes have reported, leaving out the first `start`."""
        shared = self.shared("reports", start)
        return [Report(self._attempt_began + seconds, *rest) for seconds, *rest in shared]

    def disconnect(self) -> None:
        """Record that a call has failed, so that others do not wait for node 0 in vain."""
        self.is_connected = False

    def reconnect(self) -> bool:
        """Try to get back into the job, unless that was tried just now. Return if it worked."""
        if time.monotonic() < self._next_reconnection:
            return False
        if store := self._endpoint.reconnect(self._server):
            self._store.close()
            self._store = store
            with contextlib.suppress(errors.Error):
                self._keep_node_rank()
                store.set_timeout(self._rendezvous.heartbeat_timeout)
                self.is_connected = True
        self._next_reconnection = time.monotonic() + _RECONNECT_PAUSE_SECONDS
        return self.is_connected

    def report(self, attempt: int, failure: Failure) -> None:
        """Tell all nodes of a failure, unless an earlier one is known."""
        self._store.compare_set(key_of(attempt, "failure"), "", json.dumps(failure))

    def failure(self, attempt: int) -> Failure | None:
        """Return the attempt's first failure, if any. This also sends a heartbeat."""
        if silent := self._silent_nodes():
            seconds = self._rendezvous.heartbeat_timeout
            message = f"{_name_nodes(silent)} has been silent for {seconds:g} s"
            if self._survives:
                say(f"{message}; going on without it")
                self._release_node_ranks(silent)
            else:
                self.report(attempt, Failure(message, 1, restartable=False))
        key = key_of(attempt, "failure")
        return Failure(*json.loads(self._store.get(key))) if self._store.check([key]) else None

    def end_attempt(self, attempt: int) -> Failure | None:
        """Wait until every node's ranks have ended, and return the first failure, if any."""
        self._store.set(key_of(attempt, "ended", self.node_rank), "")
        keys = [key_of(attempt, "ended", node) for node in self._all_nodes]
        while True:
            all_ended = self._store.check(keys)
            failure = self.failure(attempt)
            if all_ended or (failure and not failure.restartable):
                return failure
            if failure and self._silent_nodes():
                return failure._replace(restartable=False)
            time.sleep(_POLL_SECONDS)

    def count_replacement(self) -> int:
        """Count one more replaced rank, and return the job's total."""
        return self._store.add(key_of("replacements"), 1)

    def count_restart(self, count: int = 1) -> int:
        """Count a restart, or a replacement that has joined the job, and return the job's total."""
        return self._store.add(key_of("restarts"), count)

    def count_present(self) -> int:
        """Return how many nodes are in the job now."""
        return len(self._present())

    def set_busy(self, is_busy: bool) -> None:
        """Say whether this node has ranks that the job's end must wait for."""
        if is_busy != self._is_busy:
            self._is_busy = is_busy
            if is_busy:
                self._store.set(key_of(self._attempt, "busy", self.node_rank), "")
            else:
                self._store.delete_key(key_of(self._attempt, "busy", self.node_rank))

    def is_any_busy(self) -> bool:
        """Return whether any node has ranks that the job's end must wait for."""
        return any(
            self._store.check([key_of(self._attempt, "busy", node)]) for node in self._all_nodes
        )

    def leave(self, grace: float) -> None:
        """Leave the job. Node 0 keeps its store until the others leave, for `grace` or more."""
        if not self.is_connected:
            return
        with contextlib.suppress(errors.Error):
            self._store.add(key_of("left", self.node_rank), 1)
            if self._survives and not self._is_server:
                self._release_node_ranks([self.node_rank])
            if self._is_server:
                seconds = grace + self._rendezvous.heartbeat_timeout
                wait_until(self._have_all_left, seconds, _POLL_SECONDS)

    def _have_all_left(self) -> bool:
        return set(self._missing("left", self._present())) <= set(self._silent_nodes())

    def close(self) -> None:
        if self._rank_store:
            self._rank_store.close()
        self._store.close()

    def _agree_on_job(self, run_id: str) -> tuple[str, str]:
        """Return the job's name, and that of node 0's launcher."""
        job = self._rendezvous
        slurm_job = None if job.run_id else os.environ.get("SLURM_JOB_ID")
        mine = {
            "the version of ddpffi's launcher protocol": VERSION,
            "--rdzv-id": job.run_id,
            "--nnodes": ":".join(map(str, sorted({job.min_nodes, job.max_nodes}))),
            "--max-restarts": job.max_restarts,
            "--on-failure": job.on_failure,
            "SLURM_JOB_ID, which names a job that has no --rdzv-id,": slurm_job,
            "the program, which names a job that has no --rdzv-id,": (
                None if job.run_id or slurm_job else job.program
            ),
        }
        if self._is_server:
            self._store.set(
                key_of("settings"), json.dumps(mine | {"name": run_id, "server": self._name})
            )
        theirs = json.loads(self._store.get(key_of("settings")))
        for name, value in mine.items():
            if theirs.get(name) != value:
                raise LaunchError(
                    f"{name} is {value} here, but {theirs.get(name)} in the job at "
                    f"{job.host}:{job.port}"
                )
        return theirs["name"], theirs["server"]

    def _claim_node_rank(self) -> int:
        job = self._rendezvous
        wanted = 0 if self._is_server else job.node_rank
        for node in self._all_nodes[1:] if wanted is None else [wanted]:
            if self._claim(node):
                self._store.set(key_of("role", node), json.dumps(job.role))
                if node in self._initial_nodes and not self._store.check([key_of("ranks", node)]):
                    self._store.set(key_of(0, "busy", node), "")
                    self._store.set(key_of("ranks", node), str(job.local_ranks))
                else:
                    self._store.delete_key(key_of("left", node))
                    self._is_late = True
                return node
        taken = "all its nodes" if wanted is None else f"a node {wanted}"
        raise LaunchError(f"the job at {job.host}:{job.port} already has {taken}")

    def _claim(self, node: int) -> bool:
        holder = self._store.compare_set(key_of("claimed", node), "", self._name)
        return holder == self._name.encode()

    def _keep_node_rank(self) -> None:
        """Take this node's number back, in case node 0 has freed it during a silence."""
        if not self._claim(self.node_rank):
            raise errors.AbortedError(f"another launcher has become node {self.node_rank}")
        self._is_busy = None

    def _wait_for_nodes(self) -> tuple[int, ...]:
        seconds = self._rendezvous.join_timeout
        quiet = min(seconds, QUIET_WAIT_SECONDS)

        def have_arrived() -> bool:
            return not self._missing("ranks", self._initial_nodes)

        is_late = not wait_until(have_arrived, quiet, _POLL_SECONDS)
        if is_late and self._is_server and (reason := self._endpoint.why_unreachable()):
            say(f"waiting for the other nodes, but {reason}")
        if not wait_until(have_arrived, seconds - quiet, _POLL_SECONDS):
            late = _name_nodes(self._missing("ranks", self._initial_nodes))
            # A comparison that fails reads the server's note of the last client that it refused.
            refusal = self._store.compare_set("ddpffi-store/refusal", "?", "?").decode()
            cause = "" if refusal == "?" else f". The store has refused {refusal}"
            raise LaunchError(f"{late} did not arrive within {seconds:g} s{cause}")
        return tuple(int(self._store.get(key_of("ranks", node))) for node in self._initial_nodes)

    def _missing(self, step: str, nodes: Iterable[int]) -> list[int]:
        return [node for node in nodes if not self._store.check([key_of(step, node)])]

    def _present(self) -> list[int]:
        return [node for node in self._all_nodes if self._store.check([key_of("claimed", node)])]

    def _release_node_ranks(self, nodes: Iterable[int]) -> None:
        """Free the numbers of these nodes for launchers that come later."""
        for node in nodes:
            self._heartbeats.pop(node, None)
            self._store.delete_key(key_of(self._attempt, "busy", node))
            self._store.delete_key(key_of("claimed", node))

    def _silent_nodes(self) -> list[int]:
        # Only node 0 checks heartbeats. The others notice its loss when a store call fails.
        now = self._stopwatch.read()
        if now - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            if not self._is_server:
                if self._survives:
                    self._keep_node_rank()
                self._store.add(key_of("beats", self.node_rank), 1)
            known, self._heartbeats = self._heartbeats, {}
            for node in self._present()[1:] if self._is_server else ():
                count = self._store.add(key_of("beats", node), 0)
                is_new = node not in known or known[node][0] != count
                self._heartbeats[node] = (count, now) if is_new else known[node]
        limit = self._last_heartbeat - self._rendezvous.heartbeat_timeout
        return [node for node, (_, heard) in self._heartbeats.items() if heard < limit]
