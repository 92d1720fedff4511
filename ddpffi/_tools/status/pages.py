"""Reading the status pages of this user's processes, as cshim/monitor/monitor.h writes them."""

import contextlib
import fcntl
import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpffi._launch.waiting import wait_until

_LINK = "/memfd:status-of-ddpffi (deleted)"
_FORMAT = 1
_ATTEMPTS = 20
_LOCK_SECONDS = 0.5


@dataclass(frozen=True)
class Page:
    """One process, with an entry for each of its groups and for each rendezvous."""

    pid: int
    command: str
    is_stopped: bool
    entries: list[dict[str, Any]]
    path: Path


def read_pages() -> list[Page]:
    """Return the page of each process that has one."""
    return [page for name in os.listdir("/proc") if name.isdigit() for page in _pages_of(int(name))]


@contextlib.contextmanager
def asking_for_timelines(pages: Iterable[Page]) -> Iterator[None]:
    """Within the block, these pages soon gain their ranks' recent calls."""
    with contextlib.ExitStack() as locks:
        for page in pages:
            with contextlib.suppress(OSError):
                descriptor = _open(page.path)
                locks.callback(os.close, descriptor)
                # The process looks for this lock. It holds its own only for a moment.
                if os.readlink(f"/proc/self/fd/{descriptor}") == _LINK:
                    wait_until(functools.partial(_try_lock, descriptor), _LOCK_SECONDS)
        yield


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _pages_of(pid: int) -> Iterator[Page]:
    process = Path(f"/proc/{pid}")
    # The process may exit, or close a descriptor, at any moment.
    with contextlib.suppress(OSError):
        if process.stat().st_uid != os.geteuid():
            return
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor) == _LINK and (entries := _read_entries(descriptor)):
                    state = (process / "stat").read_bytes().rpartition(b")")[2].split()[0]
                    words = (process / "cmdline").read_bytes().decode(errors="replace").split("\0")
                    yield Page(pid, " ".join(words).strip(), state in b"Tt", entries, descriptor)


def _open(path: Path) -> int:
    # The process may have reused the descriptor for a pipe. Then O_NONBLOCK keeps the open from
    # blocking, and pread fails without consuming any data.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)


def _read_entries(path: Path) -> list[dict[str, Any]]:
    descriptor = _open(path)
    try:
        last = None
        for _ in range(_ATTEMPTS):
            line = os.pread(descriptor, os.fstat(descriptor).st_size, 0).partition(b"\n")[0]
            # The writer takes no lock, so a line counts only if two reads in a row agree.
            if line == last:
                with contextlib.suppress(ValueError):
                    page = json.loads(line.decode(errors="replace"))
                    return list(page["entries"]) if page["format"] == _FORMAT else []
            last = line
        return []
    finally:
        os.close(descriptor)
