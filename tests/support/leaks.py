"""Counting the descriptors, threads and shared mappings of this process."""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

from waiting import threads_of, wait_until

_PF_EXITING = 0x4
_STATUS_PAGE = "/memfd:status-of-ddpffi (deleted)"


def resources():
    """Return how many this process holds of each kind, as in {"socket": 2, "thread": 3}."""
    held = Counter()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            held[re.sub(r":\[\d+\]$", "", os.readlink(f"/proc/self/fd/{name}"))] += 1
    # The kernel lists a joined thread for a moment longer.
    held["thread"] = sum(not int(fields[6]) & _PF_EXITING for _, fields in threads_of())
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:" in line or "/dev/shm" in line:
            held["mapping of " + line.split(maxsplit=5)[-1]] += 1
    # The monitor's thread opens the one page in its own time, so a first count might miss it.
    return held - Counter([_STATUS_PAGE])


def assert_no_more_than(before):
    """Waits, because the library's threads close a link only once they have read its end."""
    wait_until(lambda: resources() <= before, 20, lambda: f"leaked: {dict(resources() - before)}")
