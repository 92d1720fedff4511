"""Deciding from all ranks' waits whether any of them can end.

A rank reports its waits only if none of its threads can go on by itself. What remains is whether
the library still has something to do, which the groups' counts show.
"""

import collections
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ddpffi import errors
from ddpffi._launch.wording import listing
from ddpffi.testing._waits import Waits

_Group = dict[str, Any]


class DeadlockError(errors.Error):
    """No rank of a pool's run can go on. `ranks` are those that wait."""

    # Tracebacks show this.
    __module__ = "ddpffi.testing"


def _members(waits: Mapping[int, Waits]) -> dict[str | None, list[_Group]]:
    """Return each group's entries, one for each rank that has it open."""
    by_id = collections.defaultdict(list)
    for each in waits.values():
        for group in each.groups:
            by_id[group["id"]].append(group)
    return by_id


def _can_progress(members: list[_Group], stalled_pids: Collection[int]) -> bool:
    if not any(each["has_pending_calls"] or each["pending_messages"] for each in members):
        return False
    pids = members[0]["pids"]
    # News of a failure may be held up in a stalled rank, so the other ranks' states prove nothing.
    if any(pid in stalled_pids for pid in pids):
        return False
    # An absent rank has gone, which ends the waits for it, or it is not the pool's.
    if len(members) != len(pids) or any(each["has_failed"] for each in members):
        return True
    begun_by_all = min(each["calls"] for each in members)
    for each in members:
        if each["calls"] <= begun_by_all if each["call"] else each["has_pending_calls"]:
            return True
    return sum(each["pending_messages"] - each["unmatched_messages"] for each in members) != 0


def is_stuck(waits: Mapping[int, Waits], stalled_pids: Collection[int]) -> bool:
    """Return whether only a timeout can end any of the waits."""
    groups = _members(waits).values()
    meeting = [t["rendezvous_size"] for each in waits.values() for t in each.threads]
    meeting = [size for size in meeting if size]
    if any(size <= len(meeting) for size in meeting):
        return False
    return not any(_can_progress(members, stalled_pids) for members in groups)


def shortest_timeout(waits: Mapping[int, Waits], above: float = -1) -> float:
    """Return the least timeout of all that is pending, in seconds, or infinity if there is none."""
    timeouts = [thread["timeout_ms"] for each in waits.values() for thread in each.threads]
    for each in waits.values():
        timeouts += [g["message_timeout_ms"] for g in each.groups if g["pending_messages"]]
    return float(min((t / 1000 for t in timeouts if t / 1000 > above), default=math.inf))


def _name_ranks(ranks: Collection[int]) -> str:
    return listing(f"rank {rank}" for rank in ranks)


def _describe_calls(waits: Mapping[int, Waits], rank: int) -> Iterator[str]:
    """Yield what a rank has pending. The ranks are numbered as in the pool."""
    rank_of = {each.pid: number for number, each in waits.items()}
    groups = _members(waits)
    for group in waits[rank].groups:
        if not (group["call"] or group["pending_messages"]):
            continue
        ranks = [rank_of[pid] for pid in group["pids"]]
        where = "" if ranks == sorted(waits) else f" of the group of {_name_ranks(ranks)}"
        if message := group["awaited_message"]:
            peer = "any rank" if message["peer"] is None else f"rank {ranks[message['peer']]}"
            yield f"in {message['call']}{where} for {peer}"
        elif group["pending_messages"]:
            yield f"with a send or receive{where} pending"
        if group["call"]:
            late = [each["rank"] for each in groups[group["id"]] if each["calls"] < group["calls"]]
            yield f"in {group['call']}{where} for {_name_ranks([ranks[each] for each in late])}"
    for thread in waits[rank].threads:
        if thread["rendezvous_size"]:
            yield f"in forming a group of {thread['rendezvous_size']} ranks"


def deadlock_error(
    waits: Mapping[int, Waits], waiting: Collection[int], killed: Collection[int]
) -> DeadlockError:
    """Return the error for stuck ranks, of which those not in `waiting` have returned."""
    lines = ["the ranks are in a deadlock"]
    for rank in sorted({*waits, *killed}):
        if rank in waiting:
            calls = ", and ".join(_describe_calls(waits, rank)) or "outside any call"
            lines += [f"rank {rank} waits {calls}", *waits[rank].lines]
        else:
            lines.append(f"rank {rank} {'was killed' if rank in killed else 'has returned'}")
    return DeadlockError("\n".join(lines), sorted(waiting))
