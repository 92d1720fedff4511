"""The outcome of an asynchronous call."""

import contextlib
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from ddpffi._core.callbacks import implements, lend
from ddpffi._core.calls import CData, Timeout, check, read_error, result
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.resource import Owner, after_closing
from ddpffi._core.tensors import TensorLike
from ddpffi.errors import ClosedError, Error

if TYPE_CHECKING:
    from ddpffi._torch.future import Future

_wait = quick.wait
# For each callback that has not returned: an event that is set when it returns, and its call.
_callbacks_due: dict[threading.Event, object] = {}


class Work(Owner):
    """A call made with `async_op=True`. Dropping or closing it lets the call go on.

    A failure that nobody has waited for is raised by the group's next call, or by its close.

    Under asyncio, `await work` gives what `result()` does. Cancelling that leaves the call pending.
    """

    # _work.c makes these objects, and slots are the quickest for it to fill.
    __slots__ = ("_group", "_outputs", "_pending")

    # An object of _work.c, which owns the handle and keeps borrowed arrays alive until the end.
    _pending: object
    _outputs: list[TensorLike]
    # Keeps the garbage collector from closing the group while the work is pending.
    _group: object
    _future: "Future | None" = None

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`. This object goes on owning it."""
        return _handle_of(self._pending)

    @property
    def closed(self) -> bool:
        """Whether the handle is no longer usable in this process."""
        try:
            self.is_completed()
        except ClosedError:
            return True
        return False

    def close(self) -> None:
        """Free the handle. Closing again does nothing."""
        quick.close(self._pending)

    def wait(self, timeout: Timeout = None) -> bool:
        """Wait for the call to end, and raise its error or return True.

        If `timeout` runs out first, this raises `TimeoutError` and the call stays pending.
        """
        return _wait(self._pending, timeout, True)  # type: ignore[no-any-return]

    def wait_for(self, timeout: Timeout) -> bool:
        """As `wait`, but return False if `timeout` runs out. A `TimeoutError` is the call's own."""
        return bool(_wait(self._pending, timeout, timeout is None))

    def is_completed(self) -> bool:
        """Return whether the call has ended, with or without an error."""
        return _has_ended(self._pending)

    def is_success(self) -> bool:
        """Return whether the call has ended without an error."""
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
        return int(result("int64_t", lib.Work_source_rank, self.handle))

    def get_future(self) -> "Future":
        """Return a torch future of the call's outputs. Its callbacks run on another thread."""
        if self._future is None:
            import torch

            from ddpffi._torch.future import Future

            outputs = list(self._outputs)
            on_gpus = (each for each in outputs if isinstance(each, torch.Tensor) and each.is_cuda)
            future = Future(list({each.device for each in on_gpus}))
            _on_completion(self._pending, lambda error: future.complete(outputs, error))
            self._future = future
        return self._future

    def __await__(self) -> Generator[Any, None, list[TensorLike]]:
        if not self.is_completed():
            # A program that does not use asyncio saves several MiB by not importing it.
            import asyncio

            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                # The loop may have been closed.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(ended.set)

            _on_completion(self._pending, wake)
            yield from ended.wait().__await__()
        return self.result()


quick.connect(work_type=Work)


def _handle_of(pending: object) -> CData:
    return ffi.cast("DdpWork*", quick.address_of(pending))


def _has_ended(pending: object) -> bool:
    return bool(result("int32_t", lib.Work_is_completed, _handle_of(pending)))


def _on_completion(pending: object, callback: Callable[[BaseException | None], None]) -> None:
    returned = threading.Event()

    def run(error: BaseException | None) -> None:
        try:
            callback(error)
        finally:
            _callbacks_due.pop(returned, None)
            returned.set()

    _callbacks_due[returned] = pending
    try:
        with lend(run) as data:
            check(
                lib.Work_on_completion(_handle_of(pending), lib.py_work_done, data, lib.py_release)
            )
    except BaseException:
        _callbacks_due.pop(returned, None)
        raise


def _wait_for_callbacks() -> None:
    """Keep the interpreter alive for running callbacks, which closing a group does not wait for."""
    for returned, pending in list(_callbacks_due.items()):
        with contextlib.suppress(ClosedError):
            if _has_ended(pending):
                returned.wait()


after_closing.append(_wait_for_callbacks)


@implements("py_work_done")
def _work_done(user_data: CData, error: CData) -> None:
    ffi.from_handle(user_data)(read_error(error) if error else None)
