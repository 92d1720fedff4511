"""A job as text."""

import itertools
import textwrap
from collections.abc import Sequence

from ddpffi._tools.status.jobs import Job, Rank
from ddpffi._tools.status.verdict import Verdict

_UNKNOWN = "-"


def describe(job: Job, verdict: Verdict) -> str:
    """Return a heading, a row for each rank, any stacks, and the verdict."""
    command = next(rank.command for rank in job.ranks if rank.command is not None)
    size = f" of {job.size} rank{'s' * (job.size > 1)}" if job.size else ""
    cells = [_cells(rank) for rank in job.ranks]
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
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
    # A command line may hold anything, including escape sequences for the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _cells(rank: Rank) -> dict[str, str]:
    cells = {
        "RANK": rank.rank,
        "PID": rank.pid,
        "STATE": rank.state,
        "GROUPS": len(rank.groups) or None,
        "CALL": rank.call,
        "FOR": None if rank.seconds is None else _duration(rank.seconds),
        "WAITS-FOR": spans(rank.waits_for) or None,
        "CALLS": rank.calls,
        "BYTES": None if rank.bytes is None else _size(rank.bytes),
        "WAITING": None if rank.waiting_share is None else f"{rank.waiting_share:.0%}",
    }
    return {heading: _UNKNOWN if cell is None else str(cell) for heading, cell in cells.items()}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:.0f} min"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count} B"


def spans(ranks: Sequence[int]) -> str:
    """Return "1,3-5"."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    found = [[rank for _, rank in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in found)
