"""Timeouts that do not run while the launcher is suspended, as by `scontrol suspend`."""

import time
from collections.abc import Callable

# If the launcher has not looked at the time for longer than this, it was not running.
_LONGEST_STEP_SECONDS = 2.0


class Stopwatch:
    """The seconds for which this process has run since it made this. Read it every second."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, _LONGEST_STEP_SECONDS)
        self._last = now
        return self._seconds


def wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.005) -> bool:
    """Return whether `condition` came to hold within `seconds`."""
    stopwatch = Stopwatch()
    while not condition():
        if stopwatch.read() >= seconds:
            return False
        time.sleep(pause)
    return True
