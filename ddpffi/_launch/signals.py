"""What the launcher does with the signals that it gets."""

import contextlib
import signal
from collections.abc import Iterable, Iterator
from typing import Any

from ddpffi._launch.nodes import Failure
from ddpffi._launch.supervisor import Supervisor


class Stopped(BaseException):
    """The launcher got a signal that ends the job."""

    def __init__(self, number: int) -> None:
        message = f"got {signal.Signals(number).name}"
        self.failure = Failure(message, 128 + number, restartable=False, stop_signal=number)


class Signals:
    """Within its `with` block, a signal raises `Stopped` or goes to the ranks of `supervisor`."""

    def __init__(self, passed_on: Iterable[int]) -> None:
        self.supervisor: Supervisor | None = None
        ending = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            ending.append(signal.SIGHUP)
        self._ending = {*ending, *passed_on}
        self._received: list[int] = []
        self._deferred: list[int] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        for number in {*self._ending, signal.SIGUSR1, signal.SIGUSR2}:
            self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Act on signals only once the block has ended."""
        numbers = self._deferred = []
        try:
            yield
        finally:
            self._deferred = None
            for number in numbers:
                self._handle(number, None)

    def _handle(self, number: int, frame: object) -> None:
        if self._deferred is not None:
            self._deferred.append(number)
            return
        if number not in self._ending:
            if self.supervisor:
                self.supervisor.signal_ranks(number)
            return
        self._received.append(number)
        # A second Ctrl-C ends the ranks' grace period. Other signals often come twice by accident.
        is_second_interrupt = number == signal.SIGINT and self._received.count(number) == 2
        if len(self._received) == 1 or is_second_interrupt:
            raise Stopped(number)
