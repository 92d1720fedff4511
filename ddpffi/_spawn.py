"""Calling a function in several processes that can form a group."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import operator
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ddpffi import errors
from ddpffi._launch import bystander
from ddpffi._launch.environment import Placement
from ddpffi._launch.pickling import Call, from_bytes, to_bytes
from ddpffi._launch.supervisor import (
    CAUSE_SECONDS,
    Supervisor,
    become_rank,
    describe_exit,
    mark_forks,
)
from ddpffi.errors import RankFailedError

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.05
_OMP_PAUSE_SOFT = 1
# A rank's report is one of these bytes, the length of the rest in 8 bytes, and the rest.
_RETURNED, _RAISED = b"R", b"E"
_HEADER_BYTES = 9


class _Raised(NamedTuple):
    summary: str
    is_bystander: bool
    pickled: bytes


def spawn(
    fn: Callable[..., _Result],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    *,
    start_method: Literal["spawn", "fork"] | None = None,
) -> list[_Result]:
    """Call `fn(rank, *args)` in `nprocs` processes, and return the results in rank order.

    Each process has the environment that `init_process_group()` and `ProcessGroup.from_env()` read.
    If one fails, the others are stopped and `RankFailedError` is raised. No process outlives this
    call, or the caller's process. Arguments and results are copies, apart from tensors in `args`
    that are already in shared memory or on a GPU.

    `start_method` is "spawn" by default, and "fork" for a function that a new interpreter could not
    import: a lambda, a nested function, or one from an interactive session.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if operator.index(nprocs) < 1:
        raise errors.InvalidArgumentError(f"nprocs must be 1 or more, but is {nprocs}")
    if start_method not in (None, "spawn", "fork"):
        raise errors.InvalidArgumentError(
            f'start_method must be "spawn" or "fork", but is {start_method!r}'
        )
    args = tuple(args)
    start_method = start_method or ("spawn" if _is_importable(fn) else "fork")
    context: Any = multiprocessing.get_context(start_method)
    threads_are_safe = start_method == "spawn" or _end_openmp_threads()

    with _reserve_port() as port, contextlib.ExitStack() as pipes, Supervisor() as supervisor:
        placement = Placement("127.0.0.1", port, False, (nprocs,))
        reports = {}
        for rank in placement.ranks:
            environment = {**placement.environment(rank), supervisor.mark: "1"}
            if not threads_are_safe:
                environment["OMP_NUM_THREADS"] = "1"
            reader, writer = context.Pipe(duplex=False)
            reports[rank] = _Report(rank, pipes.enter_context(reader))
            call = Call(fn, (rank, *args))
            with writer:
                process = context.Process(
                    target=_run_rank,
                    args=(os.getpid(), supervisor.mark, environment, writer, call),
                    name=f"rank-{rank}",
                )
                process.start()
            supervisor.add(rank, process.pid, lambda p=process: p.exitcode)  # type: ignore[misc]
        _watch(supervisor, reports)
    return [report.result() for report in reports.values()]


def _is_importable(fn: Callable[..., object]) -> bool:
    fn = getattr(fn, "func", fn)  # A functools.partial.
    if "<" in getattr(fn, "__qualname__", ""):
        return False
    if getattr(fn, "__module__", None) != "__main__":
        return True
    return os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))


def _end_openmp_threads() -> bool:
    """End this thread's OpenMP workers, for which a forked child would wait forever."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and pause(_OMP_PAUSE_SOFT) == 0


@contextlib.contextmanager
def _reserve_port() -> Iterator[int]:
    # While this is bound the kernel gives the port to nobody else, yet rank 0 may listen on it.
    # Rank 0 hosts the store so that a function which picks its own address and port works too.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _run_rank(
    parent: int,
    mark: str,
    environment: dict[str, str],
    pipe: Connection,
    call: Callable[[], object],
) -> None:
    become_rank(parent)
    mark_forks(mark)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(environment)
    os.environ.pop(bystander.NOTE_VARIABLE, None)
    # torch read the variable when it was imported.
    if (threads := environment["OMP_NUM_THREADS"]).isdigit() and int(threads) > 0:
        torch.set_num_threads(int(threads))

    kind, body = _make_report(call)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with open(pipe.fileno(), "wb", closefd=False) as file:
        file.write(kind + len(body).to_bytes(_HEADER_BYTES - 1, "little"))
        file.write(body)


def _make_report(call: Callable[[], object]) -> tuple[bytes, bytes]:
    try:
        result = call()
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
        result = None
    except BaseException as error:
        return _RAISED, _describe("raised an exception", error)
    try:
        return _RETURNED, to_bytes(result)
    except Exception as error:
        return _RAISED, _describe("returned a result that cannot be pickled", error)


def _describe(event: str, error: BaseException) -> bytes:
    summary = f"{event}:\n\n{''.join(traceback.format_exception(error)).rstrip()}"
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    return pickle.dumps(_Raised(summary, bystander.is_bystander(error), pickled))


class _Report:
    """What a rank sends back. Reading never blocks, since the rank may die halfway."""

    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank = rank
        self.pipe = pipe
        self.is_open = True
        self._received = bytearray()
        os.set_blocking(pipe.fileno(), False)

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self.pipe.fileno(), 1 << 16):
                self._received += chunk
            self.is_open = False

    def holds(self, kind: bytes) -> bool:
        size = int.from_bytes(self._received[1:_HEADER_BYTES], "little")
        return self._received[:1] == kind and len(self._received) == _HEADER_BYTES + size

    def exception(self) -> tuple[RankFailedError, bool]:
        """Return the error to raise, and whether the rank was a bystander."""
        raised: _Raised = pickle.loads(self._received[_HEADER_BYTES:])
        error = RankFailedError(f"rank {self.rank} {raised.summary}", self.rank)
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(raised.pickled)
        return error, raised.is_bystander

    def result(self) -> Any:
        received, self._received = self._received, bytearray()
        try:
            return from_bytes(memoryview(received)[_HEADER_BYTES:])
        except Exception as error:
            message = f"rank {self.rank} returned a result that cannot be unpickled: {error}"
            raise RankFailedError(message, self.rank) from error


def _watch(supervisor: Supervisor, reports: dict[int, _Report]) -> None:
    """Return once every rank has returned and exited, or raise for the one that failed first."""
    pending = dict(reports)
    effect: RankFailedError | None = None
    give_up_at = 0.0
    while pending and (effect is None or time.monotonic() < give_up_at):
        pipes = [report.pipe for report in pending.values() if report.is_open]
        multiprocessing.connection.wait(pipes, _POLL_SECONDS if pipes else _POLL_SECONDS / 10)
        ended = supervisor.collect()
        for rank, report in list(pending.items()):
            report.read()
            if report.holds(_RAISED):
                error, is_bystander = report.exception()
                if not is_bystander:
                    raise error
                if effect is None:
                    effect, give_up_at = error, time.monotonic() + CAUSE_SECONDS
                del pending[rank]
            elif rank in ended:
                code = ended[rank]
                if code != 0 or not report.holds(_RETURNED):
                    when = "" if code else " before its function returned"
                    raise RankFailedError(f"rank {rank} {describe_exit(code)}{when}", rank, code)
                del pending[rank]
    if effect:
        raise effect
