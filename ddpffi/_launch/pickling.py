"""Sending calls and results between processes, with tensors as copies.

By default torch makes multiprocessing share every tensor's memory. All ranks would then update the
same parameters, and a result would become unreadable once its rank had exited.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch


def to_bytes(value: object, pickle_module: Any = pickle) -> bytes:
    """Pickle a value. Unlike plain pickle, this keeps tensors of every dtype, and their views."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module, pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def from_bytes(pickled: bytes | memoryview) -> Any:
    """Undo `to_bytes`, for bytes from a process of our own."""
    return torch.load(io.BytesIO(pickled), weights_only=False)


def _storage_from_bytes(pickled: bytes) -> Any:
    return from_bytes(pickled).untyped_storage()


class _CopyingPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.UntypedStorage) or value.device.type != "cpu":
            return NotImplemented
        if value.is_shared():
            return NotImplemented
        return _storage_from_bytes, (to_bytes(torch.empty(0, dtype=torch.uint8).set_(value)),)


@dataclass
class _PickledCall:
    pickled: bytes

    def __call__(self) -> object:
        fn, args = pickle.loads(self.pickled)
        self.pickled = b""
        return fn(*args)


@dataclass
class Call:
    """A call for another process, which unpickles it only when it makes it."""

    fn: Callable[..., object]
    args: tuple[object, ...]

    def __call__(self) -> object:
        return self.fn(*self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs while a process starts, the one time at which queues and locks can be pickled.
        try:
            return _PickledCall, (bytes(_CopyingPickler.dumps((self.fn, self.args))),)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f'fn and args must be picklable unless start_method is "fork": {error}'
            ) from error
