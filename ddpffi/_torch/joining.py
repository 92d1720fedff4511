"""A stand-in for torch's default group, in a process that is to join a running job.

The other ranks formed their default group long ago, and would never answer. An `ElasticJob` puts
its own group in this one's place.
"""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as stock

from ddpffi._core.joining import refuse_collective

_bindings: Any = torch._C._distributed_c10d
BACKEND = "ddpffi-joining"
_CALLS = (
    "allreduce",
    "allgather",
    "alltoall",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "scatter",
    "send",
)


class JoiningGroup(stock.ProcessGroup):
    def barrier(self, *arguments: object, **keywords: object) -> Any:
        """Return at once, since the other ranks have passed this point."""
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return _bindings._create_work_from_future(done)

    def getBackendName(self) -> str:
        return BACKEND


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    refuse_collective()


@functools.cache
def register() -> None:
    """Make the backend known to torch."""
    for name in dir(stock.ProcessGroup):
        if name.lstrip("_").replace("_", "").startswith(_CALLS):
            setattr(JoiningGroup, name, _refuse)
    make: Any = JoiningGroup
    stock.Backend.register_backend(
        BACKEND, lambda _, rank, size, __: make(rank, size), devices=["cpu"]
    )
