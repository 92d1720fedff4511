"""Watching the ranks of this host, and leaving nothing of them behind."""

import contextlib
import ctypes
import mmap
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

GRACE_SECONDS = 5.0
"""How long a rank has between SIGTERM and SIGKILL."""

CAUSE_SECONDS = 5.0
"""How long to look for the cause after a rank failed only because it had lost a peer."""

_PR_SET_PDEATHSIG = 1
# Looked up now, because a child between fork and exec must not enter the dynamic loader.
_prctl = ctypes.CDLL(None).prctl
_marks: list[mmap.mmap] = []


def become_rank(launcher: int) -> None:
    """Give this process a session of its own, and have the kernel kill it with `launcher`."""
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        os.kill(os.getpid(), signal.SIGKILL)


def mark_forks(mark: str) -> None:
    """Let the reaper know this process's forks, in which /proc shows no variable set later."""
    with contextlib.suppress(OSError), open(os.memfd_create(mark), "r+b") as file:
        file.truncate(1)
        _marks.append(mmap.mmap(file.fileno(), 1))


def describe_exit(code: int) -> str:
    """Say how a process ended, given its exit code or minus the signal that killed it."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


class Supervisor:
    """Tracks child processes. When its `with` block ends, so have they and their descendants."""

    def __init__(self) -> None:
        self.mark = f"DDPFFI_JOB_{secrets.token_hex(8).upper()}"
        """A variable that each rank must have in its environment."""
        self._running: dict[int, tuple[int, Callable[[], int | None]]] = {}
        program = Path(__file__).with_name("reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", program, str(os.getpid()), self.mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def running(self) -> bool:
        """Whether some rank has yet to be returned by `collect`."""
        return bool(self._running)

    def add(self, rank: int, pid: int, poll: Callable[[], int | None]) -> None:
        """Track a child. `poll` returns its exit code, or None while it runs."""
        self._running[rank] = pid, poll
        self._tell_reaper(f"started {pid}")

    def collect(self) -> dict[int, int]:
        """Return the exit codes of the ranks that have ended since the last call."""
        ended = {}
        for rank, (pid, poll) in list(self._running.items()):
            if (code := poll()) is not None:
                ended[rank] = code
                del self._running[rank]
                self._tell_reaper(f"exited {pid}")
        return ended

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stop(signal.SIGTERM)
        finally:
            self._stop(signal.SIGKILL)
            self._tell_reaper("end")
            self._reaper.communicate()

    def _stop(self, number: signal.Signals) -> None:
        self.collect()
        for pid, _ in self._running.values():
            with contextlib.suppress(OSError):
                # A rank that is still starting has no process group of its own.
                send = os.killpg if os.getpgid(pid) == pid else os.kill
                send(pid, number)
                send(pid, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(0.01)
            self.collect()

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
