"""The tensor operations of a process group."""

from collections.abc import Sequence

from torch import Tensor

from ddpffi._ffi.arguments import AnyReduceOp, Arguments
from ddpffi._ffi.calls import Timeout, check, to_int64
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.resource import Resource
from ddpffi._ffi.tensors import TensorLike
from ddpffi.reduce_op import ReduceOp
from ddpffi.work import Work

_SUM = ReduceOp.SUM
_PREMUL_SUM = ReduceOp.PREMUL_SUM
# A small all-reduce takes about as long as a dozen attribute lookups.
_allreduce = lib.glue_allreduce


class Collectives(Resource):
    """Every rank calls each collective, in the same order.

    A tensor is a torch tensor, a NumPy array, a DLPack producer or a buffer, of any layout. With
    `async_op=True` a call returns a `Work` at once. `timeout` replaces the group's for one call.
    """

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
        if (
            type(tensor) is Tensor
            and (op is _SUM or (type(op) is ReduceOp and op is not _PREMUL_SUM))
            and timeout is None
            and not async_op
        ):
            if error := _allreduce(self._handle, tensor._cdata, op):
                check(error)
            return None
        with Arguments(self) as call:
            call.replicas(tensor)
            call.reduce_op(op)
            call.options(timeout)
        return call.submit(lib.PG_allreduce, async_op)

    def all_reduce_coalesced(
        self,
        tensors: Sequence[TensorLike],
        op: AnyReduceOp = _SUM,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Reduce each of `tensors` with its counterparts on the other ranks, in one call."""
        with Arguments(self) as call:
            call.outputs(tensors)
            call.reduce_op(op)
            call.options(timeout)
        return call.submit(lib.PG_allreduce_coalesced, async_op)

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
        plain = type(tensor) is Tensor and type(src) is int and 0 <= src < 2**31
        if plain and timeout is None and not (async_op or root_tensor):
            check(lib.glue_broadcast(self._handle, tensor._cdata, src))  # type: ignore[union-attr]
            return None
        with Arguments(self) as call:
            call.replicas(tensor)
            call.number(src, "src")
            call.options(timeout, root_tensor=to_int64(root_tensor, "root_tensor"))
        return call.submit(lib.PG_broadcast, async_op)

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
        with Arguments(self) as call:
            call.outputs(tensors)
            call.number(buffer_size, "buffer_size")
            call.number(src, "src")
            call.options(timeout)
        return call.submit(lib.PG_broadcast_coalesced, async_op)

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
        with Arguments(self) as call:
            call.output(tensor)
            call.number(dst, "dst")
            call.reduce_op(op)
            call.options(timeout)
        return call.submit(lib.PG_reduce, async_op)

    def all_gather(
        self,
        tensor_list: Sequence[TensorLike],
        tensor: TensorLike,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill `tensor_list[r]` with rank r's `tensor`. Shapes may differ between ranks."""
        with Arguments(self) as call:
            call.outputs(tensor_list)
            call.input(tensor)
            call.options(timeout)
        return call.submit(lib.PG_allgather, async_op)

    def all_gather_into_tensor(
        self,
        output_tensor: TensorLike,
        input_tensor: TensorLike,
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Fill `output_tensor` with every rank's `input_tensor`, in rank order."""
        if type(output_tensor) is type(input_tensor) is Tensor and timeout is None and not async_op:
            output, own = output_tensor._cdata, input_tensor._cdata
            check(lib.glue_allgather_into_tensor(self._handle, output, own))
            return None
        with Arguments(self) as call:
            call.output(output_tensor)
            call.input(input_tensor)
            call.options(timeout)
        return call.submit(lib.PG_allgather_into_tensor, async_op)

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
        with Arguments(self) as call:
            call.outputs([] if gather_list is None else gather_list)
            call.input(tensor)
            call.number(dst, "dst")
            call.options(timeout)
        return call.submit(lib.PG_gather, async_op)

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
        with Arguments(self) as call:
            call.output(tensor)
            call.inputs([] if scatter_list is None else scatter_list)
            call.number(src, "src")
            call.options(timeout)
        return call.submit(lib.PG_scatter, async_op)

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
        with Arguments(self) as call:
            call.output(output)
            call.inputs(input_list)
            call.reduce_op(op)
            call.options(timeout)
        return call.submit(lib.PG_reduce_scatter, async_op)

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
        plain = type(output) is type(input) is Tensor and op is _SUM
        if plain and timeout is None and not async_op:
            check(lib.glue_reduce_scatter_tensor(self._handle, output._cdata, input._cdata, op))
            return None
        with Arguments(self) as call:
            call.output(output)
            call.input(input)
            call.reduce_op(op)
            call.options(timeout)
        return call.submit(lib.PG_reduce_scatter_tensor, async_op)

    def all_to_all(
        self,
        output_tensor_list: Sequence[TensorLike],
        input_tensor_list: Sequence[TensorLike],
        async_op: bool = False,
        *,
        timeout: Timeout = None,
    ) -> Work | None:
        """Send `input_tensor_list[r]` to rank r, and fill `output_tensor_list[r]` from it."""
        with Arguments(self) as call:
            call.outputs(output_tensor_list)
            call.inputs(input_tensor_list)
            call.options(timeout)
        return call.submit(lib.PG_alltoall, async_op)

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
        even = output_split_sizes is None and input_split_sizes is None
        if even and type(output) is type(input) is Tensor and timeout is None and not async_op:
            check(lib.glue_alltoall_single(self._handle, output._cdata, input._cdata))
            return None
        with Arguments(self) as call:
            call.output(output)
            call.input(input)
            call.numbers(output_split_sizes, "an output split")
            call.numbers(input_split_sizes, "an input split")
            call.options(timeout)
        return call.submit(lib.PG_alltoall_single, async_op)

    def barrier(self, async_op: bool = False, *, timeout: Timeout = None) -> Work | None:
        """Wait until every rank has called."""
        with Arguments(self) as call:
            call.options(timeout)
        return call.submit(lib.PG_barrier, async_op)

    def send(self, tensor: TensorLike, dst: int, tag: int = 0, *, timeout: Timeout = None) -> None:
        """Send to rank `dst`, and wait until it has received."""
        self._transfer(True, tensor, dst, tag, timeout).submit(lib.PG_send, False)

    def isend(self, tensor: TensorLike, dst: int, tag: int = 0, *, timeout: Timeout = None) -> Work:
        """Start a send to rank `dst`."""
        return self._transfer(True, tensor, dst, tag, timeout).start(lib.PG_send)

    def recv(
        self, tensor: TensorLike, src: int | None = None, tag: int = 0, *, timeout: Timeout = None
    ) -> int:
        """Receive from rank `src`, or from any rank if it is None. Return the sender."""
        source, sender = lib.DDP_ANY_SOURCE if src is None else src, ffi.new("int64_t*")
        call = self._transfer(False, tensor, source, tag, timeout)
        call.submit(lib.PG_recv, False, sender)
        return int(sender[0])

    def irecv(
        self, tensor: TensorLike, src: int | None = None, tag: int = 0, *, timeout: Timeout = None
    ) -> Work:
        """Start a receive from rank `src`, or from any rank if it is None."""
        source = lib.DDP_ANY_SOURCE if src is None else src
        call = self._transfer(False, tensor, source, tag, timeout)
        return call.start(lib.PG_recv, ffi.NULL)

    def _transfer(
        self, sending: bool, tensor: TensorLike, peer: int, tag: int, timeout: Timeout
    ) -> Arguments:
        place = to_int64(peer, "the other rank"), to_int64(tag, "the tag")
        with Arguments(self, lib.PG_refuse_send if sending else lib.PG_refuse_recv, *place) as call:
            (call.input if sending else call.output)(tensor)
            call.number(peer, "the other rank")
            call.number(tag, "the tag")
            call.options(timeout)
        return call
