"""Describing Python objects as the C ABI's tensors, and taking its tensors back."""

import contextlib
import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from ddpffi._core.calls import CData, address_of, check
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.numpy_dtypes import numpy_dtype, view_as_numbers
from ddpffi._core.torch_import import imported_torch, when_torch_is_imported
from ddpffi.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

#: A torch tensor, a NumPy array, a DLPack producer or an object with the buffer protocol.
TensorLike: TypeAlias = Any
Device: TypeAlias = "torch.device | str | int | None"

_DLPACK_CUDA_MANAGED = 13


def _export_dlpack(producer: Any) -> tuple[object, bool]:
    kind, device_id = getattr(producer, "__dlpack_device__", lambda: (None, None))()
    torch, order = imported_torch(), {}
    if kind == lib.DDP_DEVICE_CUDA and torch and torch.cuda.is_available():
        # The call comes after torch's current stream. DLPack's number for the default one is 1.
        order["stream"] = torch.cuda.current_stream(device_id).cuda_stream or 1
    if kind == _DLPACK_CUDA_MANAGED:
        # Asked for CPU memory, the producer first finishes its GPU's work on the array.
        with contextlib.suppress(BufferError, TypeError, ValueError):
            on_cpu = lib.DDP_DEVICE_CPU, 0
            return producer.__dlpack__(max_version=(1, 0), copy=False, dl_device=on_cpu), True
    try:
        return producer.__dlpack__(max_version=(1, 0), copy=False, **order), True
    except TypeError:
        return producer.__dlpack__(**order), True
    except BufferError:
        # A copy will do for an input.
        return producer.__dlpack__(max_version=(1, 0), **order), False


quick.connect(
    unsupported_error=UnsupportedError,
    export_dlpack=_export_dlpack,
    view_as_numbers=view_as_numbers,
)
when_torch_is_imported(lambda: quick.connect(tensor_type=imported_torch().Tensor))


def describe(value: TensorLike, descriptor: CData) -> object:
    """Fill a `DdpTensor*`, and return what must stay alive while its memory is borrowed."""
    return quick.describe(value, address_of(descriptor))


def is_torch_dtype(dtype: object) -> bool:
    """Return whether `dtype` is a `torch.dtype`, without importing torch."""
    return (torch := imported_torch()) is not None and isinstance(dtype, torch.dtype)


def torch_dtype_number(dtype: Any) -> int:
    """Return the ABI's number for a `torch.dtype`."""
    empty = imported_torch().empty(0, dtype=dtype, device="cpu")
    descriptor = ffi.new("DdpTensor*")
    try:
        describe(SimpleNamespace(__dlpack__=empty.__dlpack__), descriptor)
    except BufferError:
        raise UnsupportedError(f"{dtype} has no DLPack type") from None
    return int(descriptor.dtype)


def device_index(device: "torch.device") -> int:
    """Return a GPU's id. As in torch, plain "cuda" means the current one."""
    if device.index is not None:
        return device.index
    cuda = imported_torch().cuda
    return cuda.current_device() if cuda.is_available() else 0


def tensor_from(view: CData) -> TensorLike:
    """Return a torch tensor that shares and keeps alive the memory of a `DdpTensorView*`."""
    tensor, target = imported_torch().empty(0, device="cpu"), ffi.new("DdpTensor*")
    describe(tensor, target)
    check(lib.ddpffi_alias_tensor(target, ffi.addressof(view, "aten")))
    return tensor


def array_from(view: CData, owner: object = None) -> TensorLike:
    """Return a NumPy array that shares the memory of a `DdpTensorView*` and holds `owner`."""
    numpy, memory = importlib.import_module("numpy"), view.memory
    dtype = numpy_dtype(memory.dtype)
    if memory.device_type == lib.DDP_DEVICE_CUDA:
        raise UnsupportedError("a NumPy array cannot share GPU memory")
    axes = range(memory.ndim)
    shape, size = tuple(memory.shape[axis] for axis in axes), dtype.itemsize
    if 0 in shape:
        return numpy.empty(shape, dtype)
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (address_of(memory.data), False),
        "shape": shape,
        "strides": tuple(memory.strides[axis] * size for axis in axes) if memory.strides else None,
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)
