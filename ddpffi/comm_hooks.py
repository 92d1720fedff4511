"""Gradient buckets, and the built-in communication hooks.

Given to `register_comm_hook` as they are, these hooks run natively, on the model's own group. A
hook of yours may also call them, except the int8 and int4 ones, with a process group or None as
the state. Called that way they return a torch future, and so need torch. If you register
one of stock torch's hooks with the same name, ours takes its place.

The int8 and int4 hooks compress all traffic only with `backend="gloo"` on several hosts, and never
compress complex or sparse gradients. All ranks get the same bits. A NaN or an infinity arrives as
itself, so a `GradScaler` skips the step on every rank. The error feedback starts again from zero
after such a step, and when the model moves to another group.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from ddpffi._core.calls import CData, check, result
from ddpffi._core.default_group import member_of
from ddpffi._core.native import ffi, lib
from ddpffi._core.tensors import TensorLike, array_from, describe, tensor_from
from ddpffi._core.torch_import import import_torch_if_installed
from ddpffi.errors import UnsupportedError
from ddpffi.process_group import ProcessGroup
from ddpffi.reduce_op import ReduceOp

if TYPE_CHECKING:
    import torch

_Future: TypeAlias = "torch.futures.Future[torch.Tensor]"


def _converter() -> Callable[[CData], TensorLike]:
    """Return the function that wraps a view: as a torch tensor, or without torch as an array."""
    if not import_torch_if_installed():
        return array_from
    # A view describes a torch tensor only once the plug-in is loaded.
    check(lib.ddpffi_check_torch())
    return tensor_from


class GradBucket:
    """Local, undivided gradients, lent to a hook until its result is ready.

    `buffer` and `gradients` give torch tensors, or NumPy arrays if torch is not installed.
    """

    def __init__(self, handle: CData, parameters: Mapping[str, TensorLike]) -> None:
        self._handle = handle
        self._parameters = parameters

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`."""
        return self._handle

    def index(self) -> int:
        """Return the bucket's number, which is the same in every step that has the bucket."""
        return int(result("int64_t", lib.GradBucket_index, self._handle))

    def is_last(self) -> bool:
        """Return whether this is the step's last bucket."""
        return bool(result("int32_t", lib.GradBucket_is_last, self._handle))

    def buffer(self) -> TensorLike:
        """Return all the gradients, end to end in one dimension."""
        convert = _converter()
        return convert(self._buffer_view())

    def array(self) -> TensorLike:
        """Return the buffer as a NumPy array, which must not be used after the hook's end."""
        return array_from(self._buffer_view())

    def _buffer_view(self) -> CData:
        view = ffi.new("DdpTensorView*")
        check(lib.GradBucket_buffer(self._handle, view))
        return view

    def set_buffer(self, buffer: TensorLike) -> None:
        """Give the buffer the values and the dtype of a tensor with as many elements."""
        descriptor = ffi.new("DdpTensor*")
        _borrowed = describe(buffer, descriptor)
        check(lib.GradBucket_set_buffer(self._handle, descriptor))

    def gradients(self) -> list[TensorLike]:
        """Return each parameter's part of the buffer, in its shape."""
        convert = _converter()
        view, gradients = ffi.new("DdpTensorView*"), []
        for index in self._indices():
            check(lib.GradBucket_gradient(self._handle, index, view))
            gradients.append(convert(view))
        return gradients

    def parameters(self) -> list[TensorLike]:
        """Return the parameters, in the order of `gradients()`."""
        name, view, parameters = ffi.new("const char**"), ffi.new("DdpTensorView*"), []
        for index in self._indices():
            check(lib.GradBucket_parameter(self._handle, index, name, view))
            parameters.append(self._parameters[ffi.string(name[0]).decode()])
        return parameters

    def _indices(self) -> range:
        return range(result("int64_t", lib.GradBucket_parameter_count, self._handle))


def _average(group: ProcessGroup | None, bucket: GradBucket, dtype: str | None) -> _Future:
    import torch

    sent = buffer = bucket.buffer()
    if dtype is not None and buffer.is_floating_point() and buffer.element_size() > 2:
        sent = buffer.to(getattr(torch, dtype))
    member = member_of(group)
    assert member is not None
    # On NCCL a mean of float16 travels as float32, which this hook is meant to avoid.
    divides_first = dtype == "float16" and sent.is_cuda
    op = ReduceOp.PREMUL_SUM(1 / member.size) if divides_first else ReduceOp.AVG
    work = member.all_reduce(sent, op, True)
    assert work is not None
    return work.get_future().then(lambda done: buffer.copy_(done.value()[0]))


def allreduce_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> _Future:
    """Average the gradients, as happens with no hook."""
    return _average(process_group, bucket, None)


def fp16_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> _Future:
    """Average the gradients, sending them as float16."""
    return _average(process_group, bucket, "float16")


def bf16_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> _Future:
    """Average the gradients, sending them as bfloat16."""
    return _average(process_group, bucket, "bfloat16")


def noop_hook(_: object, bucket: GradBucket) -> _Future:
    """Leave the gradients local, to measure what communication costs."""
    import torch

    future: _Future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _only_native(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} keeps its rounding errors in the reducer, so it cannot be called: pass it as it "
        "is to register_comm_hook of ddpffi.DistributedDataParallel"
    )


def int8_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> _Future:
    """Average the gradients, sending 8 bits of each between hosts, with error feedback."""
    raise _only_native("int8_compress_hook")


def int4_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> _Future:
    """Average the gradients, sending 4 bits of each between hosts, with error feedback."""
    raise _only_native("int4_compress_hook")
