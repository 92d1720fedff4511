"""Finding out, inside a rank, whether all its threads wait and what for."""

import contextlib
import gc
import json
import linecache
import os
import platform
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from ddpffi._core.calls import result, take_bytes
from ddpffi._core.native import lib

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128
# These threads only serve calls, and what is pending for them shows in the groups.
_SERVING_THREADS = ("ddpffi-", "gloo_tcp_loop", "pt_tcpstore")
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (Path(__file__).parent, torch.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Waits(NamedTuple):
    """A rank in which no thread can go on by itself. See `ddpffi_describe_waits` for the lists."""

    pid: int
    threads: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    # Where the program's threads are, the main one first.
    lines: list[str]


def _is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not (is_standard or file.startswith(_LIBRARIES))


def source_line(frame: FrameType | None) -> str:
    """Show the innermost line of a stack that is the program's own, as a traceback would."""
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number).strip()
    return f'  File "{file}", line {number}, in {frame.f_code.co_name}\n    {text}'.rstrip()


def _read_task(task: int, name: str) -> str:
    with open(f"/proc/self/task/{task}/{name}", "rb", buffering=0) as file:
        return file.read(1024).decode(errors="replace")


def _awaits_other_thread(system_call: str) -> bool:
    """Return whether this is a wait with no timeout, on a lock that only this process can reach."""
    call, *arguments = system_call.split()
    return call == _FUTEX and int(arguments[1], 16) & _FUTEX_PRIVATE != 0 and arguments[3] == "0x0"


def _all_sleep(waiting: Collection[int | None]) -> bool:
    """Return whether every other thread sleeps, and none will wake by itself to do anything."""
    idents = {each.native_id: each.ident for each in threading.enumerate()}
    for task in {*map(int, os.listdir("/proc/self/task"))} - {threading.get_native_id()}:
        name, _, fields = _read_task(task, "stat").partition("(")[2].rpartition(") ")
        # A thread that a callback starts takes the name of the library's thread.
        serves = name.startswith(_SERVING_THREADS) and not _is_started_by_python(idents.get(task))
        is_known = serves or idents.get(task, 0) in waiting
        if fields[0] != "S" or not (is_known or _awaits_other_thread(_read_task(task, "syscall"))):
            return False
    return True


def describe_waits() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the threads that wait in the library, and the state of each group."""
    (text,) = take_bytes([result("DdpBytes*", lib.ddpffi_describe_waits)], bytes)
    described = json.loads(text)
    return described["threads"], described["groups"]


def _is_started_by_python(ident: int | None) -> bool:
    # The threading module also lists a foreign thread, once that has asked for its own object.
    known = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
    return ident is not None and any(each.ident == ident for each in known)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Before Python 3.12, a finalizer could run, and other threads too, while a frame is read."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class WaitFinder:
    """Make it on the main thread, and call `find` on another."""

    def __init__(self) -> None:
        self._main = threading.get_ident()
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._handlers_due_until = 0.0
        # Kept open, so that a test which counts descriptors does not see one come and go.
        self._main_call = -1
        with contextlib.suppress(OSError):
            self._main_call = os.open("/proc/thread-self/syscall", os.O_RDONLY)

    def listen_for_signals(self) -> None:
        """Call this on the main thread before each run, since an event loop may have undone it."""
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)

    def _is_handler_due(self) -> bool:
        has_timer = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        with contextlib.suppress(BlockingIOError):
            os.read(self._signals, 1 << 16)
            # A wait in the library runs a signal's handler within half of this time.
            self._handlers_due_until = time.monotonic() + 0.2
        return has_timer or time.monotonic() < self._handlers_due_until

    def find(self, has_returned: bool) -> Waits | None:
        """Return None unless all the other threads of this process wait.

        Once the function under test has returned, the main thread counts as waiting.
        """
        threads, groups = describe_waits()
        waiting = {each["thread"] for each in threads} | ({self._main} if has_returned else set())
        try:
            if self._main not in waiting and not _awaits_other_thread(
                os.pread(self._main_call, 1024, 0).decode()
            ):
                return None
            if self._is_handler_due() or not _all_sleep(waiting):
                return None
        except OSError:
            return None  # A thread has just ended, or the kernel does not tell.
        with _without_collections():
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            # A callback that a library's thread runs is busy, unless it waits in a call of its own.
            for ident in frames.keys() - waiting:
                if not _is_started_by_python(ident):
                    return None
            order = sorted(frames, key=lambda ident: ident != self._main)
            lines = [line for ident in order if (line := source_line(frames[ident]))]
        return Waits(os.getpid(), threads, groups, lines)
