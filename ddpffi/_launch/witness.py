"""Telling the ranks of other hosts that a rank has exited, and how it had voted.

Over a network, a rank that has died looks the same as one behind a firewall. Only its launcher can
tell the two apart. cshim/links/vote_log.h defines the lines that ranks record, and
cshim/elastic/witnesses.h says how they ask.
"""

import fcntl
import os
import time
from collections import defaultdict
from collections.abc import Mapping

from ddpffi._core.resource import Closing
from ddpffi.store import TCPStore

WITNESS_VARIABLE = "DDPFFI_WITNESS"
# How long the other hosts' ranks get to ask, before a launcher that has lost node 0 exits.
_SECONDS_TO_ASK = 5.0


class Witness(Closing):
    """Keeps a file of votes for each rank, and serves it once nobody can write to it any more."""

    def __init__(self, is_loopback: bool) -> None:
        self._store = TCPStore("127.0.0.1" if is_loopback else "0.0.0.0", 0, is_master=True)
        self._running: dict[int, int] = {}
        self._ended: list[int] = []
        self._last_testimony = -_SECONDS_TO_ASK

    def setting(self, rank: int) -> str:
        """Return the value of `WITNESS_VARIABLE` for a rank that is about to start."""
        self.note_end(rank)
        file = self._running[rank] = os.memfd_create(
            "ddpffi-votes", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        )
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return f"{self._store.port} /proc/{os.getpid()}/fd/{file}"

    def note_end(self, rank: int) -> None:
        """Record that the process which was started as `rank` has ended."""
        if rank in self._running:
            self._ended.append(self._running.pop(rank))

    def testify(self) -> dict[str, str]:
        """Serve the votes of the ranks that have exited since the last call, and return them."""
        lines: dict[str, str] = defaultdict(str)
        for file in list(self._ended):
            try:
                # The process that ended may have been a script, whose child is the rank.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            text = os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")
            for line in text.split("\n"):
                if (voter := line.partition(" ")[0]).isdecimal():
                    lines[voter] += f"\n{line}\n"
            self._ended.remove(file)
            os.close(file)
            self._last_testimony = time.monotonic()
        self.serve(lines)
        return lines

    def serve(self, lines: Mapping[str, str]) -> None:
        """Serve what `testify` has returned, here or on another node."""
        for voter, text in lines.items():
            self._store.set(f"ddpffi-run/exited/{voter}", text)

    def wait_for_questions(self) -> None:
        """Return once the other hosts have had some time to ask about the last exit."""
        time.sleep(max(0, self._last_testimony + _SECONDS_TO_ASK - time.monotonic()))

    def close(self) -> None:
        for file in (*self._running.values(), *self._ended):
            os.close(file)
        self._running, self._ended = {}, []
        self._store.close()
