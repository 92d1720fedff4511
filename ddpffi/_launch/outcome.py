"""Whether a job that goes on after failures has done its work."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpffi._launch.nodes import Failure
from ddpffi._launch.reports import Report
from ddpffi._launch.wording import listing


class Ending(NamedTuple):
    """The end of a process."""

    rank: int
    #: The process id with which it reported being in a group, or None if it never did.
    pid: int | None
    failure: Failure | None
    #: False if it was still waiting to join, or its launcher knew that it had been left out.
    was_in_job: bool = True


def _left_behind(reports: Sequence[Report]) -> set[tuple[int, int]]:
    kinds = "departed", "dropped"
    return {(rank, each.pid) for each in reports if each.kind in kinds for rank in each.ranks}


def find_outcome(endings: Sequence[Ending], reports: Sequence[Report]) -> Failure | None:
    """Return why the job has failed, or None, once all its ranks have ended.

    A member of a group may fail only if the others have gone on without it. Ranks that form no
    group tell the launcher nothing, so the last of them decides.
    """
    left_behind = _left_behind(reports)
    counted = [
        each for each in endings if each.was_in_job and (each.rank, each.pid) not in left_behind
    ]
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


def find_vanished(
    endings: Sequence[Ending], reports: Sequence[Report], size: int
) -> Failure | None:
    """Return a failure if members were lost with their node, and the job has not gone on.

    They may be running beyond a partition, so a restart could make a second job. `size` is the
    number of ranks that the job started with.
    """
    members: dict[int, int | None] = {
        each.reporter: each.pid for each in reports if each.kind == "member"
    }
    known = _left_behind(reports) | {(each.rank, each.pid) for each in endings}
    # A node may be lost before it has passed on its ranks' reports.
    unreported = set(range(size) if members else ()) - members.keys() - {rank for rank, _ in known}
    vanished = sorted(
        unreported | {rank for rank, pid in members.items() if (rank, pid) not in known}
    )
    if not vanished:
        return None
    names = listing(f"rank {rank}" for rank in vanished)
    message = "may still be running on a lost node, which the job has not gone on without"
    return Failure(f"{names} {message}", 1, restartable=False)
