"""Turning SIGTERM into a request that a job save and stop at the end of its step."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class StopSignal:
    """Calls `request` on SIGTERM, and then the program's own handler, until it is closed."""

    def __init__(self, request: Callable[[], object]) -> None:
        self.has_come = False
        self._request, self._pid = request, os.getpid()
        self._previous = signal.getsignal(signal.SIGTERM)
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and self._previous not in (signal.SIG_IGN, None)
        )
        if self._is_installed:
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_forked = os.getpid() != self._pid
        if not is_forked:
            self.has_come = True
            self._request()
        if callable(self._previous):
            self._previous(number, frame)
        elif is_forked:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def close(self) -> None:
        """Restore the handler. A signal that has come, and that nobody acted on, takes effect."""
        is_ours = self._is_installed and signal.getsignal(signal.SIGTERM) == self._handle
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
            if self.has_come and not callable(self._previous):
                signal.raise_signal(signal.SIGTERM)
