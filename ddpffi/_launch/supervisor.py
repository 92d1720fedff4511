"""Starting this host's ranks, collecting their exit codes, and killing all that they started."""

import contextlib
import ctypes
import functools
import math
import mmap
import multiprocessing
import os
import resource
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ddpffi._launch.reaper import JobProcesses
from ddpffi._launch.waiting import Stopwatch, wait_until
from ddpffi._launch.wording import listing

SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
SHUTDOWN_SECONDS = 30
"""How long a job's processes have to end by default, as under torchrun."""

CAUSE_SECONDS = 5.0
"""How long to look for the cause after a rank failed only because it had lost a peer."""

_GRACE_SECONDS = 5.0
# Most children that outlive their rank are about to exit, and deserve no mention.
_QUIET_SECONDS = 3.0
_PR_SET_PDEATHSIG = 1
# Some containers allow a billion open files, and some programs loop over every possible descriptor.
_MAX_OPEN_FILES = 1 << 20
# Looked up now, because a child between fork and exec must not enter the dynamic loader.
_prctl = ctypes.CDLL(None).prctl
_marks: list[mmap.mmap] = []


def raise_file_limit() -> None:
    """Allow as many open files as the hard limit does: each group takes some for each peer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def become_rank(launcher: int, cpus: Collection[int] | None = None) -> None:
    """Give this process a session of its own, and have the kernel kill it with `launcher`."""
    os.setsid()
    if cpus:
        os.sched_setaffinity(0, cpus)
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        os.kill(os.getpid(), signal.SIGKILL)


def _run_function(launcher: int, mark: str, function: Callable[..., object], *args: object) -> None:
    become_rank(launcher)
    raise_file_limit()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ[mark] = "1"
    # /proc does not show a variable that was set after exec. So that the reaper can still find
    # this process's forks, map a file that is named after the mark.
    with contextlib.suppress(OSError), open(os.memfd_create(mark), "r+b") as file:
        file.truncate(1)
        _marks.append(mmap.mmap(file.fileno(), 1))
    function(*args)


def describe_exit(code: int) -> str:
    """Say how a process ended, given its exit code or minus the signal that killed it."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def _describe_processes(pids: Iterable[int]) -> str:
    def describe(pid: int) -> str:
        with contextlib.suppress(OSError):
            name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
            return f"process {pid} ({name if name.isprintable() else ascii(name)})"
        return f"process {pid}"

    return listing(map(describe, pids))


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """Starts ranks. When its `with` block ends, so have they and their descendants.

    Ranks that still run then get SIGTERM, and are killed after `grace` seconds. A caller that would
    lose work by that first calls `ask_to_stop` and `wait_for_shutdown`.

    The kernel kills a rank when the thread that started it ends.
    """

    def __init__(self, grace: float = _GRACE_SECONDS) -> None:
        self._grace = grace
        # Runs from when the ranks were asked to stop.
        self._shutdown: Stopwatch | None = None
        self._mark = f"DDPFFI_JOB_{secrets.token_hex(8).upper()}"
        # Each rank's process id, and a function that returns its exit code once it has one.
        self._running: dict[int, tuple[int, Callable[[], int | None]]] = {}
        self._ended: dict[int, int] = {}
        program = Path(__file__).with_name("reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", program, str(os.getpid()), self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._processes = JobProcesses(self._mark, self._reaper.pid)

    @property
    def running(self) -> bool:
        """Whether some rank has yet to be returned by `collect`."""
        return bool(self._running or self._ended)

    def start_command(
        self,
        rank: int,
        command: Sequence[str],
        env: Mapping[str, str],
        stdout: int,
        stderr: int,
        cpus: Collection[int] | None = None,
    ) -> None:
        """Run a program as a rank."""
        process = subprocess.Popen(
            command,
            env={**env, self._mark: "1"},
            stdout=stdout,
            stderr=stderr,
            preexec_fn=functools.partial(become_rank, os.getpid(), cpus),
        )
        self._add(rank, process.pid, process.poll)

    def start_function(
        self, rank: int, function: Callable[..., object], *args: object, method: str = "fork"
    ) -> int:
        """Call a function as a rank, by a start method of multiprocessing. Return its pid."""
        context: Any = multiprocessing.get_context(method)
        process = context.Process(
            target=_run_function,
            args=(os.getpid(), self._mark, function, *args),
            name=f"rank-{rank}",
        )
        process.start()
        self._add(rank, process.pid, lambda: process.exitcode)
        return int(process.pid)

    def collect(self) -> dict[int, int]:
        """Return the exit codes of the ranks that have ended since the last call."""
        self._poll()
        ended, self._ended = self._ended, {}
        return ended

    def wait(self, rank: int, seconds: float) -> int | None:
        """Return the exit code of an uncollected rank, or None if it outlasts `seconds`."""
        wait_until(lambda: rank not in self._poll(), seconds)
        return self._ended.get(rank)

    def kill(self, rank: int) -> int:
        """Kill an uncollected rank, unless it has ended. Return its exit code."""
        if self.wait(rank, 0) is None:
            os.kill(self._running[rank][0], signal.SIGKILL)
            self.wait(rank, math.inf)
        return self._ended[rank]

    def abandon(self, rank: int) -> None:
        """Kill a rank and its children, if it runs. `collect` will return it."""
        if rank in self._running:
            with contextlib.suppress(OSError):
                os.killpg(self._running[rank][0], signal.SIGKILL)

    def is_part_of(self, rank: int, pid: int) -> bool:
        """Return whether a process is the one that runs as `rank` now, or one of its children."""
        with contextlib.suppress(OSError, KeyError):
            return os.getsid(pid) == self._running[rank][0]
        return False

    def signal_ranks(self, number: int) -> None:
        """Send a signal to the ranks, and not to their children, which may not expect it."""
        for pid, _ in list(self._running.values()):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def ask_to_stop(self, number: int) -> None:
        """Signal the running ranks and their children, unless that has been done.

        The children of a rank that has exited get no signal: they may be finishing its work.
        """
        if self._shutdown is None:
            self._shutdown = Stopwatch()
            self._signal_groups(number)

    def wait_for_shutdown(
        self, timeout: float, pause: Callable[[], object], tell: Callable[[str], object]
    ) -> None:
        """Wait until all the job's processes have ended, or `timeout` after `ask_to_stop`.

        `pause` is called between looks. `tell` is told of processes that take long or are left.
        """
        assert self._shutdown is not None
        has_told = False
        while left := [pid for pid, _ in self._poll().values()] or self._processes.members():
            waited = self._shutdown.read()
            if waited >= timeout:
                names = _describe_processes(self._processes.members() or left)
                tell(f"killing {names}, still running after the shutdown timeout of {timeout:g} s")
                return
            if waited >= _QUIET_SECONDS and not self._running and not has_told:
                has_told = True
                names = _describe_processes(left)
                tell(f"the ranks have ended; waiting up to {timeout:g} s in all for {names}")
            pause()

    def kill_all(self) -> None:
        """Kill the ranks that still run."""
        self._signal_groups(signal.SIGKILL)
        wait_until(lambda: not self._poll(), _GRACE_SECONDS)

    def __exit__(self, *exception: object) -> None:
        try:
            if self._shutdown is None:
                self.ask_to_stop(signal.SIGTERM)
                wait_until(lambda: not self._poll(), self._grace)
        finally:
            self.kill_all()
            self._tell_reaper("end")
            self._reaper.communicate()

    def _add(self, rank: int, pid: int, poll: Callable[[], int | None]) -> None:
        self._ended.pop(rank, None)
        self._running[rank] = pid, poll
        self._processes.rank_started(pid)
        self._tell_reaper(f"started {pid}")

    def _poll(self) -> Mapping[int, tuple[int, object]]:
        """Record the ranks that have ended, and return the others."""
        exited = []
        for rank, (pid, poll) in list(self._running.items()):
            if (code := poll()) is not None:
                self._ended[rank] = code
                del self._running[rank]
                exited.append(pid)
        if exited:
            self._tell_reaper(f"exited {' '.join(map(str, exited))}")
            self._processes.ranks_exited(exited)
        return self._running

    def _signal_groups(self, number: int) -> None:
        self._poll()
        for pid, _ in self._running.values():
            with contextlib.suppress(OSError):
                # A rank that is still starting has no process group of its own.
                send = os.killpg if os.getpgid(pid) == pid else os.kill
                send(pid, number)
                send(pid, signal.SIGCONT)

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
