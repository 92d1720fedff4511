"""The GPUs that torch can use. A host with no GPU driver is spared the import of torch."""

import ctypes
import importlib.util
import os
from typing import Any


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's driver.
    return True


def count() -> int:
    """Return the number of GPUs, which is 0 where torch is not installed."""
    if not (_has_driver() and importlib.util.find_spec("torch")):
        return 0
    import torch

    return torch.cuda.device_count()


def pci_addresses() -> list[str]:
    """Return each GPU's address, as /sys/bus/pci/devices spells it."""
    if not count():
        return []
    import torch

    gpus: Any = map(torch.cuda.get_device_properties, range(count()))
    return [f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus]
