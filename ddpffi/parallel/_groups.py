"""Finding the ddpffi group that stands for what a script gave as its process group."""

import weakref
from datetime import timedelta
from typing import Any

from ddpffi._core.arguments import GroupOptions
from ddpffi._core.calls import result, to_text
from ddpffi._core.default_group import world
from ddpffi._core.native import lib
from ddpffi._core.torch_import import imported_torch
from ddpffi.errors import InvalidArgumentError
from ddpffi.process_group import ProcessGroup
from ddpffi.store import PrefixStore, Store

#: For each stock group that a model has been wrapped on, a ddpffi group with the same ranks.
_native_groups: "weakref.WeakKeyDictionary[Any, ProcessGroup]" = weakref.WeakKeyDictionary()


def is_stock_group(group: object) -> bool:
    """Return whether `group` is one of torch.distributed's, without importing torch."""
    torch = imported_torch()
    return torch is not None and isinstance(group, torch.distributed.ProcessGroup)


def _stock_default() -> Any:
    return (torch := imported_torch()) and torch.distributed.group.WORLD


def default_group() -> Any:
    """Return ddpffi's default group, or else stock's, or else None."""
    return world.group if world.initialized else or_owner(_stock_default())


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
    if not (isinstance(process_group, ProcessGroup) or is_stock_group(process_group)):
        raise TypeError(f"expected a process group, not {type(process_group).__qualname__}")
    return or_owner(process_group)


def or_owner(group: Any) -> Any:
    """Return our group if `group` is its `as_torch()`, and otherwise `group` itself."""
    if not is_stock_group(group):
        return group
    from ddpffi._torch.view import owner_of

    return owner_of(group) or group


def _is_destroyed(stock: Any) -> bool:
    return stock not in imported_torch().distributed.distributed_c10d._world.pg_map


def existing_group(group: Any) -> ProcessGroup | None:
    """Return our open group for `group`, if finding it needs no other rank."""
    # A parameter can be wrapped again only once its old reducer's group has been closed.
    for stock in [stock for stock in _native_groups if _is_destroyed(stock)]:
        _native_groups.pop(stock).close()
    ours = _native_groups.get(group) if is_stock_group(group) else group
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
    # A Gloo group accepts CUDA tensors from ranks that share a GPU. NCCL does not, so skip it.
    is_gloo = imported_torch().distributed.get_backend(group) == "gloo"
    options = GroupOptions("auto", _timeout_of(group), skip_nccl=is_gloo)
    ours = ProcessGroup.__new__(ProcessGroup)
    handle = result("DdpStore*", lib.Store_NewFromTorch, to_text(group.group_name, "a name"))
    with Store._adopt(handle) as whole, PrefixStore("ddpffi-ddp", whole) as store:
        ours._form(lib.PG_New, store.handle, group.rank(), group.size(), options)
    _native_groups[group] = ours
    weakref.finalize(group, ours._close_unattended).atexit = False
    return ours


def as_stock(group: Any) -> Any:
    """Return `group`, or its `as_torch()` if it is ours."""
    return group if is_stock_group(group) else group.as_torch()


def group_for_join(group: Any) -> Any:
    """Return the stock group that an optimizer beside a model on `group` has by default."""
    default = _stock_default()
    if is_stock_group(group) or default is None:
        return as_stock(group)
    has_its_ranks = (default.rank(), default.size()) == (group.rank, group.size)
    return default if has_its_ranks else as_stock(group)
