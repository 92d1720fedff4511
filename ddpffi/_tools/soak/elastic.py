"""One `ElasticJob` that lives through fault after fault, checked against one process's training."""

import contextlib
import json
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from ddpffi import errors
from ddpffi._launch.supervisor import Supervisor, describe_exit
from ddpffi._tools.simulated_hosts import Host
from ddpffi._tools.soak.plan import HANG_SECONDS, AbandonedError
from ddpffi.elastic import ElasticJob
from ddpffi.process_group import ProcessGroup
from ddpffi.store import TCPStore

PROBLEMS = ("hangs", "crashes", "split jobs", "wrong steps", "ranks left out for nothing")
_SIZE = 5
# With more stopped or partitioned ranks than this, the others would have no majority.
_MAX_VICTIMS = 2
_BATCH = 60
# The last batch of an epoch has too few samples for all ranks.
_SAMPLES = 10 * _BATCH + 2
# A newcomer with a flaw takes this slot, beside the job's five.
_GUEST = _SIZE
_FLAWS = ("hangs", "dies", "is slow", "has another model", "is unreachable")
_NETWORK_FAULTS = ("partition", "reject", "one-way cut")
_LEFT_OUT_EXIT_CODE = 75


class _Flaw:
    """Part of the state, which makes a newcomer misbehave as it loads that."""

    def __init__(self, kind: str, seconds: float) -> None:
        self._kind, self._seconds = kind, seconds

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: object) -> None:
        if self._kind in ("hangs", "dies"):
            os.kill(os.getpid(), signal.SIGSTOP if self._kind == "hangs" else signal.SIGKILL)
        time.sleep(self._seconds if self._kind == "is slow" else 0)
        self._kind = ""


class _Training:
    def __init__(self, width: int = 8) -> None:
        torch.manual_seed(0)
        self.rows = torch.randn(_SAMPLES, 9, dtype=torch.float64)
        self.model = nn.Linear(width, 1, dtype=torch.float64)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 50)

    def take_step(
        self, model: nn.Module, rows: torch.Tensor, group: ProcessGroup | None = None
    ) -> None:
        self.optimizer.zero_grad()
        (model(rows[:, 1:]) - rows[:, :1]).square().mean().backward()
        self.optimizer.step()
        if group:  # A loss here finds the step half applied.
            group.barrier()
        self.schedule.step()

    def digest(self) -> float:
        return float(self.model.weight.detach().sum())


