"""Numbering this process's threads alike on all ranks: see `ddpffi_set_thread_order`."""

import itertools
import sys
import threading
import weakref

from ddpffi._core.callbacks import implements
from ddpffi._core.calls import check
from ddpffi._core.native import lib

# The main thread is 1.
_POOL_WORKER = 2
_next_number = itertools.count(3)
_numbers: "weakref.WeakKeyDictionary[threading.Thread, int]" = weakref.WeakKeyDictionary()


def _is_pool_worker() -> bool:
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_globals.get("__name__") in ("concurrent.futures.thread", "multiprocessing.pool"):
            return True
    return False


@implements("py_thread_order")
def _thread_order() -> int:
    # A pool may give any task to any worker, so all its workers share one number.
    if _is_pool_worker():
        return _POOL_WORKER
    own = 0
    # threading.enumerate() lists the threads in the order in which they started.
    for thread in threading.enumerate():
        number = _numbers.setdefault(thread, next(_next_number))
        if thread.ident == threading.get_ident():
            own = number
    return own


check(lib.glue_order_threads())
