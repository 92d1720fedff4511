"""A set of ranks that run collectives together.

The manual gives the common rules for tensors and reductions. These are the rarer cases.

Torch tensors:
    A tensor may be empty, have no dimensions, or have more than 2**31 elements. Conjugated and
    negated views go through a copy. The all-reduce of a sparse tensor gives a coalesced one.

DLPack:
    An array with no usable buffer, such as JAX's bfloat16, is read through DLPack. It can be an
    output only if its capsule says that it is writable, which a capsule from before DLPack 1 cannot
    say. Versions after 1 are refused. A producer that can only give a copy can be an input.
    Pinned memory, from CUDA or ROCm, and CUDA's managed memory count as CPU memory. If a producer
    cannot give managed memory as CPU memory, finish the GPU's work on it before the call.

NumPy:
    The bfloat16 and float8 types of `ml_dtypes` count as torch's. Records, dates, strings, long
    doubles and numbers of another byte order travel as bytes, with a 23-bit hash of their dtype, so
    ranks whose dtypes differ get `MismatchError`. A view of only some fields of a record array is
    refused, because its gaps hold the other fields. Objects and `StringDType` are refused too.

Objects:
    Each object travels at its own length. One that cannot be pickled raises on its rank, and gives
    the peers `MismatchError`. Several threads may send or receive objects on one tag.

With `join_stock`:
    These raise `UnsupportedError`: subgroups, replicas in `all_reduce`, `broadcast_coalesced`,
    sparse tensors, uneven gathers and scatters, mixed dtypes, the NumPy dtypes that travel as
    bytes, `PREMUL_SUM`, `AVG` of integers, `PRODUCT` of complex numbers, and reductions of bool,
    int16, complex32 and unsigned types above 8 bits. As in torch, objects are padded to the
    longest, and a tag serves one thread at a time. A rank that exits right after a call may make
    its peers' call fail. A collective that fails in the middle of a transfer leaves Gloo's threads
    and sockets until the process exits.
"""

# The methods return what the functions of _calls.c do, and a cast would be one more call.
# mypy: disable-error-code="no-any-return"

import contextlib
import importlib
import json
import sys
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ddpffi import errors
from ddpffi._core import exiting, objects, returning
from ddpffi._core.arguments import AnyReduceOp, Arguments, GroupOptions
from ddpffi._core.calls import (
    CData,
    Timeout,
    check,
    result,
    take_bytes,
    to_int64,
    to_milliseconds,
    to_text,
)
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.numpy_dtypes import number_of
from ddpffi._core.resource import Resource
from ddpffi._core.store_timeout import waiting_on_store
from ddpffi._core.store_urls import store_or_launchers
from ddpffi._core.tensors import (
    Device,
    TensorLike,
    array_from,
    is_torch_dtype,
    tensor_from,
    torch_dtype_number,
)
from ddpffi._core.torch_import import import_torch_if_installed
from ddpffi.reduce_op import ReduceOp
from ddpffi.store import HashStore, Store
from ddpffi.work import Work

if TYPE_CHECKING:
    import torch

    from ddpffi._torch.view import TorchView

_SUM = ReduceOp.SUM
# Each try can hold the group up for a second.
_SECONDS_BETWEEN_CONNECTIONS = 60


