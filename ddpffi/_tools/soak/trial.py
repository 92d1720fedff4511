"""Running one trial and judging it."""

import contextlib
import errno
import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any

from ddpffi import errors
from ddpffi._launch.environment import reserve_port
from ddpffi._launch.supervisor import Supervisor, describe_exit
from ddpffi._tools.simulated_hosts import Host
from ddpffi._tools.soak.plan import HANG_SECONDS, AbandonedError, Trial
from ddpffi._tools.soak.rank import Ending, Place, run_rank
from ddpffi._tools.soak.workload import WrongResultError
from ddpffi.store import TCPStore

PROBLEMS = ("hangs", "crashes", "wrong results", "wrong errors", "leftovers")
DELAYS = {
    "kill": "kill to PeerLostError",
    "interrupt": "Ctrl-C to KeyboardInterrupt",
    "peers": "Ctrl-C to the peers' error",
    "starve": "losing its descriptors to an error, on any rank",
    "timeout": "fault to TimeoutError, less the timeout",
}
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "interrupt": signal.SIGINT}


@dataclass
class Verdict:
    """What went wrong, as pairs of a name in PROBLEMS and a text, and how long errors took."""

    problems: list[tuple[str, str]] = field(default_factory=list)
    delays: list[tuple[str, float]] = field(default_factory=list)
    steps: int = 0


class _Rank:
    def __init__(self, trial: Trial, number: int, place: Place, supervisor: Supervisor) -> None:
        self.number = number
        self.ending: Ending | None = None
        self._timeout = HANG_SECONDS + (trial.timeout if trial.timeout < HANG_SECONDS else 0)
        self._supervisor = supervisor
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.pid = supervisor.start_function(number, run_rank, trial, number, place, theirs)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(message)

    def receive(self, awaited: str) -> Any:
        if not self._pipe.poll(self._timeout):
            raise AbandonedError("hangs", f"rank {self.number} hung before {awaited}")
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            self.expect_exit(None)
        if isinstance(message, Ending):
            self.ending = message
        return message

    def receive_ending(self) -> Ending:
        while self.ending is None:
            self.receive("it raised")
        return self.ending

    def expect_exit(self, code: int | None) -> None:
        found = self._supervisor.wait(self.number, self._timeout)
        if found is None:
            raise AbandonedError("hangs", f"rank {self.number} did not exit")
        if found != code:
            raise AbandonedError("crashes", f"rank {self.number} {describe_exit(found)}")

    def end(self) -> bool:
        """Kill the rank, and return whether it left processes behind."""
        self._supervisor.kill(self.number)
        self._pipe.close()
        try:
            os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True


def run_trial(trial: Trial, hosts: list[Host]) -> Verdict:
    """Fork the ranks, cause the fault, and check what follows."""
    verdict = Verdict()
    ranks: list[_Rank] = []
    address = "127.0.0.1"
    if hosts:
        hosts[trial.topology[0]].enter()
        address = hosts[trial.topology[0]].address
    with (
        tempfile.TemporaryDirectory(prefix="ddpffi-soak-") as folder,
        TCPStore(address, 0, is_master=True) as store,
        reserve_port() as port,
        Supervisor() as supervisor,
    ):
        try:
            place = Place(folder, store.port, port, hosts, address)
            ranks.extend(_Rank(trial, number, place, supervisor) for number in range(trial.size))
            _inject_and_check(trial, ranks, verdict)
        except AbandonedError as problem:
            verdict.problems.append((problem.args[0], problem.args[1]))
        finally:
            left = [f"a child of rank {rank.number}" for rank in ranks if rank.end()]
        verdict.problems += [("leftovers", each) for each in left + os.listdir(folder)]
    return verdict


def _inject_and_check(trial: Trial, ranks: list[_Rank], verdict: Verdict) -> None:
    victim = ranks[trial.victim]
    others = [rank for rank in ranks if rank is not victim]
    for rank in ranks:
        rank.receive("it started")
    for rank in ranks:
        rank.send("go")
    victim.receive("the rendezvous")
    if not trial.during_rendezvous:
        for rank in ranks:
            rank.receive("the fault")
    time.sleep(trial.delay)
    fault_time = time.monotonic()
    if trial.fault == "starve":
        victim.send("starve")
    else:
        os.kill(victim.pid, _SIGNALS[trial.fault])

    for rank in others if trial.fault in ("kill", "stop") else ranks:
        check_ending(trial, rank.number, rank.receive_ending(), fault_time, verdict)
    if trial.fault == "stop":
        os.kill(victim.pid, signal.SIGCONT)
        # The victim may not be in the subgroup that failed, and then ends by its own timeout.
        ending = victim.receive_ending()
        if not issubclass(ending.kind, errors.Error):
            check_ending(trial, victim.number, ending, fault_time, verdict)

    living = others if trial.fault == "kill" else ranks
    for rank in living:
        rank.send([survivor.number for survivor in others])
    for rank in living:
        wrong = rank.receive("it had closed its groups and formed a new one")
        verdict.problems += [("wrong results", f"rank {rank.number}: {each}") for each in wrong]
    for rank in ranks:
        rank.expect_exit(0 if rank in living else -signal.SIGKILL)


def check_ending(
    trial: Trial, rank: int, ending: Ending, fault_time: float, verdict: Verdict
) -> None:
    """Add to `verdict` the delay of a rank's error, or a problem if the error is the wrong one."""
    verdict.steps = max(verdict.steps, ending.steps)
    delay = ending.when - fault_time
    names_victim = ending.ranks == (trial.victim,)
    if ending.kind is errors.TimeoutError:
        # The error may also name ranks that wait for the victim. A victim that dies before it has
        # connected can only be noticed by a timeout.
        right = trial.victim in ending.ranks and (trial.fault == "stop" or trial.during_rendezvous)
        measure, delay = "timeout", max(0.0, delay - trial.timeout)
    elif trial.fault == "interrupt" and rank == trial.victim:
        right, measure = ending.kind is KeyboardInterrupt, "interrupt"
    elif trial.fault == "starve" and rank == trial.victim:
        right, measure = ending.errno == errno.EMFILE, "starve"
    elif trial.fault in ("interrupt", "starve"):
        right = names_victim and ending.kind in (errors.AbortedError, errors.PeerLostError)
        measure = "peers" if trial.fault == "interrupt" else "starve"
    else:
        right = names_victim and ending.kind is errors.PeerLostError and trial.fault == "kill"
        measure = "kill"
    if right and ending.when >= fault_time:
        verdict.delays.append((measure, delay))
        return
    problem = "wrong results" if ending.kind is WrongResultError else "wrong errors"
    text = f"rank {rank} raised {ending.kind.__name__} for ranks {ending.ranks}: {ending.message}"
    verdict.problems.append((problem, f"{text} ({ending.when - fault_time:+.3f} s)"))
