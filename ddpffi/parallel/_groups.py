"""Finding the ddpffi group that stands for what a script gave as its process group."""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddpffi import _torch_view
from ddpffi._default_group import world
from ddpffi._ffi.calls import result, to_text
from ddpffi._ffi.native import lib
from ddpffi.errors import InvalidArgumentError
from ddpffi.process_group import ProcessGroup, _Options
from ddpffi.store import PrefixStore, Store

#: For each stock group that a model has been wrapped on, ours with the same ranks.
_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, ProcessGroup]" = weakref.WeakKeyDictionary()


def default_group() -> Any:
    """Return ddpffi's default group, or else stock's, or else None."""
    return world.group if world.initialized else or_owner(dist.group.WORLD)


def choose_group(process_group: Any, device_mesh: Any = None) -> Any:
    """Return the group, ours or stock's, that the two arguments name."""
    if device_mesh is not None:
        if process_group is not None:
            raise InvalidArgumentError("give process_group or device_mesh, not both")
        if device_mesh.ndim != 1:
            raise InvalidArgumentError(f"device_mesh must have one dimension, but is {device_mesh}")
        process_group = device_mesh.get_group(0)
    if process_group is None:
        process_group = default_group() or world.default()
    if not isinstance(process_group, ProcessGroup | dist.ProcessGroup):
        raise TypeError(f"expected a process group, not {type(process_group).__qualname__}")
    return or_owner(process_group)


def or_owner(group: Any) -> Any:
    """Return our group if `group` is its `as_torch()`, and otherwise `group` itself."""
    return (isinstance(group, dist.ProcessGroup) and _torch_view.owner_of(group)) or group


def _is_destroyed(stock: dist.ProcessGroup) -> bool:
    return stock not in dist.distributed_c10d._world.pg_map


def existing_group(group: Any) -> ProcessGroup | None:
    """Return our open group for `group`, if finding it needs no other rank."""
    # Closing them lets a new wrapper take over from the old ones.
    for stock in [stock for stock in _twins if _is_destroyed(stock)]:
        _twins.pop(stock).close()
    ours = _twins.get(group) if isinstance(group, dist.ProcessGroup) else group
    return None if ours is None or ours.closed else ours


def _timeout_of(stock: Any) -> timedelta:
    backends = [stock._get_backend(device) for device in stock._device_types]
    timeouts = [getattr(getattr(each, "options", None), "_timeout", None) for each in backends]
    longest: timedelta = max(filter(None, timeouts), default=stock.get_group_store().timeout)
    return longest


def native_group(group: Any) -> ProcessGroup:
    """Return our group for `group`. The first time for a stock group, every rank of it calls."""
    if (existing := existing_group(group)) or isinstance(group, ProcessGroup):
        return existing or group
    if _is_destroyed(group):
        raise InvalidArgumentError("the stock process group has been destroyed")
    # Like Gloo, it must take CUDA tensors from ranks that share a GPU, which NCCL does not.
    options = _Options("auto", _timeout_of(group), skip_nccl=dist.get_backend(group) == "gloo")
    ours = ProcessGroup.__new__(ProcessGroup)
    with Store.__new__(Store) as whole:
        whole._own(result("DdpStore*", lib.Store_NewFromTorch, to_text(group.group_name, "a name")))
        with PrefixStore("ddpffi-ddp", whole) as store:
            ours._form(lib.PG_New, store.handle, group.rank(), group.size(), options)
    _twins[group] = ours
    weakref.finalize(group, ours._close_unattended).atexit = False
    return ours


def as_stock(group: Any) -> dist.ProcessGroup:
    """Return `group`, or its `as_torch()` if it is ours."""
    return group if isinstance(group, dist.ProcessGroup) else group.as_torch()


def group_for_join(group: Any) -> dist.ProcessGroup:
    """Return the stock group that an optimizer beside a model on `group` has by default."""
    default = dist.group.WORLD
    if isinstance(group, dist.ProcessGroup) or default is None:
        return as_stock(group)
    has_its_ranks = (default.rank(), default.size()) == (group.rank, group.size)
    return default if has_its_ranks else as_stock(group)
