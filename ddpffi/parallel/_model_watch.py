"""Noticing that a wrapped model's parameters or buffers have been replaced."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules import module as registration

from ddpffi.errors import UnsupportedError

#: By name. None forgets the name.
Changes: TypeAlias = Mapping[str, torch.Tensor | None]

_KINDS = ("_parameters", "_buffers")

# Replaced and never changed, because other threads go through it.
_watches: "tuple[weakref.ref[ModelWatch], ...]" = ()
_hooks: list[torch.utils.hooks.RemovableHandle] = []


def refuse_sync_batch_norm(module: nn.Module, path: str = "") -> None:
    for name, part in module.named_modules(prefix=path):
        if isinstance(part, nn.SyncBatchNorm) and not torch.distributed.is_initialized():
            raise UnsupportedError(
                f"{name or 'the model'} is a SyncBatchNorm, which silently stops syncing without a "
                "stock torch.distributed group: use BatchNorm, or initialise that group too"
            )


class ModelWatch:
    """Knows a module's tensors by name, and tells `on_change` of replaced ones."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._ignored = set(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))
        self._on_change: Callable[[Changes, Changes], None] | None = None
        self.tensors: dict[str, dict[str, torch.Tensor]] = {kind: {} for kind in _KINDS}
        self._scan()

    def start(self, on_change: Callable[[Changes, Changes], None]) -> None:
        """Hear of assignments too, since the user may never call the wrapper."""
        global _watches
        self._on_change = on_change
        _watches = (*(watch for watch in _watches if watch()), weakref.ref(self))
        if not _hooks:
            _hooks.append(registration.register_module_parameter_registration_hook(_on_parameter))
            _hooks.append(registration.register_module_buffer_registration_hook(_on_buffer))
            _hooks.append(registration.register_module_module_registration_hook(_on_module))

    def stop(self) -> None:
        self._on_change = None

    def check(self) -> None:
        """Look for changes that no assignment told of, such as those of `Module.to`."""
        members = list(chain.from_iterable(self._member_views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._scan()

    def _scan(self) -> None:
        self._prefixes: dict[int, list[str]] = {}
        self._member_views: list[Iterable[object]] = []
        found: dict[str, dict[str, Any]] = {
            kind: dict.fromkeys(self.tensors[kind]) for kind in _KINDS
        }
        for path, module in self._root.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            self._prefixes.setdefault(id(module), []).append(prefix)
            for kind in (*_KINDS, "_modules"):
                members = getattr(module, kind)
                self._member_views.append(members.values())
                if kind in found:
                    found[kind].update((prefix + name, value) for name, value in members.items())
        self._members = list(chain.from_iterable(self._member_views))
        self._update(found)

    def _update(self, found: Mapping[str, Changes]) -> None:
        changes: dict[str, dict[str, torch.Tensor | None]] = {kind: {} for kind in _KINDS}
        for kind, named in found.items():
            for name, tensor in named.items():
                # torch.func.functional_call stands plain tensors in for a while.
                stand_in = kind == "_parameters" and not isinstance(tensor, nn.Parameter | None)
                known = self.tensors[kind].get(name)
                if (
                    tensor is not known
                    and name not in self._ignored
                    and not (stand_in and known is not None)
                ):
                    changes[kind][name] = tensor
        if self._on_change and any(changes.values()):
            self._on_change(*changes.values())
        for kind, named in changes.items():
            for name, tensor in named.items():
                if tensor is None:
                    del self.tensors[kind][name]
                else:
                    self.tensors[kind][name] = tensor

    def assigned(self, module: nn.Module, kind: str, name: str, value: Any) -> None:
        """Take note of what torch is about to store in `module`."""
        if self._on_change is None or id(module) not in self._prefixes:
            return
        if kind == "_modules":
            if value is not None:
                refuse_sync_batch_norm(value, self._prefixes[id(module)][0] + name)
            module._modules[name] = value
            self._scan()
        else:
            self._update({kind: {prefix + name: value for prefix in self._prefixes[id(module)]}})


def _tell_watches(kind: str) -> Callable[[nn.Module, str, object], None]:
    def tell(module: nn.Module, name: str, value: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        for reference in _watches:
            if watch := reference():
                watch.assigned(module, kind, name, value)

    return tell


_on_parameter, _on_buffer, _on_module = map(_tell_watches, (*_KINDS, "_modules"))
