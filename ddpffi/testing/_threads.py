"""Ranks as threads of the calling process."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ddpffi import errors
from ddpffi._launch.failure import RankFailure, is_bystander
from ddpffi.process_group import ProcessGroup
from ddpffi.store import HashStore, Store
from ddpffi.testing._blame import GRACE_SECONDS, Failed, blame, refuse_next_call, was_aborted
from ddpffi.testing._frameworks import as_verdict

_Result = TypeVar("_Result")


def run_in_threads(
    fn: Callable[..., _Result],
    *args: object,
    ranks: int = 2,
    backend: str = "auto",
    check: bool = True,
    timeout: float = 60,
    store: Store | None = None,
) -> list[_Result]:
    """As `RankPool.run`, on a new group of threads, formed through `store` or a `HashStore`.

    Nothing is copied. A thread that outlasts `timeout` has its group aborted, but cannot be ended.
    """
    if ranks < 1:
        raise errors.InvalidArgumentError(f"ranks must be 1 or more, but is {ranks}")
    groups: list[ProcessGroup] = []
    results: dict[int, _Result] = {}
    raised: dict[int, BaseException] = {}
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(shared_store: Store, rank: int) -> None:
        group = None
        try:
            group = ProcessGroup(shared_store, rank, ranks, backend, timeout, check=check)
            groups.append(group)
            results[rank] = fn(group, *args)
            refuse_next_call(group)
        except BaseException as error:
            raised[rank] = error
            if group is not None:
                with contextlib.suppress(errors.Error):
                    group.abort()
        ended.put(rank)

    with HashStore() if store is None else contextlib.nullcontext(store) as shared_store:
        threads = [
            threading.Thread(
                target=run, args=(shared_store, rank), name=f"rank-{rank}", daemon=True
            )
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + timeout
        try:
            for thread in threads:
                thread.start()
            late = list(range(ranks))
            with contextlib.suppress(queue.Empty):
                while late:
                    rank = ended.get(timeout=max(0, deadline - time.monotonic()))
                    threads[rank].join()
                    late.remove(rank)
                    if rank in raised and not is_bystander(raised[rank]):
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            # Closing the groups makes the late ranks raise too.
            errors_in_time = dict(sorted(raised.items()))
        finally:
            for group in groups:
                group.close()
    for error in errors_in_time.values():
        if as_verdict(error):
            raise error
    if errors_in_time:
        failed = {
            rank: Failed(RankFailure(f"raised {error!r}", is_bystander(error)), was_aborted(error))
            for rank, error in errors_in_time.items()
        }
        raise blame(failed, results, errors_in_time)
    if late:
        raise errors.TimeoutError(f"the ranks {late} did not end within {timeout} s", late)
    return [results[rank] for rank in range(ranks)]
