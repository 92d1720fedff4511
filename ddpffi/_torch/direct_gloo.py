"""Giving our backend to a program that constructs a `ProcessGroupGloo` itself, as vLLM does.

The class is changed in place, so that modules which have already imported it are switched too.
"""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch

_c10d: Any = importlib.import_module("torch._C._distributed_c10d")
_Gloo: Any = _c10d.ProcessGroupGloo
_is_stock: ContextVar[bool] = ContextVar("is_stock", default=False)
# The backends that were given in place of Gloo's. Their class is torch's `Backend`.
_given: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_given(value: object) -> bool:
    return type(value) is _c10d.Backend and value in _given


def _member_of_gloo(backend: Any, name: str) -> Any:
    """Return a member that Gloo's class has and `Backend` lacks."""
    if _is_given(backend) and name == "_set_default_timeout":
        return backend.set_timeout
    if _is_given(backend) and name == "options":
        return _Gloo._Options()  # Programs label them for Gloo's flight recorder.
    raise AttributeError(f"{type(backend).__name__!r} object has no attribute {name!r}")


@contextlib.contextmanager
def stock_gloo() -> Iterator[None]:
    """Within the block, this thread constructs the real Gloo."""
    token = _is_stock.set(True)
    try:
        yield
    finally:
        _is_stock.reset(token)


def _construct(
    announce: Callable[[int], None],
    store: Any,
    rank: int,
    size: int,
    timeout: Any = timedelta(minutes=30),
    *,
    options: Any = None,
) -> Any:
    # Options bind Gloo to network devices, which cannot be read back and must not be ignored.
    if options is not None or isinstance(timeout, _Gloo._Options):
        with stock_gloo():
            return _Gloo(store, rank, size, timeout if options is None else options)
    from ddpffi._torch import backend

    announce(rank)
    made = backend.form_like_gloo(store, rank, size, timeout)
    _given.add(made)
    return made


def _keep_type_custom() -> None:
    """Torch's C++ casts a backend to Gloo's class if its type says Gloo, as DDP's logger does."""
    group_class, kinds = _c10d.ProcessGroup, _c10d.ProcessGroup.BackendType
    register, set_default = group_class._register_backend, group_class._set_default_backend

    @functools.wraps(register)
    def _register_backend(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if backend_type != kinds.GLOO or not _is_given(backend):
            register(group, device, backend_type, backend)
            return
        register(group, device, kinds.CUSTOM, backend)
        if group_class._get_backend_name(group) == "gloo":
            set_default(group, kinds.CUSTOM)

    @functools.wraps(set_default)
    def _set_default_backend(group: Any, backend_type: Any) -> None:
        is_ours = backend_type == kinds.GLOO and cpu_backend_name(group) == "ddpffi"
        set_default(group, kinds.CUSTOM if is_ours else backend_type)

    group_class._register_backend = _register_backend
    group_class._set_default_backend = _set_default_backend


def cpu_backend_name(group: Any) -> str | None:
    """Return the name of the backend that has a stock group's CPU tensors."""
    # A group that is written in Python may have no backends, and a backend may have no name.
    if type(group) is _c10d.ProcessGroup and torch.device("cpu") in group._device_types:
        with contextlib.suppress(RuntimeError):
            return str(group._get_backend(torch.device("cpu")).name())
    return None


@functools.cache
def replace_constructor(announce: Callable[[int], None]) -> None:
    """From now on, `ProcessGroupGloo(...)` gives our backend. `announce` is told its rank."""

    class Switched(type(_Gloo)):  # type: ignore[misc]
        __slots__ = ()

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            # A subclass needs the real Gloo as its base.
            if cls is not _Gloo or _is_stock.get():
                return super().__call__(*args, **kwargs)
            return _construct(announce, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return (cls is _Gloo and _is_given(instance)) or super().__instancecheck__(instance)

    _Gloo.__class__ = Switched
    _c10d.Backend.__getattr__ = _member_of_gloo
    _keep_type_custom()
