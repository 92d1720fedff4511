"""A set of ranks that run collectives together."""

# The methods return what the functions of _calls.c do, and a cast would be one more call.
# mypy: disable-error-code="no-any-return"

import contextlib
import json
import sys
import weakref
from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ddpffi import _torch_view
from ddpffi._ffi import exiting
from ddpffi._ffi.arguments import AnyReduceOp, Arguments
from ddpffi._ffi.calls import (
    CData,
    Timeout,
    check,
    new_options,
    result,
    take_bytes,
    to_int64,
    to_milliseconds,
    to_text,
)
from ddpffi._ffi.native import ffi, lib, quick
from ddpffi._ffi.resource import Resource
from ddpffi._ffi.tensors import TensorLike, device_index, dtype_number, tensor_from
from ddpffi._store_timeout import waiting_on_store
from ddpffi.errors import Error
from ddpffi.process_group import _objects
from ddpffi.reduce_op import ReduceOp
from ddpffi.store import Store, _store_or_launchers
from ddpffi.work import Work

Device: TypeAlias = torch.device | str | int | None

_SUM = ReduceOp.SUM


class _Options:
    """A `DdpGroupOptions`, and the text that it points to."""

    def __init__(
        self,
        backend: str | None,
        timeout: Timeout,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
        skip_nccl: bool = False,
    ) -> None:
        self._backend = ffi.new("char[]", to_text(backend or "", "backend"))
        self.struct = new_options(
            "DdpGroupOptions",
            backend=self._backend,
            timeout_ms=to_milliseconds(timeout),
            skip_check=not check,
            join_stock=bool(join_stock),
            skip_nccl=skip_nccl,
        )
        if isinstance(device_id, int):
            self.struct.device_type, self.struct.device_id = lib.DDP_DEVICE_CUDA, device_id
        elif device_id is not None and (device := torch.device(device_id)).type != "cpu":
            self.struct.device_type = lib.DDP_DEVICE_CUDA if device.type == "cuda" else -1
            self.struct.device_id = device_index(device)


