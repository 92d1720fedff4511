"""The lifetime of an object that owns a handle."""

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from ddpffi._core import exiting, threads  # noqa: F401 (it installs a callback)
from ddpffi._core.calls import CData, address_of, check
from ddpffi._core.native import ffi

_Self = TypeVar("_Self", bound="Closing")
_Owner = TypeVar("_Owner", bound="Owner")

_open: "weakref.WeakValueDictionary[int, Resource]" = weakref.WeakValueDictionary()
#: Run at exit, once everything has been closed.
after_closing: list[Callable[[], None]] = []


class Closing:
    """The end of a `with` block calls `close()`."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Owner(Closing):
    """Owns one handle. `close()` frees it, as does the end of a `with` block."""

    _free: ClassVar[Any]

    # The handle is kept after close(). The library never reuses one, and refuses a freed one.
    _handle: CData = ffi.NULL
    _address = 0
    # Holds the owning process's id until close() pops it, which only one thread can do.
    _owner: list[int] | None = None

    @classmethod
    def _adopt(cls: type[_Owner], handle: CData) -> _Owner:
        owner = cls.__new__(cls)
        owner._own(handle)
        return owner

    def _own(self, handle: CData) -> None:
        self._handle, self._address = handle, address_of(handle)
        self._owner = [os.getpid()]

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`. This object goes on owning it."""
        return self._handle

    @property
    def closed(self) -> bool:
        """Whether the handle is no longer usable in this process."""
        return self._owner != [os.getpid()]

    def close(self) -> None:
        """Free the handle. Closing again does nothing."""
        self._free_with(type(self)._free)

    def _free_with(self, function: Any) -> None:
        try:
            owner = (self._owner or []).pop()
        except IndexError:
            return
        if owner == os.getpid():
            check(function(self._handle))

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")


class Resource(Owner):
    """An owner that is closed when it is dropped, and when the interpreter exits."""

    _warns_if_dropped = True

    def _own(self, handle: CData) -> None:
        super()._own(handle)
        _open[id(self)] = self

    def _close_unattended(self) -> None:
        """Close where no caller could be given an error."""
        self.close()

    # Late in the interpreter's shutdown, this module's globals are gone.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and not self.closed:
            self._close_unattended()
            if self._warns_if_dropped:
                message = f"unclosed {type(self).__name__}"
                warnings.warn(message, ResourceWarning, stacklevel=2, source=self)


@atexit.register
def _close_all() -> None:
    # The library's threads may need the interpreter, so they must end before it does.
    exiting.finish_pending_work()
    for resource in reversed(list(_open.values())):
        resource._close_unattended()
    for step in after_closing:
        step()
