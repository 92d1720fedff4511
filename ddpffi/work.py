"""The outcome of an asynchronous call."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ddpffi._ffi.callbacks import implements, lend
from ddpffi._ffi.calls import CData, Timeout, check, read_error, result, to_milliseconds
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.resource import Owner
from ddpffi._ffi.tensors import TensorLike
from ddpffi.errors import Error


class _Future(torch.futures.Future[Any]):
    """A torch future whose wait heeds Ctrl-C, and whose chains keep an exception's class."""

    def wait(self) -> Any:
        if not self.done():
            done = threading.Event()
            self.add_done_callback(lambda _: done.set())
            done.wait()
        return super().wait()

    def then(self, callback: Callable[[torch.futures.Future[Any]], Any]) -> "_Future":
        following = _Future()

        def run(_: object) -> None:
            try:
                value = callback(self)
            except Exception as error:
                following.set_exception(error)
            else:
                following.set_result(value)

        self.add_done_callback(run)
        return following


class Work(Owner):
    """A call made with `async_op=True`. Dropping or closing it lets the call go on."""

    _free = lib.Work_Free

    def __init__(
        self,
        start: Callable[[CData], CData],
        outputs: list[TensorLike],
        borrowed: list[object],
        group: object,
    ) -> None:
        self._outputs = outputs
        # So that the collector does not close the group under its pending work.
        self._group = group
        self._future: _Future | None = None
        # The library keeps torch tensors alive by itself.
        plain = [held for held in borrowed if not isinstance(held, torch.Tensor)]
        received = ffi.new("DdpWork**")
        try:
            check(start(received))
            self._adopt(received[0], plain)
        except BaseException:
            # After Ctrl-C the call goes on, and must not write to memory that has been freed.
            if received[0]:
                self._adopt(received[0], plain)
            raise

    def _adopt(self, handle: CData, plain: list[object]) -> None:
        if plain:
            _on_completion(handle, lambda _: plain.clear())
        if not self._handle:
            self._own(ffi.gc(handle, lib.glue_drop_work))

    def wait(self, timeout: Timeout = None) -> bool:
        """Wait for the call to end, and raise its error or return True.

        If `timeout` runs out first, this raises `TimeoutError` and the call stays pending.
        """
        check(lib.Work_wait(self._handle, to_milliseconds(timeout)))
        return True

    def is_completed(self) -> bool:
        """Return whether the call has ended, well or badly."""
        return bool(result("int32_t", lib.Work_is_completed, self._handle))

    def is_success(self) -> bool:
        """Return whether the call has ended well."""
        return self.is_completed() and self.exception() is None

    def exception(self) -> Error | None:
        """Return the call's error; None if it succeeded or is still pending."""
        if self.is_completed():
            try:
                self.wait()
            except Error as error:
                return error
        return None

    def result(self) -> list[TensorLike]:
        """Wait for the call, and return its outputs."""
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        """Return the sender's rank in the group, once a receive has ended."""
        return int(result("int64_t", lib.Work_source_rank, self._handle))

    def get_future(self) -> torch.futures.Future[list[TensorLike]]:
        """Return a torch future of the call's outputs. Its callbacks run on another thread."""
        if self._future is None:
            future, outputs = _Future(), list(self._outputs)

            def complete(error: BaseException | None) -> None:
                if error is None:
                    future.set_result(outputs)
                else:
                    future.set_exception(error)

            _on_completion(self._handle, complete)
            self._future = future
        return self._future


def _on_completion(work: CData, callback: Callable[[BaseException | None], None]) -> None:
    with lend(callback) as user_data:
        check(lib.Work_on_completion(work, lib.py_work_done, user_data, lib.py_release))


@implements("py_work_done")
def _work_done(user_data: CData, error: CData) -> None:
    ffi.from_handle(user_data)(read_error(error) if error else None)
