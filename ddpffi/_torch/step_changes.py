"""Noticing what a step has changed, and undoing the changes that nearly every step makes."""

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_SCALARS = (type(None), bool, int, float, str, bytes)
# These bound the cost of each step, for an object that holds a data set or a long history.
_MAX_DEPTH = 4
_MAX_ITEMS = 1000
_SAMPLE_BYTES = 32


class StepStart:
    """The objects of a job's state, as they were when a step began.

    Their buffers are copied, since a forward pass changes those. Of the rest there is only a
    fingerprint, which is far quicker to take than a state dict.
    """

    def __init__(self, items: Sequence[object]) -> None:
        self._items = items
        self._buffer_owners: list[nn.Module] = []
        self._fingerprint = self._take_fingerprint()
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in self._buffer_owners
            for name, buffer in module._buffers.items()
        ]

    def has_changed(self) -> bool:
        """Return whether anything but a buffer, a gradient or an optimizer has changed."""
        return self._take_fingerprint() != self._fingerprint

    def restore_buffers(self) -> None:
        for module, name, buffer, values in self._buffers:
            module._buffers[name] = buffer
            if buffer is None or values is None:
                continue
            if buffer.shape == values.shape and buffer.layout == torch.strided:
                buffer.data.copy_(values)
            else:
                buffer.data = values

    def drop_gradients(self) -> None:
        for item in self._items:
            if isinstance(item, nn.Module | torch.optim.Optimizer):
                item.zero_grad()
            elif isinstance(item, torch.amp.GradScaler) and item.is_enabled():
                # It would refuse to unscale the next gradients.
                item._per_optimizer_states.clear()

    def _take_fingerprint(self) -> list[object]:
        self._marks: list[object] = []
        self._seen: set[int] = set()
        for item in self._items:
            self._mark(item, _MAX_DEPTH)
        return self._marks

    def _mark(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            return self._mark_tensor(value)
        if id(value) in self._seen or isinstance(value, torch.optim.Optimizer | type):
            return None
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            return self._mark_module(value)
        members = (
            value
            if isinstance(value, dict | list | tuple | set | deque)
            else getattr(value, "__dict__", None)
        )
        if members is None:
            is_array = getattr(value, "size", None) is not None and hasattr(value, "flat")
            return self._marks.append(
                value.flat[:_SAMPLE_BYTES].tobytes() if is_array else id(value)
            )
        self._marks.append(len(members))
        if depth > 0 and len(members) <= _MAX_ITEMS:
            for member in members.values() if isinstance(members, dict) else members:
                if type(member) in _SCALARS:
                    self._marks.append(member)
                else:
                    self._mark(member, depth - 1)
        return None

    def _mark_module(self, module: Any) -> None:
        if module._buffers:
            self._buffer_owners.append(module)
        for parameter in module._parameters.values():
            if parameter is not None:
                self._mark_tensor(parameter)
        for child in module._modules.values():
            if child is not None:
                self._mark_module(child)

    def _mark_tensor(self, tensor: torch.Tensor) -> None:
        try:
            address = tensor.data_ptr()
            # Writing through `data` leaves the version as it is.
            is_readable = address and tensor.is_cpu and tensor.is_contiguous()
            sample = is_readable and ctypes.string_at(address, min(tensor.nbytes, _SAMPLE_BYTES))
            self._marks += address, tensor._version, sample
        except RuntimeError:  # It is sparse, or was made in inference mode.
            self._marks.append(id(tensor))
