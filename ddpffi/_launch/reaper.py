"""A program that kills a job's processes once the job has ended or its launcher has died.

Usage: reaper.py LAUNCHER_PID MARK. Standard input takes the lines "started PID", "exited PID" and
"end". It imports only the standard library, so that it starts at once.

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


class _Job:
    def __init__(self, mark: str) -> None:
        self._mark = os.fsencode(mark)
        myself = _read_process(os.getpid())
        self._start_time = myself.start_time if myself else 0
        self._ranks: set[int] = set()
        # Process ids get reused, so a known process is identified by its id and its start time.
        self._known: set[tuple[int, int]] = set()

    def rank_started(self, pid: int) -> None:
        self._ranks.add(pid)

    def rank_exited(self, pid: int) -> None:
        self._members()  # Records what is left in the rank's session, before its id is reused.
        self._ranks.discard(pid)

    def kill(self) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while (members := self._members()) and time.monotonic() < deadline:
            for pid in members:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    def _members(self) -> list[int]:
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


def _follow(job: _Job, launcher: int) -> None:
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
            event, _, pid = line.partition(b" ")
            if event == b"end":
                return
            (job.rank_started if event == b"started" else job.rank_exited)(int(pid))


def _main(launcher: int, mark: str) -> None:
    # A scheduler may signal every process of the job. The reaper must outlive the rest.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    job = _Job(mark)
    try:
        _follow(job, launcher)
    finally:
        job.kill()


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2])
