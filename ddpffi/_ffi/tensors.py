"""Describing Python objects as the C ABI's tensors, and taking its tensors back."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ddpffi._ffi.calls import CData, check
from ddpffi._ffi.native import ffi, lib
from ddpffi.errors import UnsupportedError

#: A torch tensor, a NumPy array, a DLPack producer or an object with the buffer protocol.
TensorLike: TypeAlias = Any

# DLPack's type codes for the struct module's formats. The width comes from the item size.
_BUFFER_CODES = {
    **dict.fromkeys("bhilqn", 0),
    **dict.fromkeys("BHILQNc", 1),
    **dict.fromkeys("efd", 2),
    **dict.fromkeys(["Zf", "Zd"], 5),
    "?": 6,
}
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")

_python = ctypes.PyDLL(None)
_python.PyCapsule_GetPointer.restype = ctypes.c_void_p


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.c_size_t),
        ("strides", ctypes.c_size_t),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _address_of(view: memoryview) -> int:
    # cffi takes contiguous buffers only. A Py_buffer starts with its address.
    buffer, with_strides_and_format = (ctypes.c_size_t * 16)(), 0x1C
    _python.PyObject_GetBuffer(ctypes.py_object(view), buffer, with_strides_and_format)
    address: int = buffer[0]
    _python.PyBuffer_Release(buffer)
    return address


def _describe_buffer(view: memoryview, descriptor: CData) -> object:
    code = _BUFFER_CODES.get(view.format.lstrip(_NATIVE_ORDER))
    if code is None:
        raise UnsupportedError(f"buffers of format {view.format!r} are not supported")
    shape, strides = view.shape or (), view.strides or ()
    if any(
        step % view.itemsize and extent > 1 for step, extent in zip(strides, shape, strict=True)
    ):
        raise UnsupportedError(f"the strides {strides} are not whole {view.itemsize}-byte elements")
    extents = ffi.new("int64_t[]", [*shape, *(step // view.itemsize for step in strides)])
    descriptor.flags = lib.DDP_TENSOR_READ_ONLY if view.readonly else 0
    descriptor.data = ffi.cast("void*", _address_of(view))
    descriptor.dtype = code | view.itemsize * 8 << 8 | 1 << 16
    descriptor.ndim = view.ndim
    descriptor.shape = extents
    descriptor.strides = extents + view.ndim
    return view, extents


def _describe_dlpack(producer: Any, descriptor: CData) -> object:
    kind, device_id = getattr(producer, "__dlpack_device__", lambda: (None, None))()
    order = {}
    if kind == lib.DDP_DEVICE_CUDA and torch.cuda.is_available():
        # The call comes after torch's current stream. DLPack's number for the default one is 1.
        order["stream"] = torch.cuda.current_stream(device_id).cuda_stream or 1
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), copy=False, **order)
    except TypeError:
        capsule = producer.__dlpack__(**order)
    # We never consume the capsule, so it goes on owning the memory.
    reference = ctypes.py_object(capsule)
    if _python.PyCapsule_IsValid(reference, b"dltensor_versioned"):
        address = _python.PyCapsule_GetPointer(reference, b"dltensor_versioned")
        managed = _DLManagedTensorVersioned.from_address(address)
        descriptor.flags = lib.DDP_TENSOR_READ_ONLY if managed.flags & 1 else 0
        tensor = managed.tensor
    else:
        tensor = _DLTensor.from_address(_python.PyCapsule_GetPointer(reference, b"dltensor"))
    descriptor.data = ffi.cast("void*", tensor.data + tensor.byte_offset)
    descriptor.shape = ffi.cast("int64_t*", tensor.shape)
    descriptor.strides = ffi.cast("int64_t*", tensor.strides)
    for field in ("dtype", "ndim", "device_type", "device_id"):
        setattr(descriptor, field, getattr(tensor, field))
    return capsule


def describe(value: TensorLike, descriptor: CData) -> object:
    """Fill a zeroed `DdpTensor`, and return what must stay alive while its memory is borrowed."""
    if isinstance(value, torch.Tensor):
        descriptor.kind = lib.DDP_TENSOR_IMPL
        descriptor.data = ffi.cast("void*", value._cdata)
        return value
    try:
        view = memoryview(value)
    except TypeError:
        if hasattr(value, "__dlpack__"):
            return _describe_dlpack(value, descriptor)
        raise TypeError(
            "expected a torch tensor, a NumPy array, a DLPack producer or a buffer, "
            f"not {type(value).__name__}"
        ) from None
    except ValueError as error:
        raise UnsupportedError(f"this array is not supported: {error}") from None
    return _describe_buffer(view, descriptor)


def describe_all(values: Sequence[TensorLike], borrowed: list[object]) -> CData:
    """Return an array of `DdpTensor`, adding to `borrowed` what must stay alive."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"expected a list of tensors, not {type(values).__name__}")
    descriptors = ffi.new("DdpTensor[]", len(values))
    borrowed.extend(describe(value, descriptors[index]) for index, value in enumerate(values))
    return descriptors


def dtype_number(dtype: torch.dtype) -> int:
    """Return the ABI's number for a torch dtype."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"expected a torch.dtype, not {dtype!r}")
    descriptor = ffi.new("DdpTensor*")
    try:
        _describe_dlpack(torch.empty(0, dtype=dtype, device="cpu"), descriptor)
    except BufferError:
        raise UnsupportedError(f"{dtype} has no DLPack type") from None
    return int(descriptor.dtype)


def device_index(device: torch.device) -> int:
    """Return a GPU's id. As in torch, plain "cuda" means the current one."""
    if device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


def tensor_from(view: CData) -> torch.Tensor:
    """Return a torch tensor that shares and keeps alive the memory of a `DdpTensorView*`."""
    tensor, target = torch.empty(0, device="cpu"), ffi.new("DdpTensor*")
    describe(tensor, target)
    check(lib.ddpffi_alias_tensor(target, ffi.addressof(view, "aten")))
    return tensor
