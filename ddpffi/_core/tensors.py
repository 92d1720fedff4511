"""Describing Python objects as the C ABI's tensors, and taking its tensors back."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from ddpffi._ffi.calls import CData, address_of, check
from ddpffi._ffi.native import ffi, lib, quick
from ddpffi.errors import UnsupportedError

#: A torch tensor, a NumPy array, a DLPack producer or an object with the buffer protocol.
TensorLike: TypeAlias = Any


def _export_dlpack(producer: Any) -> object:
    kind, device_id = getattr(producer, "__dlpack_device__", lambda: (None, None))()
    order = {}
    if kind == lib.DDP_DEVICE_CUDA and torch.cuda.is_available():
        # The call comes after torch's current stream. DLPack's number for the default one is 1.
        order["stream"] = torch.cuda.current_stream(device_id).cuda_stream or 1
    try:
        return producer.__dlpack__(max_version=(1, 0), copy=False, **order)
    except TypeError:
        return producer.__dlpack__(**order)


quick.connect(
    tensor_type=torch.Tensor, unsupported_error=UnsupportedError, export_dlpack=_export_dlpack
)


def describe(value: TensorLike, descriptor: CData) -> object:
    """Fill a `DdpTensor`, and return what must stay alive while its memory is borrowed."""
    is_pointer = ffi.typeof(descriptor).kind == "pointer"
    return quick.describe(
        value, address_of(descriptor if is_pointer else ffi.addressof(descriptor))
    )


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
        empty = torch.empty(0, dtype=dtype, device="cpu")
        describe(SimpleNamespace(__dlpack__=empty.__dlpack__), descriptor)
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