class ProcessGroup(Resource):
    """Meets the other ranks through `store`, and blocks until all `world_size` have come.

    `backend` is "auto", "shm", "gloo" or "nccl". `timeout` is for meeting and for each call, and
    defaults to 30 minutes. `check=False` skips comparing calls across ranks where that costs
    anything. `join_stock` joins a job of stock torch.distributed Gloo ranks. `device_id` binds
    the group to a GPU.

    Every rank calls each collective, in the same order. A tensor is a torch tensor, a NumPy array,
    a DLPack producer or a buffer, of any layout. With `async_op=True` a call returns a `Work` at
    once. A call's `timeout` replaces the group's. Objects are for trusted peers only: unpickling
    runs whatever code the sender chose.
    """

    _store: Store | None = None
    _view: _torch_view.TorchView | None = None
    _may_be_torchs_default = True
    # Of a subgroup: the group that the first split started from.
    _root: "weakref.ref[ProcessGroup] | None" = None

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

    @classmethod
    def join(
        cls,
        store: Store | None = None,
        backend: str | None = "auto",
        timeout: Timeout = None,
        *,
        check: bool = True,
        device_id: Device = None,
    ) -> "ProcessGroup":
        """Wait until a running group calls `grow` with `store`, by default the launcher's."""
        options = _Options(backend, timeout, check, False, device_id)
        group = cls.__new__(cls)
        group._store = _store_or_launchers(store)
        group._own(result("DdpGroup*", lib.PG_NewJoined, group._store.handle, options.struct))
        return group

    def _form(self, new: Any, place: object, rank: int, world_size: int, options: _Options) -> None:
        numbers = to_int64(rank, "rank"), to_int64(world_size, "world_size")
        with waiting_on_store():
            self._own(result("DdpGroup*", new, place, *numbers, options.struct))

    @classmethod
    def _adopt(cls, handle: CData) -> "ProcessGroup | None":
        if not handle:
            return None
        group = cls.__new__(cls)
        group._own(handle)
        return group

    def _adopt_subgroup(self, handle: CData) -> "ProcessGroup | None":
        if subgroup := self._adopt(handle):
            subgroup._root = self._root or weakref.ref(self)
        return subgroup

    @property
    def rank(self) -> int:
        """This process's or thread's number in the group, from 0."""
        return int(result("int64_t", lib.PG_rank, self._handle))

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return int(result("int64_t", lib.PG_size, self._handle))

    @property
    def local_rank(self) -> int:
        """This rank's number among the group's ranks on its host, under any launcher."""
        return int(result("int64_t", lib.PG_local_rank, self._handle))

    @property
    def local_size(self) -> int:
        """The number of the group's ranks on this host."""
        return int(result("int64_t", lib.PG_local_size, self._handle))

    @property
    def backend(self) -> str:
        """The backend that was chosen: "shm", "gloo" or "nccl"."""
        return str(ffi.string(result("const char*", lib.PG_backend, self._handle)).decode())

    @property
    def global_ranks(self) -> list[int]:
        """Each rank's number in the group that this one was first split from."""
        ranks = range(self.size)
        return [result("int64_t", lib.PG_global_rank, self._handle, rank) for rank in ranks]

    def stats(self) -> dict[str, Any]:
        """Return what this rank has done in the group. It never waits for the others.

        The keys are "calls", "messages", "bytes", "seconds_waited", and "history", which lists the
        last 32 collectives.
        """
        handle = result("DdpBytes*", lib.PG_stats, self._handle)
        return dict(json.loads(take_bytes([handle], bytes)[0]))

    @property
    def lost_ranks(self) -> list[int]:
        """After `shrink`, the ranks of the old group that this one lacks."""
        ranks = ffi.new("int64_t**")
        count = result("int64_t", lib.PG_lost_ranks, self._handle, ranks)
        return [ranks[0][index] for index in range(count)]

    def all_reduce(
        self,
        tensor: TensorLike | Sequence[TensorLike],
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Reduce `tensor` across the ranks, in place.

        A list holds local replicas: all of every rank's are reduced, and each gets the result.
        """
        return quick.all_reduce(self, self._address, timeout, async_op, tensor, op)

    def all_reduce_coalesced(
        self,
        tensors: Sequence[TensorLike],
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Reduce each of `tensors` with its counterparts on the other ranks, in one call."""
        return quick.all_reduce_coalesced(self, self._address, timeout, async_op, tensors, op)

    def broadcast(
        self,
        tensor: TensorLike | Sequence[TensorLike],
        src: int = 0,
        async_op: bool = False,
        *,
        root_tensor: int = 0,
        timeout: Timeout = None,
    ) -> Work | None:
        """Copy rank `src`'s `tensor` to all ranks, in place.

        A list holds local replicas, all of which get `src`'s replica number `root_tensor`.
        """
        return quick.broadcast(self, self._address, timeout, async_op, tensor, src, root_tensor)

    def broadcast_coalesced(
        self,
        tensors: Sequence[TensorLike],
        buffer_size: int = 0,
        src: int = 0,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Broadcast tensors of any dtypes, packed into at most `buffer_size` bytes (0: 4 MiB)."""
        return quick.broadcast_coalesced(
            self, self._address, timeout, async_op, tensors, buffer_size, src
        )

    def reduce(
        self,
        tensor: TensorLike,
        dst: int = 0,
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Reduce into rank `dst`'s `tensor`. The other ranks' stay as they are."""
        return quick.reduce(self, self._address, timeout, async_op, tensor, dst, op)

    def all_gather(
        self,
        tensor_list: Sequence[TensorLike],
        tensor: TensorLike,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill `tensor_list[r]` with rank r's `tensor`. Shapes may differ between ranks."""
        return quick.all_gather(self, self._address, timeout, async_op, tensor_list, tensor)

    def all_gather_into_tensor(
        self,
        output_tensor: TensorLike,
        input_tensor: TensorLike,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill `output_tensor` with every rank's `input_tensor`, in rank order."""
        return quick.all_gather_into_tensor(
            self, self._address, timeout, async_op, output_tensor, input_tensor
        )

    def gather(
        self,
        tensor: TensorLike,
        gather_list: Sequence[TensorLike] | None = None,
        dst: int = 0,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill `gather_list[r]`, which only rank `dst` passes, with rank r's `tensor`."""
        outputs = () if gather_list is None else gather_list
        return quick.gather(self, self._address, timeout, async_op, outputs, tensor, dst)

    def scatter(
        self,
        tensor: TensorLike,
        scatter_list: Sequence[TensorLike] | None = None,
        src: int = 0,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill rank r's `tensor` with `scatter_list[r]`, which only rank `src` passes."""
        inputs = () if scatter_list is None else scatter_list
        return quick.scatter(self, self._address, timeout, async_op, tensor, inputs, src)

    def reduce_scatter(
        self,
        output: TensorLike,
        input_list: Sequence[TensorLike],
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill rank r's `output` with the reduction of every rank's `input_list[r]`."""
        return quick.reduce_scatter(self, self._address, timeout, async_op, output, input_list, op)

    def reduce_scatter_tensor(
        self,
        output: TensorLike,
        input: TensorLike,
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill rank r's `output` with the reduction of the r-th equal part of every `input`."""
        return quick.reduce_scatter_tensor(
            self, self._address, timeout, async_op, output, input, op
        )

    def all_to_all(
        self,
        output_tensor_list: Sequence[TensorLike],
        input_tensor_list: Sequence[TensorLike],
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Send `input_tensor_list[r]` to rank r, and fill `output_tensor_list[r]` from it."""
        return quick.all_to_all(
            self, self._address, timeout, async_op, output_tensor_list, input_tensor_list
        )

    def all_to_all_single(
        self,
        output: TensorLike,
        input: TensorLike,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """As `all_to_all`, on two tensors cut into so many rows a rank, or into equal parts."""
        return quick.all_to_all_single(
            self,
            self._address,
            timeout,
            async_op,
            output,
            input,
            output_split_sizes,
            input_split_sizes,
        )

    def barrier(self, async_op: bool = False, *, timeout: Timeout = None) -> Work | None:
        """Wait until every rank has called."""
        return quick.barrier(self, self._address, timeout, async_op)

    def send(self, tensor: TensorLike, dst: int, tag: int = 0, *, timeout: Timeout = None) -> None:
        """Send to rank `dst`, and wait until it has received."""
        quick.send(self, self._address, timeout, False, tensor, dst, tag)

    def isend(self, tensor: TensorLike, dst: int, tag: int = 0, *, timeout: Timeout = None) -> Work:
        """Start a send to rank `dst`."""
        return quick.send(self, self._address, timeout, True, tensor, dst, tag)

    def recv(
        self, tensor: TensorLike, src: int | None = None, tag: int = 0, *, timeout: Timeout = None
    ) -> int:
        """Receive from rank `src`, or from any rank if it is None. Return the sender."""
        source = lib.DDP_ANY_SOURCE if src is None else src
        return quick.recv(self, self._address, timeout, False, tensor, source, tag)

    def irecv(
        self, tensor: TensorLike, src: int | None = None, tag: int = 0, *, timeout: Timeout = None
    ) -> Work:
        """Start a receive from rank `src`, or from any rank if it is None."""
        source = lib.DDP_ANY_SOURCE if src is None else src
        return quick.recv(self, self._address, timeout, True, tensor, source, tag)

    def broadcast_object_list(self, object_list: MutableSequence[Any], src: int = 0) -> None:
        """Replace the items of `object_list` with rank `src`'s. For trusted peers only."""
        _objects.broadcast(self, object_list, src)

    def send_object_list(self, object_list: Sequence[object], dst: int, tag: int = 0) -> None:
        """Send the items of `object_list` to rank `dst`, and wait until it has received."""
        _objects.send(self, object_list, dst, tag)

    def recv_object_list(
        self, object_list: MutableSequence[Any], src: int | None = None, tag: int = 0
    ) -> int:
        """Replace the items with `src`'s, or any rank's. Return the sender. Trusted peers only."""
        return _objects.recv(self, object_list, src, tag)

    def all_gather_object(self, object_list: MutableSequence[Any], obj: object) -> None:
        """Set `object_list[r]` to rank r's `obj`. For trusted peers only."""
        _objects.all_gather(self, object_list, obj)

    def gather_object(
        self, obj: object, object_gather_list: MutableSequence[Any] | None = None, dst: int = 0
    ) -> None:
        """Set rank `dst`'s `object_gather_list[r]` to rank r's `obj`. For trusted peers only."""
        _objects.gather(self, obj, object_gather_list, dst)

    def scatter_object_list(
        self,
        scatter_object_output_list: MutableSequence[Any],
        scatter_object_input_list: Sequence[object] | None = None,
        src: int = 0,
    ) -> None:
        """Put item r of `src`'s input list first in rank r's output list. Trusted peers only."""
        _objects.scatter(self, scatter_object_output_list, scatter_object_input_list, src)

    def new_group(
        self, ranks: Sequence[int], backend: str | None = None, timeout: Timeout = None
    ) -> "ProcessGroup | None":
        """Form a group of `ranks`, in that order. Every rank calls, and the others get None."""
        with Arguments(self) as call:
            call.numbers(ranks, "a rank")
            options = _Options(backend, timeout)
        return self._adopt_subgroup(call.result("DdpGroup*", lib.PG_NewSubgroup, options.struct))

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
        return self._adopt_subgroup(call.result("DdpGroup*", lib.PG_NewSplit, options.struct))

    def shrink(self, timeout: Timeout = None) -> "ProcessGroup":
        """Return a group of the ranks that are left, each of which calls once. This one fails.

        A rank that is silent for `timeout`, by default the group's and 2 s, is left out.
        """
        shrunk = type(self).__new__(type(self))
        shrunk._own(result("DdpGroup*", lib.PG_NewShrunk, self._handle, to_milliseconds(timeout)))
        shrunk._store = self._store
        return shrunk

    def grow(self, store: Store | None = None) -> "ProcessGroup | None":
        """Admit the processes that wait in `join`. Return the group to go on with, or None.

        Every rank calls. `store` defaults to the one that the group met in, or the launcher's.
        """
        with Arguments(self) as call:
            self._store = _store_or_launchers(store or self._store)
        if grown := self._adopt(call.result("DdpGroup*", lib.PG_NewGrown, self._store.handle)):
            grown._store = self._store
        return grown

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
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

    def as_torch(self) -> torch.distributed.ProcessGroup:
        """Return this group in the form that torch.distributed and its libraries take.

        It sends nothing. If torch.distributed is not initialised, this group, or the one that it
        was split from, becomes its default group until it is closed.
        """
        if self._view is not None and (self.closed or not self._view.is_destroyed):
            return self._view.group
        root = (self._root and self._root()) or self
        root = self if root.closed else root
        if root is not self and root._view is None and _torch_view.may_become_default():
            root.as_torch()
        is_default = (
            root is self and self._may_be_torchs_default and _torch_view.may_become_default()
        )
        numbers = {rank: number for number, rank in enumerate(root.global_ranks)}
        job_ranks = [numbers[rank] for rank in self.global_ranks]
        self._close_view()
        self._view = _torch_view.TorchView.register(self, self.rank, job_ranks, is_default)
        return self._view.group

    def _close_view(self) -> None:
        if self._view is not None:
            self._view.close()

    def close(self) -> None:
        """Let pending collectives and sends finish, and free the group.

        This raises the error of work that failed with nobody waiting for it. While an exception is
        being handled, pending work gets only a second.
        """
        if exiting.is_error(sys.exc_info()[1]):
            self._close_after_error()
        else:
            self._close_cleanly(lib.PG_Free)

    def _close_cleanly(self, free: Any) -> None:
        try:
            self._close_view()
        finally:
            self._free_with(free)

    def _close_after_error(self) -> None:
        try:
            # First, or closing the view would wait for its pending calls.
            self._free_with(lib.PG_FreeAfterError)
        finally:
            self._close_view()

    def _close_unattended(self) -> None:
        if not exiting.is_exiting_by_error():
            return self._close_cleanly(lib.PG_FreeInFinalizer)
        with contextlib.suppress(Error):
            self._close_after_error()

    def __exit__(self, *exception: Any) -> None:
        if not exiting.is_error(exception[1]):
            return self._close_cleanly(lib.PG_Free)
        # The work was lost to that exception, which says more.
        with contextlib.suppress(Error):
            self._close_after_error()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"rank {self.rank} of {self.size}, {self.backend}"
        return f"<ddpffi.ProcessGroup {state}>"
