"""Why a rank has no result, and which of several failed ranks is the cause."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ddpffi.errors import Error, RankFailedError


def is_bystander(error: BaseException | None) -> bool:
    """Return whether an exception, or one that led to it, is the effect of another rank's fault."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, Error) and error.is_bystander:
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class RankFailure(NamedTuple):
    """A rank's failure, in a form that can be sent to the process that started the rank.

    `text` follows the words "rank N". `pickled` is the exception, if it could be pickled.
    """

    text: str
    is_bystander: bool = False
    pickled: bytes = b""
    exit_code: int | None = None

    @classmethod
    def of(
        cls, event: str, error: BaseException, dumps: Callable[[object], bytes] = pickle.dumps
    ) -> "RankFailure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = dumps(error)
        text = f"{event}\n\n{''.join(traceback.format_exception(error)).rstrip()}"
        return cls(text, is_bystander(error), pickled)


def first_cause(failures: Mapping[int, RankFailure]) -> RankFailedError:
    """Return the error for the first rank in `failures` that is no bystander, or else the first."""
    causes = [rank for rank, failure in failures.items() if not failure.is_bystander]
    rank, *others = causes or list(failures)[:1]
    lines = [f"rank {rank} {failures[rank].text}"]
    lines += [f"rank {each} failed too: {failures[each].text.splitlines()[-1]}" for each in others]
    error = RankFailedError("\n".join(lines), rank, failures[rank].exit_code)
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(failures[rank].pickled)
    return error
