"""Importing this module makes `"ddpffi"` a backend of stock `torch.distributed`."""

# Torch must be imported before the modules below: see `when_torch_is_imported`.
import torch  # noqa: F401

from ddpffi._torch import backend, patches
from ddpffi._torch.backend import Options as Options

__all__ = ["Options", "register"]


def register() -> None:
    """Register the backend, as importing this module does. Torch's entry point calls it."""
    backend.register()
    patches.treat_backend_like_gloo()


register()
