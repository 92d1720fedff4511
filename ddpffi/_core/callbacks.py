"""Python objects as the user data of C callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ddpffi._core.calls import CData
from ddpffi._core.native import ffi

# A cffi handle keeps its object alive, and this keeps the handle alive until C releases it.
_lent: set[CData] = set()


@contextmanager
def lend(target: object) -> Iterator[CData]:
    """Give user data for a call that takes `lib.py_release`. If that call fails, take it back."""
    user_data = ffi.new_handle(target)
    _lent.add(user_data)
    try:
        yield user_data
    except Exception:
        _lent.discard(user_data)
        raise


def implements(
    name: str, on_error: Callable[..., CData] | None = None
) -> Callable[[Callable[..., Any]], object]:
    """Make the decorated function the body of the C function `lib.<name>`.

    If it raises, even by Ctrl-C on entry, `on_error` gets `sys.exc_info()` and gives the result.
    """
    return ffi.def_extern(name=name, onerror=on_error)  # type: ignore[no-any-return]


@implements("py_release")
def _release(user_data: CData) -> None:
    _lent.discard(user_data)
