"""Finding out, inside a rank, whether all its threads wait and what for."""

import contextlib
import json
import linecache
import os
import platform
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Collection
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


class Signals:
    """Knows whether a signal's handler is still to run. A wait runs it within 0.1 s."""

    def __init__(self) -> None:
        self._readable, self._writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._due_until = 0.0

    def listen(self) -> None:
        """Call this on the main thread before each run, since an event loop may have undone it."""
        signal.set_wakeup_fd(self._writable, warn_on_full_buffer=False)

    def are_due(self) -> bool:
        has_timer = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        with contextlib.suppress(BlockingIOError):
            os.read(self._readable, 1 << 16)
            self._due_until = time.monotonic() + 0.2
        return has_timer or time.monotonic() < self._due_until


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


def _awaits_other_thread(task: int) -> bool:
    """Return whether a thread waits with no timeout on a lock that only this process can reach."""
    call, *arguments = _read_task(task, "syscall").split()
    return call == _FUTEX and int(arguments[1], 16) & _FUTEX_PRIVATE != 0 and arguments[3] == "0x0"


def _all_sleep(known_to_wait: Collection[int], must_wait: Collection[int]) -> bool:
    """Return whether every other thread sleeps, and none will wake by itself to do anything."""
    for task in {*map(int, os.listdir("/proc/self/task"))} - {threading.get_native_id()}:
        name, _, fields = _read_task(task, "stat").partition("(")[2].rpartition(") ")
        serves = name.startswith(_SERVING_THREADS) and task not in must_wait
        if fields[0] != "S" or not (task in known_to_wait or serves or _awaits_other_thread(task)):
            return False
    return True


def describe_waits() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the threads that wait in the library, and the state of each group."""
    (text,) = take_bytes([result("DdpBytes*", lib.ddpffi_describe_waits)], bytes)
    described = json.loads(text)
    return described["threads"], described["groups"]


def find_waits(has_returned: bool) -> Waits | None:
    """Return None unless all the other threads of this process wait.

    Once the function under test has returned, the main thread counts as waiting.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    threads, groups = describe_waits()
    main = threading.main_thread().ident
    waiting = {each["thread"] for each in threads} | ({main} if has_returned else set())
    tasks = {each.ident: each.native_id or 0 for each in threading.enumerate()}
    # A callback that a library's thread runs is busy, unless it waits in a call of its own.
    if frames.keys() - waiting - tasks.keys():
        return None
    in_calls = {task for ident, task in tasks.items() if ident in waiting}
    in_python = {task for ident, task in tasks.items() if ident in frames}
    try:
        if not _all_sleep(in_calls, in_python):
            return None
    except OSError:
        return None  # A thread has just ended, or the kernel does not tell.
    lines = [source_line(frames[ident]) for ident in sorted(frames, key=lambda each: each != main)]
    return Waits(os.getpid(), threads, groups, [line for line in lines if line])
