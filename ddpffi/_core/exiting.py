"""Whether the program is exiting with an error, which limits the wait for its pending work."""

import functools
import multiprocessing.util
import os
import sys
import threading
from typing import NoReturn

from ddpffi._core.native import lib

_exits_by_error = False


def is_error(exception: BaseException | None) -> bool:
    """Return whether leaving a block by this exception counts as a failure."""
    if isinstance(exception, SystemExit):
        return exception.code not in (None, 0)
    return exception is not None and not isinstance(exception, GeneratorExit)


def is_exiting_by_error() -> bool:
    """Return whether an uncaught exception or `sys.exit` is ending the process with an error."""
    return _exits_by_error or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def _is_failing() -> bool:
    return is_exiting_by_error() or is_error(sys.exc_info()[1])


def finish_pending_work() -> bool:
    """Finish or abort the work of all groups. Return whether any has been lost."""
    error = lib.ddpffi_prepare_exit(_is_failing())
    lib.Error_Free(error)
    return bool(error)


@functools.wraps(_original_exit := sys.exit)
def _exit_and_record_status(status: str | int | None = None, /) -> NoReturn:
    # Python does not give the status to exit handlers.
    global _exits_by_error
    if threading.current_thread() is threading.main_thread():
        _exits_by_error = is_error(SystemExit(status))
    _original_exit(status)


def _end_child() -> None:
    if finish_pending_work() and not _is_failing():
        multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
        os._exit(1)


def _prepare_child(_: object = None) -> None:
    """Finish the work in a child of multiprocessing, whose `os._exit` runs no exit handler."""
    global _exits_by_error
    _exits_by_error = False
    multiprocessing.util.Finalize(None, _end_child, exitpriority=-sys.maxsize)


sys.exit = _exit_and_record_status
multiprocessing.util.register_after_fork(sys.modules[__name__], _prepare_child)
if multiprocessing.parent_process() is not None:
    _prepare_child()
