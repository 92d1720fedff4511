"""The future that `Work.get_future` returns."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch


class Future(torch.futures.Future[Any]):
    """A torch future whose wait heeds Ctrl-C, and whose chains keep an exception's class."""

    def __init__(self, devices: list[int | str | torch.device]) -> None:
        # Given the devices, torch makes a waiter's CUDA streams wait for a callback's kernels.
        super().__init__(devices=devices)
        self._devices = devices

    def complete(self, value: object, error: BaseException | None) -> None:
        """Set the outcome from a thread of the library's, whose current GPU may be any."""
        # Torch runs the callbacks on the device that is current when the future completes.
        with torch.cuda.device(self._devices[0]) if self._devices else contextlib.nullcontext():
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(error)

    def wait(self) -> Any:
        if not self.done():
            done = threading.Event()
            self.add_done_callback(lambda _: done.set())
            done.wait()
        return super().wait()

    def then(self, callback: Callable[[torch.futures.Future[Any]], Any]) -> "Future":
        following = Future(self._devices)

        def run(_: object) -> None:
            try:
                value = callback(self)
            except Exception as error:
                following.set_exception(error)
            else:
                following.set_result(value)

        self.add_done_callback(run)
        return following
