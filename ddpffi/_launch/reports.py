"""Reading what the library in each rank reports to the launcher.

The format and the kinds are defined in cshim/diagnostics/launcher_report.h.
"""

import fcntl
import os
import re
import time
from typing import Literal, NamedTuple, cast, get_args

from ddpffi._core.resource import Closing
from ddpffi._launch.output import say

REPORT_VARIABLE = "DDPFFI_FAULT_REPORT"
#: Raise it, here and in the library, when a report or the launchers' use of their store changes.
VERSION = 2

Kind = Literal[
    "timed_out",
    "lost_peer",
    "bystander",
    "regrouping",
    "member",
    "dropped",
    "departed",
    "silent",
    "unfinished",
    "finished",
]
_LINE = re.compile(rf"(\d+) v{VERSION}:({'|'.join(get_args(Kind))}) (\d+)((?: \d+)*)", re.ASCII)


class Report(NamedTuple):
    """What the rank `reporter` says of itself, or of the `ranks` that it names."""

    #: By this launcher's `time.monotonic()`.
    read_at: float
    reporter: int
    kind: Kind
    #: The process of the named rank for "dropped", "departed" and "silent". Else the reporter's.
    pid: int
    #: For "unfinished" and "finished", a step instead.
    ranks: list[int]


class ReportFile(Closing):
    """The file to which this host's ranks append. It has no name that could be left behind."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("ddpffi-faults", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK)
        self._offset = 0
        self._has_warned = False

    def setting(self, rank: int) -> str:
        """Return the value of `REPORT_VARIABLE` for a rank."""
        return f"{rank} /proc/{os.getpid()}/fd/{self._descriptor}"

    def read_new(self) -> list[Report]:
        """Return the reports that have been written since the last call."""
        unread = os.fstat(self._descriptor).st_size - self._offset
        reports = []
        for line in os.pread(self._descriptor, unread, self._offset).split(b"\n")[:-1]:
            self._offset += len(line) + 1
            if match := _LINE.fullmatch(line.decode(errors="replace")):
                kind, ranks = cast(Kind, match[2]), list(map(int, match[4].split()))
                reports.append(Report(time.monotonic(), int(match[1]), kind, int(match[3]), ranks))
            elif not self._has_warned:
                self._has_warned = True
                say(
                    "ignoring reports from another release of ddpffi, so failures may be blamed "
                    "on the wrong rank and a replacement may not join: use one release for both "
                    "the launcher and the program"
                )
        return reports

    def close(self) -> None:
        os.close(self._descriptor)
