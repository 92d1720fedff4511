"""Finding the rank at fault, which is seldom the first to exit.

A stuck rank never exits, and one that fails closes its groups well before its process ends. So the
library in each rank reports whom it lost or waited for: see cshim/control/fault_report.h.
"""

import fcntl
import os
import time
from typing import NamedTuple

REPORT_VARIABLE = "DDPFFI_FAULT_REPORT"
# A rank that lives on for this long has dealt with what it reported.
_MEMORY_SECONDS = 60


class ReportFile:
    """The file to which this host's ranks append. It has no name that could be left behind."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("ddpffi-faults", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK)
        self._taken = 0

    def setting(self, rank: int) -> str:
        """Return the value of `REPORT_VARIABLE` for a rank."""
        return f"{rank} /proc/{os.getpid()}/fd/{self._descriptor}"

    def take_lines(self) -> str:
        """Return the lines that are new, each after the present time."""
        unread = os.fstat(self._descriptor).st_size - self._taken
        lines = os.pread(self._descriptor, unread, self._taken).split(b"\n")[:-1]
        self._taken += sum(len(line) + 1 for line in lines)
        return "".join(f"{time.time()} {line.decode()}\n" for line in lines)

    def __enter__(self) -> "ReportFile":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)


class Report(NamedTuple):
    """A rank's claim to be a victim. `at_fault` is empty if it does not know whose."""

    order: int
    state: str
    at_fault: tuple[int, ...]


def _first_reports(lines: str) -> dict[int, Report]:
    reports: dict[int, Report] = {}
    for order, (when, reporter, state, *at_fault) in enumerate(map(str.split, lines.splitlines())):
        rank = int(reporter)
        if state == "well":
            reports.pop(rank, None)
        elif state not in ("late", "lost", "bystander"):
            continue
        elif time.time() - float(when) < _MEMORY_SECONDS and not (
            rank in reports and reports[rank].at_fault
        ):
            reports[rank] = Report(order, state, tuple(map(int, at_fault)))
    return reports


def find_cause(rank: int, lines: str) -> Report | None:
    """Follow the reports from a rank that failed. Return the last, or None if it is at fault."""
    reports = _first_reports(lines)
    if rank not in reports:
        return None
    chain = [rank]
    while at_fault := reports[chain[-1]].at_fault:
        if at_fault[0] in chain:
            # Of ranks that blame each other, the first to report is believed.
            cause = min(reports[member] for member in chain[chain.index(at_fault[0]) :])
            return None if rank in cause.at_fault else cause
        if at_fault[0] not in reports or not reports[at_fault[0]].at_fault:
            break
        chain.append(at_fault[0])
    return reports[chain[-1]]
