"""Ranks as threads of the calling process."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ddpffi import errors
from ddpffi._launch.bystander import is_bystander
from ddpffi.errors import RankFailedError
from ddpffi.process_group import ProcessGroup
from ddpffi.store import HashStore, Store
from ddpffi.testing._skipping import blame_skipper, refuse_a_turn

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
    """As `RankPool.run`, on a new group of threads, which meet in `store` or in a `HashStore`.

    Nothing is copied. A thread that outlasts `timeout` has its group aborted, but cannot be ended.
    """
    if ranks < 1:
        raise errors.InvalidArgumentError(f"ranks must be 1 or more, but is {ranks}")
    groups: list[ProcessGroup] = []
    results: dict[int, _Result] = {}
    raised: dict[int, BaseException] = {}

    def run(meeting: Store, rank: int) -> None:
        group = None
        try:
            group = ProcessGroup(meeting, rank, ranks, backend, timeout, check=check)
            groups.append(group)
            results[rank] = fn(group, *args)
            refuse_a_turn(group)
        except BaseException as error:
            raised[rank] = error
            if group is not None:
                with contextlib.suppress(errors.Error):
                    group.abort()

    with HashStore() if store is None else contextlib.nullcontext(store) as meeting:
        threads = [
            threading.Thread(target=run, args=(meeting, rank), name=f"rank-{rank}", daemon=True)
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + timeout
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            late = [rank for rank, thread in enumerate(threads) if thread.is_alive()]
            failed = dict(raised)
        finally:
            for group in groups:
                group.close()
    if failed:
        rank = min(failed, key=lambda rank: (is_bystander(failed[rank]), rank))
        error = RankFailedError(f"rank {rank} raised {failed[rank]!r}", rank)
        error.__cause__ = failed[rank]
        raise blame_skipper(error, results)
    if late:
        raise errors.TimeoutError(f"the ranks {late} did not end within {timeout} s", late)
    return [results[rank] for rank in range(ranks)]
