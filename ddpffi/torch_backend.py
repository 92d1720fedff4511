"""Importing this module makes `"ddpffi"` a backend of stock `torch.distributed`."""

import uuid
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ddpffi import _c10d_patches
from ddpffi._ffi.calls import check, make_error, new_options, to_milliseconds, to_text
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.resource import Resource

__all__ = ["Options", "register"]

_operators = torch.library.Library("ddpffi", "FRAGMENT")  # type: ignore[no-untyped-call]
# While this is set, a new backend is that group. Options cannot say so, as NCCL gets them too.
_existing_group: ContextVar[Resource | None] = ContextVar("existing_group", default=None)


@dataclass(frozen=True, kw_only=True)
class Options:
    """For `pg_options`: `backend` and `check` mean what they do for `ddpffi.ProcessGroup`."""

    backend: str = "auto"
    check: bool = True
    # A device mesh asks any backend's options for this.
    _timeout: ClassVar[None] = None


def register() -> None:
    """Register the backend, as importing this module does. Torch's entry point calls it."""
    dist.Backend.register_backend("ddpffi", _create_backend, extended_api=True, devices=["cpu"])
    _c10d_patches.treat_backend_like_gloo()


def _create_backend(settings: Any, given: object) -> Any:
    # With "cpu:ddpffi,cuda:nccl", the options may be NCCL's.
    chosen = given if isinstance(given, Options) else Options()
    backend = ffi.new("char[]", to_text(chosen.backend, "backend"))
    options = new_options(
        "DdpGroupOptions",
        timeout_ms=to_milliseconds(settings.timeout),
        backend=backend,
        skip_check=not chosen.check,
    )
    # Python can be handed a native backend only as part of a process group.
    carrier = c10d.ProcessGroup(settings.store, settings.group_rank, settings.group_size)
    name: Any = f"ddpffi-{uuid.uuid4()}"
    c10d._register_process_group(name, carrier)
    try:
        if existing := _existing_group.get():
            check(lib.PG_attach_to_torch(existing.handle, name.encode()))
        else:
            ranks = list(settings.global_ranks_in_group)
            check(lib.ddpffi_attach_torch_subgroup(name.encode(), ranks, len(ranks), options))
    finally:
        c10d._unregister_process_group(name)
    return carrier._get_backend(torch.device("cpu"))


def _raise_error(*fields: Any) -> None:
    raise make_error(*fields)


# The library calls this operator to fail, so that stock calls raise our exceptions and Ctrl-C's.
_operators.define(  # type: ignore[no-untyped-call]
    "raise_error(int code, str message, int[] ranks, str call, bool bystander, int errno) -> ()"
)
_operators.impl("raise_error", _raise_error, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
register()
