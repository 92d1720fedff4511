"""The exceptions of ddpffi: one class for each error code of the C ABI."""

import builtins
from collections.abc import Iterable


class Error(RuntimeError):
    """Base of all ddpffi errors. `code` is the C ABI's; `ranks` are the ranks at fault.

    `operation` names the call that failed, if any. `is_bystander` says that this rank did nothing
    wrong, and only suffers from another's fault.
    """

    code: int = 0
    operation: str = ""
    is_bystander: bool = False

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(ranks)


class InvalidArgumentError(Error, ValueError):
    """This rank refused an argument. Nothing was written."""

    code = 1


class ClosedError(Error, ValueError):
    """The object was closed, or inherited through a fork."""

    code = 2


class UnsupportedError(Error, NotImplementedError):
    """Not possible in this build, on this backend or for this dtype."""

    code = 3


class MismatchError(Error, ValueError):
    """The ranks made different calls. Nothing was written, and the group normally still works.

    `ranks` are those that differ from the most common call.
    """

    code = 4


class TimeoutError(Error, builtins.TimeoutError):  # noqa: A001
    """A wait ran out. `ranks` are the late ones, where that is known."""

    code = 5


class PeerLostError(Error, ConnectionError):
    """A rank or the store's server died, left or became unreachable."""

    code = 6


class InterruptedError(Error, builtins.InterruptedError):  # noqa: A001
    """A call was interrupted. The interrupted call itself raises the signal handler's exception."""

    code = 7


class AbortedError(Error):
    """Some rank called `abort()`, or was interrupted in a collective."""

    code = 8


class SystemCallError(Error, OSError):
    """The operating system refused something: a port, a file, memory."""

    code = 9
    # A plain attribute, because pickling would lose the value of OSError's own `errno` field.
    errno: int | None = None


class CallbackError(Error):
    """A callback that the library called failed."""

    code = 10


class InternalError(Error):
    """An unforeseen failure inside ddpffi or torch."""

    code = 11


class RankFailedError(Error):
    """A rank of `spawn` raised, exited or was killed. The C ABI has no code for that.

    If it raised, the message holds its traceback, and `__cause__` is its exception where that could
    be pickled. Otherwise `exit_code` is its exit code, or minus the signal that killed it.
    """

    def __init__(self, message: str = "", rank: int = 0, exit_code: int | None = None) -> None:
        super().__init__(message, [rank])
        self.rank = rank
        self.exit_code = exit_code


class DivergenceWarning(RuntimeWarning):
    """The ranks of a data-parallel model no longer hold the same parameters."""
