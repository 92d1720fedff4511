"""A program that kills a job's processes once the job has ended or its launcher has died.

Usage: reaper.py LAUNCHER_PID MARK. Standard input takes the lines "started PID", "exited PID ..."
and "end". It imports only the standard library, so that it starts at once.

A process belongs to the job if it is in a rank's session, has MARK, or descends from one that
belongs. The mark finds daemons, which have left both session and parent. It is the name of an
environment variable or of a mapped file.
"""

import contextlib
import os
import select
import signal
import sys
import time
from typing import NamedTuple

_POLL_SECONDS = 0.1
# A process in uninterruptible sleep outlasts even SIGKILL.
_KILL_TIMEOUT_SECONDS = 5.0


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int
    start_time: int


def _read_process(pid: int) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):  # Dead, with no thread left.
        return None
    return _Process(pid, int(fields[1]), int(fields[3]), int(fields[19]))


class JobProcesses:
    """The living processes of a job, none of which is older than the process `reaper`."""

    def __init__(self, mark: str, reaper: int) -> None:
        self._mark = os.fsencode(mark)
        first = _read_process(reaper)
        self._start_time = first.start_time if first else 0
        self._ranks: set[int] = set()
        # Process ids get reused, so a known process is identified by its id and its start time.
        self._known: set[tuple[int, int]] = set()

    def rank_started(self, pid: int) -> None:
        self._ranks.add(pid)

    def ranks_exited(self, pids: list[int]) -> None:
        self.members()  # Records what is left in the ranks' sessions, before their ids are reused.
        self._ranks.difference_update(pids)

    def kill(self) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while (members := self.members()) and time.monotonic() < deadline:
            for pid in members:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    def members(self) -> list[int]:
        found = (_read_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
        recent = [each for each in found if each and each.start_time >= self._start_time]
        members = {each for each in recent if self._belongs(each)}
        pids: set[int] = set()
        while len(pids) < len(members):
            pids = {each.pid for each in members}
            members |= {each for each in recent if each.parent in pids or each.session in pids}
        self._known |= {(each.pid, each.start_time) for each in members}
        return sorted(pids)

    def _belongs(self, process: _Process) -> bool:
        if self._ranks & {process.pid, process.session}:
            return True
        if (process.pid, process.start_time) in self._known:
            return True
        for name in ("environ", "maps"):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/{name}", "rb") as file:
                if self._mark in file.read():
                    return True
        return False


def _follow(job: JobProcesses, launcher: int) -> None:
    # The end of the input is not enough: a fork of the launcher may hold the pipe open.
    unread = b""
    while True:
        if not select.select([0], [], [], _POLL_SECONDS)[0]:
            if os.getppid() != launcher:
                return
            continue
        received = os.read(0, 65536)
        if not received:
            return
        *lines, unread = (unread + received).split(b"\n")
        for line in lines:
            event, *pids = line.split()
            if event == b"end":
                return
            if event == b"started":
                job.rank_started(int(pids[0]))
            else:
                job.ranks_exited(list(map(int, pids)))


def _main(launcher: int, mark: str) -> None:
    # A scheduler may signal every process of the job. The reaper must outlive the rest.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        number = signal.Signals[name]
        signal.signal(number, signal.SIG_IGN)
    job = JobProcesses(mark, os.getpid())
    try:
        _follow(job, launcher)
    finally:
        job.kill()


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2])
