"""Turning a signal into a request that a job save and stop at the end of its step."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

#: The signals with which a launcher ends a job, and which it passes on as they are.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def _is_default(handler: object) -> bool:
    return handler in (signal.SIG_DFL, signal.default_int_handler)


class StopSignal:
    """Calls `request` on such a signal, and then the program's own handler, until it is closed."""

    def __init__(self, request: Callable[[], object]) -> None:
        #: The signal that has come and that nobody has acted on, or 0.
        self.pending = 0
        self._request, self._pid = request, os.getpid()
        self._previous: dict[int, Any] = {}
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        # A second Ctrl-C does not wait for a step that may never end.
        is_urgent = os.getpid() != self._pid or number == self.pending == signal.SIGINT
        if not is_urgent:
            self.pending = number
            self._request()
        if not _is_default(previous):
            previous(number, frame)
        elif is_urgent:
            self.pending = 0
            signal.signal(number, previous)
            signal.raise_signal(number)

    def take_exception(self) -> BaseException:
        """Return what ends the program for the pending signal, which then counts as acted on."""
        number, self.pending = self.pending, 0
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

    def close(self) -> None:
        """Restore the handlers. A signal that is pending takes effect."""
        if threading.current_thread() is not threading.main_thread():
            return
        ours = [number for number in self._previous if signal.getsignal(number) == self._handle]
        for number in ours:
            signal.signal(number, self._previous[number])
        if self.pending in ours and _is_default(self._previous[self.pending]):
            signal.raise_signal(self.pending)
