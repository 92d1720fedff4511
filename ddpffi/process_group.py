"""A set of ranks that run collectives together."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from ddpffi._ffi.arguments import Arguments
from ddpffi._ffi.calls import (
    CData,
    Timeout,
    check,
    new_options,
    result,
    to_int64,
    to_milliseconds,
    to_text,
)
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.tensors import device_index, dtype_number, tensor_from
from ddpffi._objects import ObjectCollectives
from ddpffi.store import Store

Device: TypeAlias = torch.device | str | int | None


class _Options:
    """A `DdpGroupOptions`, and the text that it points to."""

    def __init__(
        self,
        backend: str | None,
        timeout: Timeout,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
    ) -> None:
        self._backend = ffi.new("char[]", to_text(backend or "", "backend"))
        self.struct = new_options(
            "DdpGroupOptions",
            backend=self._backend,
            timeout_ms=to_milliseconds(timeout),
            skip_check=not check,
            join_stock=bool(join_stock),
        )
        if isinstance(device_id, int):
            self.struct.device_type, self.struct.device_id = lib.DDP_DEVICE_CUDA, device_id
        elif device_id is not None and (device := torch.device(device_id)).type != "cpu":
            self.struct.device_type = lib.DDP_DEVICE_CUDA if device.type == "cuda" else -1
            self.struct.device_id = device_index(device)


class ProcessGroup(ObjectCollectives):
    """Meets the other ranks through `store`, and blocks until all `world_size` have come.

    `backend` is "auto", "shm", "gloo" or "nccl". `timeout` is for meeting and for each call, and
    defaults to 30 minutes. `check=False` skips comparing calls across ranks where that costs
    anything. `join_stock` joins a job of stock torch.distributed Gloo ranks. `device_id` binds
    the group to a GPU.
    """

    _free = lib.PG_Free

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        backend: str | None = "auto",
        timeout: Timeout = None,
        *,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"expected a ddpffi store, not {type(store).__qualname__}")
        options = _Options(backend, timeout, check, join_stock, device_id)
        self._form(lib.PG_New, store.handle, rank, world_size, options)
        # So that `ProcessGroup(HashStore(), 0, 1)` does not warn of a dropped store at once.
        self._store = store

    @classmethod
    def from_url(
        cls,
        url: str,
        rank: int = -1,
        world_size: int = -1,
        backend: str | None = "auto",
        timeout: Timeout = None,
        *,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
    ) -> "ProcessGroup":
        """Meet at "env://", "tcp://host:port" or "file:///path".

        A `rank` or `world_size` of -1 is read from the URL's query, or else from the environment.
        """
        options = _Options(backend, timeout, check, join_stock, device_id)
        group = cls.__new__(cls)
        group._form(lib.PG_NewFromURL, to_text(url, "url"), rank, world_size, options)
        return group

    @classmethod
    def from_env(
        cls,
        backend: str | None = "auto",
        timeout: Timeout = None,
        *,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
    ) -> "ProcessGroup":
        """Meet as the variables of `ddpffi run`, torchrun, mpirun or Slurm say."""
        return cls.from_url(
            "env://",
            -1,
            -1,
            backend,
            timeout,
            check=check,
            join_stock=join_stock,
            device_id=device_id,
        )

    def _form(self, new: Any, place: object, rank: int, world_size: int, options: _Options) -> None:
        numbers = to_int64(rank, "rank"), to_int64(world_size, "world_size")
        self._own(result("DdpGroup*", new, place, *numbers, options.struct))

    @classmethod
    def _adopt(cls, handle: CData) -> "ProcessGroup | None":
        if not handle:
            return None
        group = cls.__new__(cls)
        group._own(handle)
        return group

    @property
    def backend(self) -> str:
        """The backend that was chosen: "shm", "gloo" or "nccl"."""
        return str(ffi.string(result("const char*", lib.PG_backend, self._handle)).decode())

    @property
    def global_ranks(self) -> list[int]:
        """Each rank's number in the group that this one was first split from."""
        ranks = range(self.size)
        return [result("int64_t", lib.PG_global_rank, self._handle, rank) for rank in ranks]

    def new_group(
        self, ranks: Sequence[int], backend: str | None = None, timeout: Timeout = None
    ) -> "ProcessGroup | None":
        """Form a group of `ranks`, in that order. Every rank calls, and the others get None."""
        with Arguments(self) as call:
            call.numbers(ranks, "a rank")
            options = _Options(backend, timeout)
        return self._adopt(call.result("DdpGroup*", lib.PG_NewSubgroup, options.struct))

    def split(
        self, color: int | None, key: int = 0, backend: str | None = None, timeout: Timeout = None
    ) -> "ProcessGroup | None":
        """Form a group of the ranks that pass this `color`, ordered by `key` and then by rank.

        Every rank calls. One that passes None or a negative color gets None.
        """
        with Arguments(self) as call:
            call.number(-1 if color is None else color, "color")
            call.number(key, "key")
            options = _Options(backend, timeout)
        return self._adopt(call.result("DdpGroup*", lib.PG_NewSplit, options.struct))

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return an uninitialised CPU tensor that "shm" all-reduces without copying it.

        Every rank calls, with the same arguments. The tensor outlives the group.
        """
        with Arguments(self) as call:
            call.number(dtype_number(dtype or torch.get_default_dtype()), "dtype")
            call.numbers(shape if isinstance(shape, Iterable) else [shape], "an extent")
        owned, view = call.result("DdpOwnedTensor*", lib.PG_empty), ffi.new("DdpTensorView*")
        try:
            check(lib.OwnedTensor_view(owned, view))
            return tensor_from(view)
        finally:
            check(lib.OwnedTensor_Free(owned))

    def abort(self) -> None:
        """End blocked and pending calls with `AbortedError`, here and on the peers."""
        check(lib.PG_abort(self._handle))

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"rank {self.rank} of {self.size}, {self.backend}"
        return f"<ddpffi.ProcessGroup {state}>"
