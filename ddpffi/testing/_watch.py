"""Asking a run's ranks for their waits, until they are found to be stuck."""

import contextlib
import itertools
import math
import time
from collections.abc import Collection, Mapping

from ddpffi.testing._deadlock import is_stuck
from ddpffi.testing._processes import Process
from ddpffi.testing._waits import Waits

# The ranks answer at different moments, so only equal answers in a row describe one state. These
# rounds also span the longest sleep of a wait that polls, which is the rendezvous's 25 ms.
_ROUNDS = 3
_PAUSE_SECONDS = 0.014
# Within this time, the ranks have noticed that a timeout has run out, and asked who is late.
_SECONDS_TO_TIME_OUT = 0.5
# Unique among runs, because an answer may come after its run has ended.
_round_numbers = itertools.count()


class Watch:
    """Call `ask` when `next_round` has come, and `hear` when an `awaited` rank has answered."""

    def __init__(self) -> None:
        self.next_round = time.monotonic() + _PAUSE_SECONDS
        self.awaited: dict[int, Process] = {}
        self._asked: dict[int, Process] = {}
        self._number = -1
        self._returned: Collection[int] = ()
        self._answers: dict[int, Waits] = {}
        self._last: dict[int, Waits] = {}
        self._repeats = 0

    def ask(self, ranks: Mapping[int, Process], returned: Collection[int]) -> None:
        self._number, self._returned = next(_round_numbers), returned
        self._asked, self.awaited, self._answers = dict(ranks), dict(ranks), {}
        self.next_round = math.inf
        self._send(0)

    def restart(self, pause: float = _PAUSE_SECONDS) -> None:
        """Forget what the ranks have answered, because something has happened."""
        self.awaited, self._last, self._repeats = {}, {}, 0
        self.next_round = time.monotonic() + pause

    def hear(self, rank: int, stalled_pids: Collection[int]) -> dict[int, Waits] | None:
        """Return all ranks' waits once it is certain that only a timeout can end any."""
        try:
            number, waits = self.awaited[rank].watch.recv()
        except (EOFError, OSError):
            number, waits = self._number, None
        if number != self._number:
            return None
        del self.awaited[rank]
        if waits is not None:
            self._answers[rank] = waits
        if self.awaited:
            return None
        self.next_round = time.monotonic() + _PAUSE_SECONDS
        # A rank that is busy for a moment, as with its monitor's thread, has changed nothing.
        if len(self._answers) < len(self._asked):
            return None
        answers = dict(sorted(self._answers.items()))
        self._repeats = self._repeats + 1 if answers == self._last else 1
        self._last = answers
        return answers if self._repeats >= _ROUNDS and is_stuck(answers, stalled_pids) else None

    def skip_time(self, seconds: float) -> None:
        """Have the stuck ranks act as if that time had passed."""
        self._send(seconds)
        self.restart(_SECONDS_TO_TIME_OUT)

    def _send(self, skipped_seconds: float) -> None:
        for rank, process in self._asked.items():
            with contextlib.suppress(ConnectionError):
                process.watch.send((self._number, rank in self._returned, skipped_seconds))
