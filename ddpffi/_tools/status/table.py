"""A job as text."""

import itertools
import textwrap
from collections.abc import Sequence

from ddpffi._status.jobs import Job, Rank
from ddpffi._status.verdict import Verdict

_HEADINGS = [
    "RANK",
    "PID",
    "STATE",
    "GROUPS",
    "CALL",
    "FOR",
    "WAITS-FOR",
    "CALLS",
    "BYTES",
    "WAITING",
]
_UNKNOWN = "-"


def describe(job: Job, verdict: Verdict) -> str:
    """Return a heading, a row for each rank, any stacks, and the verdict."""
    command = next(rank.command for rank in job.ranks if rank.command is not None)
    size = f" of {job.size} rank{'s' * (job.size > 1)}" if job.size else ""
    rows = [_HEADINGS, *map(_row, job.ranks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"job{size}: {textwrap.shorten(command, 200, placeholder=' ...')}"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for rank in job.ranks:
        if rank.stack is not None:
            lines += [
                f"stack of rank {rank.rank}:",
                *textwrap.indent(rank.stack, "  ").splitlines(),
            ]
    lines.append(verdict.text)
    # A command line may hold anything, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _row(rank: Rank) -> list[str]:
    cells = [
        rank.rank,
        rank.pid,
        rank.state,
        len(rank.groups) or None,
        rank.call,
        None if rank.seconds is None else _duration(rank.seconds),
        _spans(rank.waits_for) or None,
        rank.calls,
        None if rank.bytes is None else _size(rank.bytes),
        None if rank.waiting_share is None else f"{rank.waiting_share:.0%}",
    ]
    return [_UNKNOWN if cell is None else str(cell) for cell in cells]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:.0f} min"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count} B"


def _spans(ranks: Sequence[int]) -> str:
    """Return "1,3-5"."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
