"""Noticing at once that a rank has returned while the others are in a collective."""

from collections.abc import Collection

from ddpffi._core.arguments import refuse
from ddpffi._launch.failure import is_bystander
from ddpffi.errors import MismatchError, RankFailedError
from ddpffi.process_group import ProcessGroup


class SkippedCollectiveError(MismatchError, RankFailedError):
    """`ranks` returned without a call that another rank made. `rank` is the first of them."""


def refuse_next_call(group: ProcessGroup) -> None:
    """Fail the peers' next collective, unless they do the same. It does not block."""
    refuse(group, "it had already returned from the function under test")


def blame_skipper(failure: RankFailedError, returned: Collection[int]) -> RankFailedError:
    """Return the error for a run, given that of its first failed rank."""
    cause = failure.__cause__
    if not (isinstance(cause, MismatchError) and is_bystander(cause)):
        return failure
    if not cause.ranks or not set(cause.ranks) <= set(returned):
        return failure
    names = " and ".join(f"rank {rank}" for rank in cause.ranks)
    error = SkippedCollectiveError(
        f"{names} returned without a collective that rank {failure.rank} called, so {failure}",
        cause.ranks[0],
    )
    error.ranks, error.__cause__ = cause.ranks, cause
    return error
