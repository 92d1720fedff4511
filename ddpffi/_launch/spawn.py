"""Calling a function in several processes that can form a group."""

import contextlib
import ctypes
import functools
import math
import multiprocessing
import multiprocessing.connection
import operator
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

import torch

from ddpffi import errors
from ddpffi._launch.console import Console, RankConsole
from ddpffi._launch.environment import Placement, Role, reserve_port
from ddpffi._launch.failure import RankFailure, first_cause
from ddpffi._launch.pickling import Call, from_bytes, to_bytes
from ddpffi._launch.reports import REPORT_VARIABLE
from ddpffi._launch.supervisor import (
    CAUSE_SECONDS,
    SHUTDOWN_SECONDS,
    SHUTDOWN_VARIABLE,
    Supervisor,
    describe_exit,
)
from ddpffi._launch.witness import WITNESS_VARIABLE
from ddpffi.errors import RankFailedError

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.05
_OMP_PAUSE_SOFT = 1
# A rank's reply is one of these bytes, the length of the rest in 8 bytes, and the rest.
_RETURNED, _RAISED = b"R", b"E"
_HEADER_BYTES = 9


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
    call, or the caller's process, but each gets the shutdown timeout to end by itself. Arguments
    and results are copies, apart from tensors in `args` that are in shared memory or on a GPU.

    `start_method` is "spawn" by default, and "fork" for a function that a new interpreter could not
    import: a lambda, a nested function, or one from an interactive session. Forking is quicker, and
    works after the parent has used OpenMP or autograd on the CPU, but not after CUDA.

    Rank 0 serves the store. `fn` may set its own MASTER_PORT, and must do so if it uses "env://"
    with both stock torch.distributed and ddpffi. The shutdown timeout is
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT. A `KeyboardInterrupt` in the parent reaches the ranks as SIGINT.
    `breakpoint()` in a rank needs the parent to have an input, and `pdb.set_trace()` gets none.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if operator.index(nprocs) < 1:
        raise errors.InvalidArgumentError(f"nprocs must be 1 or more, but is {nprocs}")
    if start_method not in (None, "spawn", "fork"):
        raise errors.InvalidArgumentError(
            f'start_method must be "spawn" or "fork", but is {start_method!r}'
        )
    args, shutdown_timeout = tuple(args), _shutdown_timeout()
    start_method = start_method or ("spawn" if _is_importable(fn) else "fork")
    threads_are_safe = start_method == "spawn" or _end_openmp_threads()

    with (
        reserve_port() as port,
        contextlib.ExitStack() as pipes,
        Console() as console,
        Supervisor() as supervisor,
    ):
        # Rank 0 serves the store, so that `fn` may also pick its own address and port.
        # It may then meet the ranks of other calls of spawn, so the job gets no name of its own.
        run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
        role = Role("default", 0, nprocs)
        placement = Placement("127.0.0.1", port, False, (nprocs,), role, run_id=run_id)
        replies = {}
        for rank in placement.ranks:
            environment = placement.environment(rank)
            if not threads_are_safe:
                environment["OMP_NUM_THREADS"] = "1"
            reader, writer = multiprocessing.Pipe(duplex=False)
            replies[rank] = _Reply(rank, pipes.enter_context(reader))
            call = Call(fn, (rank, *args))
            with writer, contextlib.closing(console.for_rank(rank)) as lent:
                supervisor.start_function(
                    rank, _run_rank, environment, writer, lent, call, method=start_method
                )
        console.start()
        try:
            _wait_for_ranks(supervisor, replies, console)
        except KeyboardInterrupt:
            supervisor.ask_to_stop(signal.SIGINT)
            raise
        finally:
            supervisor.ask_to_stop(signal.SIGTERM)
            pause = functools.partial(_read_replies, replies.values(), [])
            supervisor.wait_for_shutdown(shutdown_timeout, pause, _tell)
    return [reply.result() for reply in replies.values()]


