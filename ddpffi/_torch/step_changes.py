"""Noticing what a step has changed, and undoing the changes that nearly every step makes."""

import ctypes
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_CONTAINERS = (list, tuple, set, deque)
# These bound the cost of each step, for an object that holds a data set or a long history.
_MAX_DEPTH = 4
_MAX_ITEMS = 1000
_SAMPLE_BYTES = 32

_NUMPY_GENERATORS = ("numpy.random.mtrand", "numpy.random._generator")
_version_of = attrgetter("_version")


class _Tensors:
    """Takes fingerprints of some tensors.

    Writing through `data` leaves a tensor's version as it is, so its first bytes count too.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [
            each
            for each in tensors
            if type(each) in (torch.Tensor, nn.Parameter)
            and each.layout == torch.strided
            and not each.is_inference()
        ]
        self._addresses: list[int] = []
        self._samples: list[Any] = []

    def mark(self, marks: list[object]) -> None:
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._addresses, self._samples = addresses, list(map(_first_bytes, self._tensors))
        marks += addresses, list(map(_version_of, self._tensors)), b"".join(self._samples)


def _first_bytes(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu or not tensor.numel() or not tensor.data_ptr():
        return b""
    size = min(tensor.nbytes, _SAMPLE_BYTES) if tensor.is_contiguous() else tensor.itemsize
    view: Any = (ctypes.c_char * size).from_address(tensor.data_ptr())
    view.storage = tensor.untyped_storage()
    return view


def _rewinder(generator: Any) -> Callable[[], object]:
    """Return a function that takes a random generator back to where it is now."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "bit_generator"):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


class _Module:
    """A module's parameters and buffers. It walks the module again only if that has changed."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._scan()

    def _scan(self) -> None:
        self._parts = list(self._root.modules())
        self._views = [
            each.values() for part in self._parts for each in (part._parameters, part._modules)
        ]
        self._members = list(chain.from_iterable(self._views))
        self._parameters = _Tensors(self._root.parameters())
        self._with_extra_state = [
            part
            for part in self._parts
            if type(part).get_extra_state is not nn.Module.get_extra_state
        ]

    def mark(self, marks: list[object]) -> None:
        members = list(chain.from_iterable(self._views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._scan()
        self._parameters.mark(marks)
        for part in self._with_extra_state:
            marks += (
                each
                for name, each in vars(part).items()
                if type(each) in _SCALARS and name != "training"
            )

    def buffers(self) -> list[tuple[nn.Module, str, torch.Tensor | None]]:
        return [(part, *item) for part in self._parts for item in part._buffers.items()]


class StepChanges:
    """Compares the objects of a job's state with what they were at the last `begin()`.

    What steps commonly change before their last collective is copied: buffers, optimizers'
    settings and random generators. Of the rest there is only a fingerprint, which is far quicker to
    take than a state dict.
    """

    def __init__(self, items: Sequence[object]) -> None:
        self._items = items
        self._watched = [each for each in items if not isinstance(each, torch.optim.Optimizer)]
        self._optimizers = [each for each in items if isinstance(each, torch.optim.Optimizer)]
        # By id: the modules that the last fingerprint has met.
        self._modules: dict[int, _Module] = {}

    def begin(self) -> None:
        self._fingerprint = self._take_fingerprint()
        self._groups = [[group.copy() for group in each.param_groups] for each in self._optimizers]
        self._rewinds = list(map(_rewinder, self._generators))
        self._buffers = [
            (part, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in self._modules.values()
            for part, name, buffer in module.buffers()
        ]

    def has_changed(self) -> bool:
        """Return whether anything has changed that `undo` cannot restore, apart from optimizers."""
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

    def undo(self) -> None:
        """Restore all that was copied, and drop the gradients."""
        self.restore_buffers()
        for rewind in self._rewinds:
            rewind()
        for optimizer, groups in zip(self._optimizers, self._groups, strict=True):
            del optimizer.param_groups[len(groups) :]
            for group, before in zip(optimizer.param_groups, groups, strict=False):
                group.update(before)
        for item in self._items:
            if isinstance(item, nn.Module | torch.optim.Optimizer):
                item.zero_grad()
            elif isinstance(item, torch.amp.GradScaler) and item.is_enabled():
                # It would refuse to unscale the next gradients.
                item._per_optimizer_states.clear()

    def _take_fingerprint(self) -> list[object]:
        marks: list[object] = []
        self._known, self._modules = self._modules, {}
        self._seen: set[int] = set()
        self._loose: list[torch.Tensor] = []
        self._generators: list[Any] = []
        for item in self._watched:
            self._mark(item, marks, _MAX_DEPTH)
        if self._loose:
            _Tensors(self._loose).mark(marks)
        return marks

    def _mark(self, value: Any, marks: list[object], depth: int) -> None:
        if (key := id(value)) in self._seen:
            return
        self._seen.add(key)
        if type(value) in _CONTAINERS:
            members = value
        elif isinstance(value, nn.Module):
            self._modules[key] = self._known.get(key) or _Module(value)
            self._modules[key].mark(marks)
            return
        elif isinstance(value, torch.Tensor):
            self._loose.append(value)
            return
        elif isinstance(value, torch.optim.Optimizer | type):
            return
        elif isinstance(value, torch.amp.GradScaler):
            # It makes its scale at first use, which changes nothing.
            marks.append(getattr(getattr(value, "_scale", None), "_version", 0))
            return
        elif (
            isinstance(value, torch.Generator | random.Random)
            or type(value).__module__ in _NUMPY_GENERATORS
        ):
            self._generators.append(value)
            return
        elif hasattr(value, "__array_interface__") and hasattr(value, "flat"):
            marks.append(value.flat[:_SAMPLE_BYTES].tobytes())
            return
        else:
            members = (
                value if isinstance(value, dict) else getattr(value, "__dict__", {})
            ).values()
        marks.append(len(members))
        if depth > 0 and len(members) <= _MAX_ITEMS:
            for member in members:
                if type(member) in _SCALARS:
                    marks.append(member)
                else:
                    self._mark(member, marks, depth - 1)
