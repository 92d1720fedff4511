"""Who holds a job up."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from ddpffi._launch.wording import listing
from ddpffi._tools.status.jobs import Job

# A shorter wait is a normal part of a step. It counts only toward the rank's share of waiting.
_LONG_WAIT_SECONDS = 1
# Shares of waiting that differ by less are noise.
_MIN_LAG = 0.2


@dataclass(frozen=True)
class Verdict:
    """What ails a job.

    `kind` is "deadlock", "waiting", "failed", "stopped", "stalled", "straggler", "uneven"
    or "fine".
    """

    kind: str
    ranks: list[int]
    text: str


def verdict_on(job: Job) -> Verdict:
    """Return the most serious verdict that applies."""
    for judge in (
        _deadlock,
        _long_wait,
        _stopped,
        _stall,
        _straggler,
        _uneven,
        _failure,
    ):
        if verdict := judge(job):
            return verdict
    return Verdict("fine", [], "no rank holds the others up")


def _name(ranks: Iterable[int]) -> str:
    return listing(f"rank {rank}" for rank in ranks)


def _deadlock(job: Job) -> Verdict | None:
    stuck = [rank for rank in job.ranks if rank.deadlock and rank.state != "stopped"]
    if not stuck:
        return None
    first = min(stuck, key=lambda rank: rank.rank not in rank.deadlock)
    text = f"rank {first.rank} waits in {first.call} for {first.chain}"
    return Verdict("deadlock", sorted(first.deadlock), text)


def _long_wait(job: Job) -> Verdict | None:
    waiters = [
        rank
        for rank in job.ranks
        if rank.state != "stopped" and (rank.seconds or 0) >= _LONG_WAIT_SECONDS
    ]
    if not waiters:
        return None
    states = {rank.rank: rank.state for rank in job.ranks}
    ends = {end for rank in waiters for end in rank.ends_at or rank.waits_for}
    culprits = sorted(end for end in ends if states[end] != "waiting")
    if not culprits:
        return Verdict("waiting", [], f"waiting in {waiters[0].call} for {waiters[0].chain}")
    text = f"waiting for {_name(culprits)}"
    for state, words in (("stopped", "stopped"), ("silent", "not answering")):
        if such := [rank for rank in culprits if states[rank] == state]:
            subject = ", which" if such == culprits else f"; {_name(such)}"
            text += f"{subject} {'is' if len(such) == 1 else 'are'} {words}"
    return Verdict("waiting", culprits, text)


def _failure(job: Job) -> Verdict | None:
    causes = [rank.failure for rank in job.ranks if rank.failure]
    return Verdict("failed", [], f"a group has failed: {causes[0]}") if causes else None


def _stall(job: Job) -> Verdict | None:
    pauses = {rank.rank: rank.stalled_seconds for rank in job.ranks if rank.pid is not None}
    if None in pauses or None in pauses.values():
        return None
    place = "" if len(pauses) == job.size else " on this host"
    seconds = min(filter(None, pauses.values()))
    text = f"no rank{place} makes progress: none has made a call for {seconds:.0f} s"
    # A failure is the likely cause.
    return _failure(job) or Verdict("stalled", [rank for rank in pauses if rank is not None], text)


def _stopped(job: Job) -> Verdict | None:
    ranks = [rank.rank for rank in job.ranks if rank.state == "stopped" and rank.rank is not None]
    if not ranks:
        return None
    return Verdict("stopped", ranks, f"{_name(ranks)} {'is' if len(ranks) == 1 else 'are'} stopped")


def _straggler(job: Job) -> Verdict | None:
    """The straggler waits least. Its share is the cost of the calls, which the lag omits."""
    shares = {
        rank.rank: rank.waiting_share
        for rank in job.ranks
        if rank.rank is not None and rank.waiting_share is not None
    }
    least, most = min(shares.values(), default=0), max(shares.values(), default=0)
    if most - least < _MIN_LAG:
        return None
    slow = [rank for rank, share in shares.items() if share <= least + (most - least) / 3]
    lag = fmean(share for rank, share in shares.items() if rank not in slow) - least
    role, pronoun = ("is the straggler", "it") if len(slow) == 1 else ("are the stragglers", "them")
    text = f"{_name(slow)} {role}: the others wait {lag:.0%} of their time for {pronoun}"
    return Verdict("straggler", slow, text)


def _uneven(job: Job) -> Verdict | None:
    """If every rank waits much for ranks that are late, no one rank is the cause."""
    shares = [rank.held_up_share for rank in job.ranks if rank.held_up_share is not None]
    if len(shares) < 2 or min(shares) < _MIN_LAG:
        return None
    text = (
        f"the ranks are slow by turns: each waits about {fmean(shares):.0%} of its time for another"
    )
    return Verdict("uneven", [], text)
