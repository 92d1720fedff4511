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
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

GRACE_SECONDS = 5.0
"""How long a rank has between SIGTERM and SIGKILL, after another has failed."""

CAUSE_SECONDS = 5.0
"""How long to look for the cause after a rank failed only because it had lost a peer."""

_POLL_SECONDS = 0.005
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


def wait_until(condition: Callable[[], bool], seconds: float, pause: float = _POLL_SECONDS) -> bool:
    """Return whether `condition` came to hold within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True


def _has_members(group: int) -> bool:
    """Return whether anything is left of the process group of a rank that has been collected."""
    # A launcher that is a container's first process inherits orphans, and must reap them.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-group, os.WNOHANG)
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """Starts ranks. When its `with` block ends, so have they and their descendants.

    The kernel kills a rank when the thread that started it ends.
    """

    def __init__(self, grace: float = GRACE_SECONDS) -> None:
        self._grace = grace
        self._kill_at: float | None = None
        self._mark = f"DDPFFI_JOB_{secrets.token_hex(8).upper()}"
        # Each rank's process id, and a function that returns its exit code once it has one.
        self._running: dict[int, tuple[int, Callable[[], int | None]]] = {}
        self._ended: dict[int, int] = {}
        # The process groups that were asked to stop. The grace period lasts until they are empty,
        # because a wrapper script may end before its program has saved.
        self._stopping: list[int] = []
        program = Path(__file__).with_name("reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", program, str(os.getpid()), self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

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

    def signal_ranks(self, number: int) -> None:
        """Send a signal to the ranks, and not to their children, which may not expect it."""
        for pid, _ in list(self._running.values()):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def ask_to_stop(self, number: int, grace: float) -> None:
        """Signal the ranks and their children, and start the grace period, unless it has begun."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace
            self._signal_groups(number)
            self._stopping = [pid for pid, _ in self._running.values()]

    def is_in_grace(self) -> bool:
        """Return whether a process that was asked to stop still runs, and has time left."""
        is_alive = bool(self._poll()) or any(map(_has_members, self._stopping))
        return is_alive and time.monotonic() < (self._kill_at or 0)

    def kill_all(self) -> None:
        """Kill the ranks that still run."""
        self._kill_at = 0.0
        self._signal_groups(signal.SIGKILL)
        wait_until(lambda: not self._poll(), GRACE_SECONDS)

    def __exit__(self, *exception: object) -> None:
        try:
            self.ask_to_stop(signal.SIGTERM, self._grace)
            wait_until(lambda: not self.is_in_grace(), math.inf)
        finally:
            self.kill_all()
            self._tell_reaper("end")
            self._reaper.communicate()

    def _add(self, rank: int, pid: int, poll: Callable[[], int | None]) -> None:
        self._ended.pop(rank, None)
        self._running[rank] = pid, poll
        self._tell_reaper(f"started {pid}")

    def _poll(self) -> Collection[int]:
        """Record the ranks that have ended, and return the others."""
        for rank, (pid, poll) in list(self._running.items()):
            if (code := poll()) is not None:
                self._ended[rank] = code
                del self._running[rank]
                self._tell_reaper(f"exited {pid}")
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
