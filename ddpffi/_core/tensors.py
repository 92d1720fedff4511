"""Describing Python objects as the C ABI's tensors, and taking its tensors back."""

import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from ddpffi._core.calls import CData, address_of, check
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.torch_import import imported_torch, when_torch_is_imported
from ddpffi.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

#: A torch tensor, a NumPy array, a DLPack producer or an object with the buffer protocol.
TensorLike: TypeAlias = Any
Device: TypeAlias = "torch.device | str | int | None"

# NumPy's letter for each DLPack type code that it has. The code is the low byte of a `DdpDtype`.
_NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


def _export_dlpack(producer: Any) -> object:
    kind, device_id = getattr(producer, "__dlpack_device__", lambda: (None, None))()
    torch, order = imported_torch(), {}
    if kind == lib.DDP_DEVICE_CUDA and torch and torch.cuda.is_available():
        # The call comes after torch's current stream. DLPack's number for the default one is 1.
        order["stream"] = torch.cuda.current_stream(device_id).cuda_stream or 1
    try:
        return producer.__dlpack__(max_version=(1, 0), copy=False, **order)
    except TypeError:
        return producer.__dlpack__(**order)


quick.connect(unsupported_error=UnsupportedError, export_dlpack=_export_dlpack)
when_torch_is_imported(lambda: quick.connect(tensor_type=imported_torch().Tensor))


def describe(value: TensorLike, descriptor: CData) -> object:
    """Fill a `DdpTensor*`, and return what must stay alive while its memory is borrowed."""
    return quick.describe(value, address_of(descriptor))


def is_torch_dtype(dtype: object) -> bool:
    """Return whether `dtype` is a `torch.dtype`, without importing torch."""
    return (torch := imported_torch()) is not None and isinstance(dtype, torch.dtype)


def dtype_number(dtype: Any) -> int:
    """Return the ABI's number for a dtype of torch or of NumPy."""
    if is_torch_dtype(dtype):
        empty = imported_torch().empty(0, dtype=dtype, device="cpu")
        empty = SimpleNamespace(__dlpack__=empty.__dlpack__)
    else:
        empty = importlib.import_module("numpy").empty(0, dtype)
    descriptor = ffi.new("DdpTensor*")
    try:
        describe(empty, descriptor)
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
    kind, size = _NUMPY_KINDS.get(memory.dtype & 0xFF), (memory.dtype >> 8 & 0xFF) // 8
    if kind is None or memory.dtype == lib.DDP_COMPLEX32:
        raise UnsupportedError("NumPy has no dtype for this tensor")
    if memory.device_type == lib.DDP_DEVICE_CUDA:
        raise UnsupportedError("a NumPy array cannot share GPU memory")
    axes = range(memory.ndim)
    shape, dtype = tuple(memory.shape[axis] for axis in axes), numpy.dtype(f"{kind}{size}")
    if 0 in shape:
        return numpy.empty(shape, dtype)
    interface = {
        "version": 3,
        "typestr": dtype.str,
        "data": (address_of(memory.data), False),
        "shape": shape,
        "strides": tuple(memory.strides[axis] * size for axis in axes) if memory.strides else None,
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
