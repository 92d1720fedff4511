"""Choosing the one error that a run raises when some of its ranks have failed."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import NamedTuple

from ddpffi._core.arguments import refuse
from ddpffi._launch.failure import RankFailure, first_cause, is_bystander
from ddpffi.errors import AbortedError, Error, MismatchError, RankFailedError
from ddpffi.process_group import ProcessGroup

# How long the other ranks have to end once one has failed.
GRACE_SECONDS = 3


class SkippedCollectiveError(MismatchError, RankFailedError):
    """`ranks` returned without a call that another rank made. `rank` is the first of them."""


class Origin(NamedTuple):
    """The line that raised an exception, which pickling would lose, and the exception's class."""

    file: str
    function: str
    first_line: int
    line: int
    kind: str

    @classmethod
    def of(cls, error: BaseException) -> "Origin":
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        code = frame.f_code
        return cls(code.co_filename, code.co_name, code.co_firstlineno, line, type(error).__name__)

    def restore(self, error: BaseException | None) -> BaseException:
        """Give the exception, or a stand-in if it could not be pickled, a traceback of one line."""
        code = compile("frame()", self.file, "eval")
        code = code.replace(co_name=self.function, co_firstlineno=self.first_line)
        frame = eval(code, {"frame": sys._getframe})
        error = RuntimeError(f"{self.kind}, which cannot be pickled") if error is None else error
        return error.with_traceback(TracebackType(None, frame, -1, self.line))


class Failed(NamedTuple):
    """A rank's failure. `origin` is set if it raised."""

    failure: RankFailure
    was_aborted: bool = False
    origin: Origin | None = None

    @classmethod
    def of(cls, error: BaseException, dumps: Callable[[object], bytes]) -> "Failed":
        return cls(RankFailure.of("raised", error, dumps), was_aborted(error), Origin.of(error))


def was_aborted(error: BaseException) -> bool:
    return any(isinstance(e, AbortedError) for e in (error, error.__cause__, error.__context__))


def refuse_next_call(group: ProcessGroup) -> None:
    """Fail the peers' next collective, unless they do the same. It does not block."""
    refuse(group, "it had already returned from the function under test")


def discard(group: ProcessGroup) -> None:
    """Close a group at once, and ignore whatever an earlier run has left in it."""
    with contextlib.suppress(Error):
        group.abort()
    with contextlib.suppress(Error):
        group.close()


def blame(
    failed: Mapping[int, Failed],
    returned: Collection[int],
    raised: Mapping[int, BaseException] | None = None,
) -> RankFailedError:
    """Return the error for a run. `raised` has the exceptions of ranks that are in this process."""
    # A rank that has failed aborts its group, so an abort is the last thing to report.
    order = sorted(failed, key=lambda rank: (failed[rank].was_aborted, rank))
    error = first_cause({rank: failed[rank].failure for rank in order})
    cause, origin = error.__cause__, failed[error.rank].origin
    if raised is not None:
        cause = raised[error.rank]
    elif origin is not None:
        cause = origin.restore(cause)
    is_mismatch = isinstance(cause, MismatchError) and is_bystander(cause)
    skippers = cause.ranks if isinstance(cause, MismatchError) and is_mismatch else ()
    if skippers and set(skippers) <= set(returned):
        names = " and ".join(f"rank {rank}" for rank in skippers)
        text = f"{names} returned without a collective that rank {error.rank} called, so {error}"
        error = SkippedCollectiveError(text, skippers[0])
        error.ranks = skippers
    # Hypothesis tells two bugs apart by the class and line of the context.
    error.__cause__ = error.__context__ = cause
    return error
