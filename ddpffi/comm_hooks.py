"""Gradient buckets, and the built-in communication hooks.

Given to `register_comm_hook` as they are, these hooks run natively, on the model's own group. A
hook of yours may also call them, with a process group or None as the state.
"""

from collections.abc import Mapping

import torch

from ddpffi._default_group import member_of
from ddpffi._ffi.calls import CData, check, result
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.tensors import TensorLike, describe_all, tensor_from
from ddpffi.process_group import ProcessGroup
from ddpffi.reduce_op import ReduceOp


class GradBucket:
    """Local, undivided gradients, lent to a hook until its result is ready."""

    def __init__(self, handle: CData, parameters: Mapping[str, torch.Tensor]) -> None:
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

    def buffer(self) -> torch.Tensor:
        """Return all the gradients, end to end in one dimension."""
        view = ffi.new("DdpTensorView*")
        check(lib.GradBucket_buffer(self._handle, view))
        return tensor_from(view)

    def set_buffer(self, buffer: TensorLike) -> None:
        """Give the buffer the values and the dtype of a tensor with as many elements."""
        borrowed: list[object] = []
        check(lib.GradBucket_set_buffer(self._handle, describe_all([buffer], borrowed)))

    def gradients(self) -> list[torch.Tensor]:
        """Return each parameter's part of the buffer, in its shape."""
        view, gradients = ffi.new("DdpTensorView*"), []
        for index in self._indices():
            check(lib.GradBucket_gradient(self._handle, index, view))
            gradients.append(tensor_from(view))
        return gradients

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters, in the order of `gradients()`."""
        name, view, parameters = ffi.new("const char**"), ffi.new("DdpTensorView*"), []
        for index in self._indices():
            check(lib.GradBucket_parameter(self._handle, index, name, view))
            parameters.append(self._parameters[ffi.string(name[0]).decode()])
        return parameters

    def _indices(self) -> range:
        return range(result("int64_t", lib.GradBucket_parameter_count, self._handle))


def _average(
    group: ProcessGroup | None, bucket: GradBucket, dtype: torch.dtype | None
) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    compresses = dtype is not None and buffer.is_floating_point() and buffer.element_size() > 2
    sent = buffer.to(dtype) if compresses else buffer
    member = member_of(group)
    work = member.all_reduce(sent, ReduceOp.AVG, True) if member else None
    assert work is not None
    return work.get_future().then(lambda done: buffer.copy_(done.value()[0]))


def allreduce_hook(
    process_group: ProcessGroup | None, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients, as happens with no hook."""
    return _average(process_group, bucket, None)


def fp16_compress_hook(
    process_group: ProcessGroup | None, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients, sending them as float16."""
    return _average(process_group, bucket, torch.float16)


def bf16_compress_hook(
    process_group: ProcessGroup | None, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients, sending them as bfloat16."""
    return _average(process_group, bucket, torch.bfloat16)


def noop_hook(_: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Leave the gradients local, to measure what communication costs."""
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
