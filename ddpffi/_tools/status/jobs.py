"""Pages put together into jobs and ranks. The fields are those of `ddpffi status --json`."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ddpffi._tools.status.pages import Page

_Entries: TypeAlias = list[dict[str, Any]]

_MIN_STALL_SECONDS = 5


@dataclass
class Rank:
    """One rank, over all its groups. What is not known is None."""

    rank: int | None
    # "running", "waiting" or "stopped". A rank with no page here may be "silent" or "unknown".
    state: str = "unknown"
    pid: int | None = None
    command: str | None = None
    groups: list[list[int]] = field(default_factory=list)
    call: str | None = None
    seconds: float | None = None
    waits_for: list[int] = field(default_factory=list)
    # Where this rank's wait chain ends, and the chain in words.
    ends_at: list[int] = field(default_factory=list)
    chain: str | None = None
    deadlock: list[int] = field(default_factory=list)
    calls: int | None = None
    bytes: int | None = None
    waiting_share: float | None = None
    # The part of that share which went to ranks that came late, and not to moving data.
    held_up_share: float | None = None
    # How long the rank has made no call, if that is unusually long for it.
    stalled_seconds: float | None = None
    failure: str | None = None
    stack: str | None = None


@dataclass
class Job:
    """The ranks that have formed groups together, or are trying to."""

    size: int | None
    ranks: list[Rank]


def jobs_of(pages: Iterable[Page]) -> list[Job]:
    """Return the jobs that `pages` show."""
    found: dict[str, dict[tuple[int, int], _Entries]] = defaultdict(lambda: defaultdict(list))
    processes = {}
    for page in pages:
        processes[page.pid] = page
        for entry in page.entries:
            found[entry["job"]][entry["rank"], page.pid].append(entry)
    jobs = []
    for members in found.values():
        ranks = [_local_rank(processes[key[1]], members[key]) for key in sorted(members)]
        entries = [entry for of_rank in members.values() for entry in of_rank]
        ranks += _other_ranks(ranks, entries)
        ranks.sort(key=lambda rank: (rank.rank is None, rank.rank))
        jobs.append(Job(entries[0]["size"] if entries[0]["size"] > 0 else None, ranks))
    return jobs


def _local_rank(page: Page, entries: _Entries) -> Rank:
    number = entries[0]["rank"]
    rank = Rank(number if number >= 0 else None, "running", page.pid, page.command)
    if groups := [entry for entry in entries if "members" in entry]:
        rank.groups = [group["members"] for group in groups]
        rank.calls = sum(group["calls"] for group in groups)
        rank.bytes = sum(group["bytes"] for group in groups)
        rank.call = next((group["call"] for group in groups if group["call"]), None)
        rank.failure = next((group["failure"] for group in groups if group["failure"]), None)
        shares = [group["permille_waiting"] for group in groups]
        if any(share is not None for share in shares):
            rank.waiting_share = min(1, sum(filter(None, shares)) / 1000)
            held_up = sum(group.get("permille_held_up", 0) for group in groups)
            rank.held_up_share = min(rank.waiting_share, held_up / 1000)
        rank.stalled_seconds = _stalled_seconds(groups)
    if waits := [entry["wait"] for entry in entries if entry["wait"]]:
        wait = min(
            waits, key=lambda wait: (not wait["deadlock"], not wait["blocks"], wait["since"])
        )
        rank.state = "waiting" if wait["blocks"] else "running"
        rank.call, rank.chain = wait["call"], wait["awaited"]
        rank.seconds = round(max(0, time.monotonic() - wait["since"]), 3)
        rank.waits_for, rank.ends_at = wait["waits_for"], wait["ends_at"]
        rank.deadlock = wait["deadlock"]
    if page.is_stopped:
        rank.state = "stopped"
    return rank


def _stalled_seconds(groups: _Entries) -> float | None:
    # The page of an older release does not say.
    last = max(groups, key=lambda group: group.get("last_used", math.inf))
    if "last_used" not in last:
        return None
    pause: float = time.monotonic() - last["last_used"]
    # A group that is seldom used has long pauses even while the rank is busy with the others.
    usual = min((group["longest_pause"] for group in groups if group["longest_pause"]), default=0)
    limit = min(max(_MIN_STALL_SECONDS, 2 * usual), last["warn_after"])
    return round(pause, 3) if pause >= limit else None


def _other_ranks(local: list[Rank], entries: _Entries) -> list[Rank]:
    others = {number: Rank(number) for rank in local for number in rank.waits_for + rank.ends_at}
    remote = [peer for entry in entries for peer in entry.get("far_peers", ())]
    for peer in sorted(remote, key=lambda peer: peer.get("heard", 0)):
        rank = others[peer["rank"]] = Rank(peer["rank"], "silent")
        if peer["answers"]:
            rank.state = "waiting" if peer["call"] else "running"
            rank.call, rank.waits_for = peer["call"], peer["waits_for"]
            rank.calls, rank.bytes = peer["calls"], peer["bytes"]
            rank.waiting_share = min(1, peer["permille_waiting"] / 1000)
            rank.held_up_share = min(1, peer.get("permille_held_up", 0) / 1000)
    seen = {rank.rank for rank in local}
    return [rank for number, rank in others.items() if number not in seen]
