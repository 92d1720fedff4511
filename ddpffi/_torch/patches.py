"""All that ddpffi changes in torch.distributed. It depends on private names there.

The library is not loaded until a group needs it, since `replace_gloo` runs inside `import torch`.
"""

import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from ddpffi import errors
from ddpffi._core.joining import is_joining, is_launchers_place
from ddpffi._torch import direct_gloo, joining
from ddpffi._torch.direct_gloo import cpu_backend_name

_NAME = "ddpffi"
_HELPER = "_new_process_group_helper"
_HELPER_PARAMETERS = (
    "group_size",
    "group_rank",
    "backend",
    "store",
    "group_name",
    "timeout",
    "device_id",
)
_CPU = torch.device("cpu")

_c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")


def _what_is_missing() -> list[str]:
    helper = getattr(_c10d, _HELPER, None)
    parameters = inspect.signature(helper).parameters if helper else {}
    world = getattr(_c10d, "_world", None)
    found = {
        _HELPER: helper is not None,
        **{f"{_HELPER}({name})": not helper or name in parameters for name in _HELPER_PARAMETERS},
        **{f"_world.{name}": hasattr(world, name) for name in ("pg_map", "pg_backend_config")},
        "BackendConfig": hasattr(_c10d, "BackendConfig"),
    }
    return [name for name, is_there in found.items() if not is_there]


class _GroupMaker:
    """Stands in for the function through which torch makes every group."""

    def __init__(self) -> None:
        self.replaces_gloo = False
        self.stands_in = False
        self._has_announced = False
        self._helper = getattr(_c10d, _HELPER)
        # Torch keeps only the C++ half of a store that is written in Python alive.
        self._stores: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
        functools.update_wrapper(self, self._helper)

    @direct_gloo.stock_gloo()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(self._helper).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = call.arguments
        ours = sys.modules.get("ddpffi.store")
        is_our_store = ours and isinstance(arguments["store"], ours.Store)
        if is_our_store:
            from ddpffi._torch.store_adapter import TorchStore

            arguments["store"] = TorchStore(arguments["store"])
        if self.stands_in and self._is_part_of_job(arguments):
            return self._make_stand_in(arguments)
        replacing = self._is_to_be_replaced(arguments)
        group, store = self._make_instead(arguments) if replacing else self._helper(**arguments)
        if store is not None:
            if is_our_store:
                self._stores[group] = arguments["store"]
            _choose_default_backend(group)
        return group, store

    def _is_part_of_job(self, arguments: dict[str, Any]) -> bool:
        if _c10d.is_initialized():
            return isinstance(_c10d.GroupMember.WORLD, joining.JoiningGroup)
        return is_launchers_place(arguments["group_rank"], arguments["group_size"])

    def _make_stand_in(self, asked: dict[str, Any]) -> tuple[Any, Any]:
        joining.register()
        group, store = self._helper(**asked | {"backend": joining.BACKEND, "device_id": None})
        if store is not None:
            _c10d._world.pg_map[group] = (asked["backend"], store)
        return group, store

    def _is_to_be_replaced(self, arguments: dict[str, Any]) -> bool:
        # Only torch's own backends can be reconfigured, and torchcomms brings a Gloo of its own.
        if not self.replaces_gloo or arguments.get("enable_reconfigure"):
            return False
        if getattr(_c10d, "_use_torchcomms_enabled", bool)():
            return False
        config = _c10d.BackendConfig(arguments["backend"])
        return bool(config.get_device_backend_map().get("cpu") == "gloo")

    def _make_instead(self, asked: dict[str, Any]) -> tuple[Any, Any]:
        """Make a group whose CPU tensors are ours. Gloo keeps a GPU's, if any member has a GPU."""
        from ddpffi._torch import backend

        backend.register_once()
        self.announce(asked["group_rank"])
        config = _c10d.BackendConfig(asked["backend"])
        backends = {**config.get_device_backend_map(), "cpu": _NAME}
        left_to_gloo = [device for device, name in backends.items() if name == "gloo"]
        pairs = [f"{device}:{name}" for device, name in backends.items() if name != "gloo"]
        bound = asked["device_id"]
        is_bound_to_gloo = bound is not None and bound.type in left_to_gloo

        # Members write these keys before the group forms and read them afterwards, so all agree on
        # which devices exist.
        keys = {device: f"{asked['group_name']}/{_NAME}/has-{device}" for device in left_to_gloo}
        for device, key in keys.items():
            if asked["group_rank"] is not None and _is_present(device):
                asked["store"].set(key, "1")
        changes = {"backend": ",".join(pairs), "device_id": None if is_bound_to_gloo else bound}
        group, store = self._helper(**asked | changes)
        if store is None:
            return group, store

        served = {device.type for device in group._device_types}
        for device, key in keys.items():
            if device not in served and asked["store"].check([key]):
                _add_gloo(group, store, device, asked["timeout"])
        if is_bound_to_gloo:
            group.bound_device_id = bound
        # The group keeps the backend name that was asked for: libraries test it, subgroups copy it.
        _c10d._world.pg_map[group] = (asked["backend"], store)
        _c10d._world.pg_backend_config[group] = str(config)
        return group, store

    def announce(self, group_rank: int | None) -> None:
        """On rank 0, say once that Gloo is being replaced."""
        rank = _c10d.get_rank() if _c10d.is_initialized() else group_rank
        if rank == 0 and not self._has_announced:
            self._has_announced = True
            sys.stderr.write("ddpffi: replacing Gloo for CPU tensors in torch.distributed\n")


