"""Finding the rank at fault, which is seldom the first to exit.

A stuck rank never exits, and one that fails closes its groups well before its process ends. So the
launcher follows each rank's report of the ranks that it lost or waited for.
"""

import time
from collections.abc import Sequence

from ddpffi._launch.reports import Report

# A rank that is still running this long after a report is taken to have handled the failure.
_EXPIRY_SECONDS = 60


def _first_failures(reports: Sequence[Report]) -> dict[int, Report]:
    """Return each rank's first report of a failure, preferring one that names ranks."""
    found: dict[int, Report] = {}
    for report in reports:
        if report.kind == "regrouping":
            found.pop(report.reporter, None)
        elif (
            report.kind in ("timed_out", "lost_peer", "bystander")
            and time.monotonic() - report.read_at < _EXPIRY_SECONDS
            and not (report.reporter in found and found[report.reporter].ranks)
        ):
            found[report.reporter] = report
    return found


def find_cause(rank: int, reports: Sequence[Report]) -> Report | None:
    """Follow the reports from a failed rank to the last one. Return None if `rank` is at fault."""
    failures = _first_failures(reports)
    if rank not in failures:
        return None
    chain = [rank]
    while blamed := failures[chain[-1]].ranks:
        if blamed[0] in chain:
            # Of ranks that blame each other, the first to report is believed.
            cycle = chain[chain.index(blamed[0]) :]
            cause = min((failures[member] for member in cycle), key=reports.index)
            return None if rank in cause.ranks else cause
        if blamed[0] not in failures or not failures[blamed[0]].ranks:
            break
        chain.append(blamed[0])
    return failures[chain[-1]]
