"""The backend `"ddpffi"` of stock `torch.distributed`."""

import functools
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpffi._core.arguments import GroupOptions
from ddpffi._core.calls import check, make_error, result
from ddpffi._core.native import lib
from ddpffi._core.resource import Resource

_operators = torch.library.Library("ddpffi", "FRAGMENT")  # type: ignore[no-untyped-call]
#: While this is set, a new backend wraps that group and forms none of its own. It cannot be a field
#: of `Options`, because torch gives the same options to NCCL.
existing_group: ContextVar[Resource | None] = ContextVar("existing_group", default=None)


@dataclass(frozen=True, kw_only=True)
class Options:
    """For `pg_options`: `backend` and `check` mean what they do for `ddpffi.ProcessGroup`."""

    backend: str = "auto"
    check: bool = True
    # A device mesh asks any backend's options for this.
    _timeout: ClassVar[None] = None


def register() -> None:
    """Make the backend known to torch."""
    dist.Backend.register_backend("ddpffi", _create_backend, extended_api=True, devices=["cpu"])


register_once = functools.cache(register)


def _create_backend(settings: Any, given: object) -> Any:
    # With "cpu:ddpffi,cuda:nccl", the options may be NCCL's.
    chosen = given if isinstance(given, Options) else Options()
    options = GroupOptions(chosen.backend, settings.timeout, chosen.check)
    place = settings.store, settings.group_rank, settings.group_size
    if existing := existing_group.get():
        return _attached(*place, lambda name: lib.PG_attach_to_torch(existing.handle, name))
    return _formed(*place, list(settings.global_ranks_in_group), options)


def form_like_gloo(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a backend that, like Gloo, needs no NCCL and may join the ranks of several jobs."""
    options = GroupOptions("auto", timeout, skip_nccl=True, skip_job_check=True)
    return _formed(store, rank, size, [], options)


def launcher_serves_store_at(port: int) -> bool:
    """Return whether a rendezvous at this port has the launcher as its server."""
    return bool(result("int32_t", lib.ddpffi_launcher_serves_store, port))


def _formed(store: Any, rank: int, size: int, ranks: list[int], options: GroupOptions) -> Any:
    def attach(name: bytes) -> Any:
        return lib.ddpffi_attach_torch_subgroup(name, ranks, len(ranks), options.struct)

    return _attached(store, rank, size, attach)


def _attached(store: Any, rank: int, size: int, attach: Callable[[bytes], Any]) -> Any:
    # Python can be handed a native backend only as part of a process group.
    carrier = c10d.ProcessGroup(store, rank, size)
    name: Any = f"ddpffi-{uuid.uuid4()}"
    c10d._register_process_group(name, carrier)
    try:
        check(attach(name.encode()))
    finally:
        c10d._unregister_process_group(name)
    return carrier._get_backend(torch.device("cpu"))


def _raise_error(*fields: Any) -> None:
    raise make_error(*fields)


# The library reports an error by calling this operator. A stock call then raises our exception
# classes and KeyboardInterrupt, where a C++ exception would become a RuntimeError.
_operators.define(  # type: ignore[no-untyped-call]
    "raise_error(int code, str message, int[] ranks, str call, bool bystander, int errno) -> ()"
)
_operators.impl("raise_error", _raise_error, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