def _is_present(device: str) -> bool:
    # Unlike is_available(), counting leaves CUDA usable in a child that is forked later.
    return bool(torch.get_device_module(device).device_count())


def _add_gloo(group: Any, store: Any, device: str, timeout: timedelta) -> None:
    own_store = _c10d.PrefixStore(f"{device}/", store)
    gloo = _c10d.ProcessGroupGloo(own_store, group.rank(), group.size(), timeout=timeout)
    group._register_backend(torch.device(device), group.BackendType.GLOO, gloo)


@functools.cache
def _group_maker() -> _GroupMaker:
    maker = _GroupMaker()
    setattr(_c10d, _HELPER, maker)
    return maker


def replace_gloo() -> None:
    """From now on, give ddpffi the CPU tensors of each new group that would have used Gloo."""
    if missing := _what_is_missing():
        raise errors.UnsupportedError(
            f"ddpffi cannot replace Gloo in torch {torch.__version__}, whose distributed_c10d has "
            f"no {', '.join(missing)}. Use a torch that ddpffi supports, or unset "
            'DDPFFI_REPLACE_GLOO and call init_process_group("ddpffi").'
        )
    _group_maker().replaces_gloo = True
    direct_gloo.replace_constructor(_group_maker().announce)
    _serve_other_ports()
    _lift_old_limits()


def stand_in_if_joining() -> None:
    """In a process that is to join a running job, make torch's groups without the other ranks."""
    if is_joining() and not _what_is_missing():
        _group_maker().stands_in = True


def stop_standing_in() -> None:
    """Undo `stand_in_if_joining`, for groups that are made later."""
    if not _what_is_missing():
        _group_maker().stands_in = False


def treat_backend_like_gloo() -> None:
    """Let the backend do what torch allows only its own, and let torch take our stores."""
    if not _what_is_missing():
        _group_maker()
    _serve_other_ports()
    _lift_old_limits()


def _choose_default_backend(group: Any) -> None:
    """Once any backend is registered, torch before 2.14 chooses none for "cpu:..." without NCCL."""
    name = cpu_backend_name(group)
    if name in (_NAME, "gloo") and group._get_backend_name() == "undefined":
        kinds = group.BackendType
        group._set_default_backend(kinds.CUSTOM if name == _NAME else kinds.GLOO)


def _backend_of(group: Any) -> Any:
    """Return our backend, if it serves a group's CPU tensors."""
    group = _c10d.GroupMember.WORLD if group is None else group
    return group._get_backend(_CPU) if cpu_backend_name(group) == _NAME else None


def _patch(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator for a replacement, whose first argument is the function it replaces."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)
        patched = functools.wraps(original)(
            lambda *args, **kwargs: replacement(original, *args, **kwargs)
        )
        for owner in owners:
            setattr(owner, name, patched)

    return install


@functools.cache
def _serve_other_ports() -> None:
    """Let rank 0 serve a port that the program has chosen, where torch waits for the launcher."""
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")

    @_patch("_create_c10d_store", rendezvous)
    def _(
        original: Any,
        host: str,
        port: int,
        rank: int,
        size: int,
        timeout: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        if rendezvous._torchelastic_use_agent_store():
            from ddpffi._torch import backend

            if not backend.launcher_serves_store_at(port):
                return rendezvous.TCPStore(host, port, size, rank == 0, timeout, multi_tenant=True)
        return original(host, port, rank, size, timeout, *rest, **more)


@functools.cache
def _lift_old_limits() -> None:
    """Allow our backend the functions that torch before 2.14 allows only its own backends."""
    if torch.__version__ >= "2.14":
        return

    @_patch("monitored_barrier", _c10d, torch.distributed)
    def _(
        original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        if not _backend_of(group) or _c10d.get_backend(group) == "gloo":
            return original(group, timeout, wait_all_ranks)
        # The binding takes a float as seconds.
        limit = _c10d.default_pg_timeout if timeout is None else timeout
        return (group or _c10d.GroupMember.WORLD).monitored_barrier(limit, wait_all_ranks)

    @_patch("_set_pg_timeout", _c10d)
    def _(original: Any, timeout: timedelta, group: Any = None) -> None:
        if backend := _backend_of(group):
            backend.set_timeout(timeout)
        if not backend or len((group or _c10d.GroupMember.WORLD)._device_types) > 1:
            original(timeout, group)

    def ask_backend(original: Any, group: Any) -> Any:
        if group._get_backend_name() == "custom" and (backend := _backend_of(group)):
            return getattr(backend, original.__name__)()
        return original(group)

    for name in ("_get_sequence_number_for_group", "_set_sequence_number_for_group"):
        _patch(name, _c10d.ProcessGroup)(ask_backend)