def _is_stopped(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


class StepChecker:
    """Compares the steps that ranks report with each other, and with one process's training."""

    def __init__(self) -> None:
        self.steps = 0
        #: For each step, the sets of process ids that took it together.
        self.memberships: dict[int, list[set[int]]] = defaultdict(list)
        self._oracle, self._digests = _Training(), list[float]()

    def check(self, step: int, members: set[int], digest: float) -> Iterator[tuple[str, str]]:
        """Record a step, and yield each problem as a name in PROBLEMS and a text."""
        while len(self._digests) <= step:
            batches = torch.split(self._oracle.rows, _BATCH)
            self._oracle.take_step(self._oracle.model, batches[len(self._digests) % len(batches)])
            self._digests.append(self._oracle.digest())
        if abs(digest - self._digests[step]) > 1e-9:
            yield "wrong steps", f"step {step} gave {digest}, not {self._digests[step]}"
        if members not in (known := self.memberships[step]):
            if any(not members & other for other in known):
                yield "split jobs", f"{members} and {known} took step {step}"
            known.append(members)
        self.steps = max(self.steps, step + 1)


class ElasticSoak:
    """Keeps five ranks training. The last of `hosts`, if there are any, is the store's."""

    def __init__(self, seed: int, backend: str, timeout: float, hosts: Sequence[Host]) -> None:
        self.faults: Counter[str] = Counter()
        self.problems: list[tuple[str, str]] = []
        self.checker = StepChecker()
        self._random, self._backend, self._timeout = random.Random(seed), backend, timeout
        self._store_host = hosts[-1] if hosts else None
        self._hosts = [hosts[slot % (len(hosts) - 1)] if hosts else None for slot in range(_SIZE)]
        self._pids: dict[int, int] = {}
        self._victims: set[int] = set()
        self._last_errors: dict[int, str] = {}
        self._events: list[str] = []

    def run(self, count: int) -> None:
        """Cause at least `count` faults, unless the job hangs."""
        address = self._store_host.address if self._store_host else "127.0.0.1"
        if self._store_host:
            self._store_host.enter()
        with (
            TCPStore(address, 0, is_master=True) as store,
            tempfile.TemporaryFile("a+b", buffering=0) as log,
            tempfile.TemporaryDirectory() as self._folder,
            Supervisor(grace=0) as self._supervisor,
            contextlib.suppress(AbandonedError),
        ):
            self._place, self._read = (address, store.port), 0
            self._log: BinaryIO = log
            for slot in range(_SIZE):
                self._start(slot, is_initial=True)
            self._await_everyone()
            while self.faults.total() < count:
                self._inject_faults()

    def _start(self, slot: int, is_initial: bool = False) -> None:
        host = self._hosts[slot]
        self._pids[slot] = self._supervisor.start_function(
            slot, self._work, host, slot if is_initial else None
        )
        if not is_initial:
            self._note("join", slot)

    def _work(self, host: Host | None, rank: int | None, flaw: str = "") -> None:
        """Train as a rank. This runs in a forked process."""
        if host:
            host.enter()
        os.environ["DDPFFI_HOST_TIMEOUT"] = str(max(1, 1.5 * self._timeout))
        warnings.simplefilter("ignore", RuntimeWarning)  # A stop that ends in time costs a retry.
        training = _Training(7 if flaw == "has another model" else 8)
        try:
            job = ElasticJob(
                training.model,
                training.optimizer,
                training.schedule,
                _Flaw(flaw, 1.5 * self._timeout),
                checkpoint=self._folder,
                checkpoint_every=5,
                backend=self._backend,
                timeout=self._timeout,
                store=TCPStore(*self._place),
                rank=rank,
                world_size=None if rank is None else _SIZE,
                on_divergence="raise",
            )
            dataset: Any = training.rows
            for rows in job.batches(dataset, _BATCH, epochs=10**6, shuffle=False):
                with job.attempt():
                    members = torch.zeros(job.size, dtype=torch.int64)
                    job.group.all_gather_into_tensor(members, torch.tensor([os.getpid()]))
                    training.take_step(job.model, rows, job.group)
                    line = json.dumps([job.step, members.tolist(), training.digest()])
                    self._log.write(f"{line}\n".encode())
                if job.step % 3 == 0:
                    job.on_one_rank(lambda: time.sleep(0.01))
                else:
                    time.sleep(0.01)
        except errors.MismatchError:
            if flaw != "has another model":
                raise
            os._exit(_LEFT_OUT_EXIT_CODE)
        except (errors.AbortedError, errors.PeerLostError, errors.TimeoutError) as error:
            self._log.write(f"{json.dumps([os.getpid(), str(error)])}\n".encode())
            os._exit(_LEFT_OUT_EXIT_CODE)

    def _note(self, kind: str, *slots: int) -> None:
        self.faults[kind] += 1
        self._events.append(f"{kind} {[self._pids[slot] for slot in slots]}")

    def _inject_faults(self) -> None:
        self._events.clear()
        if self._random.random() < 0.06:
            self._send_bad_newcomer()
            return
        affected: set[int] = set()
        with contextlib.ExitStack() as healing:
            for _ in range(self._random.randint(1, 2)):
                # About as long as a recovery takes, so that a fault may come during one.
                time.sleep(self._random.expovariate(self._random.choice([300, 30])))
                self._cause_fault(affected, healing)
            if self._random.random() < 0.3:
                # Healing may then come before, during or after the others' decision.
                time.sleep(self._random.uniform(0, 2.5 * self._timeout) * self._is_any_silent())
            else:
                self._await_step(lambda members: not members & self._victims)
        self._await_everyone(kills=self._random.random() < 0.5)

    def _send_bad_newcomer(self) -> None:
        flaw = self._random.choice(_FLAWS if self._store_host else _FLAWS[:-1])
        with contextlib.ExitStack() as healing:
            host = self._random.choice(self._hosts)
            if flaw == "is unreachable" and (host := self._store_host):
                host.set_firewall(f"tcp dport != {self._place[1]} drop")
                healing.callback(host.set_firewall)
            pid = self._pids[_GUEST] = self._supervisor.start_function(
                _GUEST, self._work, host, None, flaw
            )
            self._victims.add(pid)
            self._note(f"newcomer that {flaw}", _GUEST)

            def is_over(members: set[int]) -> bool:
                return _GUEST not in self._pids or pid in members or _is_stopped(pid)

            # The members must go on by themselves, and only then is the newcomer ended.
            self._await_step(is_over)
            self._await_step(is_over)
            if _GUEST in self._pids:
                self._supervisor.kill(_GUEST)
        self._await_everyone()

    def _is_any_silent(self) -> bool:
        return any(not event.startswith("kill") for event in self._events)

    def _cause_fault(self, affected: set[int], healing: contextlib.ExitStack) -> None:
        kinds = ["kill", "stop", *(_NETWORK_FAULTS if self._store_host else ())]
        kind = self._random.choices(kinds, [16, 1, 1, 2, 1][: len(kinds)])[0]
        slot = self._random.choice([slot for slot in self._pids if slot not in affected])
        host, slots = self._hosts[slot], {slot}
        if kind in _NETWORK_FAULTS:
            slots = {each for each in range(_SIZE) if self._hosts[each] is host}
        if len(affected | slots) > _MAX_VICTIMS:
            return
        affected |= slots
        self._victims |= {self._pids[each] for each in slots}
        self._note(kind, *slots)
        if kind == "kill":
            self._supervisor.abandon(slot)
        elif kind == "stop":
            os.kill(self._pids[slot], signal.SIGSTOP)
            healing.callback(os.kill, self._pids[slot], signal.SIGCONT)
        elif host and kind == "partition":
            host.unplug()
            healing.callback(host.plug_in)
        elif host:
            refusal = self._random.choice(["reject", "reject with tcp reset"])
            one_way = self._random.choice([("drop", ""), ("", "drop")])
            # The refusals themselves must pass.
            both_ways = f"meta l4proto tcp {refusal}", f"tcp flags & rst == 0 {refusal}"
            host.set_firewall(*(both_ways if kind == "reject" else one_way))
            healing.callback(host.set_firewall)

    def _await_everyone(self, kills: bool = False) -> None:
        def refill() -> None:
            nonlocal kills
            for slot in [slot for slot in range(_SIZE) if slot not in self._pids]:
                self._start(slot)
                if kills and not self._is_any_silent():
                    kills = False
                    time.sleep(self._random.uniform(0, 0.15))
                    victim = self._random.choice(list(self._pids))
                    self._victims.add(self._pids[victim])
                    self._note("kill", victim)
                    self._supervisor.kill(victim)

        def is_whole(members: set[int]) -> bool:
            return len(members) == _SIZE and members == set(self._pids.values())

        # Steps that were under way at the last fault prove nothing.
        for _ in range(3):
            self._await_step(is_whole, refill)
        self._victims.clear()

    def _await_step(
        self, is_right: Callable[[set[int]], bool], meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        deadline = time.monotonic() + HANG_SECONDS + 4 * self._timeout
        self._read_log()
        first = self.checker.steps
        while True:
            self._read_log()
            meanwhile()
            steps = self.checker.steps
            if steps > first and any(map(is_right, self.checker.memberships[steps - 1])):
                return
            if time.monotonic() > deadline:
                self._add_problem("hangs", f"at step {steps}, with {list(self._pids.values())}")
                raise AbandonedError
            time.sleep(0.005)

    def _add_problem(self, problem: str, text: str) -> None:
        self.problems.append((problem, f"{text}, after {', '.join(self._events)}"))

    def _read_log(self) -> None:
        ended = self._supervisor.collect()
        received = os.pread(self._log.fileno(), 1 << 20, self._read)
        *lines, unfinished = received.split(b"\n")
        self._read += len(received) - len(unfinished)
        for record in map(json.loads, lines):
            if len(record) == 2:
                self._last_errors[record[0]] = record[1]
            else:
                for problem in self.checker.check(record[0], set(record[1]), record[2]):
                    self._add_problem(*problem)
        for slot, code in ended.items():
            pid = self._pids.pop(slot)
            message = self._last_errors.pop(pid, "")
            if code not in (_LEFT_OUT_EXIT_CODE, -signal.SIGKILL):
                self._add_problem("crashes", f"process {pid} {describe_exit(code)}")
            elif pid not in self._victims and not message.startswith("joining timed out"):
                self._add_problem("ranks left out for nothing", f"process {pid}: {message}")
