"""The ranks' recent calls as one trace, in the Trace Event Format that Perfetto opens."""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddpffi._launch.waiting import wait_until
from ddpffi._tools.status.pages import Page, asking_for_timelines, read_pages
from ddpffi._tools.status.table import spans

_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.1

_Event = dict[str, Any]


@dataclass
class JobCalls:
    """What the ranks of one job have answered."""

    size: int
    #: For each rank, when it answered by this host's clock, and its groups as JSON.
    ranks: dict[int, tuple[float, str]] = field(default_factory=dict)

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]


def collect_calls(pids: frozenset[int] | None = None) -> list[JobCalls]:
    """Ask the ranks of this host's jobs, or of these processes' jobs, for their recent calls."""
    start = time.monotonic()
    jobs: dict[str, JobCalls] = {}

    def pages() -> list[Page]:
        return [page for page in read_pages() if pids is None or page.pid in pids]

    def all_have_answered() -> bool:
        expected = set()
        for page in pages():
            for entry in (entry for entry in page.entries if "members" in entry):
                job = jobs.setdefault(entry["job"], JobCalls(entry["size"]))
                expected |= {(entry["job"], rank) for rank in entry["members"]}
                for answer in entry.get("timelines", ()):
                    if answer["taken"] >= start:
                        job.ranks.setdefault(answer["rank"], (answer["taken"], answer["groups"]))
        return all(rank in jobs[job].ranks for job, rank in expected)

    with asking_for_timelines(pages()):
        wait_until(all_have_answered, _ANSWER_SECONDS, _POLL_SECONDS)
    return list(jobs.values())


def trace_of(jobs: list[JobCalls]) -> dict[str, Any]:
    """Return a trace with a process for each rank, and tracks for each of its groups."""
    events: list[_Event] = []
    # The format numbers processes and threads in one series, in which 0 is special.
    numbers = itertools.count(1)
    for index, job in enumerate(jobs, 1):
        for rank, (taken, groups) in sorted(job.ranks.items()):
            process = next(numbers)
            name = f"job {index}, rank {rank}" if len(jobs) > 1 else f"rank {rank}"
            events.append(_label("process_name", process, process, name))
            for group in json.loads(groups):
                for title, slices in _tracks(group, round(taken * 1e9)):
                    track = next(numbers)
                    events.append(_label("thread_name", process, track, title))
                    events += (each | {"pid": process, "tid": track} for each in slices)
    timed = [event for event in events if "ts" in event]
    origin = min((event["ts"] for event in timed), default=0)
    for event in timed:  # The format has microseconds.
        event.update(ts=(event["ts"] - origin) / 1000, dur=event["dur"] / 1000)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _label(kind: str, process: int, track: int, name: str) -> _Event:
    # Perfetto shows the number after the name, and the brackets keep the two apart.
    return {"ph": "M", "name": kind, "pid": process, "tid": track, "args": {"name": f"[{name}]"}}


def _slice(name: str, start: int, end: int, **details: object) -> _Event:
    return {"ph": "X", "name": name, "ts": start, "dur": end - start, "args": details}


def _tracks(group: dict[str, Any], taken: int) -> Iterator[tuple[str, list[_Event]]]:
    """Yield a group's tracks. Calls that overlap, as messages can, go on separate ones."""
    for kind, calls in group["calls"].items():
        tracks: list[list[_Event]] = []
        ends: list[int] = []
        for call in sorted(calls, key=lambda call: call["times"][1]):
            called, started, missed, arrived, ended = (taken + each for each in call["times"])
            free = next((index for index, end in enumerate(ends) if end <= started), len(ends))
            if free == len(ends):
                tracks.append([])
                ends.append(0)
            ends[free] = ended
            details = {
                "call": call["description"],
                "bytes": call["bytes"],
                "queued (ms)": (started - called) / 1e6,
            }
            name = call["name"] if call["has_ended"] else f"{call['name']} (unfinished)"
            tracks[free].append(_slice(name, started, ended, **details))
            if arrived > missed:
                tracks[free].append(_slice("waiting for peers", missed, arrived))
        for track in tracks:
            yield f"{kind} of ranks {spans(group['members'])}", track
