"""Waiting for a condition, so that no test depends on how fast the machine is."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest


def wait_until(condition, seconds=120, explain=lambda: "the wait ran out"):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)


def stat_of(path):
    """Return the fields of `path`/stat that follow the name. The first is the state."""
    return Path(path, "stat").read_text().rpartition(")")[2].split()


def threads_of(pid="self"):
    """Return the name and the stat fields of each thread of a process."""
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found.append(((task / "comm").read_text().strip(), stat_of(task)))
    return found


def is_stopped(pid):
    return all(fields[0] == "T" for _, fields in threads_of(pid))


def send_signal(pid, number):
    """After SIGSTOP, wait until every thread has stopped: `kill` returns before that."""
    os.kill(pid, number)
    if number == signal.SIGSTOP:
        wait_until(lambda: is_stopped(pid))


def _blocked_or_ended(thread):
    """Return a condition: `thread` is asleep, on the same instruction as at the last check."""
    places = [None]

    def condition():
        frame = sys._current_frames().get(thread.ident)
        places.append(frame and (frame.f_code, frame.f_lasti))
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state = stat_of(f"/proc/self/task/{thread.native_id}")[0]
            return state == "S" and places[-1] == places[-2]
        return True

    return condition


def in_thread(function, *args, **kwargs):
    """Return the future of a call on a new thread, which is the future's `thread`."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def blocked_in_thread(function, *args, **kwargs):
    """Return the future of a call on a new thread, once the call has blocked."""
    future = in_thread(function, *args, **kwargs)
    wait_until(_blocked_or_ended(future.thread))
    assert not future.done(), future.result()
    return future


@contextlib.contextmanager
def signal_once_blocked(handler, after=lambda: True):
    """Have a signal run `handler` once the main thread has blocked, and `after()` is true."""
    is_blocked, has_ended = _blocked_or_ended(threading.main_thread()), threading.Event()

    def send():
        wait_until(lambda: has_ended.is_set() or (after() and is_blocked()))
        if not has_ended.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    sender = in_thread(send)
    try:
        yield
    finally:
        has_ended.set()
        sender.result()
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def ended_by_ctrl_c(after=lambda: True):
    """The block must wait in a call, and Ctrl-C must end that call."""
    with signal_once_blocked(signal.default_int_handler, after), pytest.raises(KeyboardInterrupt):
        yield
