"""The GPUs and other accelerators that torch can use."""

import ctypes
import glob
import importlib.util
import os
from typing import Any


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's driver.
    return True


def _may_have_accelerator() -> bool:
    from importlib.metadata import entry_points  # It is slow to import.

    # Intel's and Meta's devices, and those whose makers plug them into torch.
    files = [*glob.glob("/dev/dri/render*"), *glob.glob("/dev/mtia*")]
    return _has_driver() or bool(files or entry_points(group="torch.backends").names - {"ddpffi"})


def count() -> int:
    """Return the number of GPUs, or 0 without torch. With no driver, torch is not imported."""
    if not (_has_driver() and importlib.util.find_spec("torch")):
        return 0
    import torch

    return torch.cuda.device_count()


def count_accelerators(kind: str | None = None) -> int:
    """Return the number of torch's accelerators, or 0 if they are not of a `kind` such as "xpu"."""
    if not ((kind or _may_have_accelerator()) and importlib.util.find_spec("torch")):
        return 0
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if found and kind in (None, found.type) else 0


def pci_addresses() -> list[str]:
    """Return each GPU's address, as /sys/bus/pci/devices spells it."""
    if not count():
        return []
    import torch

    gpus: Any = map(torch.cuda.get_device_properties, range(count()))
    return [f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus]
