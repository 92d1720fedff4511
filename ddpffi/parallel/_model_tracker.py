"""Noticing that a wrapped model's parameters or buffers have been replaced."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules import module as registration

from ddpffi.errors import UnsupportedError
from ddpffi.parallel._reducer import Changes, PresyncGate

#: By kind, then by name: a tensor or None, and whether it is a non-persistent buffer.
_Found: TypeAlias = dict[str, dict[str, tuple[torch.Tensor | None, bool]]]

_KINDS = ("_parameters", "_buffers")
_ABSENT = (None, False)

# These tuples are replaced and never mutated, because other threads may be iterating over them.
_trackers: "tuple[weakref.ref[ModelTracker], ...]" = ()
_gates: tuple[PresyncGate, ...] = ()
_hooks: list[torch.utils.hooks.RemovableHandle] = []


def refuse_sync_batch_norm(module: nn.Module, path: str = "") -> None:
    for name, part in module.named_modules(prefix=path):
        if isinstance(part, nn.SyncBatchNorm) and not torch.distributed.is_initialized():
            raise UnsupportedError(
                f"{name or 'the model'} is a SyncBatchNorm, which silently stops syncing without a "
                "stock torch.distributed group: use BatchNorm, or initialise that group too"
            )


def _inner_tensors(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield what holds the values of a frozen subclass, such as a quantised weight's codes."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    # A DTensor's shards are meant to differ.
    if is_plain or tensor.requires_grad or hasattr(tensor, "placements"):
        return
    keys = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    for key in keys:
        if isinstance(inner := getattr(tensor, key), torch.Tensor) and not inner.requires_grad:
            yield f"{name}.{key}", inner
            yield from _inner_tensors(f"{name}.{key}", inner)


def _walk(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for path, module in root.named_modules(remove_duplicate=False):
        yield (f"{prefix}{path}." if path else prefix), module


def _is_cache(module: nn.Module, name: str) -> bool:
    return name in getattr(module, "_non_persistent_buffers_set", ())


class ModelTracker:
    """Knows a module's tensors by name, and tells `on_change` of replaced ones."""

    def __init__(self, root: nn.Module, ignored: set[str], gate: PresyncGate) -> None:
        self._root = root
        self._ignored = ignored
        self._gate = gate
        self._on_change: Callable[[Changes], None] | None = None
        self._tracks_buffers = True
        self._known: _Found = {kind: {} for kind in _KINDS}
        self._inner_names: dict[str, list[str]] = {}
        #: Always up to date.
        self.parameters: dict[str, torch.Tensor] = {}

    def start(self, on_change: Callable[[Changes], None]) -> None:
        """Report changes from now on. Assignments are hooked, as `forward` may never be called."""
        global _trackers, _gates
        self._on_change = on_change
        live = [self, *(tracker for reference in _trackers if (tracker := reference()))]
        _trackers, _gates = tuple(map(weakref.ref, live)), tuple(tracker._gate for tracker in live)
        if not _hooks:
            _hooks.append(registration.register_module_parameter_registration_hook(_on_parameter))
            _hooks.append(registration.register_module_buffer_registration_hook(_on_buffer))
            _hooks.append(registration.register_module_module_registration_hook(_on_module))

    def stop(self) -> None:
        self._on_change = None

    @property
    def has_buffers(self) -> bool:
        return bool(self._known["_buffers"])

    def track_buffers(self, enabled: bool) -> None:
        self._tracks_buffers = enabled
        self.scan()

    def check(self) -> None:
        """Look for changes that bypass the assignment hooks, such as those of `Module.to`."""
        members = list(chain.from_iterable(self._member_views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self.scan()

    def scan(self) -> Changes:
        """Walk the whole model. The first scan returns all its tensors."""
        self._prefixes: dict[int, set[str]] = {}
        found: _Found = {kind: dict.fromkeys(self._known[kind], _ABSENT) for kind in _KINDS}
        views: list[Iterable[object]] = [
            getattr(module, kind).values()
            for module in self._add(self._root, "", found)
            for kind in (*_KINDS, "_modules")
        ]
        changes = self._update(found)
        self._member_views, self._members = views, list(chain.from_iterable(views))
        return changes

    def _add(self, root: nn.Module, start: str, found: _Found) -> list[nn.Module]:
        modules = []
        for prefix, module in _walk(root, start):
            modules.append(module)
            self._prefixes.setdefault(id(module), set()).add(prefix)
            for kind in _KINDS:
                for name, tensor in getattr(module, kind).items():
                    found[kind][prefix + name] = tensor, _is_cache(module, name)
        return modules

    def _remove(self, root: nn.Module, start: str, found: _Found) -> None:
        for prefix, module in _walk(root, start):
            self._prefixes.get(id(module), set()).discard(prefix)
            for kind in _KINDS:
                names = getattr(module, kind).keys()
                found[kind].update((prefix + name, _ABSENT) for name in names)

    def _differences(self, kind: str, found: _Found) -> Iterator[tuple[str, Any, bool]]:
        for name, (tensor, is_cache) in found.get(kind, {}).items():
            known, was_cache = self._known[kind].get(name, _ABSENT)
            # torch.compile puts its own name in front of a module's.
            if name in self._ignored or name.replace("_orig_mod.", "") in self._ignored:
                continue
            if kind == "_buffers" and not self._tracks_buffers:
                tensor = None
            # torch.func.functional_call swaps in plain tensors for the length of one call.
            is_temporary = kind == "_parameters" and not isinstance(tensor, nn.Parameter | None)
            if is_temporary and known is not None:
                continue
            if tensor is not known or (tensor is not None and is_cache != was_cache):
                yield name, tensor, is_cache

    def _update(self, found: _Found) -> Changes:
        parameters, buffers = (list(self._differences(kind, found)) for kind in _KINDS)
        changes, inner_names = Changes(), {}
        for changed, differences in (changes.parameters, parameters), (changes.buffers, buffers):
            for name, tensor, is_cache in differences:
                inner = {} if tensor is None else dict(_inner_tensors(name, tensor))
                changed |= {name: tensor, **dict.fromkeys(self._inner_names.get(name, ())), **inner}
                inner_names[name] = list(inner)
                changes.caches |= {name, *inner} if is_cache else set()
        if self._on_change and (parameters or buffers):
            self._on_change(changes)

        self._inner_names |= inner_names
        for kind, differences in zip(_KINDS, (parameters, buffers), strict=True):
            for name, tensor, is_cache in differences:
                self._known[kind][name] = tensor, is_cache
                if tensor is None:
                    del self._known[kind][name]
        for name, tensor, _ in parameters:
            self.parameters[name] = tensor
            if tensor is None:
                del self.parameters[name]
        return changes

    def assigned(self, module: nn.Module, kind: str, name: str, value: Any) -> None:
        """Record what torch is about to store in `module`."""
        if self._on_change is None or not self._prefixes.get(id(module)):
            return
        found: _Found = {each: {} for each in _KINDS}
        for prefix in sorted(self._prefixes[id(module)]):
            if kind != "_modules":
                found[kind][prefix + name] = value, _is_cache(module, name)
                continue
            if value is not None:
                refuse_sync_batch_norm(value, prefix + name)
            if (replaced := module._modules.get(name)) is not None:
                self._remove(replaced, f"{prefix}{name}.", found)
            if value is not None:
                self._add(value, f"{prefix}{name}.", found)
        self._update(found)


def _tell_trackers(kind: str) -> Callable[[nn.Module, str, object], None]:
    def tell(module: nn.Module, name: str, value: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            # Compiled code replays attribute stores after its graph has run. The open gate then
            # makes the next sync scan the model.
            for gate in _gates:
                gate.is_open = True
            return
        for reference in _trackers:
            if tracker := reference():
                tracker.assigned(module, kind, name, value)

    return tell


_on_parameter, _on_buffer, _on_module = map(_tell_trackers, (*_KINDS, "_modules"))
