"""Whether a job that goes on after failures has done its work."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpffi._launch.nodes import Failure
from ddpffi._launch.reports import Report


class Ending(NamedTuple):
    """The end of a process that was in the job, as far as its launcher knew."""

    rank: int
    #: The process id with which it reported being in a group, or None if it never did.
    pid: int | None
    failure: Failure | None


def find_outcome(endings: Sequence[Ending], reports: Sequence[Report]) -> Failure | None:
    """Return why the job has failed, or None, once all its ranks have ended.

    A member of a group may fail only if the others have gone on without it. Ranks that form no
    group tell the launcher nothing, so the last of them decides.
    """
    left_behind = {
        (rank, report.pid)
        for report in reports
        if report.kind in ("departed", "dropped")
        for rank in report.ranks
    }
    counted = [each for each in endings if (each.rank, each.pid) not in left_behind]
    if not counted:
        return Failure("every rank that was still in the job was on a node that was lost", 1)
    for ending in counted:
        if ending.failure and ending.pid is not None:
            return ending.failure

    def last_step(kind: str) -> int:
        return max((report.ranks[0] for report in reports if report.kind == kind), default=-1)

    if (step := last_step("unfinished")) > last_step("finished"):
        return Failure(
            f"rank 0 was lost at the end of step {step}, the job's last, so what it alone was to "
            "do there may be undone; job.on_one_rank would have had another rank do it",
            1,
        )
    return counted[-1].failure
