"""In a program that has torch, a store's timeout is torch.distributed's `DistStoreError` too."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from ddpffi import errors


@functools.cache
def _joined_with(stock: type) -> type[errors.TimeoutError]:
    members = {"__module__": errors.__name__, "__reduce__": _reduce}
    return type("TimeoutError", (errors.TimeoutError, stock), members)


def _new_timeout(message: str, ranks: tuple[int, ...]) -> errors.TimeoutError:
    stock = getattr(sys.modules.get("torch.distributed"), "DistStoreError", None)
    return (errors.TimeoutError if stock is None else _joined_with(stock))(message, ranks)


def _reduce(error: errors.TimeoutError) -> object:
    return _new_timeout, (str(error), error.ranks), vars(error)


@contextlib.contextmanager
def waiting_on_store() -> Iterator[None]:
    try:
        yield
    except errors.TimeoutError as error:
        if type(error) is errors.TimeoutError:
            error.__class__ = type(_new_timeout("", ()))
        raise
