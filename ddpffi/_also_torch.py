"""Showing the default group's job to libraries that call stock torch.distributed."""

import atexit
import contextlib
import os
import sys
import uuid
import warnings
from datetime import timedelta

import torch
import torch.distributed as stock

from ddpffi._ffi.calls import Timeout, to_milliseconds
from ddpffi._ffi.tensors import device_index
from ddpffi.errors import InvalidArgumentError
from ddpffi.process_group import Device, ProcessGroup
from ddpffi.store import PrefixStore, Store

# These work on one rank's data, and say nothing, where torch.distributed is not initialised.
_LIBRARIES = (
    "accelerate",
    "ignite",
    "lightning",
    "pytorch_lightning",
    "torch.distributed.checkpoint",
    "torcheval",
    "torchmetrics",
)
_LONGEST_MILLISECONDS = 10 * 365 * 86_400_000


def require_possible(join_stock: bool) -> None:
    if join_stock:
        raise InvalidArgumentError("also_torch cannot be combined with join_stock")
    if stock.is_initialized():
        raise InvalidArgumentError(
            "also_torch is set, but torch.distributed is initialised already"
        )


class StockDefault:
    """Our group as stock's default group. It takes over what `cleanup` would close."""

    def __init__(
        self,
        group: ProcessGroup,
        store: Store,
        timeout: Timeout,
        device_id: Device,
        cleanup: contextlib.ExitStack,
    ) -> None:
        from ddpffi._torch_store import TorchStore
        from ddpffi.torch_backend import _existing_group

        # Stock uses the same keys every time, and the store may have served an earlier group.
        prefix = [f"torch-{uuid.uuid4()}"]
        group.broadcast_object_list(prefix, 0)
        self._store = TorchStore(cleanup.enter_context(PrefixStore(prefix[0], store)))
        milliseconds = min(to_milliseconds(timeout), _LONGEST_MILLISECONDS)
        device = None if device_id is None else torch.device(device_id)
        gpu = (
            torch.device("cuda", device_index(device)) if device and device.type == "cuda" else None
        )
        has_nccl = gpu is not None or group.backend == "nccl"
        before = _existing_group.set(group)
        try:
            stock.init_process_group(
                "cpu:ddpffi,cuda:nccl" if has_nccl else "ddpffi",
                timeout=timedelta(milliseconds=milliseconds) if milliseconds else None,
                world_size=group.size,
                rank=group.rank,
                store=self._store,
                device_id=gpu,
            )
        finally:
            _existing_group.reset(before)
        self._group = stock.group.WORLD
        self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        with self._cleanup:
            if stock.group.WORLD is self._group:
                stock.destroy_process_group()


class _Reminder:
    """Warns once if a library that needs stock torch.distributed is loaded while that is not up."""

    def __init__(self) -> None:
        self._watcher: int | None = None
        self._has_warned = False
        atexit.register(self.check)

    def watch(self, is_needed: bool) -> None:
        self._watcher = os.getpid() if is_needed else None
        self.check(stacklevel=4)

    def check(self, stacklevel: int = 3) -> None:
        loaded = [name for name in _LIBRARIES if name in sys.modules]
        if self._watcher != os.getpid() or self._has_warned or not loaded or stock.is_initialized():
            return
        self._has_warned = True
        warnings.warn(
            f"{', '.join(loaded)} will see only this rank, because stock torch.distributed is not "
            "initialised. Call ddpffi.distributed.init_process_group(also_torch=True), or pass "
            "also_torch=False if that is what you want.",
            stacklevel=stacklevel,
        )


reminder = _Reminder()
