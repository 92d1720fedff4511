"""The CUDA device of the calling thread, and torch's caching allocator."""

import torch

from ddpffi._core.calls import check, result, to_int64
from ddpffi._core.native import lib
from ddpffi._core.tensors import device_index
from ddpffi.errors import InvalidArgumentError

__all__ = ["device_count", "empty_cache", "is_available", "set_device"]


def is_available() -> bool:
    """Whether the torch plug-in is a CUDA build, and there is a driver and a GPU."""
    return bool(result("int32_t", lib.cuda_is_available))


def device_count() -> int:
    """Return the number of visible GPUs, which is 0 when CUDA is not available."""
    return int(result("int64_t", lib.cuda_device_count))


def set_device(device_id: int | str | torch.device) -> None:
    """Make a GPU the current one of this thread, for torch as well.

    Raises `UnsupportedError` when CUDA is not available, and `InvalidArgumentError` for an id out
    of range.
    """
    if isinstance(device_id, str | torch.device):
        if (device := torch.device(device_id)).type != "cuda":
            raise InvalidArgumentError(f"expected a CUDA device, not {device}")
        device_id = device_index(device)
    check(lib.cuda_set_device(to_int64(device_id, "device_id")))


def empty_cache() -> None:
    """Give the unused memory of torch's caching allocator back to the driver.

    Raises `UnsupportedError` when CUDA is not available.
    """
    check(lib.cuda_empty_cache())