class ProcessGroup(Resource):
    """Forms a group through `store`, and blocks until all `world_size` ranks have called.

    `backend` is "auto", "shm", "gloo" or "nccl", in any letter case. `timeout` is for the
    rendezvous and for each call, and defaults to 30 minutes. `check=False` skips comparing calls
    across ranks where that costs time. `join_stock` joins a job of stock torch.distributed Gloo
    ranks. `device_id` binds the group to a GPU.

    A rank whose options are invalid, or whose number is beyond the size that rank 0 gave, waits up
    to two seconds to tell the others. Ranks that come later time out. If a rank dies during the
    rendezvous, a rank 0 that serves the store keeps it open for up to 3 seconds before it raises,
    so that ranks which are still starting learn of the death too.

    Every rank calls each collective, in the same order. A tensor is a torch tensor, a NumPy array,
    a DLPack producer or a buffer, of any layout. With `async_op=True` a call returns a `Work` at
    once. A call's `timeout` replaces the group's. Objects are for trusted peers only: unpickling
    runs whatever code the sender chose.
    """

    _store: Store | None = None
    _view: "TorchView | None" = None
    # Stores that were opened for this group, and that close with it.
    _own_stores: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    _may_be_torchs_default = True
    _next_connection = 0.0
    # For a subgroup, the outermost group that it descends from.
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
        options = GroupOptions(backend, timeout, check, join_stock, device_id)
        self._form(lib.PG_New, store.handle, rank, world_size, options)
        # Otherwise `ProcessGroup(HashStore(), 0, 1)` would warn at once of an unclosed store.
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
        """Form a group at "env://", "tcp://host:port" or "file:///path".

        A `rank` or `world_size` of -1 is read from the URL's query, as in "?rank=0&world_size=2",
        or else from the environment. Rank 0 serves a TCP store until all ranks have left it, so
        they can close a group and form the next at their own pace.
        """
        options = GroupOptions(backend, timeout, check, join_stock, device_id)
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
        """Form a group as the variables of `ddpffi run`, torchrun, mpirun or Slurm say."""
        options: dict[str, Any] = {"check": check, "join_stock": join_stock, "device_id": device_id}
        return cls.from_url("env://", -1, -1, backend, timeout, **options)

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
        options = GroupOptions(backend, timeout, check, False, device_id)
        store = store_or_launchers(store)
        handle = result("DdpGroup*", lib.PG_NewJoined, store.handle, options.struct)
        return cls._formed_in(store, handle)

    def _form(
        self, new: Any, place: object, rank: int, world_size: int, options: GroupOptions
    ) -> None:
        numbers = to_int64(rank, "rank"), to_int64(world_size, "world_size")
        with waiting_on_store():
            self._own(result("DdpGroup*", new, place, *numbers, options.struct))

    @classmethod
    def _formed_in(cls, store: Store | None, handle: CData) -> "ProcessGroup":
        group = cls._adopt(handle)
        group._store = store
        return group

    def _new_subgroup(self, new: Any, *arguments: object) -> "ProcessGroup | None":
        if not (handle := result("DdpGroup*", new, self._handle, *arguments)):
            return None
        subgroup = self._adopt(handle)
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

        The keys are "calls", "messages", "bytes", "seconds_waited", "history", which lists the
        last 32 collectives, and "kinds", which says where the time of each kind of call went.
        "calls" includes the collectives that ddpffi makes for DDP, objects and subgroups, and
        "bytes" counts inputs and outputs. "seconds_waited" counts a collective from when it first
        finds a rank missing to its end, and a message while a thread sleeps in its `wait()`.

        "kinds" divides the time approximately. On one host, a wait of a few microseconds counts as
        moving. Between hosts, waiting includes the network's latency and a small call's data, and
        on any rank but a host's first, the transfer of up to 1 MiB. Where the ranks do not compare
        their calls, a large call's waiting counts as moving. A message is never queued. It waits
        until the peer's call matches it, and a small one has only that part.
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
        """As `all_to_all`, on two tensors cut into the given numbers of rows, or equal parts."""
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
        """Send to rank `dst`, and wait until it has received. `tag` is from 0 to 2**31 - 1."""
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

    all_reduce_tree = returning.all_reduce_tree
    all_gather_ragged = returning.all_gather_ragged

    broadcast_object_list = objects.broadcast_object_list
    send_object_list = objects.send_object_list
    recv_object_list = objects.recv_object_list
    all_gather_object = objects.all_gather_object
    gather_object = objects.gather_object
    scatter_object_list = objects.scatter_object_list

    def new_group(
        self, ranks: Sequence[int], backend: str | None = None, timeout: Timeout = None
    ) -> "ProcessGroup | None":
        """Form a group of `ranks`, in that order. Every rank calls, and the others get None.

        `backend` and `timeout` default to this group's, as they do for `split`. The wait for all
        ranks to call is always under this group's timeout.
        """
        with Arguments(self):
            members = [to_int64(rank, "a rank") for rank in (() if ranks is None else ranks)]
            options = GroupOptions(backend, timeout)
        return self._new_subgroup(lib.PG_NewSubgroup, members, len(members), options.struct)

    def split(
        self, color: int | None, key: int = 0, backend: str | None = None, timeout: Timeout = None
    ) -> "ProcessGroup | None":
        """Form a group of the ranks that pass this `color`, ordered by `key` and then by rank.

        Every rank calls. One that passes None or a negative color gets None.
        """
        with Arguments(self):
            place = to_int64(-1 if color is None else color, "color"), to_int64(key, "key")
            options = GroupOptions(backend, timeout)
        return self._new_subgroup(lib.PG_NewSplit, *place, options.struct)

    def shrink(self, timeout: Timeout = None) -> "ProcessGroup":
        """Return a new group of the surviving ranks, each of which calls once. The old group fails.

        A rank that is silent for `timeout` is left out. The default is the group's plus 2 seconds.
        A shorter one can also leave out a rank that is still waiting for a stuck peer. A rank that
        was left out gets `AbortedError` if it calls later and the news has reached it.

        Ranks that have no majority wait 5 seconds for a witness or a new connection, and then raise
        `PeerLostError`.
        """
        handle = result("DdpGroup*", lib.PG_NewShrunk, self._handle, to_milliseconds(timeout))
        return self._formed_in(self._store, handle)

    def grow(self, store: Store | None = None) -> "ProcessGroup | None":
        """Admit the processes that wait in `join`. Return the new group, or None if none waits.

        Every rank calls. `store` defaults to the group's own store, or else to the launcher's.
        A thread of rank 0 asks it for newcomers up to 20 times a second, so a silent store does not
        slow this call. But every member needs the store to admit a newcomer, and one whose
        connection has ended connects again, to whichever store is at that address then.

        If a member is lost meanwhile, this returns what `shrink` would. If a newcomer fails, this
        returns None, and the newcomer raises `AbortedError`. Newcomers that have failed together
        try once more, one at a time.
        """
        with Arguments(self):
            if store is None and self._store is None:
                store = self._reach_launcher()
            else:
                store = self._store = store_or_launchers(store or self._store)
        handle = result("DdpGroup*", lib.PG_NewGrown, self._handle, store.handle)
        return self._formed_in(self._store, handle) if handle else None

    def _reach_launcher(self) -> Store:
        """Return the launcher's store. If that is silent or gone, return one where nobody waits."""
        if time.monotonic() >= self._next_connection:
            try:
                self._store = store_or_launchers(None, timeout=1)
            except (errors.TimeoutError, errors.PeerLostError):
                self._next_connection = time.monotonic() + _SECONDS_BETWEEN_CONNECTIONS
        store = self._store or HashStore()
        store._warns_if_dropped = False
        return store

    def empty(self, shape: int | Sequence[int], dtype: Any = None) -> TensorLike:
        """Return an uninitialised CPU tensor that "shm" all-reduces without copying it.

        That also holds for a dense slice of it, if all ranks pass such a tensor. Every rank calls,
        with the same arguments. The tensor outlives the group. A NumPy `dtype` gives a NumPy array.
        The default is torch's, or float32 in NumPy if torch is not installed.
        """
        with Arguments(self):
            if dtype is None:
                torch = import_torch_if_installed()
                dtype = torch.get_default_dtype() if torch else "float32"
            extents = shape if isinstance(shape, Iterable) else [shape]
            extents = [to_int64(extent, "an extent") for extent in extents]
            is_torch = is_torch_dtype(dtype)
            dtype = dtype if is_torch else importlib.import_module("numpy").dtype(dtype)
            number = torch_dtype_number(dtype) if is_torch else number_of(dtype)
            if is_bytes := number is None:
                number, extents = lib.DDP_UINT8, [*extents, dtype.itemsize]
        owned = result("DdpOwnedTensor*", lib.PG_empty, self._handle, number, extents, len(extents))
        owned = ffi.gc(owned, lambda handle: lib.Error_Free(lib.OwnedTensor_Free(handle)))
        view = ffi.new("DdpTensorView*")
        check(lib.OwnedTensor_view(owned, view))
        if is_torch:
            return tensor_from(view)
        array = array_from(view, owned)
        return (
            importlib.import_module("numpy").ndarray(extents[:-1], dtype, array)
            if is_bytes
            else array
        )

    def abort(self) -> None:
        """End blocked and pending calls with `AbortedError`, here and on the peers."""
        check(lib.PG_abort(self._handle))

    def as_torch(self) -> "torch.distributed.ProcessGroup":
        """Return this group in the form that torch.distributed and its libraries take.

        It sends nothing. If torch.distributed is not initialised and the main thread calls, this
        group, or the one that it was split from, becomes its default group until it is closed. The
        result keeps this group open until you close it. It has no store, so make its subgroups with
        `new_group(...).as_torch()`.
        """
        # The first import of torch may give this group its view.
        import torch  # noqa: F401

        if self._view is not None and (self.closed or not self._view.is_destroyed):
            return self._view.group
        from ddpffi._torch import view as torch_view

        root = (self._root and self._root()) or self
        root = self if root.closed else root
        if root is not self and root._view is None and torch_view.may_become_default():
            root.as_torch()
        is_default = (
            root is self and self._may_be_torchs_default and torch_view.may_become_default()
        )
        numbers = {rank: number for number, rank in enumerate(root.global_ranks)}
        job_ranks = [numbers[rank] for rank in self.global_ranks]
        self._close_view()
        self._view = torch_view.TorchView.register(self, self.rank, job_ranks, is_default)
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
            with self._own_stores:
                self._close_view()
        finally:
            self._free_with(free)

    def _close_after_error(self) -> None:
        try:
            # The group is freed first, because closing the view would wait for its pending calls.
            self._free_with(lib.PG_FreeAfterError)
        finally:
            with self._own_stores:
                self._close_view()

    def _close_unattended(self) -> None:
        if not exiting.is_exiting_by_error():
            return self._close_cleanly(lib.PG_FreeInFinalizer)
        with contextlib.suppress(errors.Error):
            self._close_after_error()

    def __exit__(self, *exception: Any) -> None:
        if not exiting.is_error(exception[1]):
            return self._close_cleanly(lib.PG_Free)
        # The block's own exception explains why work was lost, so it must not be replaced.
        with contextlib.suppress(errors.Error):
            self._close_after_error()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"rank {self.rank} of {self.size}, {self.backend}"
        return f"<ddpffi.ProcessGroup {state}>"