def _shutdown_timeout() -> float:
    text = os.environ.get(SHUTDOWN_VARIABLE, "").strip() or SHUTDOWN_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise errors.InvalidArgumentError(f"{SHUTDOWN_VARIABLE} must be seconds, but is {text!r}")


def _tell(message: str) -> None:
    print(f"ddpffi.spawn: {message}", file=sys.stderr, flush=True)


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


def _run_rank(
    environment: dict[str, str], pipe: Connection, console: RankConsole, call: Callable[[], object]
) -> None:
    console.take_over()
    os.environ.update(environment)
    os.environ.pop(REPORT_VARIABLE, None)
    os.environ.pop(WITNESS_VARIABLE, None)
    # torch has already read OMP_NUM_THREADS, when it was imported.
    if (threads := environment.get("OMP_NUM_THREADS", "")).isdigit() and int(threads) > 0:
        torch.set_num_threads(int(threads))

    kind, body = _make_reply(call)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with open(pipe.fileno(), "wb", closefd=False) as file:
        file.write(kind + len(body).to_bytes(_HEADER_BYTES - 1, "little"))
        file.write(body)


def _make_reply(call: Callable[[], object]) -> tuple[bytes, bytes]:
    try:
        result = call()
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
        result = None
    except BaseException as error:
        event = "raised an exception:"
        if type(error).__name__ == "BdbQuit":
            event = (
                "left its debugger. Only breakpoint() gets input in a rank, not pdb.set_trace():"
            )
        return _RAISED, pickle.dumps(RankFailure.of(event, error))
    try:
        return _RETURNED, to_bytes(result)
    except Exception as error:
        event = "returned a result that cannot be pickled:"
        return _RAISED, pickle.dumps(RankFailure.of(event, error))


class _Reply:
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

    def _holds(self, kind: bytes) -> bool:
        size = int.from_bytes(self._received[1:_HEADER_BYTES], "little")
        return self._received[:1] == kind and len(self._received) == _HEADER_BYTES + size

    def failure(self, exit_code: int | None) -> RankFailure | None:
        """Return how the rank has failed, if it has. `exit_code` is None while it runs."""
        if self._holds(_RAISED):
            failure: RankFailure = pickle.loads(self._received[_HEADER_BYTES:])
            return failure
        if exit_code is None or (exit_code == 0 and self._holds(_RETURNED)):
            return None
        when = "" if exit_code else " before its function returned"
        return RankFailure(describe_exit(exit_code) + when, exit_code=exit_code)

    def result(self) -> Any:
        received, self._received = self._received, bytearray()
        try:
            return from_bytes(memoryview(received)[_HEADER_BYTES:])
        except Exception as error:
            message = f"rank {self.rank} returned a result that cannot be unpickled: {error}"
            raise RankFailedError(message, self.rank) from error


def _read_replies(replies: Iterable[_Reply], others: list[Connection]) -> None:
    """Wait briefly for something to read, here or in `others`, and read the replies."""
    unfinished = [reply for reply in replies if reply.is_open]
    pipes = [reply.pipe for reply in unfinished]
    multiprocessing.connection.wait(pipes + others, _POLL_SECONDS if pipes else _POLL_SECONDS / 5)
    for reply in unfinished:
        reply.read()


def _wait_for_ranks(supervisor: Supervisor, replies: dict[int, _Reply], console: Console) -> None:
    """Return once every rank has returned and exited, or raise for the one that failed first."""
    pending = dict(replies)
    failures: dict[int, RankFailure] = {}
    deadline = math.inf
    while pending and time.monotonic() < deadline:
        _read_replies(pending.values(), console.debuggers)
        console.serve_debuggers()
        ended = supervisor.collect()
        for rank, reply in list(pending.items()):
            reply.read()
            failure = reply.failure(ended.get(rank))
            if failure:
                failures[rank] = failure
                # After a bystander's failure, the rank at fault gets time to fail too.
                deadline = min(deadline, time.monotonic() + CAUSE_SECONDS * failure.is_bystander)
            if failure or rank in ended:
                del pending[rank]
    if failures:
        raise first_cause(failures)
