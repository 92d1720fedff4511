"""Sending the outcome of `ElasticJob.on_one_rank`'s function to the other ranks."""

import pickle
from collections.abc import Callable
from typing import Any

from ddpffi.errors import CallbackError


class Call:
    """One rank's view of a call. The rank that makes it keeps the very objects."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._outcome: tuple[Any, Exception | None] | None = None

    def make(self) -> bytes:
        """Call the function, and return its result or its exception for `finish`."""
        try:
            result = self._function()
            pickled = pickle.dumps((result, None))
        except Exception as error:
            self._outcome = None, error
            return pickle.dumps((None, _sendable(error)))
        self._outcome = result, None
        return pickled

    def finish(self, pickled: bytes) -> Any:
        """Return what the function has returned, or raise what it has raised."""
        result, error = self._outcome or (pickle.loads(pickled) if pickled else (None, None))
        if error is not None:
            raise error
        return result


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return CallbackError(f"on_one_rank's function raised {type(error).__name__}: {error}")
    return error
